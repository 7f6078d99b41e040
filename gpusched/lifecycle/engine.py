"""Runs one step: claim its row, work outside any transaction, write back under the token."""

import logging
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from gpusched.errors import ServiceError
from gpusched.lifecycle import transitions
from gpusched.lifecycle.allocations import monitor, results
from gpusched.lifecycle.context import NotSaved, StepContext, Superseded
from gpusched.lifecycle.gang import coordination
from gpusched.lifecycle.instances import boot, launch, probe, sharing, teardown, transcripts
from gpusched.lifecycle.traffic import book_traffic
from gpusched.lifecycle.transitions import Transition
from gpusched.providers.base import Provider
from gpusched.runtime import Runtime
from gpusched.store import orders, steps
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState, Step
from gpusched.store.steps import StepMessage

log = logging.getLogger(__name__)

MOST_CRASHES = 5
CRASHED = "crashed with"
LONGEST_COUNTDOWN_S = 60

# A handler returns None once it has closed the order.
HANDLERS: dict[Step, Callable[[StepContext], Transition | None]] = {
    Step.LAUNCH: launch.launch_job,
    Step.AWAIT_READY: boot.await_ready,
    Step.PROBE: probe.probe_network,
    Step.MONITOR: monitor.monitor_order,
    Step.SETTLE: teardown.settle_cost,
}


def run_step(runtime: Runtime, step: Step, row_id: str, token: int) -> str:
    """Returns the outcome in words, for Flower.

    Does nothing if the token is out of date, so a message may arrive any number of times.
    """
    with runtime.db.write() as session:
        claimed = steps.claim(session, step, row_id, token, runtime.now(), runtime.settings.lease)
    if claimed is None:
        return "skipped: the message is out of date"
    order, job = claimed
    row = order.active
    if runtime.now() - (row.next_run_at or 0) > runtime.settings.unreachable_timeout:
        order.allocation.unreachable_since = None  # nobody polled meanwhile, so nothing is known
    claim = type(row), row.id, row.token
    with ExitStack() as stack:
        lease = stack.enter_context(runtime.leases.hold(*claim))
        ctx = StepContext(runtime, order, job, lease, stack)
        order_id = order.id
        try:
            stack.enter_context(transcripts.recorded(runtime, job))
            coordination.follow_peers(ctx)
            reached = coordination.milestones(order)
            apply_transition(ctx, HANDLERS[step](ctx))
            if ctx.peers and coordination.milestones(order) != reached:
                coordination.tell_peers(runtime, order, ctx.peers)
            outcome = _outcome(order)
        except Superseded:
            outcome = "taken over by another worker"
            log.warning("%s was taken over by another worker", step, extra=ctx.log_ids)
        except (NotSaved, ServiceError) as error:
            outcome = f"will try again: {error}"
            log.warning("%s: %s", step, error, extra=ctx.log_ids)  # it reruns when its lease ends
        except Exception as error:
            outcome = f"{CRASHED} {type(error).__name__}; see the worker's log"
            log.exception("%s crashed", step, extra=ctx.log_ids)
            with suppress(Superseded, NotSaved):
                fresh = StepContext(runtime, _reread(runtime, order_id, claim), job, lease, stack)
                fresh.traffic = ctx.traffic
                _recover(fresh, step, error)
        with suppress(ServiceError):
            book_traffic(runtime, order_id, ctx.traffic)
    return outcome


def _outcome(order: Order) -> str:
    row, end = order.active, order.attempt.end_reason
    state = "closed" if order.closed_at is not None else str(row.state)
    error = row.last_error if order.closed_at is None else None
    return state + (f" ({end})" if end else "") + (f", held up: {error}" if error else "")


def apply_transition(ctx: StepContext, transition: Transition | None) -> None:
    """Commit the step's result, release its lease, and send the message for the next step."""
    if transition is None:
        return
    is_ending = transition.state == InstanceState.TERMINATING != ctx.instance.state
    # After a crash, that question might be what crashed.
    if is_ending and CRASHED not in (ctx.row.last_error or "") and sharing.is_worth_cleaning(ctx):
        transition = Transition(AllocationState.CLEANING)
    state = (
        InstanceState.READY if isinstance(transition.state, AllocationState) else transition.state
    )
    concerns_others, messages = (
        ctx.order.is_packed and state != ctx.instance.state,
        list[StepMessage](),
    )
    with ctx.commit(lock_queue=concerns_others) as session:
        if concerns_others:
            transition, messages = sharing.coordinate(ctx, session, transition)
        if transition:
            messages += _schedule(ctx, transition)
    ctx.runtime.send_steps(messages)
    if transition is None:
        ctx.runtime.ask_for_match()


def _schedule(ctx: StepContext, transition: Transition) -> list[StepMessage]:
    delay_s = 0 if ctx.row.woken else max(transition.delay_s, 0)
    transitions.enter(ctx.order, transition.state, ctx.now() + delay_s)
    row = ctx.order.active
    row.transfer, row.last_error = transition.transfer, transition.error
    row.retry_count = row.retry_count + 1 if transition.error else 0
    # Longer waits are left to reconcile, so that workers do not hold thousands of timers.
    if delay_s > min(ctx.settings.poll_interval, LONGEST_COUNTDOWN_S):
        row.message_at = 0
        return []
    return [steps.message(ctx.order)]


def _reread(runtime: Runtime, order_id: str, claim: tuple[steps.Model, str, int]) -> Order:
    """The order as it was last committed, if this step still holds its lease."""
    with runtime.db.write() as session:
        (order,) = orders.lock(session, [order_id])
    row = order.active
    if (type(row), row.id, row.token) != claim or not row.lease_until:
        raise Superseded
    return order


def _recover(ctx: StepContext, step: Step, error: Exception) -> None:
    """A bug must not keep a machine billing: after a few tries, go on to the teardown."""
    row, settings = ctx.row, ctx.settings
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Not the error's own text, which may quote a job's `env` or a provider's reply.
    what = (isinstance(error, OSError) and error.strerror) or f"in {frames[-1].f_code.co_name}"
    detail = f"{step} {CRASHED} {type(error).__name__} ({what}); see the worker's log"
    if CRASHED not in (row.last_error or ""):
        row.retry_count = 0
    in_adapter = any(isinstance(frame.f_locals.get("self"), Provider) for frame in frames)
    if step == Step.LAUNCH and in_adapter:
        # Until after a create is known to have failed, so that the job then tries the others.
        pause_s = settings.cooldown + 2 * (settings.listing_grace + settings.poll_interval)
        ctx.pause_provider(detail, pause_s)
    # On the same queue, or a crash in a transfer would never come twice in a row.
    transition = replace(ctx.retry(detail), transfer=row.transfer)
    if row.retry_count >= MOST_CRASHES:
        nothing_bought = in_adapter and row.state == InstanceState.REQUESTED
        reason = EndReason.ERROR if nothing_bought else EndReason.CRASHED
        transition = _after_repeated_crashes(ctx, reason, detail) or transition
    apply_transition(ctx, transition)


def _after_repeated_crashes(ctx: StepContext, reason: EndReason, detail: str) -> Transition | None:
    """None for a teardown, which can only be tried again."""
    instance, state = ctx.instance, ctx.row.state
    if state == InstanceState.TERMINATING:
        if instance.alarmed_at is None:
            instance.alarmed_at = ctx.now()
            ctx.note("stuck", teardown.stuck_warning(instance, detail))
        return None
    if state == AllocationState.COLLECTING:
        results.give_up(ctx, detail)
        return ctx.again()
    if state in (AllocationState.HELD, AllocationState.CLEANING, InstanceState.IDLE):
        return Transition(InstanceState.TERMINATING)
    return ctx.end(ctx.attempt.stop_reason or reason, detail)
