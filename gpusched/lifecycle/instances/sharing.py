"""What an order's end, or a change of its instance's state, means for the machine's other jobs."""

from dataclasses import replace

from gpusched.billing import booking
from gpusched.lifecycle import attempts, transitions
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.transitions import Transition
from gpusched.scheduler import warm
from gpusched.store import Session, jobs, orders, steps
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState
from gpusched.store.steps import StepMessage

# The endings that say nothing against the machine.
JOBS_OWN = frozenset(
    {EndReason.COMPLETED, EndReason.FAILED, EndReason.OUTPUTS_LOST, EndReason.CANCELLED}
    | {EndReason.TIMEOUT, EndReason.BUDGET, EndReason.INVALID, EndReason.STOPPED_EARLY}
)
_UP = (InstanceState.READY, InstanceState.PARKED)


def may_get_company(ctx: StepContext) -> bool:
    """Whether another job is likely to want the machine, or this one to run on it again."""
    if ctx.instance.reuse_key is None:
        return False
    if ctx.job.group_id or ctx.instance.split or ctx.spec.keep_warm or ctx.spec.keep_on_failure:
        return True
    with ctx.runtime.db.read() as session:
        return jobs.any_pending(session) or bool(jobs.waiting_children(session, ctx.job.id))


def is_worth_cleaning(ctx: StepContext) -> bool:
    """For an order that has ended: whether its machine should stay."""
    instance, attempt, allocation = ctx.order
    if instance.state != InstanceState.READY or allocation.state == AllocationState.CLEANING:
        return False
    is_sound = attempt.end_reason in JOBS_OWN and instance.machine_state == "running"
    # The GPU would wait while outputs are copied over the worker's own link.
    copies_slowly = ctx.spec.exports and not ctx.runtime.artifacts.bucket.may_sign
    if not (instance.reuse_key and is_sound) or allocation.unreachable_since or copies_slowly:
        return False
    with ctx.runtime.db.read() as session:
        return bool(ctx.spec.keep_warm) or warm.is_wanted(ctx.runtime, session, ctx.order)


def coordinate(
    ctx: StepContext, session: Session, transition: Transition
) -> tuple[Transition | None, list[StepMessage]]:
    """Apply a change of a packed instance's state to its other orders. Needs the queue's lock.

    Returns what is left for this order to do, and the messages for the others.
    """
    instance, now = ctx.instance, ctx.now()
    others = orders.lock_beside(session, ctx.order)
    if isinstance(transition.state, AllocationState):
        return transition, _resume_all(ctx, others)
    if transition.state == InstanceState.TERMINATING and others:
        if instance.state not in _UP and ctx.attempt.end_reason in JOBS_OWN:
            close_early(session, ctx.order, now, ctx.settings.max_losses)
            transitions.enter(others[0], instance.state, now)
            return None, [steps.message(others[0])]
        if instance.state in _UP and any(
            o.allocation.state != AllocationState.CLEANING for o in others
        ):
            return _stay(ctx, transition, others)
    for order in others:
        steps.suspend(order.allocation)
    if transition.state == InstanceState.TERMINATING:
        end_with(ctx.order, others, now)
    return transition, []


def _stay(
    ctx: StepContext, transition: Transition, others: list[Order]
) -> tuple[Transition, list[StepMessage]]:
    """Others are at work, so this order can only be cleared away, or wait for them."""
    is_again = ctx.allocation.state == AllocationState.CLEANING
    if ctx.attempt.end_reason not in JOBS_OWN:
        ctx.instance.reuse_key = None
    messages = _resume_all(ctx, others) if ctx.instance.state == InstanceState.PARKED else []
    delay_s = ctx.settings.poll_interval if is_again else 0
    return replace(transition, state=AllocationState.CLEANING, delay_s=delay_s), messages


def _resume_all(ctx: StepContext, waiting: list[Order]) -> list[StepMessage]:
    for order in waiting:
        allocation = order.allocation
        is_new = allocation.state == AllocationState.PENDING
        allocation.unreachable_since = None
        allocation.parks &= ctx.allocation.parks  # a machine that was given up is not awaited again
        transitions.enter(order, AllocationState.STAGING if is_new else allocation.state, ctx.now())
    return list(map(steps.message, waiting))


def end_with(ended: Order, others: list[Order], now: float) -> None:
    """The other orders go with their machine. Its teardown closes them in turn."""
    for order in others:
        attempt = order.attempt
        if attempt.end_reason is None:
            attempt.end_reason, attempt.end_detail = (
                ended.attempt.end_reason,
                ended.attempt.end_detail,
            )
            attempt.ended_at = now
        transitions.finish_allocation(order)


def close_early(
    session: Session, order: Order, now: float, max_losses: int, needed_until: float | None = None
) -> None:
    """Free the job of an order that has no process on its machine, and book its share."""
    if order.attempt.live:
        attempts.release(session, order, now, max_losses)
    transitions.finish_allocation(order)
    booking.leave(session, order, now, needed_until)
