"""What is left to do for an order once none of its processes can be running."""

from contextlib import suppress

from gpusched.errors import ServiceError
from gpusched.lifecycle.allocations import agent, exporting, uploads
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.gang import ending
from gpusched.lifecycle.transitions import Transition
from gpusched.placement.memory import run_subject, setup_subject
from gpusched.store.states import EndReason

LEAST_SETUP_S = 1  # a shorter one was taken from the machine's cache


def finish_results(ctx: StepContext) -> Transition | None:
    """What needs the store but not the machine."""
    try:
        may_copy = agent.is_direct(ctx) and not agent.state(ctx).is_complete
        if may_copy and not ctx.take_transfer_slot():
            return ctx.queue_transfer()
        uploads.take_leftovers(ctx)
    except ServiceError as error:
        if ctx.attempt.stop_reason != EndReason.CANCELLED and not agent.state(ctx).is_complete:
            return ctx.retry(error)
    return ending.conclude(ctx) or exporting.export_outputs(ctx)


def learn(ctx: StepContext) -> None:
    instance, attempt, allocation = ctx.order
    if allocation.started_at is not None and allocation.exit_code is None and instance.rental:
        # The last poll may be long past, and max_runtime must count what came after it.
        is_known = attempt.end_reason == EndReason.PREEMPTED or agent.is_direct(ctx)
        known_end = instance.rent_until if is_known else None
        ran_s = (known_end or attempt.ended_at or 0) - allocation.started_at
        allocation.elapsed_s = max(allocation.elapsed_s, ran_s)
    if instance.rental and attempt.end_reason in (EndReason.COMPLETED, EndReason.FAILED):
        ctx.remember("worked", 1)
    setup_s = allocation.setup_s if instance.rental and ctx.spec.setup else None
    if setup_s and setup_s > LEAST_SETUP_S:
        ctx.remember("run_s", setup_s, setup_subject(ctx.spec))
    has_completed = all(each.attempt.end_reason == EndReason.COMPLETED for each in ctx.gang)
    if has_completed and not attempt.rank and ctx.offer.gpu:
        work_s = attempt.base_work_s + allocation.elapsed_s - (setup_s or 0)
        ctx.remember("run_s", work_s, run_subject(ctx.spec, ctx.offer.gpu))


def clear_inbox(ctx: StepContext) -> None:
    if ctx.allocation.urls_renewed_at is not None:
        with suppress(ServiceError):  # housekeeping tries again
            agent.inbox(ctx).clear()
