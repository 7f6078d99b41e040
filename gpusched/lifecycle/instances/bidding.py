"""Decisions about a running rental: its provider's timer, its bid, and whether to move."""

from contextlib import suppress

from gpusched.billing import metering
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.endings import EndReason
from gpusched.lifecycle.engine import StepContext
from gpusched.placement import bids
from gpusched.providers.base import ProviderError
from gpusched.scheduler import deadlines
from gpusched.scheduler.offer_cache import OfferSnapshot
from gpusched.store import markets, orders


def is_wanted(ctx: StepContext) -> bool:
    return ctx.order.rental and (ctx.offer.biddable or ctx.spec.deadline is not None)


def review(ctx: StepContext) -> None:
    order = ctx.order
    with suppress(ProviderError):
        _extend_timer(ctx)
    if not is_wanted(ctx) or ctx.now() - order.reviewed_at < ctx.settings.scan_interval * 0.9:
        return
    order.reviewed_at = ctx.now()
    with ctx.runtime.db.read() as session:
        snapshot = ctx.runtime.offer_cache.snapshot(session, markets.states(session))
    if ctx.offer.biddable:
        with suppress(ProviderError):
            _defend_bid(ctx, snapshot)
    if ctx.spec.deadline is not None and (why := deadlines.reason_to_move(ctx, snapshot)):
        with ctx.commit() as session:
            if order.stop_reason is None:
                orders.ask_to_stop(session, [order.id], EndReason.MOVED, why, ctx.now())


def _extend_timer(ctx: StepContext) -> None:
    order, now = ctx.order, ctx.now()
    if order.timer_at is None or order.machine_id is None or not ctx.provider.timer_extends:
        return
    within_s = time_limits.end_within_s(ctx, extendable=True)
    if within_s is not None and now + within_s > order.timer_at + ctx.settings.dead_man_grace / 4:
        ctx.provider.extend(order.machine_id, within_s)
        order.timer_at = now + within_s


def _defend_bid(ctx: StepContext, snapshot: OfferSnapshot) -> None:
    order, machine_id = ctx.order, ctx.order.machine_id or ""
    rival = ctx.provider.rival_bid(ctx.offer, machine_id)
    if rival is None:
        return
    ceiling = snapshot.ranker.rent_ceiling(ctx.spec, ctx.offer)
    raised = bids.raised_rent(order.rent_usd_per_hour, rival, ceiling, ctx.settings.bid_margin)
    if raised is not None:
        metering.change_rent(order, ctx.provider.raise_bid(machine_id, raised), ctx.now())
        ctx.note("bid", f"a rival bids ${rival:.3f}/h; ours is now ${order.usd_per_hour:.3f}/h")
