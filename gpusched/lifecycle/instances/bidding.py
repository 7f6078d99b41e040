"""Keeps a running rental: raises its bid against rivals, and extends its provider's timer."""

from contextlib import nullcontext, suppress

from gpusched.billing import metering
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.context import StepContext
from gpusched.placement import bids
from gpusched.providers.base import ProviderError
from gpusched.scheduler import offer_cache
from gpusched.store import instances


def is_bidding(ctx: StepContext) -> bool:
    return ctx.instance.rental and ctx.offer.biddable


def review(ctx: StepContext) -> None:
    instance = ctx.instance
    extend_timer(ctx)
    if (
        not is_bidding(ctx)
        or ctx.now() - instance.bid_checked_at < ctx.settings.scan_interval * 0.9
    ):
        return
    instance.bid_checked_at = ctx.now()
    with suppress(ProviderError):
        _defend_bid(ctx)


def extend_timer(ctx: StepContext) -> None:
    """Never shortens it, since another job on the machine may need longer."""
    instance = ctx.instance
    if (
        instance.timer_at is None
        or not ctx.runtime.settings.capabilities(instance.provider).extends_timer
    ):
        return
    within_s = time_limits.end_within_s(ctx, extendable=True)
    if within_s is None or not _is_too_soon(ctx, instance.timer_at, within_s):
        return
    one_at_a_time = ctx.runtime.duty("timers", 0) if ctx.order.is_packed else nullcontext(True)
    with one_at_a_time as mine, suppress(ProviderError):
        with ctx.runtime.db.read() as session:
            timer_at, now = instances.timer_at(session, instance.id) or 0, ctx.now()
        if mine and _is_too_soon(ctx, timer_at, within_s):
            ctx.provider.extend(instance.machine_id or "", within_s)
            with ctx.commit():
                instance.timer_at = now + within_s


def _is_too_soon(ctx: StepContext, timer_at: float, within_s: float) -> bool:
    return ctx.now() + within_s > timer_at + ctx.settings.dead_man_grace / 4


def _defend_bid(ctx: StepContext) -> None:
    instance, machine_id = ctx.instance, ctx.instance.machine_id or ""
    rival = ctx.provider.rival_bid(ctx.offer, machine_id)
    if rival is None:
        return
    with ctx.runtime.db.read() as session:
        snapshot = offer_cache.snapshot(ctx.runtime, session)
    ceiling = snapshot.ranker.rent_ceiling(ctx.machine_spec, ctx.offer)
    raised = bids.raised_rent(instance.rent_usd_per_hour, rival, ceiling, ctx.settings.bid_margin)
    if raised is not None:
        metering.change_rent(instance, ctx.provider.raise_bid(machine_id, raised), ctx.now())
        ctx.note("bid", f"a rival bids ${rival:.3f}/h; ours is now ${instance.usd_per_hour:.3f}/h")
