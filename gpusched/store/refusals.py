"""Which providers took or refused the jobs of a shape lately."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from gpusched.store.models import Event, Job, Order

_LATELY = Order.closed_at.is_(None) | (Order.closed_at >= bindparam("since"))
_REFUSED = (
    select(Job.shape, Order.provider, Order.offer_id, Order.kind, Order.rental)
    .add_columns(Order.end_reason, Order.end_detail, Order.ended_at)
    .join(Job, Job.id == Order.job_id)
    .where(_LATELY, (Order.end_reason == "refused") | (Order.end_reason == "no_room"))
)
_ACCEPTED = (
    select(Order.provider)
    .join(Job, Job.id == Order.job_id)
    .where(_LATELY, Order.machine_id.is_not(None), Job.shape.startswith(bindparam("shape")))
    .distinct()
)


def refused(session: Session, since: float) -> Sequence[Any]:
    return session.connection().execute(_REFUSED, {"since": since}).all()


def accepting(session: Session, shape: str, since: float) -> set[str]:
    return set(session.connection().scalars(_ACCEPTED, {"shape": shape, "since": since}))


def last_ended_at(session: Session, job_id: str) -> float | None:
    """For a job that the user has queued again."""
    ended = (Event.job_id == job_id, Event.kind.in_(("failed", "cancelled")))
    return session.scalar(select(func.max(Event.at)).where(*ended))
