"""What is left of each budget, and the renewal of live orders' reservations."""

from collections.abc import Sequence
from decimal import Decimal

from gpusched.billing import metering
from gpusched.lifecycle.endings import EndReason
from gpusched.placement.budgets import DAILY, GROUP, OWN, fund, stop_at
from gpusched.runtime import Runtime
from gpusched.store import Session, jobs, orders, spending
from gpusched.store.models import Group, Order

DAY_S = 86400


def daily_left(runtime: Runtime, session: Session, now: float) -> Decimal | None:
    budget = runtime.settings.daily_budget_usd
    if budget is None:
        return None
    midnight = now // DAY_S * DAY_S
    before_today = sum(
        metering.cost(order, now).total * metering.share_between(order, 0, midnight, now)
        for order in spending.open_across(session, midnight)
    )
    return budget - spending.committed_since(session, midnight) + before_today


def group_left(session: Session, groups: Sequence[Group]) -> dict[str, Decimal]:
    caps = {group.id: group.max_cost for group in groups if group.max_cost is not None}
    committed = spending.committed_by_group(session, caps)
    return {group_id: cap - committed[group_id] for group_id, cap in caps.items()}


def budget_stop_at(runtime: Runtime, order: Order) -> float | None:
    if order.funded_until is None:
        return None
    return stop_at(order.created_at, order.funded_until, runtime.wind_down_s)


def budget_reached(order: Order) -> str:
    return f"stopped at the end of what its {order.funded_by} allows"


def renew(runtime: Runtime) -> None:
    """Fund each order anew from what it has really cost, and stop those that run out."""
    settings = runtime.settings
    has_daily = settings.daily_budget_usd is not None
    hints = []
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        now = runtime.now()
        funded = orders.budgeted(session, all_that_cost=has_daily)
        if not funded:
            return
        groups = jobs.groups(session, {order.group_id for order, _ in funded if order.group_id})
        shared = {(GROUP, key): usd for key, usd in group_left(session, groups).items()}
        if (today := daily_left(runtime, session, now)) is not None:
            shared[DAILY, ""] = today
        caps = {order.job_id: cap for order, cap in funded if cap is not None}
        committed = spending.committed_by_job(session, caps)

        for order, _ in funded:
            budgets = [key for key in ((GROUP, order.group_id or ""), (DAILY, "")) if key in shared]
            left = {key[0]: shared[key] for key in budgets}
            if order.job_id in caps:
                left[OWN] = Decimal(caps[order.job_id]) - committed[order.job_id]
            reserved_before = order.reserved_usd
            _refund(order, left, now, settings.reserve_ahead)
            if order.job_id in caps:
                committed[order.job_id] += order.reserved_usd - reserved_before
            for key in budgets:
                shared[key] -= order.reserved_usd - reserved_before
            stop = budget_stop_at(runtime, order)
            if stop is not None and now >= stop and order.live and order.stop_reason is None:
                session.flush()
                detail = budget_reached(order)
                hints += orders.ask_to_stop(session, [order.id], EndReason.BUDGET, detail, now)
    runtime.send_steps(hints)


def _refund(order: Order, left: dict[str, Decimal], now: float, ahead_s: float) -> None:
    spent = metering.spent(order, now)
    if not order.live:  # only its teardown is left, and the rest belongs to the job's next order
        order.reserved_usd = spent
        return
    unspent = order.reserved_usd - spent
    funding = fund(order.usd_per_hour, {name: usd + unspent for name, usd in left.items()}, ahead_s)
    if funding.seconds is None:
        order.funded_until = order.funded_by = None
        return
    until, old = now + funding.seconds, order.funded_until
    # A reservation that is well ahead and still affordable is left alone, to spare the write.
    if old is None or until < old - 1 or old - now < ahead_s / 2:
        order.funded_until, order.funded_by = until, funding.tightest
        order.reserved_usd = spent + funding.usd
