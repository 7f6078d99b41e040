"""monitor_order: runs an allocation's step in each of its states, and polls its running command."""

from contextlib import suppress

from gpusched.errors import ServiceError
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.allocations import (
    activity,
    agent,
    checkpoints,
    cleaning,
    collect,
    early_stopping,
    exit_watch,
    hold,
    logs,
    metrics,
    staging,
    stopping,
    uploads,
)
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.gang.ending import await_commands
from gpusched.lifecycle.gang.starting import check_reach
from gpusched.lifecycle.instances import bidding, parking, preemption, status
from gpusched.lifecycle.transitions import Transition
from gpusched.providers.base import Declined, Machine, ProviderError
from gpusched.remote.errors import Aborted, DiskFull, HostKeyChanged, InvalidResponse, RemoteError
from gpusched.store.states import AllocationState, EndReason, InstanceState

# The time between polls, as a share of the run's age. It bounds what a finished machine wastes.
POLL_SHARE = 0.02


def monitor_order(ctx: StepContext) -> Transition | None:
    state = ctx.allocation.state
    if state == AllocationState.CLEANING:
        return cleaning.clean_and_leave(ctx)
    if state not in (AllocationState.COLLECTING, AllocationState.HELD):
        return _run(ctx)
    if not ctx.attempt.live:
        return Transition(InstanceState.TERMINATING)
    if state == AllocationState.COLLECTING and (
        again := await_commands(ctx) or collect.fetch_after_end(ctx)
    ):
        return again
    return hold.keep_or_release(ctx)


def _run(ctx: StepContext) -> Transition:
    instance, allocation = ctx.instance, ctx.allocation
    is_queued = instance.machine_state == "queued" and allocation.started_at is not None
    machine = (
        status.try_poll(ctx) if instance.changed_at or instance.absent_since or is_queued else None
    )
    # A pool keeps the order's folder, so there the exit code is read first.
    needs_folder = not instance.rental and allocation.started_at is not None
    if machine and not needs_folder and (ending := _ending_for(ctx, machine)):
        return ending
    # Another order on the machine may have been the one to hear of a rise.
    if instance.split and (ending := preemption.end_if_overpriced(ctx)):
        return ending
    try:
        is_staging = allocation.state == AllocationState.STAGING
        transition = staging.stage_and_start(ctx) if is_staging else _poll(ctx, machine)
    except Aborted as error:
        return ctx.retry(error)
    except HostKeyChanged as error:
        return _check(ctx) or preemption.end_bad_host(ctx, str(error))
    except (DiskFull, InvalidResponse) as error:
        return ctx.end(
            EndReason.FAILED, f"disk full: {error}" if isinstance(error, DiskFull) else str(error)
        )
    except RemoteError as error:
        return _unreachable(ctx, error)
    if allocation.started_at is not None:  # before that, waiting for a transfer slot proves nothing
        allocation.unreachable_since = None
    return transition


def _ending_for(ctx: StepContext, machine: Machine) -> Transition | None:
    """A machine that no longer runs may have delivered its results, or parked with them."""
    if machine.state in ("stopped", "failed", "gone"):
        try:
            if report := uploads.delivered_exit(ctx):
                return stopping.after_exit(ctx, report)
        except ServiceError as error:
            if ctx.attempt.stop_reason != EndReason.CANCELLED and machine.billing != "full":
                return ctx.retry(error)
        if parked := parking.resume_if_parked(ctx):
            return parked
    return preemption.ending_for(ctx, machine)


def _check(ctx: StepContext) -> Transition | None:
    machine = status.try_poll(ctx)
    return _ending_for(ctx, machine) if machine else None


def _unreachable(ctx: StepContext, error: RemoteError) -> Transition:
    """Unknown, for a bounded time: the job may be running well behind a broken link."""
    attempt, allocation = ctx.attempt, ctx.allocation
    try:
        machine = status.poll(ctx)
    except ProviderError as failure:
        machine = None
        if ctx.instance.rental and not attempt.stop_reason and not isinstance(failure, Declined):
            # The broken link may be ours, and giving up would save nothing without the provider.
            allocation.unreachable_since = None
            return ctx.retry(error)
    if machine and (ending := _ending_for(ctx, machine)):
        return ending
    with suppress(ServiceError):
        if report := uploads.delivered_exit(ctx):
            return stopping.after_exit(ctx, report)
    allocation.unreachable_since = allocation.unreachable_since or ctx.now()
    if attempt.stop_reason == EndReason.PEER_ENDED:  # probably because this node was gone
        return ctx.end(EndReason.LOST, f"unreachable: {error}", reachable=False)
    if attempt.stop_reason not in (None, EndReason.STOPPED_EARLY):  # whose outputs are wanted
        return ctx.end_as_asked(reachable=False)
    silent_s = ctx.now() - allocation.unreachable_since
    if silent_s > ctx.settings.unreachable_timeout:
        return preemption.end_bad_host(
            ctx, f"unreachable for {silent_s:.0f} s: {error}", EndReason.LOST
        )
    return ctx.retry(error)


def _poll(ctx: StepContext, machine: Machine | None) -> Transition:
    attempt, allocation = ctx.attempt, ctx.allocation
    stored_log = allocation.log_offset
    report = ctx.host.poll(stored_log, time_limits.runner_limit_s(ctx))
    if report.metrics_bytes:
        metrics.read_file(ctx, report)
    more_log = logs.store(ctx, report)
    activity.record(ctx, report)
    if ctx.access.scheduled and report.phase in ("running", "exited") and not allocation.elapsed_s:
        # The wait in the cluster's queue was no run time.
        allocation.started_at = ctx.now() - report.elapsed_s
        staging.note_start(ctx)
    if report.phase in ("running", "exited"):
        allocation.elapsed_s = max(allocation.elapsed_s, report.elapsed_s, 0.001)
        allocation.setup_s = report.setup_s

    if report.phase == "exited":
        return ctx.again() if more_log else stopping.after_exit(ctx, report)
    if machine and (ending := preemption.ending_for(ctx, machine)):
        return ending
    if report.phase == "lost" and ctx.access.scheduled and not attempt.stop_reason:
        # The batch job ends with its runner, and only then does the cluster say why.
        return preemption.check(ctx) or ctx.retry("waiting for the cluster to say why it ended")
    was_wiped = report.phase == "new" and allocation.elapsed_s
    if report.phase == "lost" or was_wiped:
        return preemption.check(ctx) or ctx.end(
            EndReason.LOST, "the command died and left no exit code"
        )
    if report.phase == "running" and not more_log:
        early_stopping.review(ctx)
    if attempt.stop_reason:
        return (
            stopping.stop(ctx, stored_log)
            if report.phase == "running"
            else ctx.end_as_asked(reachable=False)
        )
    if ending := check_reach(ctx, report):
        return ending
    if report.phase == "new":
        staging.start_command(ctx)
    elif report.phase == "running" and (transition := _maintain(ctx, stored_log)):
        return transition
    held_by = machine.detail if machine and machine.state == "queued" else None
    return ctx.again(0 if more_log else _next_poll_s(ctx), error=held_by)


def _maintain(ctx: StepContext, stored_log: int) -> Transition | None:
    """Enforce the time limit, store a checkpoint if one is due, and keep the rental."""
    instance, allocation, now = ctx.instance, ctx.allocation, ctx.now()
    limit_s = time_limits.runner_limit_s(ctx)
    limit_at = None if limit_s is None else (allocation.started_at or now) + limit_s
    # The runner enforces the limit, but it runs on a stranger's machine.
    if limit_at is not None and now > limit_at + ctx.runtime.wind_down_s:
        allocation.elapsed_s = max(allocation.elapsed_s, limit_s or 0)
        return stopping.end_out_of_time(ctx)
    if ctx.stores_checkpoint and allocation.checkpoint_overdue_at is None:
        checkpoints.expect_save(ctx, now)
    if agent.is_direct(ctx):
        if waiting := uploads.follow(ctx, stored_log):
            return waiting
    elif ctx.stores_checkpoint and now >= (allocation.checkpoint_due_at or 0):
        if not ctx.take_transfer_slot():
            return ctx.queue_transfer()
        ctx.lease.patience_s = 0
        wait_s = collect.save_running_checkpoint(ctx)
        allocation.checkpoint_due_at = ctx.now() + wait_s
        if instance.rental and instance.machine_state != "running":
            return _check(ctx)  # it was lost in mid-transfer
    if ctx.stores_checkpoint and limit_at is not None and limit_s:
        last_chance_at = limit_at - min(ctx.runtime.wind_down_s, limit_s / 4)
        if now < last_chance_at:
            allocation.checkpoint_due_at = min(allocation.checkpoint_due_at or now, last_chance_at)
    if instance.rental:
        bidding.review(ctx)
        exit_watch.ensure(ctx)
    return None


def _next_poll_s(ctx: StepContext) -> float:
    instance, allocation, settings, now = ctx.instance, ctx.allocation, ctx.settings, ctx.now()
    age_s = now - (allocation.started_at or now)
    if allocation.followed_until > now or instance.changed_at or instance.absent_since:
        return min(settings.poll_interval, 1 if allocation.followed_until > now else 3)
    waits = [max(settings.poll_interval, min(age_s * POLL_SHARE, settings.max_look_interval))]
    if ctx.stores_checkpoint and allocation.elapsed_s:
        waits.append((allocation.checkpoint_due_at or now) - now)
    if allocation.idle_since is None and (sampled := activity.latest(allocation)):
        waits.append(max(settings.idle_warning - sampled.quiet_s, settings.poll_interval))
    if allocation.max_idle_s is not None:  # or a preemption could be taken for its parking
        waits.append(max(activity.until_max_idle_s(allocation), settings.poll_interval))
    if allocation.progress or (ctx.peers and allocation.setup_s is None):
        waits.append(settings.poll_interval)
    notice_s = settings.capabilities(instance.provider).preemption_notice_s
    if notice_s and instance.kind == "spot" and ctx.spec.checkpoint and not agent.is_direct(ctx):
        waits.append(notice_s / 8)  # its last save must be fetched before the machine goes
    if bidding.is_bidding(ctx):
        waits.append(settings.scan_interval)
    if (limit_s := time_limits.runner_limit_s(ctx)) is not None and allocation.elapsed_s:
        # Halving the wait passes a renewed limit on before the runner acts on the old one.
        waits.append(max((limit_s - age_s) / 2, 1))
    return max(min(waits), 0.2)
