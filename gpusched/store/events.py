"""The history of jobs and alerts, which is also the outbox for notifications."""

from collections.abc import Iterable, Sequence

from sqlalchemy import delete, func, insert, select, update
from sqlalchemy.orm import Session

from gpusched.store.models import Event, Job

NOTIFIED = frozenset(
    {"alert", "started", "preempted", "completed", "failed", "budget", "late", "stuck", "orphan"}
    | {"unsaved", "parked", "idle", "alarm"}
)
_INSERT = insert(Event)


def record(
    session: Session,
    at: float,
    kind: str,
    message: str,
    job_id: str | None = None,
    order_id: str | None = None,
    owner: str | None = None,
) -> None:
    values = {"at": at, "kind": kind, "message": message, "job_id": job_id, "order_id": order_id}
    session.connection().execute(_INSERT, {**values, "owner": owner, "unsent": kind in NOTIFIED})


def record_for_each(
    session: Session, at: float, kind: str, message: str, job_ids: Iterable[str]
) -> None:
    if rows := [{"at": at, "kind": kind, "message": message, "job_id": each} for each in job_ids]:
        session.connection().execute(_INSERT, rows)


def after(session: Session, event_id: int, job_id: str | None = None) -> Sequence[Event]:
    query = select(Event).where(Event.id > event_id).order_by(Event.id)
    return session.scalars(query.where(Event.job_id == job_id) if job_id else query).all()


def page(session: Session, event_id: int, limit: int, owner: str | None) -> Sequence[Event]:
    """The events after this one. An owner sees those of their jobs, and of their price alerts."""
    query = select(Event).where(Event.id > event_id).order_by(Event.id).limit(limit)
    if owner is not None:
        is_theirs = select(Job.id).where(Job.id == Event.job_id, Job.owner == owner).exists()
        query = query.where(is_theirs | (Event.owner == owner))
    return session.scalars(query).all()


def messages(session: Session, job_id: str, kind: str) -> Sequence[str]:
    query = select(Event.message).where(Event.job_id == job_id, Event.kind == kind)
    return session.scalars(query).all()


def last_id(session: Session) -> int:
    return session.scalar(select(func.max(Event.id))) or 0


def take_unsent(session: Session, limit: int | None) -> list[Event]:
    oldest = select(Event.id).where(Event.unsent).order_by(Event.id).limit(limit)
    statement = update(Event).where(Event.unsent, Event.id.in_(oldest)).values(unsent=False)
    return sorted(session.scalars(statement.returning(Event)), key=lambda event: event.id)


def any_unsent(session: Session) -> bool:
    return bool(session.scalar(select(select(Event.id).where(Event.unsent).exists())))


def forget_job(session: Session, job_id: str) -> None:
    session.execute(delete(Event).where(Event.job_id == job_id))


def discard_unsent(session: Session) -> None:
    session.connection().execute(update(Event).where(Event.unsent).values(unsent=False))
