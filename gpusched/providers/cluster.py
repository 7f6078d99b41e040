"""What Slurm and Grid Engine share. A machine is one batch job, named by its order's label."""

import math
import os
import re
import shlex
import time
from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, TypeVar

from gpusched.placement import gpus
from gpusched.placement.offer import Offer
from gpusched.providers import activation
from gpusched.providers.base import (
    PART,
    CreateResult,
    InvalidRequest,
    Machine,
    OfferQuery,
    OfferUnavailable,
    ProviderError,
    Purchase,
    ScanResult,
    State,
    StopCause,
)
from gpusched.providers.pool_base import (
    CALL_TIMEOUT_S,
    PoolProvider,
    end_order,
    failing_as,
    open_order,
    root_script,
    ssh_target,
)
from gpusched.remote.access import Access
from gpusched.remote.channel import Result
from gpusched.remote.host import batch_script
from gpusched.remote.shell import Shell
from gpusched.spec import JobSpec
from gpusched.spec.pools import ClusterPool
from gpusched.text import one_line

BATCH_LOG = "batch.log"  # what the scheduler itself has to say, in the order's folder
TIME_MARGIN_S = 120  # so that the runner's own limit comes first, and a checkpoint is written
CANCEL_PAUSES_S = (0, 0.1, 0.3, 0.3, 0.3, 0.5, 0.5, 1, 2)
_LABEL = re.compile(r"[a-z][a-z0-9-]{0,39}")

# A batch job inherits its submitter's variables, and some (SQUEUE_STATES, for one) would narrow
# a listing, so client commands see only these.
_KEPT_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LD_LIBRARY_PATH", "KRB5CCNAME"),
    *("MODULEPATH", "MODULESHOME", "SLURM_CONF", "SLURM_CONF_SERVER", "SBATCH_ACCOUNT"),
    *("SGE_ROOT", "SGE_CELL", "SGE_CLUSTER_NAME", "SGE_QMASTER_PORT", "SGE_EXECD_PORT"),
)
_CLEAN = " ".join(["env -i", *(f'${{{name}+"{name}=${name}"}}' for name in _KEPT_VARIABLES)])
# Many sites put their commands on the PATH in the profile, which an SSH command does not read.
_READ_PROFILE = """eval "$(bash -lc 'sh -c "export -p" >&3' 3>&1 >/dev/null 2>&1 </dev/null)" """

PoolT = TypeVar("PoolT", bound=ClusterPool)


@dataclass(frozen=True)
class BatchJob:
    number: str
    name: str
    state: State
    detail: str
    stop_cause: StopCause | None = None


@dataclass(frozen=True)
class Site:
    """What the partitions or queues that a job may use have, as far as the cluster tells."""

    gpu_types: Collection[str]
    time_limits: Collection[str]  # as [days-]hours:minutes:seconds, or a word for none


class Cluster(PoolProvider, Generic[PoolT]):
    """A machine id is `NUMBER:LABEL`. Numbers get reused, so jobs are cancelled by label.

    A job with several nodes is one batch job, that of rank 0. The others' ids add `+LABEL`.
    """

    spans_nodes: ClassVar[bool] = False
    submit_command: ClassVar[str]
    unanswered: ClassVar[re.Pattern[str]]  # a failed submission that may have been accepted
    over_quota: ClassVar[re.Pattern[str]]  # a refusal that passes when other jobs end

    def __init__(self, name: str, pool: PoolT) -> None:
        self.name = name
        self._pool = pool
        self._target = ssh_target(pool.host, pool) if pool.host else None

    @abstractmethod
    def _options(self, purchase: Purchase, root: str) -> list[str]: ...

    @abstractmethod
    def _list(self) -> tuple[str, list[BatchJob]]:
        """The absolute root, and every job of the user."""

    @abstractmethod
    def _aftermath(self, job: BatchJob) -> BatchJob:
        """A job that is no longer listed, with what the cluster remembers of its end."""

    @abstractmethod
    def _cancel(self, label: str) -> None: ...

    def _why_waiting(self, job: BatchJob) -> BatchJob:
        """A queued job with the scheduler's reason, where the listing has none."""
        return job

    def _script(self, purchase: Purchase, root: str) -> str:
        return batch_script(root, purchase.label, purchase.start_within_s)

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        pool = self._pool
        return ScanResult(
            [
                Offer(
                    provider=self.name,
                    id=slot,
                    rental=False,
                    gpu=pool.gpu or pool.gpu_type,
                    gpu_count=None,
                    vram_gb=pool.vram_gb,
                    rent_usd_per_hour=pool.usd_per_hour,
                    claims=(slot,),
                    network=self.name if self.spans_nodes else None,
                )
                for slot in (f"slot-{n + 1}" for n in range(pool.slots))
            ]
        )

    def create(self, purchase: Purchase) -> CreateResult:
        label = purchase.label
        activate = activation.activation(purchase.spec, self._pool)
        with failing_as(OfferUnavailable, self.name):  # nothing is submitted yet
            root = open_order(self._shell(), self._pool.folder, label, activate)
        if purchase.gang and purchase.gang.rank:
            return CreateResult(f"{purchase.gang.first_machine_id}{PART}{label}")
        argv = shlex.join([self.submit_command, *self._options(purchase, root)])
        _, done = self._run(
            f'cd "$root"/{shlex.quote(label)} && client {argv}',
            stdin=f"#!/bin/sh\n{self._script(purchase, root)}",
        )
        if done.code:
            raise self._submission_error(done)
        # Sites add lines of their own; Slurm may add ";CLUSTER".
        numbers = re.findall(r"^(\d+)(?:;\S+)?$", _text(done), re.MULTILINE)
        if not numbers:
            raise ProviderError(f"{self.submit_command} gave no job number: {_words(done)}")
        machine = self._machine(root, BatchJob(numbers[-1], label, "queued", "submitted"))
        return CreateResult(machine.id, machine)

    def _submission_error(self, done: Result) -> ProviderError:
        words = _words(done) or f"{self.submit_command} exited with {done.code}"
        said = done.stderr + _text(done)
        killed = not 0 < done.code < 128
        if killed or self.unanswered.search(said):
            return ProviderError(words)
        return OfferUnavailable(words) if self.over_quota.search(said) else InvalidRequest(words)

    def machines(self) -> list[Machine]:
        root, jobs = self._list()
        return [self._machine(root, job) for job in jobs if _is_live(job)]

    def machine(self, machine_id: str) -> Machine:
        if PART in machine_id:  # the activation file in rank 0's folder serves all nodes
            return replace(self.machine(machine_id.partition(PART)[0]), id=machine_id)
        root, job = self._find(machine_id)
        if job is None:
            number, _, label = machine_id.partition(":")
            job = BatchJob(number, label, "gone", "left the queue")
            if _LABEL.fullmatch(label):
                try:
                    job = self._aftermath(job)
                except ProviderError as error:
                    job = replace(job, detail=f"{job.detail}; no record of why: {error}")
        elif job.state == "queued":
            job = self._why_waiting(job)
        return self._machine(root, job)

    def terminate(self, machine_id: str) -> bool:
        label = machine_id.partition(":")[2].rpartition(PART)[2]
        if not _LABEL.fullmatch(label):
            raise InvalidRequest(f"{machine_id!r} is not a job that gpusched submitted")
        root, job = self._find(machine_id)  # None for a node, whose end rank 0 proves
        try:
            # The runner goes first: it finds processes that the scheduler has lost sight of.
            end_order(self._access(root, label), label, clean=self._pool.clean_up)
        finally:
            gone = not _is_live(job) or self._see_off(machine_id, label)
        return gone

    def _see_off(self, machine_id: str, label: str) -> bool:
        for attempt, pause_s in enumerate(CANCEL_PAUSES_S):
            time.sleep(pause_s)
            if not _is_live(self._find(machine_id)[1]):
                return True
            if attempt == 0:
                self._cancel(label)
        return False

    def _find(self, machine_id: str) -> tuple[str, BatchJob | None]:
        root, jobs = self._list()
        return root, next((job for job in jobs if _machine_id(job) == machine_id), None)

    def _machine(self, root: str, job: BatchJob) -> Machine:
        return Machine(
            id=_machine_id(job),
            state=job.state,
            billing="full" if job.state == "running" else "none",
            label=job.name,
            access=self._access(root, job.name) if _LABEL.fullmatch(job.name) else None,
            detail=one_line(job.detail),
            stop_cause=job.stop_cause,
        )

    def _access(self, root: str, label: str) -> Access:
        prelude = activation.prelude(root, label)
        return Access(ssh=self._target, root=root, scheduled=True, prelude=prelude)

    def _shell(self) -> Shell:
        return Shell(self._target, None, f"pool-{self.name}", None)

    def _run(self, script: str, stdin: str = "") -> tuple[str, Result]:
        """`script` may use $root, $me, and `client` before a command of the cluster's."""
        preamble = f"""{root_script(self._pool.folder)}
            command -v {self.submit_command} >/dev/null || {_READ_PROFILE}
            client() {{ {_CLEAN} "$@"; }}
            me=$(id -un)
            printf '%s\\n' "$root"
        """
        with failing_as(ProviderError, self.name):
            done = self._shell().run(
                preamble + script, timeout_s=CALL_TIMEOUT_S, stdin=os.fsencode(stdin)
            )
        root, _, output = done.stdout.partition(b"\n")
        return os.fsdecode(root), replace(done, stdout=output)

    def _ask(self, script: str) -> tuple[str, str]:
        """The absolute root and the script's output, or ProviderError."""
        root, done = self._run(script)
        if done.code:
            raise ProviderError(f"{self.name}: {_words(done) or f'exit status {done.code}'}")
        return root, _text(done)

    def _batch_log(self, label: str) -> str:
        return self._ask(f'tail -n 3 "$root"/{label}/{BATCH_LOG} 2>/dev/null || :')[1].strip()

    def _ask_about_site(self, purchase: Purchase, command: str) -> str:
        """Nothing where the job needs no answer or the site gives none; it is then sent as is."""
        if purchase.spec.gpu or purchase.end_within_s is not None:
            with suppress(ProviderError):
                return self._ask(f"client {command}")[1]
        return ""

    def _gpu_type(self, spec: JobSpec, site: Site) -> str | None:
        """The job's first choice that the site has, in its spelling. A pool's own GPU wins."""
        pool = self._pool
        if pool.gpu_type or pool.gpu or not spec.gpu:
            return pool.gpu_type
        for wanted in spec.gpu:
            if alike := sorted(name for name in site.gpu_types if gpus.matches(wanted, name)):
                return next((name for name in alike if name.lower() == wanted.lower()), alike[0])
        return spec.gpu[0]


def time_limit_s(purchase: Purchase, site: Site) -> int | None:
    """With a margin, but for the part of it that would shut the job out of a partition."""
    if purchase.end_within_s is None:
        return None
    needed_s = math.ceil(purchase.end_within_s)
    limits = [_seconds(text) for text in site.time_limits if re.fullmatch(r"\d+([-:]\d+)+", text)]
    return min([needed_s + TIME_MARGIN_S, *(each for each in limits if each >= needed_s)])


def _seconds(text: str) -> int:
    parts = reversed(re.split("[-:]", text))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def _machine_id(job: BatchJob) -> str:
    return f"{job.number}:{job.name}"


def _is_live(job: BatchJob | None) -> bool:
    return job is not None and job.state != "gone"


def _text(done: Result) -> str:
    return done.stdout.decode(errors="replace")


def _words(done: Result) -> str:
    return one_line(f"{done.stderr} {_text(done)}")
