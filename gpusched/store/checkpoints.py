"""Running jobs whose checkpoints are overdue."""

from collections.abc import Sequence

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from gpusched.store.models import Job, Order


def _overdue(now: float) -> Select[Order, Job]:
    query = select(Order, Job).join(Job, Job.id == Order.job_id)
    running = (Order.closed_at.is_(None), Order.live, Order.end_reason.is_(None))
    return query.where(*running, Order.checkpoint_overdue_at <= now)


def overdue(
    session: Session, now: float, group_id: str | None, limit: int
) -> Sequence[tuple[Order, Job]]:
    """Those that have gone unsaved for longest."""
    query = _overdue(now).order_by(Order.checkpoint_overdue_at).limit(limit)
    query = query.where(Order.group_id == group_id) if group_id else query
    return session.execute(query).all()


def newly_overdue(session: Session, now: float, warn_once_of: str) -> Sequence[tuple[Order, Job]]:
    """Those not warned of since their last save. The problem `warn_once_of` counts once."""
    warned_at, problem = Order.warned_unsaved_at, func.coalesce(Order.checkpoint_problem, "")
    is_due_again = (warned_at < Order.checkpoint_overdue_at) & (problem != warn_once_of)
    return session.execute(_overdue(now).where(warned_at.is_(None) | is_due_again)).all()
