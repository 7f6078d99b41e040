"""Asking the provider about an order's machine, and what its answer means."""

from dataclasses import replace

from gpusched.billing import metering
from gpusched.lifecycle.endings import EndReason
from gpusched.lifecycle.engine import ACCESS, MONITOR, READY, StepContext, Transition
from gpusched.providers.base import Machine, ProviderError
from gpusched.store import markets, orders


def sight(ctx: StepContext) -> Machine | None:
    """The machine as it is now. None while it is missing, but not yet proven gone."""
    order = ctx.order
    assert order.machine_id is not None
    began = ctx.now()
    machine = ctx.provider.machine(order.machine_id)
    # Just after a create, even "no such machine" may be the provider lagging behind itself.
    if machine is None or (machine.state == "gone" and order.seen_at is None):
        if not stays_missing(ctx, began):
            return None
        machine = machine or Machine(id=order.machine_id, state="gone")
    record(ctx, machine)
    return machine


def stays_missing(ctx: StepContext, look_began: float) -> bool:
    """True on a second miss, begun a grace period after the first."""
    order = ctx.order
    if order.absent_since is None:
        order.absent_since = ctx.now()
        return False
    return look_began - order.absent_since >= ctx.settings.listing_grace


def record(ctx: StepContext, machine: Machine) -> None:
    order, now = ctx.order, ctx.now()
    if machine.state == "gone" and order.absent_since and not order.changed_at:
        until = order.terminate_sent_at or order.absent_since
        machine = replace(machine, billed_until=machine.billed_until or until)
    if order.seen_at is None and machine.created_at and order.create_sent_at:
        metering.backdate(order, max(machine.created_at, order.create_sent_at))
    metering.follow(order, machine, _changed_at(ctx, machine, now))
    order.machine_state, order.seen_at = machine.state, now
    order.changed_at = order.absent_since = None
    # Once pinned, an address changes only with the same host key.
    if machine.access is not None:
        access = machine.access.inside(ctx.access.container) if order.access else machine.access
        order.access = ACCESS.dump_python(access, mode="json")
    if machine.ports:
        order.ports = dict(machine.ports)


def _changed_at(ctx: StepContext, machine: Machine, now: float) -> float:
    """About when the machine came into this state, on the side that makes the cost higher."""
    order = ctx.order
    last_seen = order.seen_at or order.held_from or now
    if not order.rental or machine.state == order.machine_state:
        return now
    with ctx.runtime.db.read() as session:
        state = markets.find_state(session, order.provider)
        if from_listing := orders.changed_at(session, order.id):
            return from_listing
    if order.step in (READY, MONITOR) and order.seen_at and state:
        last_seen = max(last_seen, state.listed_at or 0)  # or that listing would have said so
    if order.started_at:
        last_seen = max(last_seen, order.started_at + order.elapsed_s, order.ended_at or 0)
    poll_s = ctx.settings.poll_interval
    if machine.state == "running" and now - last_seen > 1.5 * poll_s:
        return last_seen  # looks were missed, so it may have billed all along
    return metering.moment_of_change(min(last_seen, now), now, poll_s)


def verdict(ctx: StepContext, machine: Machine) -> Transition | None:
    """The ending that the machine's state calls for, if any."""
    order, limit = ctx.order, ctx.spec.max_price
    words = f" ({machine.detail})" if machine.detail else ""
    if machine.state in ("booting", "queued", "running"):
        if (
            order.rental
            and limit is not None
            and order.usd_per_hour > limit + metering.RATE_TOLERANCE
        ):
            detail = f"{order.provider} bills ${order.usd_per_hour:.4f}/h, over the limit ${limit}"
            return ctx.end(EndReason.OVERPRICED, detail)
        return None
    reachable = not order.rental  # a pool keeps the order's folder
    if machine.job_fault:
        return ctx.end(
            EndReason.FAILED, f"{order.provider} ended the job{words}", reachable=reachable
        )
    if order.rental and _is_out_of_funds(ctx):
        return ctx.end(EndReason.NO_FUNDS, pause_for_funds(ctx), reachable=False)
    if machine.state == "stopped" or "preempted" in machine.detail.lower():
        if order.rental and order.kind == "spot" and order.rent_from is not None:
            ctx.remember("preempted", (order.rent_until or ctx.now()) - order.rent_from)
        return ctx.end(
            EndReason.PREEMPTED, f"preempted on {order.provider}{words}", reachable=reachable
        )
    if machine.state == "failed":
        return bad_host(ctx, f"{order.provider} says that the machine failed{words}")
    return ctx.end(EndReason.LOST, f"the machine is gone{words}", reachable=reachable)


def bad_host(ctx: StepContext, detail: str, end: EndReason = EndReason.BAD_HOST) -> Transition:
    if ctx.order.rental:
        ctx.remember("broken", 1)
    return ctx.end(end, detail, reachable=False)


def _is_out_of_funds(ctx: StepContext) -> bool:
    """Asked once a poll, since machines are often lost together."""
    name, answers = ctx.order.provider, ctx.runtime.balances
    if name not in answers or ctx.now() - answers[name][0] >= ctx.settings.poll_interval:
        try:
            answers[name] = ctx.now(), ctx.provider.balance()
        except ProviderError:
            return False
    balance = answers[name][1]
    return balance is not None and balance <= 0


def pause_for_funds(ctx: StepContext) -> str:
    return pause(ctx, f"the balance at {ctx.order.provider} is empty; add funds")


def pause(ctx: StepContext, reason: str, seconds: float | None = None) -> str:
    """Buy nothing from this provider for so long, or else for the cooldown."""
    until = ctx.now() + (seconds or ctx.settings.cooldown)
    with ctx.runtime.db.write() as session:
        state = markets.state(session, ctx.order.provider)
        if until > (state.paused_until or 0):
            state.paused_until, state.pause_reason = until, reason
    return reason
