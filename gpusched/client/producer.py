"""`launch`, the task that producers call, and its result."""

import os
import time
from functools import cache
from typing import Any

from celery import Celery, Task, states
from celery.backends.base import DisabledBackend
from celery.exceptions import TimeoutError as CeleryTimeout
from celery.result import AsyncResult

from gpusched.client.backend import Backend
from gpusched.client.login import connect
from gpusched.errors import InputError, JobFailed
from gpusched.results import Details
from gpusched.text import job_id_for
from gpusched.wording import overall_status

_STATES = {
    "pending": states.PENDING,
    "running": states.STARTED,
    "completed": states.SUCCESS,
    "failed": states.FAILURE,
    "cancelled": states.REVOKED,
}
_POLL_S = 0.25
_CANVAS = ("link", "link_error", "chord", "chain")
_TIMING = ("countdown", "eta", "expires")
_AS_FIELDS = {"priority": "priority", "time_limit": "max_runtime", "soft_time_limit": "max_runtime"}


def _refusal(feature: str) -> InputError:
    return InputError(
        f"{feature}: would fire when the job is queued, not when it ends; "
        "give the later job after=[this job's id]"
    )


class _NoChords(DisabledBackend):  # type: ignore[misc]
    def ensure_chords_allowed(self) -> None:
        raise _refusal("chord")


# Never configured or connected: a job goes to the database or the server, and no further.
_app = Celery("gpusched.producer", set_as_current=False, fixups=[], backend=f"{__name__}:_NoChords")


def _backend() -> Backend:
    """One for each process, since a forked producer must not share its parent's connections."""
    return _backend_of(os.getpid())


@cache
def _backend_of(_pid: int) -> Backend:
    return connect()


class WaitTimeout(CeleryTimeout, TimeoutError):  # type: ignore[misc]
    pass


class JobResult(AsyncResult):  # type: ignore[misc]
    """Reads the jobs table, so one made from an id alone works in any process."""

    def __init__(self, id: str, *arguments: Any, **options: Any) -> None:
        super().__init__(id, app=_app)

    def __reduce__(self) -> tuple[Any, ...]:
        return JobResult, (self.id,)

    def _is_stored(self) -> bool:
        """False until a worker stores a job from send_task. The id is not taken as a prefix."""
        return _backend().task(job_id_for(self.id))["was_stored"]

    def _job_id(self) -> str:
        job_id = job_id_for(self.id)
        if not any(_backend().task(job_id)["counts"].values()):
            raise InputError(f"{job_id} {'was removed' if self._is_stored() else 'is not stored'}")
        return job_id

    @property
    def state(self) -> str:
        task = _backend().task(job_id_for(self.id))
        return str(_STATES[overall_status(task["counts"]) if task["was_stored"] else "pending"])

    status = state

    @property
    def result(self) -> Details | JobFailed | None:
        return self.get(propagate=False) if self.ready() else None

    info = result

    def ready(self) -> bool:
        return self.state in states.READY_STATES

    def get(
        self, timeout: float | None = None, propagate: bool = True, **options: Any
    ) -> Details | JobFailed:
        """What `show` gives, once the job has completed."""
        while not self._is_stored():
            if timeout is not None and (timeout := timeout - _POLL_S) < 0:
                raise WaitTimeout(f"{self.id} is not stored yet; is a worker up?")
            time.sleep(_POLL_S)
        try:
            (job,) = _backend().wait([self._job_id()], timeout)
        except TimeoutError as error:
            raise WaitTimeout(str(error)) from None
        if job["status"] == "completed":
            return job
        if propagate:
            raise JobFailed(job)
        return JobFailed(job)

    wait = get

    def revoke(self, *arguments: Any, **options: Any) -> None:
        _backend().cancel(self._job_id())

    def forget(self) -> None:
        """Does nothing, since no result is stored apart from the job. See `Client.remove`."""


class Launch(Task):  # type: ignore[misc]
    name = "gpusched.launch"

    def run(self, *arguments: Any, **fields: Any) -> JobResult:
        return self.apply_async(arguments, fields)

    def apply_async(
        self, args: Any = None, kwargs: Any = None, task_id: str | None = None, **options: Any
    ) -> JobResult:
        """Check and store the job before returning."""
        if used := [name for name in _CANVAS if options.get(name)]:
            raise _refusal(used[0])
        if used := [name for name in _TIMING if options.get(name)]:
            raise InputError(f"{used[0]}: a job is queued at once; use max_price or deadline")
        if used := [name for name in _AS_FIELDS if options.get(name)]:
            raise InputError(
                f"{used[0]}: has no effect on a job; use its field {_AS_FIELDS[used[0]]}"
            )
        if args:
            raise InputError('launch takes only keywords, such as command="python train.py"')
        job_id = task_id and job_id_for(task_id)
        return JobResult(_backend().add(None, kwargs or {}, task_id=job_id or None)["id"])

    def AsyncResult(self, task_id: str, **options: Any) -> JobResult:
        return JobResult(task_id)


launch: Launch = _app.register_task(Launch())
