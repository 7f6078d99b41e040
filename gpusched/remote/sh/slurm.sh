# What a batch script expects of Slurm, for one task on one node.
# Set above: gpusched_scheduled, _name, _number, _several, _cpus, _signal, _signal_after_s and _srun.

if [ -z "${SLURM_TMPDIR-}" ]; then
    export SLURM_TMPDIR="$GPUSCHED_ORDER_DIR/run/tmp"
    mkdir -p "$SLURM_TMPDIR" || exit
fi
export SLURM_SUBMIT_DIR="$PWD"

if [ -n "$gpusched_scheduled" ] && [ -n "${SLURM_JOB_ID-}" ]; then
    # Slurm would signal the runner, and count from its own later limit. The second subshell
    # keeps the script's `wait` from waiting for this.
    [ -z "$gpusched_signal" ] || ( (
        sleep "$gpusched_signal_after_s" || exit
        case $gpusched_signal in
            B:*) kill "-${gpusched_signal#B:}" $$ ;;
            *) scancel "--signal=$gpusched_signal" "$SLURM_JOB_ID" ;;
        esac
    ) >/dev/null 2>&1 & )
elif [ -n "$gpusched_several" ]; then
    echo "gpusched: the script's several tasks need a Slurm pool; pass --providers" >&2
    exit 1
else
    export SLURM_JOB_ID="$gpusched_number" SLURM_JOBID="$gpusched_number"
    export SLURM_NNODES=1 SLURM_JOB_NUM_NODES=1 SLURM_NTASKS=1 SLURM_NTASKS_PER_NODE=1
    export SLURM_JOB_NAME="$gpusched_name" SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0
    export SLURM_NODELIST=localhost SLURM_JOB_NODELIST=localhost
    export SLURM_CPUS_PER_TASK="$gpusched_cpus" SLURM_CPUS_ON_NODE="$gpusched_cpus"
    export SLURM_GPUS_ON_NODE="$GPUSCHED_GPU_COUNT" SLURM_RESTART_COUNT=$((GPUSCHED_ATTEMPT - 1))
    # A program and not a function, so that `exec srun` works.
    mkdir -p "$GPUSCHED_ORDER_DIR/run/bin" && PATH="$GPUSCHED_ORDER_DIR/run/bin:$PATH" || exit
    printf '#!/bin/sh\n%s' "$gpusched_srun" >"${PATH%%:*}/srun" && chmod +x "${PATH%%:*}/srun" || exit
fi
