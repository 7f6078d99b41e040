"""Fetches checkpoints and outputs from a machine into the artifact store."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpusched.errors import ServiceError
from gpusched.lifecycle.allocations import agent, checkpoints, results, runs, uploads
from gpusched.lifecycle.context import NotSaved, StepContext, Superseded, brief, open_host
from gpusched.lifecycle.instances import parking, status
from gpusched.lifecycle.traffic import book_traffic
from gpusched.lifecycle.transitions import Transition
from gpusched.remote.channel import Traffic
from gpusched.remote.errors import InvalidResponse, RemoteError, Unreachable
from gpusched.remote.host import Host, PulledCheckpoint
from gpusched.remote.relay import KeepTrying
from gpusched.remote.source import FileChanged
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState
from gpusched.text import one_line

log = logging.getLogger(__name__)


def save_running_checkpoint(ctx: StepContext) -> float:
    """Returns how long to wait before the next try. Failing is no reason to stop the job."""
    try:
        pulled = _save_checkpoint(ctx, settled=False)
    except (RemoteError, ServiceError) as error:
        ctx.allocation.checkpoint_problem = brief(f"the transfer failed ({error})")
        return checkpoints.retry_s(ctx)
    except (Superseded, NotSaved):
        raise
    except Exception as error:
        ctx.allocation.checkpoint_problem = _crash(error)
        return ctx.spec.checkpoint_every
    return pulled.next_pull_s(ctx.spec.checkpoint_every, checkpoints.retry_s(ctx))


def _crash(error: Exception) -> str:
    """A bug in storing a save must cost neither the running job nor its outputs."""
    log.exception("storing a checkpoint crashed")
    return f"storing it crashed with {type(error).__name__}; see the worker's log"


def _save_checkpoint(ctx: StepContext, *, settled: bool) -> PulledCheckpoint:
    allocation, job = ctx.allocation, ctx.job
    artifacts, began = ctx.runtime.artifacts, ctx.now()
    keep_trying = _reconnecting(ctx, ctx.settings.last_fetch)
    if absent := [str(each.attempt.rank) for each in ctx.peers if not _holds_files(each)]:
        pulled = PulledCheckpoint(None, problem=f"node {', '.join(absent)} is not there")
    else:
        with _peer_hosts(ctx) as peers:
            pulled = ctx.host.pull_checkpoint(
                artifacts, job.id, runs.describe(ctx), job.checkpoint, settled, keep_trying, peers
            )
    allocation.checkpoint_problem = pulled.why_unsaved and brief(pulled.why_unsaved)
    allocation.awaited_save = pulled.awaited_save and one_line(pulled.awaited_save)
    ran_s = max(began - pulled.age_s - (allocation.started_at or began), 0)
    results.keep_checkpoint(ctx, pulled, min(ran_s, allocation.elapsed_s))
    return pulled


def _holds_files(order: Order) -> bool:
    _, attempt, allocation = order
    is_up = order.instance.state == InstanceState.READY and allocation.started_at is not None
    return is_up and attempt.end_reason not in (EndReason.LOST, EndReason.PREEMPTED)


@contextmanager
def _peer_hosts(ctx: StepContext) -> Iterator[list[Host]]:
    """Each node pays for its own traffic."""
    moved = [Traffic(tracker=ctx.traffic.tracker) for _ in ctx.peers]
    pairs = list(zip(ctx.peers, moved, strict=True))
    try:
        yield [open_host(ctx.runtime, peer, ctx.lease, each) for peer, each in pairs]
    finally:
        for peer, each in pairs:
            with suppress(ServiceError):
                book_traffic(ctx.runtime, peer.id, each)


def _reconnecting(ctx: StepContext, patience_s: float) -> KeepTrying:
    """Decides whether to reconnect in mid-transfer. Waiting here keeps what has arrived so far."""
    failing_since = time.monotonic()

    def keep_trying(has_progressed: bool) -> bool:
        nonlocal failing_since
        is_there = status.is_running(ctx)
        if has_progressed or _may_be_our_link(ctx, is_there):
            failing_since = time.monotonic()
        failing_s = time.monotonic() - failing_since
        if failing_s > patience_s:
            ctx.allocation.unreachable_since = ctx.now() - failing_s  # so the step waits no longer
            return False
        longest_s = ctx.settings.poll_interval
        pause_s = min(0.25 + failing_s, longest_s) if is_there else longest_s
        return is_there is not False and not ctx.lease.abort.wait(pause_s)

    return keep_trying


def _patience_s(ctx: StepContext) -> float:
    """How long the last fetch may go on failing."""
    succeeded = ctx.attempt.end_reason in (EndReason.COMPLETED, EndReason.STOPPED_EARLY)
    return ctx.settings.output_grace if succeeded else ctx.settings.last_fetch


def fetch_after_end(ctx: StepContext) -> Transition | None:
    """Fetch what an ended order left behind. Returns the next try, if one is needed."""
    attempt, allocation, settings = ctx.attempt, ctx.allocation, ctx.settings
    asked = attempt.stop_reason
    # Neither is a reason to hurry the fetch: the second is a move that the command's end overtook.
    if asked == EndReason.STOPPED_EARLY or asked == EndReason.MOVED != attempt.end_reason:
        ctx.withdraw_stop(asked)
    only_checks = not (ctx.stores_checkpoint or runs.stores_outputs(ctx))
    if not only_checks and not ctx.take_transfer_slot():
        if attempt.stop_asked_at is None or ctx.now() < attempt.stop_asked_at + settings.last_fetch:
            return ctx.queue_transfer()
        results.give_up(ctx, "no transfer slot came free in time")
        return None
    # A fetch that moves may take long, unless a cancel or a budget asks for the machine's end.
    already_waited_s = max((attempt.ended_at or 0) - (attempt.stop_asked_at or ctx.now()), 0)
    ctx.lease.patience_s = already_waited_s + settings.last_fetch
    try:
        if agent.is_direct(ctx) and not uploads.collect(ctx):
            return _await_delivery(ctx)
        if not agent.is_direct(ctx):
            fetch_results(ctx)
        allocation.state = AllocationState.HELD
    except (RemoteError, ServiceError) as error:
        is_there = status.is_running(ctx)
        if is_there is False and (parked := parking.resume_if_parked(ctx)):
            return parked
        if isinstance(error, Unreachable) and _may_be_our_link(ctx, is_there):
            allocation.unreachable_since = None
        allocation.unreachable_since = allocation.unreachable_since or ctx.now()
        if _may_try_again(ctx, error, is_there):
            return ctx.retry(error)
        results.give_up(ctx, error)
    return None


def _await_delivery(ctx: StepContext) -> Transition | None:
    attempt, now = ctx.attempt, ctx.now()
    ctx.allocation.unreachable_since = None
    if attempt.stop_asked_at is not None and now > attempt.stop_asked_at + ctx.lease.patience_s:
        results.give_up(ctx, "its upload did not end in time")
        return None
    delay_s = min(0.2 + (now - (attempt.ended_at or now)) / 10, ctx.settings.poll_interval)
    return Transition(AllocationState.COLLECTING, delay_s, transfer=True)


def _may_try_again(ctx: StepContext, error: Exception, is_there: bool | None) -> bool:
    patience_s, is_ours = _patience_s(ctx), isinstance(error, ServiceError)
    if is_ours and agent.is_direct(ctx) and is_there is False:
        return ctx.attempt.stop_reason != EndReason.CANCELLED  # the results may be in the bucket
    if is_ours and (agent.is_direct(ctx) or ctx.allocation.parks) and not ctx.attempt.stop_reason:
        # The machine delivers once the store is back, or else parks when its grace has run out.
        patience_s = max(patience_s, 2 * runs.describe(ctx).self_destruct_after_s)
    is_in_time = ctx.now() < (ctx.allocation.unreachable_since or 0) + patience_s
    return is_in_time and not ctx.lease.abort.is_set() and is_there is not False


def _may_be_our_link(ctx: StepContext, is_there: bool | None) -> bool:
    """Giving up would then save nothing, since the machine could not be ended either."""
    return is_there is None and not ctx.attempt.stop_reason


def fetch_results(ctx: StepContext) -> None:
    """After the command: its last checkpoint and its outputs. Raises if worth another try."""
    spec = ctx.spec
    with _holding_off_dead_man(ctx):
        if ctx.stores_checkpoint and ctx.attempt.end_reason != EndReason.COMPLETED:
            _save_last_checkpoint(ctx)
        if spec.outputs and ctx.is_last_attempt():
            _fetch_outputs(ctx)


def _save_last_checkpoint(ctx: StepContext) -> None:
    """Raises only if another try may succeed, since the outputs are waiting."""
    settled = all(o.allocation.exited_cleanly and not o.allocation.exit_code for o in ctx.gang)
    try:
        pulled = _save_checkpoint(ctx, settled=settled)
    except (InvalidResponse, FileChanged) as error:
        ctx.note("warning", f"The job's last save was not stored: {error}")
    except (RemoteError, ServiceError, Superseded, NotSaved):
        raise
    except Exception as error:
        ctx.note("warning", f"The job's last save was not stored: {_crash(error)}")
    else:
        if pulled.problem and not pulled.save:
            ctx.note("skipped", f"the last save was not stored: {pulled.problem}")


def _fetch_outputs(ctx: StepContext) -> None:
    run, keep_trying = runs.describe(ctx), _reconnecting(ctx, _patience_s(ctx))
    try:
        fetched = ctx.host.pull_outputs(ctx.runtime.artifacts, ctx.job.id, run, keep_trying)
    except InvalidResponse as error:
        results.give_up(ctx, error)
    else:
        results.keep_outputs(ctx, fetched)


@contextmanager
def _holding_off_dead_man(ctx: StepContext) -> Iterator[None]:
    """A long fetch shows that the workers are alive, so the machine must not end itself."""
    grace_s, done = ctx.settings.dead_man_grace, threading.Event()
    host = open_host(ctx.runtime, ctx.order)

    def postpone() -> None:
        while not done.wait(grace_s / 4):
            with suppress(RemoteError):
                host.postpone_self_destruct(grace_s)

    if ctx.instance.rental:
        threading.Thread(target=postpone, daemon=True).start()
    try:
        yield
    finally:
        done.set()
