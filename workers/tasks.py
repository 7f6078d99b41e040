"""Every task. Messages carry ids only; `job_id` is there for Flower to show."""

import logging
from collections.abc import Callable
from typing import Any

from celery import Task
from celery.worker.request import Request

from gpusched.errors import NotFound, ServiceError
from gpusched.lifecycle import engine
from gpusched.periodic import emergency, notifications, reconcile, retention, sync
from gpusched.scheduler import match, scan
from gpusched.services import submit
from gpusched.store.states import Step
from workers.app import app, runtime

__all__ = ["HIDDEN", "app", "runtime"]

log = logging.getLogger(__name__)

STORE_AGAIN_S = 3
PARENT_TRIES = 5
HIDDEN = "(a job's fields are not shown)"


def task(name: str, work: Callable[..., str | None]) -> None:
    def run(**ids: Any) -> str | None:
        try:
            return work(**ids)
        except ServiceError as error:  # reconcile brings the work back
            log.warning("%s: %s", name, error, extra=ids)
            return f"will try again: {error}"

    app.task(run, name=f"gpusched.{name}", shared=False)


def step_task(step: Step) -> None:
    def run(job_id: str, order_id: str, token: int) -> str:
        emergency.record_notes(runtime)
        return engine.run_step(runtime, step, order_id, token)

    task(step, run)


def scan_market(provider: str | None = None, early: bool = False) -> None:
    if provider is None:
        scan.scan_all(runtime)
    else:
        scan.scan_market(runtime, provider, early=early)


task("scan_market", scan_market)
task("match_jobs", lambda asked_at: match.match_jobs(runtime, asked_at))
for each in Step:
    step_task(each)
task("reconcile", lambda: reconcile.reconcile(runtime))
task("watch_provider", lambda provider: sync.watch_provider(runtime, provider))
task("notify", lambda: notifications.notify(runtime))
task("keep_house", lambda: retention.keep_house(runtime))


class DiscreetRequest(Request):  # type: ignore[misc]
    """Keeps a job's `env` out of the events and replies that Flower shows."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._argsrepr = self._kwargsrepr = HIDDEN

    def info(self, safe: bool = False) -> Any:
        return super().info(safe=True)


def store_job(this: Task, /, *arguments: Any, **fields: Any) -> None:
    """The only message that exists nowhere else, so it is acknowledged last and never dropped."""
    request = this.request
    try:
        submit.submit_message(runtime, request.id, fields, patient=request.retries < PARENT_TRIES)
    except (ServiceError, NotFound) as error:
        log.warning("launch: %s", error, extra={"job_id": request.id})
        raise this.retry(countdown=STORE_AGAIN_S, kwargsrepr=HIDDEN) from None


app.task(
    store_job,
    name="gpusched.launch",
    bind=True,
    shared=False,
    acks_late=True,
    max_retries=None,
    Request=DiscreetRequest,
)
