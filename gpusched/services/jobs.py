"""Listing, showing, awaiting, cancelling and removing jobs and groups."""

import time
from collections.abc import Callable, Sequence

from gpusched.errors import InputError, ServiceError
from gpusched.lifecycle import control
from gpusched.periodic import emergency
from gpusched.results import Cancelled, Counts, Details, Removed, Status, Summary
from gpusched.runtime import Runtime
from gpusched.services import views
from gpusched.services.ids import find, resolve
from gpusched.store import jobs
from gpusched.wording import counts_in_words

STATUSES = ("pending", "running", *jobs.ENDED)


def has_ended(job: Summary) -> bool:
    return job["status"] in jobs.ENDED


def status(
    runtime: Runtime,
    ids: Sequence[str],
    statuses: Sequence[str] = (),
    limit: int | None = 1000,
    offset: int = 0,
) -> Status:
    if unknown := [each for each in statuses if each not in STATUSES]:
        raise InputError(f"status: choose from {', '.join(STATUSES)}, not {unknown[0]!r}")
    with runtime.db.read() as session:
        targets = [resolve(session, each) for each in ids] or None
        found = jobs.newest(session, targets, statuses, limit, offset)
        return {
            "jobs": views.summaries(runtime, session, found[::-1]),
            "counts": jobs.counts(session, targets),
            "notes": views.notes(runtime, session),
        }


def show(runtime: Runtime, id: str) -> Details:
    with runtime.db.read() as session:
        return views.show(runtime, session, resolve(session, id))


def counts(runtime: Runtime, full_ids: Sequence[str] | None) -> Counts:
    with runtime.db.read() as session:
        return jobs.counts(session, full_ids)


def wait(
    runtime: Runtime,
    ids: Sequence[str],
    timeout: float | None = None,
    on_progress: Callable[[Counts], None] | None = None,
) -> list[Details]:
    """Block until all have ended. Raises TimeoutError after `timeout` seconds."""
    targets, began = [find(runtime, each) for each in ids], time.monotonic()
    while True:
        try:
            found = counts(runtime, targets)
            if on_progress:
                on_progress(found)
            if not found["pending"] and not found["running"]:
                return [show(runtime, target) for target in targets]
            state = counts_in_words(found)
        except ServiceError as error:  # the jobs outlast a restart of the database
            state = str(error)
        waited_s = time.monotonic() - began
        if timeout is not None and waited_s >= timeout:
            raise TimeoutError(f"not ended after {timeout:g} s: {state}")
        time.sleep(min(0.1 + waited_s / 200, 0.5))


def cancel(runtime: Runtime, id: str, *, force: bool = False) -> Cancelled:
    return {"cancelled": emergency.cancel(runtime, find(runtime, id), force=force)}


def remove(runtime: Runtime, id: str) -> Removed:
    return {"removed": control.remove(runtime, find(runtime, id))}
