"""Grid Engine, on this machine or through a login node."""

import math
import re
import shlex
from dataclasses import replace
from xml.etree import ElementTree

from gpusched.providers.base import ProviderError, Purchase, State, StopCause
from gpusched.providers.cluster import BATCH_LOG, BatchJob, Cluster, Site, time_limit_s
from gpusched.providers.gridengine import GridEnginePool
from gpusched.spec import JobSpec

# qacct's `failed` codes for a job that could not open its log, shell or folder, or passed a limit.
_FAULT_CODES = {"26", "27", "28", "37"}

# Grid Engine counts GPUs but, unless the site sees to it, does not say which are ours. Then the
# job locks $wanted of them on its node, idle ones first. Each lock is held by a child, since sh
# has too few descriptors, and goes with the job's process group.
_CHOOSE_GPUS = r"""
if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    :
elif [ -n "${granted:=${SGE_GPU:-}}" ]; then
    CUDA_VISIBLE_DEVICES=$(printf '%s\n' "$granted" | tr ' ,' '\n\n' |
        sed '/^$/d; /^GPU-.*-/!s/^[^0-9]*//' | paste -sd, -)
    export CUDA_VISIBLE_DEVICES
elif all=$(nvidia-smi --query-gpu=index,uuid --format=csv,noheader 2>/dev/null | tr -d ' ') &&
    [ -n "$all" ]
then
    busy=$(nvidia-smi --query-compute-apps=gpu_uuid --format=csv,noheader)
    idle=$(printf '%s\n' "$all" | grep -vF "${busy:-none}")
    for pause in 0 1 2 4; do
        sleep $pause
        for gpu in $idle $all; do
            lock=/tmp/gpusched-${gpu#*,}
            mkdir -p -m 755 "$lock" && { flock -n 9 && {
                while kill -0 $$ 2>/dev/null; do sleep 1; done &
            }; } 9<"$lock" || continue
            chosen=${chosen:+$chosen,}${gpu%%,*}
            [ $((wanted -= 1)) -gt 0 ] || break 2
        done
    done
    [ "$wanted" -eq 0 ] || { echo "gpusched: too few free GPUs on $(uname -n)"; exit 1; }
    export CUDA_VISIBLE_DEVICES="$chosen" CUDA_DEVICE_ORDER=PCI_BUS_ID
fi
"""


class GridEngine(Cluster[GridEnginePool]):
    submit_command = "qsub"
    unanswered = re.compile(
        r"commlib|unable to (send|contact)|failed receiving gdi|can't unpack gdi|timeout",
        re.IGNORECASE,
    )
    over_quota = re.compile(r"only \d+ jobs are allowed", re.IGNORECASE)

    def _options(self, purchase: Purchase, root: str) -> list[str]:
        spec, job, pool = purchase.spec, purchase.spec.cluster, self._pool
        cores = math.ceil(spec.cpus or 1)
        per_core_mb = math.ceil((spec.memory_gb or 0) * 1024 / cores)
        queue = job.queue or ",".join(pool.queue)
        site = self._site(purchase, queue)
        # CUDA reserves far more address space than memory, so h_vmem would end it at its start.
        memory_resource = pool.memory_resource or ("mem_free" if spec.gpu_count else "h_vmem")
        resources = {
            self._gpu_resource(spec): spec.gpu_count,
            pool.gpu_type_resource: spec.gpu_count and self._gpu_type(spec, site),
            memory_resource: per_core_mb and f"{per_core_mb}M",
            "h_rt": time_limit_s(purchase, site),
            "hostname": self._nodes(spec),
        }
        # Refuse what no queue could ever run. That check knows no measured value, such as mem_free.
        options = ["-w", "n" if resources.get("mem_free") else "e"]
        for name, value in resources.items():
            options += ["-l", f"{name}={value}"] if value else []
        if cores > 1:
            options += ["-pe", pool.parallel_environment, str(cores)]
        if queue:
            options += ["-q", queue]
        if account := job.account or pool.account:
            options += ["-A", account]
        return [
            *options,
            *pool.options,
            *job.options,
            *("-terse", "-N", purchase.label, "-S", "/bin/sh", "-b", "n"),
            *("-cwd", "-j", "y", "-o", BATCH_LOG),
            *("-C", ""),  # no line of the script is an option
            *("-r", "n"),  # a command starts once per order; the next try is a new order
        ]

    def _site(self, purchase: Purchase, queue: str) -> Site:
        within = f"-q {shlex.quote(queue)}" if queue else ""
        text = self._ask_about_site(purchase, f'qstat -F {within} -u "$me"')

        def values(resource: str) -> list[str]:
            return re.findall(rf"^\s+\w\w:{re.escape(resource)}=(\S+)", text, re.MULTILINE)

        return Site(values(self._pool.gpu_type_resource), values("h_rt"))

    def _why_waiting(self, job: BatchJob) -> BatchJob:
        if "h" in job.detail:
            return replace(job, detail=f"{job.detail} (on hold)")
        _, text = self._ask(f"client qalter -w p {shlex.quote(job.number)} 2>&1 || :")  # a dry run
        reasons = re.findall(r"^(?:Job \d+ )?(.*(?:because|cannot run).*)", text, re.MULTILINE)
        return replace(job, detail=f"{job.detail} ({reasons[0]})") if reasons else job

    def _gpu_resource(self, spec: JobSpec) -> str:
        return spec.cluster.gpu_resource or self._pool.gpu_resource

    def _nodes(self, spec: JobSpec) -> str:
        included = "|".join(spec.cluster.include_nodes or self._pool.include_nodes)
        excluded = "|".join(spec.cluster.exclude_nodes or self._pool.exclude_nodes)
        return "&".join(filter(None, [included and f"({included})", excluded and f"!({excluded})"]))

    def _script(self, purchase: Purchase, root: str) -> str:
        choose = ""
        if count := purchase.spec.gpu_count:
            resource = re.sub(r"\W", "_", self._gpu_resource(purchase.spec), flags=re.ASCII)
            choose = f"wanted={count} chosen= granted=${{SGE_HGR_{resource}:-}}{_CHOOSE_GPUS}"
        # The statuses 99 and 100 would be orders to run the job again, or to hold it.
        return f"{choose}(\n{super()._script(purchase, root)}\n) || exit 1\n"

    def _list(self) -> tuple[str, list[BatchJob]]:
        root, text = self._ask('client qstat -xml -u "$me"')
        listing = self._xml(text, "job_info")
        jobs = [
            _job(*(row.findtext(tag, "") for tag in ("JB_job_number", "JB_name", "state")))
            for row in listing.iter("job_list")
        ]
        return root, self._with_error_reasons(jobs)

    def _with_error_reasons(self, jobs: list[BatchJob]) -> list[BatchJob]:
        numbers = ",".join(job.number for job in jobs if job.stop_cause and job.number.isdigit())
        if not numbers:
            return jobs
        _, text = self._ask(f"client qstat -j {numbers} || :")
        reasons = {}
        for record in _records(text):
            if reason := re.search(r"^error reason[^:]*:(?:.*?\]:)? *(.*)", record, re.MULTILINE):
                reasons[_field(record, "job_number:")] = reason[1]
        return [
            replace(job, detail=f"{job.detail}: {reasons[job.number]}")
            if job.number in reasons
            else job
            for job in jobs
        ]

    def _xml(self, text: str, tag: str) -> ElementTree.Element:
        try:
            document = ElementTree.fromstring(text)
        except ElementTree.ParseError as error:
            raise ProviderError(f"{self.name}: cannot read qstat's answer: {error}") from error
        if document.tag != tag:  # such as comunication_error, with exit status 0
            words = " ".join("".join(document.itertext()).split())
            raise ProviderError(f"{self.name}: {words}")
        return document

    def _aftermath(self, job: BatchJob) -> BatchJob:
        _, text = self._ask(f"client qacct -j {job.name} 2>/dev/null || :")
        record = _records(text)[-1]
        failed, status = _field(record, "failed"), _field(record, "exit_status")
        words = f"failed {failed}, exit_status {status}" if failed else job.detail
        log = self._batch_log(job.name)
        return replace(
            job,
            detail=f"{words}: {log}" if log else words,
            stop_cause=StopCause.JOB_FAULT if failed.partition(" ")[0] in _FAULT_CODES else None,
        )

    def _cancel(self, label: str) -> None:
        # qdel also fails on a job that has just ended.
        self._ask(f"client qdel {label} || ! client qstat -j {label} >/dev/null 2>&1")


def _job(number: str, name: str, letters: str) -> BatchJob:
    state: State
    if "E" in letters:
        state = "failed"
    elif "R" in letters:  # rescheduled against our wish: its second start would run nothing
        state = "stopped"
    else:
        state = "queued" if "q" in letters else "running"
    return BatchJob(
        number, name, state, letters, StopCause.JOB_FAULT if state == "failed" else None
    )


def _records(text: str) -> list[str]:
    return re.split(r"^=+$", text, flags=re.MULTILINE)


def _field(record: str, name: str) -> str:
    found = re.search(rf"^{name} +(.*)", record, re.MULTILINE)
    return " ".join(found[1].split()) if found else ""
