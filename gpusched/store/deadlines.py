"""What a job with a deadline must reckon with: the orders under way and the jobs after it."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpusched.store.models import Allocation, Attempt, Dependency, Instance, Job
from gpusched.store.orders import JOINED, OPEN, WITH_JOBS, Order, find_with_jobs
from gpusched.store.states import AllocationState

_SUBMISSION = func.coalesce(Job.group_id, Job.id)
_HAS_DEADLINE = Job.spec["deadline"].as_string().is_not(None)
_OPEN_ORDERS = (
    select(Instance.rental, Attempt.live, Attempt.job_id, Attempt.group_id, Attempt.created_at)
    .add_columns(
        Allocation.started_at,
        Attempt.base_work_s,
        Attempt.placement["launch_s"].as_float().label("launch_s"),
        Attempt.placement["compute_s"].as_float().label("compute_s"),
        Job.shape,
        Job.created_at.label("queued_at"),
    )
    .select_from(JOINED)
    .join(Job, Job.id == Attempt.job_id)
    .where(OPEN)
)
_RUNNING = WITH_JOBS.where(
    *(OPEN, Instance.rental, Attempt.live, Attempt.stop_reason.is_(None), _HAS_DEADLINE),
    *(Allocation.state == AllocationState.RUNNING, Allocation.unreachable_since.is_(None)),
    Allocation.elapsed_s > 0,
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


def running(session: Session) -> list[tuple[Order, Job]]:
    """The rentals on which a job with a deadline is known to be running."""
    return find_with_jobs(session, _RUNNING)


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
    waits = (Job.status == "pending", _HAS_DEADLINE)
    query = select(Job.seq).where(*waits)
    query = query.where(Job.group_id == group_id) if group_id else query
    return bool(session.scalar(select(query.exists())))
