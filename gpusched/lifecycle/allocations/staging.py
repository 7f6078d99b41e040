"""Uploads a job's inputs and checkpoint to its machine, and starts its command."""

from contextlib import suppress
from functools import partial

from gpusched.artifacts.bucket import Missing
from gpusched.artifacts.sources import SourceChanged
from gpusched.errors import ServiceError
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.allocations import checkpoints, downloads, runs
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.transitions import Transition
from gpusched.runtime import Runtime
from gpusched.settings import SECRET_PREFIX
from gpusched.store import orders, steps
from gpusched.store.states import AllocationState, EndReason


def stage_and_start(ctx: StepContext) -> Transition:
    instance, attempt, allocation = ctx.order
    job, runtime = ctx.job, ctx.runtime
    if attempt.stop_reason:
        return ctx.end_as_asked()
    try:
        run = runs.prepare(ctx)
    except KeyError as name:
        return ctx.end(EndReason.INVALID, f"{SECRET_PREFIX}{name.args[0]} is not set on the worker")
    except OSError as error:
        return ctx.end(EndReason.INVALID, f"cannot read {error.filename}: {error.strerror}")
    if (job.checkpoint or (job.inputs and not run.workdir)) and not ctx.take_transfer_slot():
        return ctx.queue_transfer()
    ctx.lease.patience_s = 0
    try:
        if isinstance(downloaded := downloads.prefetch(ctx, run), Transition):
            return downloaded
        ctx.host.stage(run, runtime.artifacts, job.inputs, job.checkpoint, downloaded)
    except SourceChanged as error:
        return ctx.end(EndReason.INVALID, str(error))
    except Missing as error:
        return ctx.end_unstored(error)
    except ServiceError as error:
        waited_s = ctx.now() - (instance.held_from or instance.created_at)
        if waited_s > time_limits.boot_timeout_s(ctx):
            return ctx.end(EndReason.ERROR, str(error))
        return ctx.retry(error)

    # Committed first: no command starts for an order that is cancelled or no longer ours.
    with ctx.commit():
        if not attempt.stop_reason:
            allocation.state, allocation.parks = AllocationState.RUNNING, bool(run.park)
            allocation.started_at, attempt.base_work_s = ctx.now(), job.saved_work_s
            allocation.checkpoint_due_at = allocation.started_at + ctx.spec.checkpoint_every
    if attempt.stop_reason:
        return ctx.end_as_asked()
    start_command(ctx)
    if ctx.access.scheduled:
        ctx.note("submitted", f"waiting in the queue of {instance.provider}")
    else:
        note_start(ctx)
    if ctx.access.is_local and not ctx.access.scheduled and allocation.followed_until < ctx.now():
        return ctx.again(2 * ctx.settings.poll_interval)  # its exit wakes it
    # A first poll comes soon, since most broken commands fail at once.
    return ctx.again(min(1, ctx.settings.poll_interval))


def start_command(ctx: StepContext) -> None:
    """Safe to repeat: the runner starts the command only once."""
    ctx.host.start(partial(_wake, ctx.runtime, ctx.order.id))


def note_start(ctx: StepContext) -> None:
    resumed = ", from its checkpoint" if ctx.job.checkpoint else ""
    ctx.note("started", f"attempt {ctx.attempt.number} started on {ctx.instance.provider}{resumed}")
    checkpoints.warn_about_resume(ctx)


def _wake(runtime: Runtime, order_id: str) -> None:
    with suppress(ServiceError):  # the next poll sees the exit anyway
        with runtime.db.write() as session:
            messages = steps.wake(orders.lock(session, [order_id]), runtime.now())
        runtime.send_steps(messages)
