"""Sums and pages for the dashboard and its metrics, none of which loads every job or order."""

from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session, defer, selectinload

from gpusched.store.jobs import owned_by
from gpusched.store.models import Allocation, Attempt, Charge, Group, Instance, Job, Json, Orphan
from gpusched.store.orders import HELD, JOINED, OPEN, ORDERS, UNENDED, Order, find, shown_step
from gpusched.store.spending import total

_HAS_JOBS = select(Job.id).where(Job.group_id == Group.id, ~Job.removed).exists()
_FOR_METERING = select(Instance).options(defer(Instance.probe), defer(Instance.access))


class Holding(NamedTuple):
    orders: int = 0
    usd_per_hour: Decimal = Decimal(0)


def longest_lines(session: Session, limit: int, owner: str | None) -> Sequence[tuple[Job, int]]:
    """The oldest waiting job of each of the commonest shapes, and how many wait like it."""
    lines = (
        select(func.min(Job.seq).label("seq"), func.count().label("length"))
        .where(Job.status == "pending", Job.unfinished_parents == 0, owned_by(owner))
        .group_by(Job.shape)
        .order_by(func.count().desc(), func.min(Job.seq))
        .limit(limit)
        .subquery()
    )
    query = select(Job, lines.c.length).join(lines, Job.seq == lines.c.seq)
    return session.execute(query.order_by(lines.c.length.desc(), Job.seq)).all()


def newest_groups(session: Session, limit: int, offset: int, owner: str | None) -> Sequence[Group]:
    query = select(Group).where(_HAS_JOBS, owned_by(owner, Group))
    query = query.order_by(Group.created_at.desc(), Group.id)
    return session.scalars(query.limit(limit).offset(offset)).all()


def count_groups(session: Session, owner: str | None) -> int:
    query = select(func.count()).select_from(Group).where(_HAS_JOBS, owned_by(owner, Group))
    return session.scalars(query).one()


def counts_by_group(session: Session, group_ids: Collection[str]) -> dict[str | None, Counter[str]]:
    counts: dict[str | None, Counter[str]] = {group_id: Counter() for group_id in group_ids}
    query = select(Job.group_id, Job.status, func.count()).group_by(Job.group_id, Job.status)
    for group_id, status, count in session.execute(
        query.where(Job.group_id.in_(group_ids), ~Job.removed)
    ):
        counts[group_id][status] = count
    return counts


def holdings(session: Session) -> dict[str, Holding]:
    """Each provider's open instances, and the rates of those and of its orphans."""
    rate = total(Instance.rent_usd_per_hour + Instance.disk_usd_per_hour)
    query = select(Instance.provider, func.count(), rate).where(HELD).group_by(Instance.provider)
    held = {name: Holding(count, usd) for name, count, usd in session.execute(query)}
    for orphan in session.scalars(select(Orphan).where(Orphan.usd_per_hour > 0)):
        count, usd = held.get(orphan.provider, Holding())
        held[orphan.provider] = Holding(count, usd + (orphan.usd_per_hour or 0))
    return held


def samples(session: Session) -> Sequence[tuple[str, str, Json | None]]:
    """For each running command that has been sampled: its job's id, its provider and the sample."""
    query = select(Attempt.job_id, Instance.provider, Allocation.activity).select_from(JOINED)
    return session.execute(query.where(UNENDED, Allocation.activity.is_not(None))).all()


def orders_by_step(session: Session) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for model in (Instance, Allocation):
        query = select(model.state, func.count()).where(model.next_run_at.is_not(None))
        for state, count in session.execute(query.group_by(model.state)):
            counts[str(shown_step(state))] += count
    return counts


def longest_due(session: Session, now: float) -> dict[str, float]:
    """For each step, since when its oldest run has been due with no worker at it."""
    due: dict[str, float] = {}
    for model in (Instance, Allocation):
        query = select(model.state, func.min(model.next_run_at)).group_by(model.state)
        for state, at in session.execute(
            query.where(model.next_run_at <= now, model.lease_until <= now)
        ):
            step = str(shown_step(state))
            due[step] = min(due.get(step, now), at or now)
    return due


def held_instances(session: Session) -> Sequence[Instance]:
    """The open instances that have a machine."""
    return session.scalars(_FOR_METERING.where(HELD, Instance.held_from.is_not(None))).all()


def held_by_groups(session: Session, group_ids: Collection[str]) -> list[Order]:
    """The open orders of these groups."""
    return find(session, ORDERS.where(OPEN, Attempt.group_id.in_(group_ids)))


def _closed_between(start: float, end: float) -> ColumnElement[bool]:
    return (Instance.closed_at >= start) & (Instance.closed_at < end)


def booked_within(session: Session, start: float, end: float) -> dict[str, Decimal]:
    """By provider, over the instances that were both first held and closed in the period."""
    query = (
        select(Instance.provider, total(Charge.usd)).outerjoin(Charge).group_by(Instance.provider)
    )
    within = query.where(_closed_between(start, end), Instance.held_from >= start)
    return dict(session.execute(within).all())


def carried_into(session: Session, start: float, end: float) -> Sequence[Instance]:
    """The instances that closed in the period, and were first held before it."""
    query = _FOR_METERING.where(_closed_between(start, end), Instance.held_from < start)
    return session.scalars(query.options(selectinload(Instance.charges))).all()


def booked_by_group(session: Session, group_ids: Collection[str]) -> dict[str | None, Decimal]:
    query = select(Attempt.group_id, total(Charge.usd)).join(Charge).group_by(Attempt.group_id)
    return dict(session.execute(query.where(Attempt.group_id.in_(group_ids))).all())
