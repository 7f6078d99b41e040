"""Fetching outputs and checkpoints from the artifact store."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from gpusched.artifacts.store import Artifacts
from gpusched.errors import InputError
from gpusched.files import PARTIAL
from gpusched.lifecycle import engine, standings
from gpusched.lifecycle.allocations import checkpoints, runs
from gpusched.lifecycle.context import open_host
from gpusched.remote.channel import Traffic
from gpusched.remote.errors import RemoteError
from gpusched.remote.run import Run
from gpusched.results import Fetched
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import ids
from gpusched.services.views import moment
from gpusched.spec import JobSpec
from gpusched.spec.sweep import as_folder
from gpusched.store import curves, jobs, orders
from gpusched.store.models import Job
from gpusched.text import native, one_line

MOST_NOTES = 20
BEST = "best"


def fetch(
    runtime: Runtime,
    id: str,
    to: str | os.PathLike[str],
    *,
    checkpoint: bool = False,
    under_one_folder: bool = True,
) -> Fetched:
    """A sweep with a goal gets a link to its best run, and by default a folder of its own."""
    target, destination = ids.find(runtime, id), Path(to).absolute()
    with runtime.db.read() as session:
        members = jobs.members(session, [target])
        groups, values = jobs.groups(session, [target]), curves.last_values(session, [target])
    if (
        groups
        and under_one_folder
        and "goal" in members[0].spec
        and "stage" not in members[0].origin
    ):
        name = members[0].spec.get("name")
        destination /= as_folder((name or "")[:80]) or f"sweep-{target[:6]}"
    if len(members) == 1 and members[0].pruned:
        raise InputError(f"{target}'s files were deleted when GPUSCHED_RETENTION ran out")
    if not checkpoint and all(job.status == "pending" for job in members):
        raise InputError(f"{target} is not running, so it has no outputs yet; see `gpusched wait`")
    fetched: list[Path] = []
    notes = [_which_save(job) for job in members[:MOST_NOTES]] if checkpoint else []
    try:
        for job in members:
            folder = destination / job.origin.get("subfolder", "")
            if pointer := job.checkpoint if checkpoint else job.outputs:
                fetched += runtime.artifacts.download(pointer, folder)
            elif not checkpoint and job.status in jobs.ENDED and job.attempts:
                fetched += _copy_from_where_it_ran(runtime, job, folder)
            elif not checkpoint and job.status == "running":
                try:
                    fetched += _fetch_so_far(runtime, job, folder)
                    notes.append(f"{job.id} is still running, so its files may be unfinished")
                except RemoteError as error:
                    notes.append(f"{job.id}'s outputs cannot be read now: {error}")
                    if len(members) == 1:
                        raise InputError(f"{notes[0]}; see `gpusched wait`") from None
        if groups:
            notes += _link_best_runs(destination, members, values)
    except shutil.Error as error:  # lists what `copytree` could not copy
        raise InputError(f"cannot copy all the outputs: {one_line(str(error))}") from None
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
    return {
        "folder": str(destination),
        "files": list(map(str, fetched)),
        "notes": notes[:MOST_NOTES],
    }


def _link_best_runs(
    destination: Path, members: Sequence[Job], values: standings.Values
) -> list[str]:
    """Beside the folders of each sweep that has a goal. Returns notes."""
    sweeps, notes = defaultdict(list), []
    for job in members:
        if "params" in job.origin:
            sweeps[job.origin.get("stage")].append(job)
    for sweep in sweeps.values():
        best, _ = standings.best_first(sweep, values)
        if best is None or not (folder := destination / best.origin["subfolder"]).is_dir():
            continue
        link = folder.with_name(BEST)
        if link.exists() and not link.is_symlink():
            notes.append(f"the best run is {folder}; {link} is not a link, so it was left alone")
            continue
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name)
    return notes


def _fetch_so_far(runtime: Runtime, job: Job, destination: Path) -> list[Path]:
    """Straight from a running job's machine, by way of a temporary store."""
    outputs = runs.outputs_of(JobSpec.model_validate(job.spec))
    with runtime.db.read() as session:
        order = orders.of_jobs(session, [job.id])[-1]
    if not outputs or order.allocation.started_at is None:
        return []
    if order.instance.worker_host not in (None, runtime.host):
        raise RemoteError(f"only {order.instance.worker_host} can reach its machine")
    traffic = Traffic(tracker=runtime.artifacts.tracker)
    host, run = open_host(runtime, order, traffic=traffic), Run(command="", outputs=outputs)
    if host.access.is_local and (copied := _copy_from_where_it_ran(runtime, job, destination)):
        return copied
    destination.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=destination) as folder:
            store = Artifacts(folder, runtime.artifacts.max_bytes)
            pointer = host.pull_outputs_so_far(store, job.id, run).pointer
            return store.download(pointer, destination) if pointer else []
    finally:
        engine.book_traffic(runtime, order.id, traffic)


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
        ran_here = orders.of_jobs(session, [job.id])[-1].instance.worker_host == runtime.host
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
