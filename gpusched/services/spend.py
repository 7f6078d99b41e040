"""What was spent on each day and by each group: the figures of `gpusched costs`, summed in SQL."""

from collections import defaultdict
from collections.abc import Collection
from decimal import Decimal

from gpusched.billing import metering, shares
from gpusched.billing.budgets import DAY_S
from gpusched.store import Session, spending, statistics


def _midnights(now: float, days: int) -> list[float]:
    return [(now // DAY_S - back) * DAY_S for back in reversed(range(days))]


def by_day(session: Session, now: float, days: int) -> dict[float, dict[str, Decimal]]:
    """For the midnight that begins each of the last UTC days, each provider's sum."""
    midnights = _midnights(now, days)
    spent = {
        midnight: statistics.booked_within(session, midnight, midnight + DAY_S)
        for midnight in midnights
    }
    to_split = list(statistics.held_instances(session))
    for midnight in midnights:
        to_split += statistics.carried_into(session, midnight, midnight + DAY_S)
    for instance in to_split:
        total, held_from = metering.cost(instance, now).total, instance.held_from or now
        for midnight, sums in spent.items():
            if midnight + DAY_S <= held_from:
                continue
            if share := metering.share_between(
                held_from, instance.held_until or now, midnight, midnight + DAY_S
            ):
                sums[instance.provider] = sums.get(instance.provider, Decimal(0)) + total * share
    return spent


def of_owner_by_day(
    session: Session, now: float, days: int, owner: str
) -> dict[float, dict[str, Decimal]]:
    """As `by_day`, over the orders of one owner."""
    spent: dict[float, dict[str, Decimal]] = {midnight: {} for midnight in _midnights(now, days)}
    for order, *_ in spending.ledger(session, min(spent), owner):
        total, provider = shares.cost(order, now).total, order.instance.provider
        for midnight, sums in spent.items():
            if share := metering.share_between(
                *shares.period(order, now), midnight, midnight + DAY_S
            ):
                sums[provider] = sums.get(provider, Decimal(0)) + total * share
    return spent


def today(session: Session, now: float) -> dict[str, Decimal]:
    (sums,) = by_day(session, now, 1).values()
    return sums


def by_group(session: Session, now: float, group_ids: Collection[str]) -> dict[str | None, Decimal]:
    spent = defaultdict(Decimal, statistics.booked_by_group(session, group_ids))
    for order in statistics.held_by_groups(session, group_ids):
        spent[order.attempt.group_id] += shares.cost(order, now).total
    return spent
