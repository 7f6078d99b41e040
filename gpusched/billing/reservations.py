"""Renews the reservations of open orders, and stops the attempts whose money runs out."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

from gpusched.billing import budgets, shares
from gpusched.placement.budgets import DAILY, GROUP, OWN, USER_DAILY, USER_MONTHLY, fund
from gpusched.runtime import Runtime
from gpusched.store import Session, jobs, orders, steps, users
from gpusched.store import budgets as stored
from gpusched.store.budgets import Scope
from gpusched.store.models import Allocation, Attempt, Instance
from gpusched.store.orders import Order
from gpusched.store.states import EndReason, InstanceState

# Well-funded orders are checked for unexpected costs in turn, this many in each round.
CHECKED_PER_ROUND = 250

Funded = tuple[Instance, Attempt, Allocation, str | None]  # with its job's max_cost


def renew(runtime: Runtime) -> None:
    """Fund orders again from what they have really cost, oldest first."""
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        now = runtime.now()
        funded = _due(runtime, session, now)
        shared = _shared_left(runtime, session, funded, now)
        if any(usd < 0 for usd in shared.values()):  # every order may have to give some back
            funded = _oldest_first(funded, stored.funded_after(session, "", None))
            shared = _shared_left(runtime, session, funded, now)
        _fund_all(runtime, session, funded, shared, now)
    spent = [attempt.id for _, attempt, *_ in funded if _must_stop(runtime, attempt, now)]
    if spent:
        _stop(runtime, spent)


def _due(runtime: Runtime, session: Session, now: float) -> list[Funded]:
    settings = runtime.settings
    soon = now + max(settings.reserve_ahead / 2, runtime.wind_down_s)
    owners = [
        user.name
        for user in users.everyone(session)
        if (user.daily_budget_usd, user.monthly_budget_usd) != (None, None)
    ]
    ending = stored.running_out(
        session, soon, owners if settings.daily_budget_usd is None else None
    )
    page = stored.funded_after(session, runtime.last_renewed_id, CHECKED_PER_ROUND)
    runtime.last_renewed_id = page[-1][1].id if len(page) == CHECKED_PER_ROUND else ""
    return _oldest_first(ending, page)


def _oldest_first(*lists: Sequence[Funded]) -> list[Funded]:
    unique = {each[1].id: each for funded in lists for each in funded}
    return sorted(unique.values(), key=lambda each: (each[1].created_at, each[1].id))


def _shared_left(
    runtime: Runtime, session: Session, funded: Sequence[Funded], now: float
) -> dict[tuple[str, str | None], Decimal]:
    groups = jobs.groups(
        session, {attempt.group_id for _, attempt, *_ in funded if attempt.group_id}
    )
    by_group = budgets.group_left(session, groups, keep=True)
    left: dict[tuple[str, str | None], Decimal] = {(GROUP, id): usd for id, usd in by_group.items()}
    if (today := budgets.daily_left(runtime, session, now, keep=True)) is not None:
        left[DAILY, None] = today
    owners = {attempt.owner for _, attempt, *_ in funded}
    for user in users.everyone(session):
        if user.name in owners:
            left |= {
                (n, user.name): usd for n, usd in budgets.user_left(session, user, now).items()
            }
    return left


def _fund_all(
    runtime: Runtime,
    session: Session,
    funded: Sequence[Funded],
    shared: dict[tuple[str, str | None], Decimal],
    now: float,
) -> None:
    limits = {
        attempt.job_id: Decimal(limit) for _, attempt, _, limit in funded if limit is not None
    }
    totals = budgets.committed(session, Scope.JOB, limits, keep=True)
    left = shared | {(OWN, job_id): limit - totals[job_id] for job_id, limit in limits.items()}
    amounts, unfunded = [], Counter(attempt.gang_id for _, attempt, *_ in funded)
    for instance, attempt, allocation, _ in funded:
        keys = [(GROUP, attempt.group_id), (DAILY, None), (OWN, attempt.job_id)]
        keys += [(USER_DAILY, attempt.owner), (USER_MONTHLY, attempt.owner)]
        its_own = {key: left[key] for key in keys if key in left}
        # A job's nodes share what is left, since the first to run out stops them all.
        sharers = unfunded[attempt.gang_id] if attempt.gang_id else 1
        unfunded[attempt.gang_id] -= 1
        by_name = {name: usd / sharers for (name, _), usd in its_own.items()}
        usd = _fund(
            Order(instance, attempt, allocation), by_name, now, runtime.settings.reserve_ahead
        )
        for key in its_own:
            left[key] -= usd - attempt.committed_usd
        amounts.append((attempt, usd))
    budgets.commit(session, amounts, now)


def _fund(order: Order, left: dict[str, Decimal], now: float, ahead_s: float) -> Decimal:
    """Set how long the attempt is funded, and return what it then takes from its budgets."""
    (instance, attempt, _), spent = order, shares.spent(order, now)
    is_idle = instance.state == InstanceState.IDLE
    if not attempt.live and not is_idle:  # the rest is for the job's next attempt
        return spent
    unspent = attempt.committed_usd - spent
    available = {name: usd + unspent for name, usd in left.items()}
    funding = fund(instance.usd_per_hour, available, ahead_s, shares.fraction(order))
    if is_idle:  # it reserves nothing, so that it keeps no job from its money
        attempt.funded_until = None if funding.seconds is None else now + funding.seconds
        return spent
    if funding.seconds is None:
        attempt.funded_until = attempt.funded_by = None
        return attempt.committed_usd
    until, old = now + funding.seconds, attempt.funded_until
    if old is not None and until >= old - 1 and old - now >= ahead_s / 2:
        return attempt.committed_usd  # well ahead and still affordable, so the write is spared
    attempt.funded_until, attempt.funded_by = until, funding.tightest
    return spent + funding.usd


def _must_stop(runtime: Runtime, attempt: Attempt, now: float) -> bool:
    due_at = budgets.stop_due_at(runtime, attempt)
    return due_at is not None and now >= due_at and attempt.live and attempt.stop_reason is None


def _stop(runtime: Runtime, attempt_ids: Sequence[str]) -> None:
    messages = []
    with runtime.db.write() as session:
        now = runtime.now()
        for order in orders.lock_of_attempts(session, attempt_ids):
            if _must_stop(runtime, order.attempt, now):
                detail = budgets.exhausted_message(order.attempt)
                messages += steps.ask_to_stop([order], EndReason.BUDGET, detail, now)
    runtime.send_steps(messages)
