"""Slurm, on this machine or through a login node."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from gpusched.providers.base import InvalidRequest, ProviderError, Purchase, State, StopCause
from gpusched.providers.cluster import BATCH_LOG, BatchJob, Cluster, Site, time_limit_s
from gpusched.providers.slurm import SlurmPool
from gpusched.remote.run import batch_script

_FAULTS = {"TIMEOUT", "OUT_OF_MEMORY", "DEADLINE"}
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", *_FAULTS}
_WAITING = {"PENDING", "CONFIGURING", "RESV_DEL_HOLD"}
_REQUEUED = {"REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT"}
_LAUNCH_FAILED = re.compile(r"JobLaunchFailure|launch.failed|user.env.retrieval.failed")
_CLUSTERS = re.compile(r"(?:^| )(?:--clusters?[= ]|-M ?)(\S+)")
_PARTITIONS = re.compile(r"(?:^| )(?:--partition[= ]|-p ?)(\S+)")
_CAUSES = {"PREEMPTED": StopCause.PREEMPTED, **dict.fromkeys(_FAULTS, StopCause.JOB_FAULT)}
_CAUSES_IN_LOG = (
    (re.compile(r"DUE TO TIME LIMIT|oom.kill"), StopCause.JOB_FAULT),
    (re.compile(r"DUE TO PREEMPTION|(?i:preempted)"), StopCause.PREEMPTED),
)

# Fixed widths, since names and reasons may hold any separator.
_COLUMNS = "JobID:24,State:24,RestartCnt:8,Name:64,Reason:200"
_ROW = re.compile(r"(?=.{56})(\d\S*) +([A-Z_]+) +(\d[\d ]{7})(.{1,64})(.*)")


# A runner exits with 0 whatever its command does, so srun ends the job only if one is killed.
_ON_EACH_NODE = """\
GPUSCHED_NODE_IPS=$(for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    scontrol show node "$node" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p'
done)
[ -n "$GPUSCHED_NODE_IPS" ] || { echo "gpusched: scontrol gives no addresses" >&2; exit 1; }
export GPUSCHED_NODE_IPS SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"
exec srun --kill-on-bad-exit=1 --wait=0 --mpi=none /bin/sh -c %s
"""
# Lightning would take these to mean that Slurm has started one process for each GPU.
_AS_ONE_TASK = "unset SLURM_NTASKS SLURM_NTASKS_PER_NODE\n"


class Slurm(Cluster[SlurmPool]):
    submit_command, spans_nodes = "sbatch", True
    unanswered = re.compile(
        r"unable to contact|timed out|zero bytes|connection (refused|reset|failure)"
        r"|communication|message (send|receive) failure|unexpected (message|missing socket)"
        r"|standby mode|broken pipe|not connected",
        re.IGNORECASE,
    )
    over_quota = re.compile(r"MaxSubmitJob|GrpSubmitJob|temporarily unavailable")

    @cached_property
    def _where(self) -> str:
        """Jobs that `options` send to another cluster must be listed and cancelled there."""
        found = _CLUSTERS.findall(" ".join(self._pool.options))
        return shlex.quote(f"--clusters={found[-1]}") if found else ""

    def _options(self, purchase: Purchase, root: str) -> list[str]:
        spec, job, pool = purchase.spec, purchase.spec.cluster, self._pool
        if _CLUSTERS.search(" ".join(job.options)):
            raise InvalidRequest(
                "cluster.options: gpusched could not follow the job to another cluster; "
                f"put --clusters in the options of the pool {self.name}"
            )
        options = (*pool.options, *job.options)
        partition = job.partition or ",".join(pool.partition)
        resource = job.gpu_resource or pool.gpu_resource
        partitions = [partition, *_PARTITIONS.findall(" ".join(options))][-1]
        site = self._site(purchase, partitions, resource)
        gres = (resource, self._gpu_type(spec, site), str(spec.gpu_count))
        limit_s = time_limit_s(purchase, site)
        others = self._nodes_other_than(job.include_nodes or pool.include_nodes)
        wanted = {
            "partition": partition,
            "account": job.account or pool.account,
            "cpus-per-task": spec.cpus and math.ceil(spec.cpus),
            "mem": spec.memory_gb and f"{math.ceil(spec.memory_gb * 1024)}M",
            "gres": spec.gpu_count and ":".join(filter(None, gres)),
            "time": limit_s and math.ceil(limit_s / 60),  # a bare number is minutes
            "exclude": ",".join([*(job.exclude_nodes or pool.exclude_nodes), *others]),
        }
        log = f"{root}/{purchase.label}/{BATCH_LOG}".replace("%", "%%")
        return [
            *(f"--{name}={value}" for name, value in wanted.items() if value),
            *("--nodes=1", "--ntasks=1"),
            *options,
            *([f"--nodes={spec.nodes}", f"--ntasks={spec.nodes}"] if purchase.gang else ()),
            *["--ntasks-per-node=1"] * bool(purchase.gang),
            *("--parsable", f"--job-name={purchase.label}"),
            *(f"--output={log}", "--open-mode=append"),
            "--no-requeue",  # a command starts once per order; the next try is a new order
        ]

    def _find(self, machine_id: str) -> tuple[str, BatchJob | None]:
        """Slurm also reports a failed launch when a signal has killed a script in mid-run."""
        root, job = super()._find(machine_id)
        if job and "JobLaunchFailure" in job.detail:
            claim = f'"$root"/{shlex.quote(job.name)}/claim'
            if self._ask(f"[ ! -s {claim} ] || echo began")[1]:
                state: State = "gone" if job.state == "gone" else "running"
                job = replace(job, state=state, detail="killed by a signal", stop_cause=None)
        return root, job

    def _script(self, purchase: Purchase, root: str) -> str:
        if purchase.gang is None:
            return super()._script(purchase, root)
        branches = "".join(
            f"{rank})\n{batch_script(root, label, purchase.start_within_s)};;\n"
            for rank, label in enumerate(purchase.gang.labels)
        )
        return _ON_EACH_NODE % shlex.quote(f"{_AS_ONE_TASK}case $SLURM_NODEID in\n{branches}esac")

    def _site(self, purchase: Purchase, partitions: str, resource: str) -> Site:
        table = self._ask_about_site(
            purchase, f"sinfo {self._where} --noheader --all --exact --format='%P %l %G'"
        )
        types, limits = [], []
        for name, limit, gres in re.findall(r"^(\S+) (\S+) (.*)", table, re.MULTILINE):
            if name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*"):
                limits.append(limit)
                typed = re.findall(rf"(?:^|,){re.escape(resource)}:([^:,(]+):(\d+)", gres)
                types += [kind for kind, count in typed if int(count) >= purchase.spec.gpu_count]
        return Site(types, limits)

    def _nodes_other_than(self, included: Sequence[str]) -> list[str]:
        """To be excluded, since --nodelist would ask for all of `included`, not for any."""
        if not included:
            return []
        _, wanted = self._ask(
            f"client scontrol -- show hostnames {shlex.quote(','.join(included))}"
        )
        _, known = self._ask(f"client sinfo {self._where} --noheader --all --Node --format=%N")
        return sorted({line.strip() for line in _lines(known)} - set(wanted.split()))

    def _list(self) -> tuple[str, list[BatchJob]]:
        root, table = self._ask(
            f"client squeue {self._where} --noheader --all --states=all "
            f'--user="$me" --Format={_COLUMNS}'
        )
        rows = [_ROW.fullmatch(line) for line in _lines(table)]
        # Later rows that do not fit are the rest of a job name with a line break in it.
        if rows and not any(rows):
            raise ProviderError(f"{self.name}: cannot read squeue's answer")
        return root, [_job(*(cell.strip() for cell in row.groups())) for row in rows if row]

    def _aftermath(self, job: BatchJob) -> BatchJob:
        _, record = self._ask(
            f"client sacct {self._where} --noheader --parsable2 --allocations --format=State "
            f"--jobs={shlex.quote(job.number)} --name={job.name} 2>/dev/null | tail -n 1"
        )
        if words := record.split():
            return replace(job, detail=record, stop_cause=_CAUSES.get(words[0]))
        log = self._batch_log(job.name)  # many clusters keep no accounts
        cause = next((cause for pattern, cause in _CAUSES_IN_LOG if pattern.search(log)), None)
        return replace(job, detail=log or job.detail, stop_cause=cause)

    def _cancel(self, label: str) -> None:
        self._ask(f'client scancel {self._where} --user="$me" --name={label}')


def _lines(table: str) -> list[str]:
    """With --clusters a heading comes in spite of --noheader."""
    return [line for line in table.split("\n") if line.strip() and not line.startswith("CLUSTER: ")]


def _job(number: str, word: str, restarts: str, name: str, reason: str) -> BatchJob:
    detail = word if reason in ("", "None") else f"{word} ({reason})"
    unlaunched = bool(_LAUNCH_FAILED.search(reason))
    state: State
    if word in _ENDED:
        state = "gone"
    elif unlaunched:
        state = "failed"
    elif word in _REQUEUED or int(restarts):
        # The site requeued it against our wish. Its second start would run nothing.
        state, detail = "stopped", f"requeued, now {detail}"
    else:
        state = "queued" if word in _WAITING else "running"
    cause = StopCause.JOB_FAULT if unlaunched else _CAUSES.get(word)
    return BatchJob(number, name, state, detail, cause)
