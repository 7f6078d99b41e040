"""settle_cost: end the machine, confirm that it is gone, book its cost and free its job."""

from contextlib import suppress

from gpusched.billing import booking, budgets, metering, shares
from gpusched.lifecycle import attempts, transitions
from gpusched.lifecycle.allocations import agent, closing
from gpusched.lifecycle.context import StepContext, WrongAccount
from gpusched.lifecycle.instances import idle, sharing, status, trial
from gpusched.lifecycle.transitions import Transition
from gpusched.providers.base import Declined, Provider, ProviderError, RateLimited
from gpusched.remote.errors import RemoteError
from gpusched.store import Session, events, instances, orders, steps
from gpusched.store.budgets import forget_days
from gpusched.store.models import Instance
from gpusched.store.orders import Order
from gpusched.store.states import InstanceState
from gpusched.store.steps import StepMessage

STUCK_REMINDER_S = 3600


def settle_cost(ctx: StepContext) -> Transition | None:
    instance = ctx.instance
    if instance.state == InstanceState.IDLE:
        return idle.keep_or_end(ctx)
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
    if ctx.attempt.live and (transition := closing.finish_results(ctx)):
        return transition
    _close(ctx)
    ctx.runtime.ask_for_match()
    closing.clear_inbox(ctx)
    return None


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
        ctx.note("stuck", stuck_warning(instance, cause))
    if not instance.rental and attempt.live and trying_s > settings.unreachable_timeout:
        if waiting := closing.finish_results(ctx):
            return waiting
        ctx.note("abandoned", f"{instance.provider} cannot confirm the end; the job goes on")
        with ctx.commit(lock_queue=True) as session:
            if attempt.live:
                attempts.release(session, ctx.order, now, settings.max_losses)
        ctx.runtime.ask_for_match()
    error = cause if isinstance(cause, RateLimited) else f"ending the machine: {cause}"
    return ctx.retry(error, longest_s=settings.poll_interval * (1 if attempt.live else 6))


def stuck_warning(instance: Instance, cause: Exception | str) -> str:
    problem = f"teardown of {instance.provider} machine {instance.machine_id} is stuck"
    if not instance.rental:
        return f"{problem}. Check that the pool can be reached. The last try: {cause}"
    return (
        f"{problem}, billing up to ${instance.usd_per_hour:.3f}/h. gpusched keeps trying; to stop"
        f" the bill now, delete the machine in the provider's console. The last try: {cause}"
    )


def _close(ctx: StepContext) -> None:
    """The instance closes with its last order. Until then each passes the step on to the next."""
    instance, attempt = ctx.instance, ctx.attempt
    if instance.rental and instance.access:
        with suppress(RemoteError, OSError):
            ctx.host.close()
    if attempt.live:
        closing.learn(ctx)
    if instance.held_from is not None and instance.rental:
        ctx.note("settled", f"the machine is gone; ${shares.cost(ctx.order, ctx.now()).total:.4f}")
    with ctx.commit(lock_queue=True) as session:
        now, most = ctx.now(), ctx.settings.max_losses
        if others := orders.lock_beside(session, ctx.order):
            sharing.close_early(session, ctx.order, now, most)
            transitions.enter(others[0], InstanceState.TERMINATING, now)
        else:
            with session.no_autoflush:
                if attempt.live:
                    attempts.release(session, ctx.order, now, most)
                booking.close(session, ctx.order, now)
    ctx.runtime.send_steps(map(steps.message, others[:1]))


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
    attempt.charges = []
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
    budgets.commit(session, [(attempt, shares.spent(order, now))], now)
    forget_days(session)  # today's total may not have included this order
    message = f"{provider.name} has machine {machine_id} for a closed order; ending it"
    events.record(session, now, "reaped", message, attempt.job_id, order.id)
    return steps.message(order)
