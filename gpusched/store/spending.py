"""Sums of money for reports."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from sqlalchemy import ColumnElement, func, select, type_coerce
from sqlalchemy.orm import Session, selectinload

from gpusched.store.models import Attempt, Group, Instance, Job, MicroDollars
from gpusched.store.orders import JOINED, OPEN


def total(amount: Any) -> ColumnElement[Decimal]:
    return type_coerce(func.coalesce(func.sum(amount), 0), MicroDollars)


def open_since(moment: float) -> ColumnElement[bool]:
    """The instances that were open at any time since."""
    return OPEN | (Instance.closed_at >= moment)


def ledger(
    session: Session, since: float
) -> Iterable[tuple[Instance, str, str, str | None, str | None]]:
    """The instances held since then, each with the id and name of its job and of its group."""
    query = (
        select(Instance, Job.id, Job.name, Group.id, Group.name)
        .select_from(JOINED)
        .join(Job, Job.id == Attempt.job_id)
        .outerjoin(Group, Group.id == Attempt.group_id)
        .where(open_since(since), Instance.held_from.is_not(None))
        .order_by(Instance.created_at)
        .options(selectinload(Instance.charges))
    )
    return session.execute(query.execution_options(yield_per=500))
