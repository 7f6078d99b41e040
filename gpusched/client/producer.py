"""`launch`, the task that producers call, and its result."""

from dataclasses import replace
from functools import cache
from typing import Any

from celery import Celery, Task, states
from celery.backends.base import DisabledBackend
from celery.exceptions import TimeoutError as CeleryTimeout
from celery.result import AsyncResult

from gpusched.client import Client, views
from gpusched.client.views import View
from gpusched.errors import InputError, JobFailed
from gpusched.lifecycle.submit import job_id_for

_STATES = {
    "pending": states.PENDING,
    "running": states.STARTED,
    "completed": states.SUCCESS,
    "failed": states.FAILURE,
    "cancelled": states.REVOKED,
}
_CANVAS = ("link", "link_error", "chord", "chain")
_TIMING = ("countdown", "eta", "expires")


def _refusal(feature: str) -> InputError:
    return InputError(
        f"{feature}: would fire when the job is queued, not when it ends; "
        "give the later job after=[this job's id]"
    )


class _NoChords(DisabledBackend):  # type: ignore[misc]
    def ensure_chords_allowed(self) -> None:
        raise _refusal("chord")


# Never configured or connected: a job goes to the database, which then tells the broker.
_app = Celery("gpusched.producer", set_as_current=False, fixups=[], backend=f"{__name__}:_NoChords")


@cache
def _client() -> Client:
    return Client()


class WaitTimeout(CeleryTimeout, TimeoutError):  # type: ignore[misc]
    pass


class JobResult(AsyncResult):  # type: ignore[misc]
    """Reads the jobs table, so one made from an id alone works in any process."""

    def __init__(self, id: str, *arguments: Any, **options: Any) -> None:
        super().__init__(id, app=_app)

    def __reduce__(self) -> tuple[Any, ...]:
        return JobResult, (self.id,)

    @property
    def state(self) -> str:
        client = _client()
        try:
            counts = client._counts([client._resolve(job_id_for(self.id))])
        except InputError:
            return str(states.PENDING)  # sent by send_task, and not stored yet
        return str(_STATES[views.overall_status(counts)])

    status = state

    @property
    def result(self) -> View | JobFailed | None:
        return self.get(propagate=False) if self.ready() else None

    info = result

    def ready(self) -> bool:
        return self.state in states.READY_STATES

    def get(
        self, timeout: float | None = None, propagate: bool = True, **options: Any
    ) -> View | JobFailed:
        """What `show` gives, once the job has completed."""
        try:
            (job,) = _client().wait(job_id_for(self.id), timeout=timeout)
        except TimeoutError as error:
            raise WaitTimeout(str(error)) from None
        if job["status"] == "completed":
            return job
        if propagate:
            raise JobFailed(job)
        return JobFailed(job)

    wait = get

    def revoke(self, *arguments: Any, **options: Any) -> None:
        _client().cancel(job_id_for(self.id))

    def forget(self) -> None:
        """Nothing is held for a result; `Client.remove` deletes a job."""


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
        if args:
            raise InputError('launch takes only keywords, such as command="python train.py"')
        client = _client()
        submission = client._submission(None, kwargs or {})
        if task_id:
            submission = replace(submission, id=job_id_for(task_id))
        return JobResult(client._submit(submission)["id"])

    def AsyncResult(self, task_id: str, **options: Any) -> JobResult:
        return JobResult(task_id)


launch: Launch = _app.register_task(Launch())
