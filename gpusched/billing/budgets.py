"""What is left of each budget: a job's max_cost, a group's, a user's, and the daily budget.

An attempt takes its reservation from its budgets while its order is open, and its cost after
that. Only `commit` and `settle` change what it takes, so that the running totals stay exact.
Both need the queue's lock.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal

from gpusched.billing import metering, shares
from gpusched.placement.budgets import USER_DAILY, USER_MONTHLY, stop_at
from gpusched.placement.offer import MICRO
from gpusched.runtime import Runtime
from gpusched.store import Session, budgets
from gpusched.store.budgets import Key, Scope
from gpusched.store.models import Attempt, Group, Job, User
from gpusched.store.orders import Order

DAY_S = 86400


def _midnight(now: float) -> float:
    return now // DAY_S * DAY_S


def day_key(now: float) -> Key:
    return Scope.DAY, datetime.fromtimestamp(now, UTC).date().isoformat()


def committed(
    session: Session, scope: Scope, keys: Collection[str], *, keep: bool = False
) -> dict[str, Decimal]:
    """What these jobs or groups have spent or reserved. `keep` starts any missing running total."""
    totals = budgets.stored(session, scope, keys)
    missing = budgets.summed(session, scope, [key for key in keys if key not in totals])
    if keep:
        budgets.start(session, scope, missing)
    return totals | missing


def group_left(
    session: Session, groups: Sequence[Group], *, keep: bool = False
) -> dict[str, Decimal]:
    limits = {group.id: group.max_cost for group in groups if group.max_cost is not None}
    totals = committed(session, Scope.GROUP, limits, keep=keep)
    return {group_id: limit - totals[group_id] for group_id, limit in limits.items()}


def daily_left(
    runtime: Runtime, session: Session, now: float, *, keep: bool = False
) -> Decimal | None:
    """What is left for the UTC day. None if there is no daily budget."""
    limit, (_, day) = runtime.settings.daily_budget_usd, day_key(now)
    if limit is None:
        return None
    if (total := budgets.stored(session, Scope.DAY, [day]).get(day)) is not None:
        return limit - total
    total = budgets.summed_since(session, _midnight(now))
    for order in budgets.held_across(session, _midnight(now)):
        total -= (carried_usd := _cost_before_today(order, now))
        if keep:
            order.attempt.carried_usd = carried_usd
    if keep:
        budgets.forget_days(session)
        budgets.start(session, Scope.DAY, {day: total})
    return limit - total


def _cost_before_today(order: Order, now: float) -> Decimal:
    return _cost_before(order, _midnight(now), now)


def _cost_before(order: Order, moment: float, now: float) -> Decimal:
    share = metering.share_between(*shares.period(order, now), 0, moment)
    return (shares.cost(order, now).total * share).quantize(MICRO) if share else Decimal(0)


def user_left(session: Session, user: User, now: float) -> dict[str, Decimal]:
    """What is left of each budget that the user has, for the UTC day and month."""
    today = _midnight(now)
    periods = {
        USER_DAILY: (user.daily_budget_usd, today),
        USER_MONTHLY: (
            user.monthly_budget_usd,
            datetime.fromtimestamp(today, UTC).replace(day=1).timestamp(),
        ),
    }
    left = {}
    for name, (limit, began) in periods.items():
        if limit is not None:
            usd, earlier = budgets.of_owner_since(session, user.name, began)
            for order in earlier:
                usd += max(
                    order.attempt.committed_usd - _cost_before(order, began, now), Decimal(0)
                )
            left[name] = limit - usd
    return left


def changes(payer: Job | Attempt, usd: Decimal, now: float) -> list[tuple[Key, Decimal]]:
    """The changes to the budgets when an open attempt takes this much more."""
    job_id = payer.id if isinstance(payer, Job) else payer.job_id
    keys = *_job_and_group(job_id, payer.group_id), day_key(now), (Scope.OWNER, payer.owner)
    return [(key, usd) for key in keys]


def _job_and_group(job_id: str, group_id: str | None) -> Iterator[Key]:
    yield Scope.JOB, job_id
    if group_id:
        yield Scope.GROUP, group_id


def commit(session: Session, amounts: Iterable[tuple[Attempt, Decimal]], now: float) -> None:
    """Set what each of these open attempts has spent and reserved."""
    moved = []
    for attempt, usd in amounts:
        usd = usd.quantize(MICRO)
        moved += changes(attempt, usd - attempt.committed_usd, now)
        attempt.committed_usd = usd
    budgets.add(session, moved)


def settle(session: Session, order: Order, now: float) -> None:
    """Charge a closed order's cost to its attempt's budgets, in place of what they held.

    That is the higher of our figure and the provider's, until the provider's is final.
    """
    (instance, attempt, _), billed = order, shares.billed_usd(order)
    usd = shares.cost(order, now).total
    if billed is not None and (instance.bill_final or billed > usd):
        usd = billed.quantize(MICRO)
    more_usd = usd - attempt.committed_usd
    moved = [(key, more_usd) for key in _job_and_group(attempt.job_id, attempt.group_id)]
    if (order.closed_at or now) >= _midnight(now):
        carried_usd = _cost_before_today(order, now)
        moved.append((day_key(now), more_usd - carried_usd + attempt.carried_usd))
        attempt.carried_usd = carried_usd
    attempt.committed_usd = usd
    budgets.add(session, moved)


def stop_due_at(runtime: Runtime, attempt: Attempt) -> float | None:
    """When the attempt must be stopped for its machine to be gone before its money is."""
    if attempt.funded_until is None:
        return None
    return stop_at(attempt.created_at, attempt.funded_until, runtime.wind_down_s)


def exhausted_message(attempt: Attempt) -> str:
    return f"stopped at the end of what its {attempt.funded_by} allows"
