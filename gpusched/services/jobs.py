"""Listing, showing, awaiting, cancelling, retrying and removing jobs and groups."""

import time
from collections.abc import Callable, Mapping, Sequence

from gpusched.errors import InputError, ServiceError
from gpusched.lifecycle import control
from gpusched.lifecycle.context import open_host
from gpusched.periodic import emergency
from gpusched.results import Cancelled, Counts, Details, Removed, Retried, Status, Summary
from gpusched.runtime import Runtime
from gpusched.services import views
from gpusched.services.caller import Caller
from gpusched.services.ids import find, find_job, resolve
from gpusched.spec import parse_job
from gpusched.store import jobs, orders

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
            state = views.counts_in_words(found)
        except ServiceError as error:  # the jobs outlast a restart of the database
            state = str(error)
        waited_s = time.monotonic() - began
        if timeout is not None and waited_s >= timeout:
            raise TimeoutError(f"not ended after {timeout:g} s: {state}")
        time.sleep(min(0.1 + waited_s / 200, 0.5))


def cancel(runtime: Runtime, id: str, *, force: bool = False) -> Cancelled:
    return {"cancelled": emergency.cancel(runtime, find(runtime, id), force=force)}


def retry(caller: Caller, id: str, limits: Mapping[str, object], group_max_cost: object) -> Retried:
    """`limits` are job fields. One that is None keeps its value."""
    spec = parse_job({"command": ":", "group_max_cost": group_max_cost, **limits})
    changes = spec.model_dump(mode="json", include=set(limits), exclude_none=True)
    caller.warn_if_workers_differ()
    runtime = caller.runtime
    return {"retried": control.retry(runtime, find(runtime, id), changes, spec.group_max_cost)}


def remove(runtime: Runtime, id: str) -> Removed:
    return {"removed": control.remove(runtime, find(runtime, id))}


def ssh_command(runtime: Runtime, id: str) -> list[str]:
    job_id = find_job(runtime, id)
    with runtime.db.read() as session:
        live = orders.of_jobs(session, [job_id], only_live=True)
    instance = live[0].instance if live else None
    if not instance or not instance.access or (instance.rental and not instance.host_key):
        raise InputError(f"{job_id} has no machine that is up; see `gpusched show {job_id}`")
    return open_host(runtime, live[0]).interactive_argv()
