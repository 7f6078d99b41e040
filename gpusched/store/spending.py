"""Sums of money for reports."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from sqlalchemy import ColumnElement, func, type_coerce
from sqlalchemy.orm import Session, selectinload

from gpusched.store.jobs import owned_by
from gpusched.store.models import Allocation, Attempt, Group, Instance, Job, MicroDollars
from gpusched.store.orders import HELD, ORDERS, Order


def total(amount: Any) -> ColumnElement[Decimal]:
    return type_coerce(func.coalesce(func.sum(amount), 0), MicroDollars)


def open_since(moment: float) -> ColumnElement[bool]:
    """The orders that were open at any time since."""
    has_not_left = Allocation.left_at.is_(None) | (Allocation.left_at >= moment)
    return (HELD | (Instance.closed_at >= moment)) & has_not_left


def ledger(
    session: Session, since: float, owner: str | None
) -> Iterator[tuple[Order, str, str | None]]:
    """The orders that held a machine since then, each with the names of its job and its group.

    They are streamed, which needs the session of a snapshot.
    """
    query = (
        ORDERS.add_columns(Job.name, Group.name)
        .join(Job, Job.id == Attempt.job_id)
        .outerjoin(Group, Group.id == Attempt.group_id)
        .where(open_since(since), Instance.held_from.is_not(None), owned_by(owner))
        .order_by(Attempt.created_at)
        .options(selectinload(Attempt.charges))
    )
    for *rows, job_name, group_name in session.execute(query.execution_options(yield_per=500)):
        yield Order._make(rows), job_name, group_name
