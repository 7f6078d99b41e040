"""Running jobs whose checkpoints are overdue."""

from typing import Any

from sqlalchemy import Select, func, update
from sqlalchemy.orm import Session

from gpusched.store.models import Allocation, Attempt, Job
from gpusched.store.orders import UNENDED, WITH_JOBS, Order, find_with_jobs


def _overdue(now: float) -> Select[*tuple[Any, ...]]:
    return WITH_JOBS.where(UNENDED, Allocation.checkpoint_overdue_at <= now)


def overdue(
    session: Session, now: float, group_id: str | None, limit: int
) -> list[tuple[Order, Job]]:
    """Those that have gone unsaved for longest."""
    query = _overdue(now).order_by(Allocation.checkpoint_overdue_at).limit(limit)
    return find_with_jobs(session, query.where(Attempt.group_id == group_id) if group_id else query)


def newly_overdue(session: Session, now: float, warn_once_of: str) -> list[tuple[Order, Job]]:
    """Those not warned of since their last save. The problem `warn_once_of` counts only once."""
    warned_at = Allocation.warned_unsaved_at
    problem = func.coalesce(Allocation.checkpoint_problem, "")
    is_due_again = (warned_at < Allocation.checkpoint_overdue_at) & (problem != warn_once_of)
    return find_with_jobs(session, _overdue(now).where(warned_at.is_(None) | is_due_again))


def mark_warned(session: Session, allocation_id: str, now: float) -> None:
    statement = update(Allocation).where(Allocation.id == allocation_id)
    session.connection().execute(statement.values(warned_unsaved_at=now))
