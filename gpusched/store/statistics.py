"""Sums and pages for the dashboard and its metrics, none of which loads every job or order."""

from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session, defer

from gpusched.store.models import Group, Job, Order
from gpusched.store.orders import OPEN
from gpusched.store.spending import BOOKED, total

_HAS_JOBS = select(Job.id).where(Job.group_id == Group.id, ~Job.removed).exists()
_FOR_METERING = select(Order).options(defer(Order.placement), defer(Order.probe))


class Holding(NamedTuple):
    orders: int = 0
    usd_per_hour: Decimal = Decimal(0)


def longest_lines(session: Session, limit: int) -> Sequence[tuple[Job, int]]:
    """The oldest waiting job of each of the commonest shapes, and how many wait like it."""
    lines = (
        select(func.min(Job.seq).label("seq"), func.count().label("length"))
        .where(Job.status == "pending", Job.unfinished_parents == 0)
        .group_by(Job.shape)
        .order_by(func.count().desc(), func.min(Job.seq))
        .limit(limit)
        .subquery()
    )
    query = select(Job, lines.c.length).join(lines, Job.seq == lines.c.seq)
    return session.execute(query.order_by(lines.c.length.desc(), Job.seq)).all()


def newest_groups(session: Session, limit: int, offset: int) -> Sequence[Group]:
    query = select(Group).where(_HAS_JOBS).order_by(Group.created_at.desc(), Group.id)
    return session.scalars(query.limit(limit).offset(offset)).all()


def count_groups(session: Session) -> int:
    return session.scalars(select(func.count()).select_from(Group).where(_HAS_JOBS)).one()


def counts_by_group(session: Session, group_ids: Collection[str]) -> dict[str | None, Counter[str]]:
    counts: dict[str | None, Counter[str]] = {group_id: Counter() for group_id in group_ids}
    query = select(Job.group_id, Job.status, func.count()).group_by(Job.group_id, Job.status)
    for group_id, status, count in session.execute(
        query.where(Job.group_id.in_(group_ids), ~Job.removed)
    ):
        counts[group_id][status] = count
    return counts


def holdings(session: Session) -> dict[str, Holding]:
    """Each provider's open orders, and their rates."""
    rate = total(Order.rent_usd_per_hour + Order.disk_usd_per_hour)
    query = select(Order.provider, func.count(), rate).where(OPEN).group_by(Order.provider)
    return {name: Holding(count, usd) for name, count, usd in session.execute(query)}


def orders_by_step(session: Session) -> dict[str, int]:
    query = select(Order.step, func.count()).where(OPEN).group_by(Order.step)
    return dict(session.execute(query).all())


def longest_due(session: Session, now: float) -> dict[str, float]:
    """For each step, since when its oldest run has been due with no worker at it."""
    query = select(Order.step, func.min(Order.next_run_at)).group_by(Order.step)
    waiting = query.where(OPEN, Order.next_run_at <= now, Order.lease_until <= now)
    return dict(session.execute(waiting).all())


def open_orders(session: Session, group_ids: Collection[str] | None = None) -> Sequence[Order]:
    query = _FOR_METERING.where(OPEN, Order.held_from.is_not(None))
    chosen = query if group_ids is None else query.where(Order.group_id.in_(group_ids))
    return session.scalars(chosen).all()


def _closed_between(start: float, end: float) -> ColumnElement[bool]:
    return (Order.closed_at >= start) & (Order.closed_at < end)


def booked_within(session: Session, start: float, end: float) -> dict[str, Decimal]:
    """By provider, over the orders that both took their machine and closed in the period."""
    query = select(Order.provider, total(BOOKED)).group_by(Order.provider)
    within = query.where(_closed_between(start, end), Order.held_from >= start)
    return dict(session.execute(within).all())


def carried_into(session: Session, start: float, end: float) -> Sequence[Order]:
    """The orders that closed in the period, and took their machine before it."""
    query = _FOR_METERING.where(_closed_between(start, end), Order.held_from < start)
    return session.scalars(query).all()


def booked_by_group(session: Session, group_ids: Collection[str]) -> dict[str | None, Decimal]:
    query = select(Order.group_id, total(BOOKED)).group_by(Order.group_id)
    return dict(session.execute(query.where(Order.group_id.in_(group_ids), ~OPEN)).all())
