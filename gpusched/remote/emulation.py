"""Shell lines that give a job its `mounts`, and what the tool in `written_for` would give it."""

import math
import re
import zlib
from shlex import quote
from typing import NamedTuple

from gpusched.remote.run import assignments, path_word, whole_seconds
from gpusched.remote.scripts import sh_source
from gpusched.spec import JobSpec

_SIGNAL = re.compile(r"--signal=(?:R?(B)?R?:)?(?:SIG)?(\w+)(?:@(\d+))?", re.I | re.A)
_DEFAULT_WARNING_S = 60  # Slurm's
_VARIABLES = {
    "skypilot": """\
export SKYPILOT_NUM_NODES="$GPUSCHED_NODES" SKYPILOT_TASK_ID="$GPUSCHED_JOB_ID"
export SKYPILOT_NODE_RANK="$GPUSCHED_NODE_RANK" SKYPILOT_SETUP_NODE_RANK="$GPUSCHED_NODE_RANK"
export SKYPILOT_NODE_IPS="${GPUSCHED_NODE_IPS-}" SKYPILOT_SETUP_NODE_IPS="${GPUSCHED_NODE_IPS-}"
export SKYPILOT_NUM_GPUS_PER_NODE="$GPUSCHED_GPU_COUNT"
""",
    "dstack": """\
export DSTACK_NODES_NUM="$GPUSCHED_NODES" DSTACK_NODE_RANK="$GPUSCHED_NODE_RANK"
export DSTACK_NODES_IPS="${GPUSCHED_NODE_IPS-}" DSTACK_RUN_ID="$GPUSCHED_JOB_ID"
export DSTACK_MASTER_NODE_IP="$(printf '%s\\n' "$DSTACK_NODES_IPS" | head -n 1)"
export DSTACK_GPUS_PER_NODE="$GPUSCHED_GPU_COUNT"
export DSTACK_GPUS_NUM=$((GPUSCHED_GPU_COUNT * GPUSCHED_NODES))
""",
}
_MPI_HOSTS = """\
export DSTACK_MPI_HOSTFILE="$GPUSCHED_ORDER_DIR/run/hosts"
printf "%s slots=$((GPUSCHED_GPU_COUNT ? GPUSCHED_GPU_COUNT : 1))\\n" $DSTACK_NODES_IPS \\
    >"$DSTACK_MPI_HOSTFILE"
"""


class Attempt(NamedTuple):
    job_id: str
    group_id: str | None
    limit_s: float | None  # the running time that the job has left
    is_scheduled: bool


def prelude(spec: JobSpec, attempt: Attempt) -> str:
    """Empty for a job with neither field."""
    steps = [sh_source("mounts")] * bool(spec.mounts)
    steps += [
        f"gpusched_mount {path_word(outside)} {quote(inside)} || exit\n"
        for outside, inside in sorted(spec.mounts.items())
    ]
    variables = _VARIABLES.get(spec.written_for or "", "")
    if spec.written_for == "dstack":
        variables += f"export DSTACK_RUN_NAME={quote(spec.name or '')}\n"
        steps.append(_MPI_HOSTS)
    if spec.written_for == "slurm":
        steps.append(_slurm(spec, attempt))
    # `gpusched ssh` runs the prelude too, and must only get the variables.
    return variables + (f'if [ -n "${{GPUSCHED_RUN-}}" ]; then\n{"".join(steps)}fi\n' * bool(steps))


def _number(id: str) -> int:
    """Scripts make port numbers of Slurm's ids."""
    return zlib.crc32(id.encode())


def _slurm(spec: JobSpec, attempt: Attempt) -> str:
    signal, after_s, limit_s = "", 0, attempt.limit_s
    for found in filter(None, map(_SIGNAL.fullmatch, spec.cluster.options)) if limit_s else ():
        signal = "B:" * bool(found[1]) + found[2].upper()
        # A signal that comes before the script has set its trap would end it.
        after_s = max(whole_seconds((limit_s or 0) - int(found[3] or _DEFAULT_WARNING_S)), 5)
    settings = assignments(
        gpusched_scheduled="1" * attempt.is_scheduled,
        gpusched_number=_number(attempt.job_id),
        gpusched_name=spec.name or "job",
        gpusched_several="1" * spec.needs_slurm,
        gpusched_cpus=math.ceil(spec.cpus or 1),
        gpusched_signal=signal,
        gpusched_signal_after_s=after_s,
        gpusched_srun=sh_source("srun"),
    )
    if attempt.group_id and "SLURM_ARRAY_TASK_COUNT" in spec.env:
        settings += f"export SLURM_ARRAY_JOB_ID={_number(attempt.group_id)}\n"
    return settings + sh_source("slurm")
