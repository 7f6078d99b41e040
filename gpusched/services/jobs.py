"""Listing, showing, awaiting, cancelling and removing jobs and groups."""

from collections.abc import Callable, Sequence

from gpusched.errors import InputError
from gpusched.lifecycle import control
from gpusched.periodic import emergency
from gpusched.results import Cancelled, Counts, Details, Removed, Status, Summary, Target
from gpusched.runtime import Runtime
from gpusched.services import views
from gpusched.services.ids import find, resolve
from gpusched.store import jobs
from gpusched.waiting import await_end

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
        targets = [resolve(session, each, runtime.actor) for each in ids] or None
        found = jobs.newest(session, targets, statuses, limit, offset, owner=runtime.actor.scope)
        view: Status = {
            "jobs": views.summaries(runtime, session, found[::-1]),
            "counts": {},
            "notes": views.notes(runtime, session),
        }
        if runtime.actor.scope and not targets:
            view["counts"], view["own_counts"] = jobs.counts_with_own(session, runtime.actor.scope)
        else:
            view["counts"] = jobs.counts(session, targets)
        return view


def target(runtime: Runtime, id: str) -> Target:
    with runtime.db.read() as session:
        found = resolve(session, id, runtime.actor)
        is_group = bool(jobs.groups(session, [found]))
        return {"id": found, "is_group": is_group, "counts": jobs.counts(session, [found])}


def show(runtime: Runtime, id: str) -> Details:
    with runtime.db.read() as session:
        return views.show(runtime, session, resolve(session, id, runtime.actor))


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
    targets = [find(runtime, each) for each in ids]
    return await_end(
        lambda: counts(runtime, targets),
        lambda: [show(runtime, each) for each in targets],
        timeout,
        on_progress,
    )


def cancel(runtime: Runtime, id: str, *, force: bool = False) -> Cancelled:
    return {"cancelled": emergency.cancel(runtime, find(runtime, id), force=force)}


def remove(runtime: Runtime, id: str) -> Removed:
    return {"removed": control.remove(runtime, find(runtime, id))}
