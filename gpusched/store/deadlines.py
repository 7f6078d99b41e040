"""What a job with a deadline must reckon with: the orders under way and the jobs after it."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpusched.store.models import Dependency, Job, Order

_SUBMISSION = func.coalesce(Job.group_id, Job.id)
_OPEN_ORDERS = (
    select(Order.rental, Order.live, Order.group_id, Order.created_at, Order.started_at)
    .add_columns(
        Order.base_work_s,
        Order.placement["launch_s"].as_float().label("launch_s"),
        Order.placement["compute_s"].as_float().label("compute_s"),
        Job.spec,
        Job.shape,
        Job.created_at.label("queued_at"),
    )
    .join(Job, Job.id == Order.job_id)
    .where(Order.closed_at.is_(None))
)
_BLOCKED = (
    select(func.min(Job.seq).label("seq"), func.count().label("length"))
    .where(Job.status == "pending", Job.unfinished_parents > 0)
    .group_by(_SUBMISSION, Job.shape)
    .subquery()
)
_BLOCKED_HEADS = (
    select(Job, _BLOCKED.c.length)
    .join(_BLOCKED, Job.seq == _BLOCKED.c.seq)
    .order_by(Job.seq.desc())
)


def open_orders(session: Session) -> Sequence[Any]:
    return session.connection().execute(_OPEN_ORDERS).all()


def blocked_heads(session: Session) -> list[tuple[Job, int]]:
    """Of the jobs that wait for others, one for each submission and shape, newest first."""
    return [(job, length) for job, length in session.execute(_BLOCKED_HEADS)]


def waiting_parents(session: Session, job_id: str) -> Collection[tuple[str, str]]:
    """The submission and the shape of each."""
    query = select(_SUBMISSION, Job.shape).join(Dependency, Dependency.parent_id == Job.id)
    query = query.where(Dependency.job_id == job_id, Job.status == "pending")
    return [(submission, shape) for submission, shape in session.execute(query.distinct())]


def any_waits(session: Session, group_id: str | None = None) -> bool:
    """Whether a job with a deadline waits, in this group or else in any."""
    waits = (Job.status == "pending", Job.spec["deadline"].as_string().is_not(None))
    query = select(Job.seq).where(*waits)
    query = query.where(Job.group_id == group_id) if group_id else query
    return bool(session.scalar(select(query.exists())))
