"""monitor_order: upload, start, watch and checkpoint, until the run ends one way or another."""

from contextlib import suppress
from functools import partial

from gpusched.artifacts.bucket import Missing
from gpusched.billing.budgets import budget_reached
from gpusched.errors import ServiceError
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.allocations import checkpoints, collect, masking, runs
from gpusched.lifecycle.endings import EndReason
from gpusched.lifecycle.engine import MONITOR, StepContext, Transition
from gpusched.lifecycle.instances import bidding, status
from gpusched.providers.base import Declined, Machine, ProviderError
from gpusched.remote.checkpoints.folder_scan import SIGNALLED
from gpusched.remote.errors import Aborted, DiskFull, HostKeyChanged, InvalidResponse, RemoteError
from gpusched.remote.host import RunStatus
from gpusched.runtime import Runtime
from gpusched.settings import SECRET_PREFIX, job_secrets
from gpusched.store import orders

LOOK_EVERY = 0.02  # of a run's age, which bounds what a finished machine wastes before we see it
PAST_ANY_LOG = 1 << 50


def monitor_order(ctx: StepContext) -> Transition:
    order = ctx.order
    is_queued = order.machine_state == "queued" and order.started_at is not None
    machine = _ask_provider(ctx) if order.changed_at or order.absent_since or is_queued else None
    # A pool keeps the order's folder, so there the exit code is read before any verdict.
    needs_folder = not order.rental and order.started_at is not None
    if machine and not needs_folder and (ending := status.verdict(ctx, machine)):
        return ending
    try:
        following = _start(ctx) if order.started_at is None else _watch(ctx, machine)
    except Aborted as error:
        return ctx.retry(error)
    except HostKeyChanged as error:
        return _ask_for_verdict(ctx) or status.bad_host(ctx, str(error))
    except (DiskFull, InvalidResponse) as error:
        return ctx.end(
            EndReason.FAILED, f"disk full: {error}" if isinstance(error, DiskFull) else str(error)
        )
    except RemoteError as error:
        return _unreachable(ctx, error)
    if order.started_at is not None:  # before that, waiting for a transfer slot proves nothing
        order.unreachable_since = None
    return following


def _ask_provider(ctx: StepContext) -> Machine | None:
    with suppress(ProviderError):
        return status.sight(ctx)
    return None


def _ask_for_verdict(ctx: StepContext) -> Transition | None:
    machine = _ask_provider(ctx)
    return status.verdict(ctx, machine) if machine else None


def _unreachable(ctx: StepContext, error: RemoteError) -> Transition:
    """Unknown, for a bounded time: the job may be running well behind a broken link."""
    order = ctx.order
    try:
        machine = status.sight(ctx)
    except ProviderError as failure:
        machine = None
        if order.rental and not order.stop_reason and not isinstance(failure, Declined):
            # The broken link may be ours, and giving up would save nothing without the provider.
            order.unreachable_since = None
            return ctx.retry(error)
    if machine and (ending := status.verdict(ctx, machine)):
        return ending
    order.unreachable_since = order.unreachable_since or ctx.now()
    if order.stop_reason:
        return ctx.end_as_asked(reachable=False)
    silent_s = ctx.now() - order.unreachable_since
    if silent_s > ctx.settings.unreachable_timeout:
        return status.bad_host(ctx, f"unreachable for {silent_s:.0f} s: {error}", EndReason.LOST)
    return ctx.retry(error)


def _start(ctx: StepContext) -> Transition:
    order, job, runtime = ctx.order, ctx.job, ctx.runtime
    if order.stop_reason:
        return ctx.end_as_asked()
    try:
        run = runs.prepare(ctx)
    except KeyError as name:
        return ctx.end(EndReason.INVALID, f"{SECRET_PREFIX}{name.args[0]} is not set on the worker")
    except OSError as error:
        return ctx.end(EndReason.INVALID, f"cannot read {error.filename}: {error.strerror}")
    if (job.checkpoint or (job.inputs and not run.workdir)) and not ctx.may_transfer():
        return ctx.queue_transfer()
    ctx.lease.patience_s = 0
    try:
        ctx.host.stage(run, runtime.artifacts, job.inputs, job.checkpoint)
    except Missing as error:
        return ctx.end_unstored(error)
    except ServiceError as error:
        if ctx.now() - (order.held_from or order.created_at) > time_limits.boot_timeout_s(ctx):
            return ctx.end(EndReason.ERROR, str(error))
        return ctx.retry(error)

    # Committed first: no command starts for an order that is cancelled or no longer ours.
    with ctx.commit():
        if not order.stop_reason:
            order.started_at, order.base_work_s = ctx.now(), job.saved_work_s
            order.checkpoint_due_at = order.started_at + ctx.spec.checkpoint_every
    if order.stop_reason:
        return ctx.end_as_asked()
    ctx.host.start(partial(_wake, runtime, order.id))
    if ctx.access.scheduled:
        ctx.note("submitted", f"waiting in the queue of {order.provider}")
    else:
        _note_start(ctx)
    if ctx.order.provider == "local" and order.followed_until < ctx.now():
        return Transition(MONITOR, 2 * ctx.settings.poll_interval)  # its exit wakes it
    # A first look comes soon, since most broken commands fail at once.
    return Transition(MONITOR, min(1, ctx.settings.poll_interval))


def _note_start(ctx: StepContext) -> None:
    resumed = ", from its checkpoint" if ctx.job.checkpoint else ""
    ctx.note("started", f"attempt {ctx.order.attempt} started on {ctx.order.provider}{resumed}")
    checkpoints.warn_about_resume(ctx)


def _wake(runtime: Runtime, order_id: str) -> None:
    with suppress(ServiceError):  # the next look sees the exit anyway
        with runtime.db.write() as session:
            hints = orders.wake(session, [order_id], runtime.now())
        runtime.send_steps(hints)


def _watch(ctx: StepContext, machine: Machine | None) -> Transition:
    order = ctx.order
    look = ctx.host.poll(order.log_offset, time_limits.runner_limit_s(ctx))
    more_log = _store_log(ctx, look)
    if ctx.access.scheduled and look.phase in ("running", "exited") and not order.elapsed_s:
        order.started_at = ctx.now() - look.elapsed_s  # the wait in the queue was no run time
        _note_start(ctx)
    if look.phase in ("running", "exited"):
        order.elapsed_s = max(order.elapsed_s, look.elapsed_s, 0.001)

    if look.phase == "exited":
        return Transition(MONITOR) if more_log else _exited(ctx, look)
    if machine and (ending := status.verdict(ctx, machine)):
        return ending
    if look.phase == "lost" and ctx.access.scheduled and not order.stop_reason:
        # The batch job ends with its runner, and only then does the cluster say why.
        return _ask_for_verdict(ctx) or ctx.retry("waiting for the cluster's word")
    if look.phase == "lost" or (look.phase == "new" and order.elapsed_s):  # or its disk was wiped
        return _ask_for_verdict(ctx) or ctx.end(
            EndReason.LOST, "the command died and left no exit code"
        )
    if order.stop_reason:
        return _stop(ctx) if look.phase == "running" else ctx.end_as_asked(reachable=False)
    if look.phase == "new":
        ctx.host.start(partial(_wake, ctx.runtime, order.id))
    elif look.phase == "running" and (following := _tend(ctx)):
        return following
    held_by = machine.detail if machine and machine.state == "queued" else None
    return Transition(MONITOR, 0 if more_log else _next_look_s(ctx), trouble=held_by)


def _store_log(ctx: StepContext, look: RunStatus) -> bool:
    """Whether more is to be read at once."""
    order, most = ctx.order, ctx.settings.max_log_gb * 1e9
    if not look.log or order.log_offset >= PAST_ANY_LOG:
        return False
    log = look.log
    if ctx.spec.secrets:
        values = [value for name, value in job_secrets().items() if name in ctx.spec.secrets]
        log = masking.mask(log, values, is_last=look.phase != "running" and not look.more_log)
    is_full = order.log_offset + len(log) >= most
    notice = b"\n[gpusched: the log passed GPUSCHED_MAX_LOG_GB; the rest is not kept]\n"
    try:
        text = log + notice if is_full else log
        ctx.runtime.artifacts.append_log(order.job_id, order.attempt, order.log_offset, text)
    except ServiceError:
        return False  # read again next time; a log is no reason to keep a machine
    order.log_offset = PAST_ANY_LOG if is_full else order.log_offset + len(log)
    return look.more_log and not is_full


def _exited(ctx: StepContext, look: RunStatus) -> Transition:
    order, code = ctx.order, look.exit_code
    order.exit_code = code
    # A command that a signal or a full disk cut short may have left its files half written.
    cut_short = look.killed or look.cause == "disk full" or code is None or code >= SIGNALLED
    order.exited_cleanly = not cut_short
    if look.cause == "stopped":
        if order.stop_reason:
            return ctx.end_as_asked()
        return ctx.end(EndReason.LOST, "the command was stopped on the machine")
    if look.cause == "time":
        return _out_of_time(ctx)
    if look.cause == "deleted":
        return ctx.end(EndReason.FAILED, "the command deleted gpusched's own folder on the machine")
    if code == 0 and look.cause != "setup":
        return ctx.end(EndReason.COMPLETED, "exit code 0")
    if look.cause == "disk full":
        return ctx.end(EndReason.FAILED, "disk full; raise disk_gb")
    what = "setup" if look.cause == "setup" else "the command"
    return ctx.end(EndReason.FAILED, f"{what} exited with code {code}")


def _out_of_time(ctx: StepContext) -> Transition:
    order, left_s = ctx.order, time_limits.runtime_left_s(ctx)
    if order.funded_by and (left_s is None or order.elapsed_s < left_s - 1):
        return ctx.end(EndReason.BUDGET, budget_reached(order))
    return ctx.end(EndReason.TIMEOUT, "stopped at max_runtime")


def _stop(ctx: StepContext) -> Transition:
    """SIGTERM and a grace period, so that the command can write a last checkpoint."""
    order, settings = ctx.order, ctx.settings
    if order.stop_sent_at is None:
        # A command that SIGTERM simply kills leaves files that cannot be trusted afterwards.
        worth_saving = ctx.spec.checkpoint and order.stop_reason != EndReason.CANCELLED
        if worth_saving and ctx.now() < (order.stop_asked_at or 0) + settings.last_fetch / 2:
            if not ctx.may_transfer():
                return ctx.queue_transfer()
            ctx.lease.patience_s = settings.last_fetch / 2
            collect.save_running_checkpoint(ctx)
            ctx.lease.patience_s = float("inf")
            ctx.lease.abort.clear()
        ctx.host.stop()
        order.stop_sent_at = ctx.now()
    waited_s = ctx.now() - order.stop_sent_at
    if waited_s > settings.stop_grace + 10:
        return ctx.end_as_asked()
    return Transition(MONITOR, min(max(waited_s, 0.3), 3))


def _tend(ctx: StepContext) -> Transition | None:
    """What a running job needs besides being looked at."""
    order, now = ctx.order, ctx.now()
    limit_s = time_limits.runner_limit_s(ctx)
    limit_at = None if limit_s is None else (order.started_at or now) + limit_s
    # The runner enforces the limit, but it runs on a stranger's machine.
    if limit_at is not None and now > limit_at + ctx.runtime.wind_down_s:
        order.elapsed_s = max(order.elapsed_s, limit_s or 0)
        return _out_of_time(ctx)
    if ctx.spec.checkpoint and order.checkpoint_overdue_at is None:
        checkpoints.expect_save(ctx, now)
    if ctx.spec.checkpoint and now >= (order.checkpoint_due_at or 0):
        if not ctx.may_transfer():
            return ctx.queue_transfer()
        ctx.lease.patience_s = 0
        wait_s = collect.save_running_checkpoint(ctx)
        order.checkpoint_due_at = ctx.now() + wait_s
        if order.rental and order.machine_state != "running":
            return _ask_for_verdict(ctx)  # it was lost in mid-transfer
    if ctx.spec.checkpoint and limit_at is not None and limit_s:
        last_chance_at = limit_at - min(ctx.runtime.wind_down_s, limit_s / 4)
        if now < last_chance_at:
            order.checkpoint_due_at = min(order.checkpoint_due_at or now, last_chance_at)
    if order.rental:
        bidding.review(ctx)
    return None


def _next_look_s(ctx: StepContext) -> float:
    order, settings, now = ctx.order, ctx.settings, ctx.now()
    age_s = now - (order.started_at or now)
    if order.followed_until > now or order.changed_at or order.absent_since:
        return min(settings.poll_interval, 1 if order.followed_until > now else 3)
    waits = [max(settings.poll_interval, min(age_s * LOOK_EVERY, settings.max_look_interval))]
    if ctx.spec.checkpoint and order.elapsed_s:
        waits.append((order.checkpoint_due_at or now) - now)
    if bidding.is_wanted(ctx):
        waits.append(settings.scan_interval)
    if (limit_s := time_limits.runner_limit_s(ctx)) is not None and order.elapsed_s:
        # Halving the wait passes a renewed limit on before the runner acts on the old one.
        waits.append(max((limit_s - age_s) / 2, 1))
    return max(min(waits), 0.2)
