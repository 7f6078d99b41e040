"""Asks the provider about an instance's machine, and records the answer."""

from dataclasses import replace

from gpusched.billing import metering
from gpusched.lifecycle.context import ACCESS, StepContext
from gpusched.providers.base import Declined, Machine, ProviderError, StopCause
from gpusched.store import instances, markets
from gpusched.store.states import InstanceState


def poll(ctx: StepContext) -> Machine | None:
    """The machine as it is now. None while it is missing, but not yet proven gone."""
    instance = ctx.instance
    assert instance.machine_id is not None
    began = ctx.now()
    machine = ctx.provider.machine(instance.machine_id)
    # Just after a create, even "no such machine" may be the provider lagging behind itself.
    if machine is None or (machine.state == "gone" and instance.seen_at is None):
        if not stays_missing(ctx, began):
            return None
        machine = machine or Machine(id=instance.machine_id, state="gone")
    record(ctx, machine)
    return machine


def try_poll(ctx: StepContext) -> Machine | None:
    """Like `poll`, but None too if the provider cannot be asked."""
    try:
        return poll(ctx)
    except ProviderError:
        return None


def is_running(ctx: StepContext) -> bool | None:
    """Whether the machine may still be running. None if its provider cannot be reached."""
    try:
        machine = poll(ctx) if ctx.offer.is_disposable else None
    except ProviderError as error:
        return True if isinstance(error, Declined) else None
    return machine is None or machine.state == "running"


def is_synced(state: InstanceState) -> bool:
    """Whether the provider's listing wakes an instance in this state when its machine changes."""
    return state in (InstanceState.BOOTING, InstanceState.READY, InstanceState.IDLE)


def stays_missing(ctx: StepContext, poll_began: float) -> bool:
    """True on a second miss, begun a grace period after the first."""
    instance = ctx.instance
    if instance.absent_since is None:
        instance.absent_since = ctx.now()
        return False
    return poll_began - instance.absent_since >= ctx.settings.listing_grace


def record(ctx: StepContext, machine: Machine) -> None:
    instance, now = ctx.instance, ctx.now()
    is_guess = not (instance.rent_until or machine.billed_until or instance.terminate_sent_at)
    if machine.state == "gone" and instance.absent_since and not instance.changed_at:
        until = instance.terminate_sent_at or instance.absent_since
        machine = replace(machine, billed_until=machine.billed_until or until)
    if instance.seen_at is None and machine.created_at and instance.create_sent_at:
        metering.backdate(instance, max(machine.created_at, instance.create_sent_at))
    if _may_have_run_unseen(ctx, machine):
        instance.rent_from = instance.seen_at or instance.held_from
    metering.follow(instance, machine, _changed_at(ctx, machine, now), _in_use_since(ctx))
    if is_guess and instance.rent_until:
        instance.estimated_stop_at = instance.rent_until
    instance.machine_state, instance.seen_at = machine.state, now
    instance.changed_at = instance.absent_since = None
    # Once pinned, an address changes only with the same host key.
    if machine.access is not None:
        access = machine.access.inside(ctx.access.container) if instance.access else machine.access
        instance.access = ACCESS.dump_python(access, mode="json")
    instance.private_address = machine.private_address or instance.private_address
    if machine.ports:
        instance.ports = dict(machine.ports)


def _may_have_run_unseen(ctx: StepContext, machine: Machine) -> bool:
    """Whether a rental has come up and gone between two looks, where booting is free."""
    instance = ctx.instance
    if not instance.rental or machine.state != "gone" or instance.rent_from is not None:
        return False
    unseen_s = ctx.now() - (instance.seen_at or instance.held_from or 0)
    was_taken = machine.stop_cause == StopCause.PREEMPTED
    is_late = unseen_s > ctx.settings.listing_grace + 6 * ctx.settings.poll_interval
    return ctx.attempt.end_reason is None and (was_taken or is_late)


def _in_use_since(ctx: StepContext) -> float | None:
    """When a command first ran on the machine, or a later time."""
    return ctx.allocation.started_at or (ctx.allocation.staging_at if ctx.instance.split else None)


def _changed_at(ctx: StepContext, machine: Machine, now: float) -> float:
    """About when the machine came into this state, on the side that makes the cost higher."""
    instance, allocation = ctx.instance, ctx.allocation
    last_seen = instance.seen_at or instance.held_from or now
    if not instance.rental or machine.state == instance.machine_state:
        return now
    with ctx.runtime.db.read() as session:
        state = markets.find_state(session, instance.provider)
        if from_listing := instances.changed_at(session, instance.id):
            return from_listing
    if is_synced(instance.state) and ctx.attempt.end_reason is None and instance.seen_at and state:
        last_seen = max(last_seen, state.listed_at or 0)  # or that listing would have said so
    if allocation.started_at:
        last_seen = max(
            last_seen, allocation.started_at + allocation.elapsed_s, ctx.attempt.ended_at or 0
        )
    poll_s = ctx.settings.poll_interval
    if machine.state == "running" and now - last_seen > 1.5 * poll_s:
        return last_seen  # polls were missed, so it may have billed all along
    return metering.moment_of_change(min(last_seen, now), now, poll_s)
