"""Logs and outputs, from the artifact store to the user."""

import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpusched.artifacts.store import LogCursor
from gpusched.errors import InputError
from gpusched.lifecycle.allocations import checkpoints
from gpusched.lifecycle.engine import MONITOR
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services.views import View, moment
from gpusched.spec import JobSpec
from gpusched.store import jobs, orders
from gpusched.store.models import Job
from gpusched.text import PrintableStream, native, one_line

FOLLOW_S = 60
MOST_NOTES = 20


class LogReader:
    """Reads a job's log in pieces, each time from where the last read ended."""

    def __init__(self, runtime: Runtime, job_id: str) -> None:
        self._runtime, self._job_id = runtime, job_id
        self._cursor: LogCursor | None = None
        self._text = PrintableStream()

    def read(self) -> Iterator[str]:
        for cursor, data in self._runtime.artifacts.read_log(self._job_id, self._cursor):
            self._cursor = cursor
            yield self._text.feed(data)

    def hurry(self) -> None:
        """Ask for frequent looks at the machine, since someone is watching."""
        runtime, now = self._runtime, self._runtime.now()
        with runtime.db.read() as session:
            live = orders.of_jobs(session, [self._job_id], only_live=True)
        for order in live:
            if order.step == MONITOR and order.followed_until < now + FOLLOW_S / 2:
                with runtime.db.write() as session:
                    hints = orders.wake(session, [order.id], now, followed_until=now + FOLLOW_S)
                runtime.send_steps(hints)

    def follow(self, has_ended: Callable[[], bool]) -> Iterator[str]:
        while not has_ended():
            self.hurry()
            yield from self.read()
            time.sleep(0.3)
        yield from self.read()


def fetch(runtime: Runtime, target: str, destination: Path, *, checkpoint: bool) -> View:
    with runtime.db.read() as session:
        members = jobs.members(session, [target])
    if len(members) == 1 and members[0].pruned:
        raise InputError(f"{target}'s files are deleted, being past GPUSCHED_RETENTION")
    if not checkpoint and not any(job.status in jobs.ENDED for job in members):
        raise InputError(f"{target} has not ended, so it has no outputs yet; `gpusched wait` it")
    fetched = []
    try:
        for job in members:
            folder = destination / job.origin.get("subfolder", "")
            if pointer := job.checkpoint if checkpoint else job.outputs:
                fetched += runtime.artifacts.download(pointer, folder)
            elif not checkpoint and job.status in jobs.ENDED and job.attempts:
                fetched += _copy_from_where_it_ran(runtime, job, folder)
    except shutil.Error as error:  # lists what `copytree` could not copy
        raise InputError(f"cannot copy all the outputs: {one_line(str(error))}") from None
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
    notes = [_which_save(job) for job in members[:MOST_NOTES]] if checkpoint else []
    return {"folder": str(destination), "files": list(map(str, fetched)), "notes": notes}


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
        ran_here = orders.of_jobs(session, [job.id])[-1].worker_host == runtime.host
    if not ran_here or origin.host != runtime.host or not origin.folder or origin.subfolder:
        return []
    copied = []
    for rule in JobSpec.model_validate(job.spec).outputs:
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
