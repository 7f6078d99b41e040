"""Stops a running command, and decides what the exit of a command means."""

from contextlib import suppress

from gpusched.billing.budgets import exhausted_message
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.allocations import activity, agent, collect, runs
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.instances import preemption
from gpusched.lifecycle.transitions import Transition
from gpusched.remote.errors import RemoteError
from gpusched.remote.host import RunStatus
from gpusched.store.states import AllocationState, EndReason


def after_exit(ctx: StepContext, report: RunStatus) -> Transition:
    allocation, code = ctx.allocation, report.exit_code
    allocation.exit_code = code
    allocation.exited_cleanly = report.is_clean
    if report.cause == "stopped":
        if ctx.attempt.stop_reason:
            return ctx.end_as_asked()
        return ctx.end(EndReason.LOST, "the command was stopped on the machine")
    if report.cause == "preempted":
        return preemption.end_on_notice(ctx)
    if report.cause == "time":
        return end_out_of_time(ctx)
    if report.cause == "idle":
        if allocation.parks:  # or the machine would not wait for its results to be fetched
            with suppress(RemoteError):
                ctx.host.postpone_self_destruct(runs.describe(ctx).self_destruct_after_s)
        quiet = activity.in_words(allocation, ctx.spec.max_idle or 0)
        return ctx.end(EndReason.FAILED, f"stopped at max_idle, after {quiet}")
    if report.cause == "deleted":
        return ctx.end(EndReason.FAILED, "the command deleted gpusched's own folder on the machine")
    if report.has_succeeded:
        return ctx.end(EndReason.COMPLETED, "exit code 0")
    if ctx.peers and ctx.attempt.stop_reason not in (None, EndReason.PEER_ENDED):
        return ctx.end_as_asked()  # the other nodes were stopped first
    if report.cause == "setup" and report.unreached is not None:
        return ctx.end(EndReason.NOT_CREATED, "the other nodes were not ready in time")
    if report.cause == "disk full":
        return ctx.end(EndReason.FAILED, "disk full; raise disk_gb")
    what = "setup" if report.cause == "setup" else "the command"
    return ctx.end(EndReason.FAILED, f"{what} exited with code {code}")


def end_out_of_time(ctx: StepContext) -> Transition:
    left_s = time_limits.runtime_left_s(ctx)
    if ctx.attempt.funded_by and (left_s is None or ctx.allocation.elapsed_s < left_s - 1):
        return ctx.end(EndReason.BUDGET, exhausted_message(ctx.attempt))
    return ctx.end(EndReason.TIMEOUT, "stopped at max_runtime")


def stop(ctx: StepContext, stored_log: int) -> Transition:
    """SIGTERM and a grace period, so that the command can write a last checkpoint."""
    attempt, allocation, settings = ctx.attempt, ctx.allocation, ctx.settings
    if allocation.stop_sent_at is None:
        # A command that SIGTERM simply kills leaves files that cannot be trusted afterwards.
        is_final = attempt.stop_reason in (EndReason.CANCELLED, EndReason.STOPPED_EARLY)
        worth_saving = ctx.stores_checkpoint and not is_final
        if worth_saving and ctx.now() < (attempt.stop_asked_at or 0) + settings.last_fetch / 2:
            if waiting := _save_first(ctx, stored_log):
                return waiting
        elif agent.is_direct(ctx):
            agent.ask(ctx, stored_log)  # tells it whether the outputs are wanted
        ctx.host.stop()
        allocation.state, allocation.stop_sent_at = AllocationState.STOPPING, ctx.now()
    waited_s = ctx.now() - allocation.stop_sent_at
    if waited_s > settings.stop_grace + 10:
        if attempt.stop_reason == EndReason.PEER_ENDED:  # probably because this node was gone
            return ctx.end(EndReason.LOST, "its runner does not answer")
        return ctx.end_as_asked()
    return ctx.again(min(max(waited_s, 0.3), 3))


def _save_first(ctx: StepContext, stored_log: int) -> Transition | None:
    if agent.is_direct(ctx):
        status, is_running = agent.ask(ctx, stored_log, save_now=True)
        is_saving = is_running and status is not None and not status.has_saved_now
        return ctx.again(min(ctx.settings.poll_interval, 1)) if is_saving else None
    if not ctx.take_transfer_slot():
        return ctx.queue_transfer()
    ctx.lease.patience_s = ctx.settings.last_fetch / 2
    collect.save_running_checkpoint(ctx)
    ctx.lease.patience_s = float("inf")
    ctx.lease.abort.clear()
    return None
