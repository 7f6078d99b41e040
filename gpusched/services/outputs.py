"""Fetching outputs and checkpoints from the artifact store."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpusched.artifacts import fetching
from gpusched.artifacts.fetching import MOST_NOTES
from gpusched.artifacts.store import Artifacts
from gpusched.artifacts.trees import Contents, total_bytes
from gpusched.errors import InputError, Unreadable
from gpusched.files import PARTIAL
from gpusched.lifecycle import standings
from gpusched.lifecycle.allocations import checkpoints, runs
from gpusched.lifecycle.context import ACCESS, open_host
from gpusched.lifecycle.traffic import book_traffic
from gpusched.remote.channel import Traffic
from gpusched.remote.errors import RemoteError
from gpusched.remote.run import Run
from gpusched.results import Fetched, FetchPlan
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import ids
from gpusched.services.views import moment
from gpusched.spec import JobSpec
from gpusched.spec.sweep import as_folder
from gpusched.store import curves, jobs, orders
from gpusched.store.models import Job
from gpusched.text import native


def plan(
    runtime: Runtime, id: str, *, checkpoint: bool = False, under_one_folder: bool = True
) -> FetchPlan:
    """A sweep with a goal gets a link to its best run, and by default a folder of its own."""
    target, folder = ids.find(runtime, id), "."
    with runtime.db.read() as session:
        members = jobs.members(session, [target])
        groups, values = jobs.groups(session, [target]), curves.last_values(session, [target])
    first = members[0]
    if groups and under_one_folder and "goal" in first.spec and "stage" not in first.origin:
        folder = as_folder((first.spec.get("name") or "")[:80]) or f"sweep-{target[:6]}"
    if len(members) == 1 and first.pruned:
        raise InputError(f"{target}'s files were deleted when GPUSCHED_RETENTION ran out")
    if not checkpoint and all(job.status == "pending" for job in members):
        raise InputError(f"{target} is not running, so it has no outputs yet; see `gpusched wait`")
    return {
        "folder": folder,
        "is_group": len(members) > 1,
        "jobs": [
            {
                "id": job.id,
                "folder": job.origin.get("subfolder") or ".",
                "is_unfinished": not (checkpoint or job.outputs) and job.status == "running",
            }
            for job in members
            if (job.checkpoint if checkpoint else job.attempts or job.status == "running")
        ],
        "best": _best_runs(members, values) if groups else [],
        "notes": [_which_save(job) for job in members[:MOST_NOTES]] if checkpoint else [],
    }


def _best_runs(members: Sequence[Job], values: standings.Values) -> list[str]:
    sweeps = defaultdict(list)
    for job in members:
        if "params" in job.origin:
            sweeps[job.origin.get("stage")].append(job)
    found = (standings.best_first(sweep, values)[0] for sweep in sweeps.values())
    return [best.origin["subfolder"] for best in found if best]


def fetch(
    runtime: Runtime,
    id: str,
    to: str | os.PathLike[str],
    *,
    checkpoint: bool = False,
    under_one_folder: bool = True,
) -> Fetched:
    """Into a folder on this computer."""

    def write(job_id: str, folder: Path) -> list[Path]:
        job = _job(runtime, job_id)
        if pointer := job.checkpoint if checkpoint else job.outputs:
            return runtime.artifacts.download(pointer, folder)
        if checkpoint or job.status == "pending":
            return []
        if (copied := _copy_from_where_it_ran(runtime, job, folder)) or job.status != "running":
            return copied
        folder.mkdir(parents=True, exist_ok=True)
        with _pulled_so_far(runtime, job, folder) as (store, pointer):
            return store.download(pointer, folder) if pointer else []

    found = plan(runtime, id, checkpoint=checkpoint, under_one_folder=under_one_folder)
    return fetching.fetch(found, to, write)


@contextmanager
def opened(runtime: Runtime, id: str, *, checkpoint: bool) -> Iterator[tuple[int, Contents]]:
    """The size and the contents of one job's outputs or checkpoint, for another computer."""
    job, store = _job(runtime, ids.find_job(runtime, id)), runtime.artifacts
    with ExitStack() as stack:
        pointer = job.checkpoint if checkpoint else job.outputs
        if not (pointer or checkpoint) and job.status == "running":
            store, pointer = stack.enter_context(_pulled_so_far(runtime, job, None))
        elif (
            not (pointer or checkpoint) and job.status != "pending" and _left_in_place(runtime, job)
        ):
            raise Unreadable(f"{job.id} left its outputs in its own folder on {job.origin['host']}")
        entries = store.read_manifest(pointer) if pointer else []
        yield total_bytes(entries), store.read_tree(entries)


def _left_in_place(runtime: Runtime, job: Job) -> bool:
    if job.pruned or not (job.spec.get("outputs") and job.origin.get("host")):
        return False
    with runtime.db.read() as session:
        hosts = [order.instance.worker_host for order in orders.of_jobs(session, [job.id])]
    return job.status == "completed" or hosts[-1:] == [job.origin["host"]]


def _job(runtime: Runtime, job_id: str) -> Job:
    with runtime.db.read() as session:
        return jobs.get(session, job_id)


@contextmanager
def _pulled_so_far(
    runtime: Runtime, job: Job, folder: Path | None
) -> Iterator[tuple[Artifacts, str | None]]:
    """Straight from a running job's machine, into a temporary store in `folder`."""
    outputs = runs.outputs_of(JobSpec.model_validate(job.spec))
    with runtime.db.read() as session:
        order = orders.of_jobs(session, [job.id])[-1]
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as temporary:
        store, pointer = Artifacts(temporary, runtime.artifacts.max_bytes), None
        traffic = Traffic(tracker=runtime.artifacts.tracker)
        try:
            if outputs and order.allocation.started_at is not None:
                if order.instance.worker_host not in (None, runtime.host):
                    raise RemoteError(f"only {order.instance.worker_host} can reach its machine")
                host, run = (
                    open_host(runtime, order, traffic=traffic),
                    Run(command="", outputs=outputs),
                )
                pointer = host.pull_outputs_so_far(store, job.id, run).pointer
        except RemoteError as error:
            raise Unreadable(f"{job.id}'s outputs cannot be read now: {error}") from None
        finally:
            book_traffic(runtime, order.id, traffic)
        yield store, pointer


def _which_save(job: Job) -> str:
    if job.checkpoint is None:
        return f"no checkpoint of {job.id} is stored"
    note = f"this is the last checkpoint that was stored while {job.id} ran"
    if save := checkpoints.last_save(job):
        note += f": {save.name}, saved at {moment(save.saved_at)}"
    if job.status == "completed":
        note += (
            ". It may not be the final save. To get that one, list the checkpoint folder in outputs"
        )
    return note


def _copy_from_where_it_ran(runtime: Runtime, job: Job, destination: Path) -> list[Path]:
    """A job that ran in place left its outputs in the caller's folder."""
    origin = SubmitContext.model_validate(job.origin)
    with runtime.db.read() as session:
        instance = orders.of_jobs(session, [job.id])[-1].instance
    ran_here = instance.worker_host == runtime.host
    if job.status == "running":  # on an SSH pool of its own, it is not in that folder
        ran_here &= bool(instance.access) and ACCESS.validate_python(instance.access).is_local
    if not ran_here or origin.host != runtime.host or not origin.folder or origin.subfolder:
        return []
    copied = []
    for rule in runs.outputs_of(JobSpec.model_validate(job.spec)):
        source = Path(native(origin.folder), native(rule.src))
        copy = destination / native(rule.dst or rule.src)
        if source.exists() and source.resolve() != copy.resolve():
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                ignore = shutil.ignore_patterns(*rule.exclude)
                shutil.copytree(source, copy, ignore=ignore, dirs_exist_ok=True)
            else:
                shutil.copy2(source, copy)
        copied += [path for path in (copy, *copy.rglob("*")) if path.is_file()]
    return copied
