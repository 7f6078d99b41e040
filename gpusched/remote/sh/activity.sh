# Samples the job's GPUs and output. Part of the runner. Set above: gpus, sample_s and max_idle_s.
# Times are in hundredths of a second.

quiet=0 gpu_idle=0 gpu_sampled=0 unsampled=0 load=- used=- total=- sampler= sizes=

# Prints the mean use in percent, and the used and total memory in MiB.
sample_gpus() {
    PATH=$PATH:/usr/local/nvidia/bin
    nvidia-smi --query-gpu=index,uuid,utilization.gpu,memory.used,memory.total \
        --format=csv,noheader,nounits | awk -F ', *' -v ours=",${gpus:-${CUDA_VISIBLE_DEVICES-}}," '
        $3 ~ /^[0-9]+$/ && (ours == ",," || index(ours, "," $1 ",") || index(ours, "," $2 ",")) {
            count++; load += $3; used += $4; total += $5
        }
        END { if (count) printf "%d %d %d\n", (load + count - 1) / count, used, total }'
}

# Called about once a second, with $now set.
track_activity() {
    tick=$((now - ${ticked:-$began})) ticked=$now
    [ "$tick" -le 1000 ] || tick=100 # the computer slept, or the cluster suspended the job
    quiet=$((quiet + tick)) unsampled=$((unsampled + tick))
    if [ -s run/gpu ] && read -r load used total <run/gpu; then
        true >run/gpu
        gpu_sampled=$((gpu_sampled + span))
        if [ "$load" -gt 0 ]; then quiet=0; else gpu_idle=$((gpu_idle + span)); fi
    elif [ "$unsampled" -ge $((sample_s * 100)) ]; then
        span=$unsampled unsampled=0 earlier=$sizes
        sizes=$(wc -c log run/metrics)
        [ "$sizes" = "$earlier" ] || quiet=0
        # On a GPU that has hung, nvidia-smi hangs too, so nothing waits for it.
        born=
        [ -z "$sampler" ] || birth "$sampler"
        if [ -n "$born" ]; then
            load=-
        elif [ "$gpus" != none ]; then
            sample_gpus >>run/gpu 8<&- &
            sampler=$!
        fi
        [ -z "$max_idle_s" ] || [ "$quiet" -lt $((max_idle_s * 100)) ] || true >run/idle
    else
        return
    fi
    printf '%-79s\n' "$quiet $gpu_idle $gpu_sampled $load $used $total" 1<>run/activity
}
