"""Sums of money for budgets and reports."""

from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from typing import Any

from sqlalchemy import ColumnElement, case, func, select, type_coerce
from sqlalchemy.orm import InstrumentedAttribute, Session, load_only

from gpusched.store.models import Group, Job, MicroDollars, Order

BOOKED = Order.rent_usd + Order.disk_usd + Order.traffic_usd + Order.fees_usd
# Budgets count an open order's reservation; then the higher of our figure and the provider's,
# until the provider's is final.
_COMMITTED = case(
    (Order.closed_at.is_(None), Order.reserved_usd),
    (Order.bill_final | (Order.billed_usd > BOOKED), Order.billed_usd),
    else_=BOOKED,
)
# What an order's cost and funding are worked out from: budgets read thousands of rows at a time.
FOR_BUDGETS = load_only(
    *(Order.job_id, Order.group_id, Order.offer, Order.created_at, Order.closed_at),
    *(Order.held_from, Order.held_until, Order.rent_from, Order.rent_until),
    *(Order.rent_usd_per_hour, Order.disk_usd_per_hour, Order.earlier_rent_usd),
    *(Order.bytes_in, Order.bytes_out, Order.billed_usd),
    *(Order.rent_usd, Order.disk_usd, Order.traffic_usd, Order.fees_usd),
    *(Order.reserved_usd, Order.funded_until, Order.funded_by, Order.stop_reason, Order.live),
)


def total(amount: ColumnElement[Any]) -> ColumnElement[Decimal]:
    return type_coerce(func.coalesce(func.sum(amount), 0), MicroDollars)


def _committed_by(
    session: Session, owner: InstrumentedAttribute[Any], ids: Collection[str]
) -> dict[str, Decimal]:
    query = select(owner, total(_COMMITTED)).where(owner.in_(ids)).group_by(owner)
    found = dict(session.execute(query).all()) if ids else {}
    return {key: found.get(key, Decimal(0)) for key in ids}


def committed_by_job(session: Session, job_ids: Collection[str]) -> dict[str, Decimal]:
    return _committed_by(session, Order.job_id, job_ids)


def committed_by_group(session: Session, group_ids: Collection[str]) -> dict[str, Decimal]:
    return _committed_by(session, Order.group_id, group_ids)


def _unfinished_at(moment: float) -> ColumnElement[bool]:
    return Order.closed_at.is_(None) | (Order.closed_at >= moment)


def committed_since(session: Session, moment: float) -> Decimal:
    """Over the orders that were open at any time since; all of each, earlier parts too."""
    return session.scalars(select(total(_COMMITTED)).where(_unfinished_at(moment))).one()


def open_across(session: Session, moment: float) -> Sequence[Order]:
    query = select(Order).where(_unfinished_at(moment), Order.held_from < moment)
    return session.scalars(query.options(FOR_BUDGETS)).all()


def ledger(session: Session, since: float) -> Iterable[tuple[Order, str, str | None]]:
    """Orders that held a machine since then, with their job's and group's names."""
    query = (
        select(Order, Job.name, Group.name)
        .join(Job, Job.id == Order.job_id)
        .outerjoin(Group, Group.id == Order.group_id)
        .where(_unfinished_at(since), Order.held_from.is_not(None))
        .order_by(Order.created_at)
    )
    return session.execute(query.execution_options(yield_per=500))
