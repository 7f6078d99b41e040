"""Keeps a running rental: raises its bid against rivals, and extends its provider's timer."""

from contextlib import suppress

from gpusched.billing import metering
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.context import StepContext
from gpusched.placement import bids
from gpusched.providers.base import ProviderError
from gpusched.scheduler import offer_cache


def is_bidding(ctx: StepContext) -> bool:
    return ctx.instance.rental and ctx.offer.biddable


def review(ctx: StepContext) -> None:
    instance = ctx.instance
    with suppress(ProviderError):
        _extend_timer(ctx)
    if (
        not is_bidding(ctx)
        or ctx.now() - instance.bid_checked_at < ctx.settings.scan_interval * 0.9
    ):
        return
    instance.bid_checked_at = ctx.now()
    with suppress(ProviderError):
        _defend_bid(ctx)


def _extend_timer(ctx: StepContext) -> None:
    instance, now = ctx.instance, ctx.now()
    if (
        instance.timer_at is None
        or instance.machine_id is None
        or not ctx.provider.capabilities.extends_timer
    ):
        return
    within_s = time_limits.end_within_s(ctx, extendable=True)
    if (
        within_s is not None
        and now + within_s > instance.timer_at + ctx.settings.dead_man_grace / 4
    ):
        ctx.provider.extend(instance.machine_id, within_s)
        instance.timer_at = now + within_s


def _defend_bid(ctx: StepContext) -> None:
    instance, machine_id = ctx.instance, ctx.instance.machine_id or ""
    rival = ctx.provider.rival_bid(ctx.offer, machine_id)
    if rival is None:
        return
    with ctx.runtime.db.read() as session:
        snapshot = offer_cache.snapshot(ctx.runtime, session)
    ceiling = snapshot.ranker.rent_ceiling(ctx.spec, ctx.offer)
    raised = bids.raised_rent(instance.rent_usd_per_hour, rival, ceiling, ctx.settings.bid_margin)
    if raised is not None:
        metering.change_rent(instance, ctx.provider.raise_bid(machine_id, raised), ctx.now())
        ctx.note("bid", f"a rival bids ${rival:.3f}/h; ours is now ${instance.usd_per_hour:.3f}/h")
