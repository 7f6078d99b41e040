"""settle_cost: end the machine, confirm that it is gone, book its cost and free its job."""

from contextlib import suppress

from gpusched.billing import budgets, metering
from gpusched.errors import ServiceError
from gpusched.lifecycle import attempts, transitions
from gpusched.lifecycle.allocations import agent, exporting, uploads
from gpusched.lifecycle.context import StepContext, WrongAccount
from gpusched.lifecycle.instances import status, trial
from gpusched.lifecycle.transitions import Transition
from gpusched.placement.memory import run_subject
from gpusched.providers.base import Declined, Provider, ProviderError, RateLimited
from gpusched.remote.errors import RemoteError
from gpusched.store import Session, events, instances, steps
from gpusched.store.budgets import forget_days
from gpusched.store.orders import Order
from gpusched.store.states import EndReason, InstanceState
from gpusched.store.steps import StepMessage

STUCK_REMINDER_S = 3600


def settle_cost(ctx: StepContext) -> Transition | None:
    instance = ctx.instance
    if ctx.attempt.live and (transition := trial.check_machine(ctx)):
        return transition
    if instance.machine_id is not None:
        instance.teardown_began_at = instance.teardown_began_at or ctx.now()
        try:
            if not _tear_down(ctx):
                return _not_gone_yet(ctx, f"{instance.provider} still lists the machine")
        except ProviderError as error:
            if not _needs_no_proof(ctx, error):
                return _not_gone_yet(ctx, error)
    instance.held_until = instance.held_until or instance.terminate_sent_at
    if ctx.attempt.live and (transition := _finish_results(ctx)):
        return transition
    _close(ctx)
    ctx.runtime.ask_for_match()
    if ctx.allocation.urls_renewed_at is not None:
        with suppress(ServiceError):  # housekeeping tries again
            agent.inbox(ctx).clear()
    return None


def _finish_results(ctx: StepContext) -> Transition | None:
    """What needs the store but not the machine."""
    try:
        may_copy = agent.is_direct(ctx) and not agent.state(ctx).is_complete
        if may_copy and not ctx.take_transfer_slot():
            return ctx.queue_transfer()
        uploads.take_leftovers(ctx)
    except ServiceError as error:
        if ctx.attempt.stop_reason != EndReason.CANCELLED and not agent.state(ctx).is_complete:
            return ctx.retry(error)
    return exporting.export_outputs(ctx)


def _tear_down(ctx: StepContext) -> bool:
    """Whether the provider has confirmed that the machine is gone."""
    instance, provider = ctx.instance, ctx.provider
    assert instance.machine_id is not None
    if not provider.capabilities.lists_machines:
        return provider.terminate(instance.machine_id)
    if instance.held_from is None:  # handed over by a worker that had lost the order
        metering.start_unseen(
            instance, instance.create_done_at or instance.create_sent_at or ctx.now()
        )
    # An earlier try may have worked; and the state and running total are lost with the machine.
    is_unknown = instance.rent_from is None or instance.billed_usd is not None
    if instance.rental and (instance.terminate_sent_at or is_unknown):
        with suppress(Exception):  # not even a bug in the poll may hold the teardown up
            if _is_gone(ctx):
                return True
    elif agent.is_direct(ctx) and provider.self_destruct and instance.rent_until is None:
        status.try_poll(ctx)  # it may have ended itself some time ago
    earlier = instance.terminate_sent_at
    with ctx.commit():
        instance.terminate_sent_at = ctx.now()
    try:
        proven = provider.terminate(instance.machine_id)
    except Declined:
        instance.terminate_sent_at = earlier
        raise
    # Finding nothing means that the earlier try worked. Otherwise this one did, just now.
    instance.terminate_sent_at = earlier if proven and earlier else ctx.now()
    return proven or _is_gone(ctx)


def _is_gone(ctx: StepContext) -> bool:
    machine = status.poll(ctx)
    return machine is not None and machine.state == "gone"


def _needs_no_proof(ctx: StepContext, error: ProviderError) -> bool:
    instance = ctx.instance
    if isinstance(error, WrongAccount):
        return not ctx.attempt.live  # the user has forced the cancel, and so vouches for it
    # Nothing can be running in a slot where nothing was started or submitted.
    return (
        not instance.rental
        and instance.create_sent_at is None
        and ctx.allocation.started_at is None
    )


def _not_gone_yet(ctx: StepContext, cause: ProviderError | str) -> Transition:
    """Retried for ever, loudly. Only a pool's job is let go, since nothing bills there."""
    instance, attempt, settings, now = ctx.instance, ctx.attempt, ctx.settings, ctx.now()
    trying_s = now - (instance.teardown_began_at or now)
    is_overdue = trying_s > settings.teardown_alarm or isinstance(cause, WrongAccount)
    if is_overdue and now - (instance.alarmed_at or 0) > STUCK_REMINDER_S:
        instance.alarmed_at = now
        billing = f", billing up to ${instance.usd_per_hour:.3f}/h" if instance.rental else ""
        ctx.note("stuck", f"teardown of {instance.machine_id} is stuck{billing}: {cause}")
    if not instance.rental and attempt.live and trying_s > settings.unreachable_timeout:
        ctx.note("abandoned", f"{instance.provider} cannot confirm the end; the job goes on")
        with ctx.commit(lock_queue=True) as session:
            if attempt.live:
                attempts.release(session, ctx.order, now, settings.max_losses)
        ctx.runtime.ask_for_match()
    error = cause if isinstance(cause, RateLimited) else f"ending the machine: {cause}"
    return ctx.retry(error, longest_s=settings.poll_interval * (1 if attempt.live else 6))


def _close(ctx: StepContext) -> None:
    instance, attempt = ctx.instance, ctx.attempt
    if instance.rental and instance.access:
        with suppress(RemoteError, OSError):
            ctx.host.close()
    if attempt.live:
        _learn(ctx)
    with ctx.commit(lock_queue=True) as session, session.no_autoflush:
        now = ctx.now()
        if attempt.live:
            attempts.release(session, ctx.order, now, ctx.settings.max_losses)
        metering.book(instance, attempt, now)
        instance.lease_until, instance.next_run_at, instance.last_error = 0, None, None
        budgets.settle(session, instance, attempt, now)
        instances.release_claims(session, instance.id)


def _learn(ctx: StepContext) -> None:
    instance, attempt, allocation = ctx.order
    if allocation.started_at is not None and allocation.exit_code is None and instance.rental:
        # The last poll may be long past, and max_runtime must count what came after it.
        is_known = attempt.end_reason == EndReason.PREEMPTED or agent.is_direct(ctx)
        known_end = instance.rent_until if is_known else None
        ran_s = (known_end or attempt.ended_at or 0) - allocation.started_at
        allocation.elapsed_s = max(allocation.elapsed_s, ran_s)
    if instance.rental and attempt.end_reason in (EndReason.COMPLETED, EndReason.FAILED):
        ctx.remember("worked", 1)
    if attempt.end_reason == EndReason.COMPLETED and ctx.offer.gpu:
        work_s = attempt.base_work_s + allocation.elapsed_s
        ctx.remember("run_s", work_s, run_subject(ctx.spec, ctx.offer.gpu))
    if instance.held_from is not None and instance.rental:
        ctx.note("settled", f"the machine is gone; ${metering.cost(instance, ctx.now()).total:.4f}")


def reopen(
    session: Session,
    order: Order,
    provider: Provider,
    machine_id: str,
    created_at: float | None,
    now: float,
) -> StepMessage:
    """Send a closed order back to its teardown, since it has a machine after all.

    Needs the locks of the queue and of the order.
    """
    instance, attempt, _ = order
    instance.charges = []
    if instance.held_from is None:
        metering.start_unseen(instance, created_at or instance.create_sent_at or now)
    if instance.machine_state in (None, "gone", "running"):
        instance.rent_until = None
    instance.machine_id, instance.account, instance.seen_at = machine_id, provider.account, now
    instance.closed_at = instance.held_until = instance.absent_since = instance.changed_at = None
    instance.terminate_sent_at = instance.teardown_began_at = None
    instance.bill_final = False
    steps.revoke_leases(order)
    transitions.enter(order, InstanceState.TERMINATING, now)
    instances.reclaim(session, instance, instance.offer.get("claims", ()))
    budgets.commit(session, [(attempt, metering.spent(instance, now))], now)
    forget_days(session)  # today's total may not have included this order
    message = f"{provider.name} has machine {machine_id} for a closed order; ending it"
    events.record(session, now, "reaped", message, attempt.job_id, order.id)
    return steps.message(order)
