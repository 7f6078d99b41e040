"""Running totals of what attempts have spent or reserved. Every change needs the queue's lock."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from enum import StrEnum, auto
from typing import Any

from sqlalchemy import Select, bindparam, delete, insert, select, update
from sqlalchemy.orm import Session, selectinload

from gpusched.store.models import Attempt, Budget, Instance, Job
from gpusched.store.orders import JOINED, OPEN, ORDERS, Order, find
from gpusched.store.spending import open_since, total


class Scope(StrEnum):
    JOB = auto()
    GROUP = auto()
    DAY = auto()
    OWNER = auto()  # has no running total, since its two periods would each need one


Key = tuple[Scope, str]
_OWNERS = {Scope.JOB: Attempt.job_id, Scope.GROUP: Attempt.group_id}
_ADD = (
    update(Budget)
    .where(Budget.scope == bindparam("its_scope"), Budget.key == bindparam("its_key"))
    .values(committed_usd=Budget.committed_usd + bindparam("usd"))
)


def stored(session: Session, scope: Scope, keys: Collection[str]) -> dict[str, Decimal]:
    """The running totals of those keys that have one."""
    if not keys:
        return {}
    query = select(Budget.key, Budget.committed_usd).where(Budget.scope == scope)
    return dict(session.execute(query.where(Budget.key.in_(keys))).all())


def summed(session: Session, scope: Scope, keys: Collection[str]) -> dict[str, Decimal]:
    """The totals of jobs or groups, added up from their attempts."""
    if not keys:
        return {}
    owner = _OWNERS[scope]
    query = select(owner, total(Attempt.committed_usd)).where(owner.in_(keys)).group_by(owner)
    found = dict(session.execute(query).all())
    return {key: found.get(key, Decimal(0)) for key in keys}


def summed_since(session: Session, moment: float) -> Decimal:
    """The total of the attempts that were open at any time since, with their earlier parts."""
    query = select(total(Attempt.committed_usd)).select_from(JOINED).where(open_since(moment))
    return session.scalars(query).one()


def held_across(session: Session, moment: float) -> list[Order]:
    began_before = Instance.held_from < moment, Attempt.created_at < moment
    query = ORDERS.where(open_since(moment), *began_before)
    return find(session, query.options(selectinload(Attempt.charges)))


def of_owner_since(session: Session, owner: str, moment: float) -> tuple[Decimal, list[Order]]:
    """The total of an owner's attempts that began since, and the earlier orders still open then."""
    is_theirs, is_later = Attempt.owner == owner, Attempt.created_at >= moment
    later_usd = session.scalars(select(total(Attempt.committed_usd)).where(is_theirs, is_later))
    earlier = ORDERS.where(is_theirs, ~is_later, open_since(moment))
    return later_usd.one(), find(session, earlier.options(selectinload(Attempt.charges)))


def start(session: Session, scope: Scope, totals: Mapping[str, Decimal]) -> None:
    """Keep these totals running from now on."""
    if rows := [{"scope": scope, "key": k, "committed_usd": usd} for k, usd in totals.items()]:
        session.connection().execute(insert(Budget), rows)


def add(session: Session, changes: Iterable[tuple[Key, Decimal]]) -> None:
    """Add amounts to those of the totals that are running."""
    sums: dict[Key, Decimal] = defaultdict(Decimal)
    for key, usd in changes:
        if key[0] != Scope.OWNER:
            sums[key] += usd
    if rows := [{"its_scope": s, "its_key": k, "usd": usd} for (s, k), usd in sums.items() if usd]:
        session.connection().execute(_ADD, rows)


def forget_days(session: Session) -> None:
    session.connection().execute(delete(Budget).where(Budget.scope == Scope.DAY))


def _funded(owners: Collection[str] | None) -> Select[*tuple[Any, ...]]:
    costs = Instance.rent_usd_per_hour + Instance.disk_usd_per_hour > 0
    query = ORDERS.add_columns(Job.spec["max_cost"].as_string()).join(Job, Job.id == Attempt.job_id)
    if owners is None:
        return query.where(OPEN, costs)
    is_funded = Attempt.funded_until.is_not(None)
    return query.where(
        OPEN, is_funded | (costs & Attempt.owner.in_(owners)) if owners else is_funded
    )


def running_out(session: Session, before: float, owners: Collection[str] | None) -> list[Any]:
    """The three rows and the max_cost of each open order that is not funded until `before`.

    An order that has had no budget so far counts if it belongs to one of `owners`, or if that is
    None.
    """
    is_due = Attempt.funded_until.is_(None) | (Attempt.funded_until < before)
    return list(session.execute(_funded(owners).where(is_due)))


def funded_after(session: Session, attempt_id: str, limit: int | None) -> list[Any]:
    """The same columns for one page of all funded orders, by the ids of their attempts."""
    query = _funded(()).where(Attempt.id > attempt_id).order_by(Attempt.id)
    return list(session.execute(query.limit(limit)))
