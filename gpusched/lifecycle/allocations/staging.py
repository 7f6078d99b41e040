"""Uploads a job's inputs and checkpoint to its machine, and starts its command."""

from dataclasses import replace
from functools import partial

from gpusched.artifacts.bucket import Missing
from gpusched.errors import InputError, ServiceError
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.allocations import (
    caching,
    checkpoints,
    downloads,
    exit_watch,
    job_inputs,
    runs,
)
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.gang import starting
from gpusched.lifecycle.instances import bidding
from gpusched.lifecycle.transitions import Transition
from gpusched.remote.host import Run
from gpusched.store.states import AllocationState, EndReason


def stage_and_start(ctx: StepContext) -> Transition:
    instance, attempt, allocation = ctx.order
    job = ctx.job
    if attempt.stop_reason:
        return ctx.end_as_asked()
    if waiting := starting.await_addresses(ctx):
        return waiting
    try:
        run = runs.prepare(ctx)
    except InputError as error:
        return ctx.end(EndReason.INVALID, str(error))
    except OSError as error:
        return ctx.end(EndReason.INVALID, f"cannot read {error.filename}: {error.strerror}")
    has_inputs = (job.inputs and not run.workdir) or ctx.origin.reads_outputs
    if (job.checkpoint or has_inputs) and not ctx.take_transfer_slot():
        return ctx.queue_transfer()
    ctx.lease.patience_s = 0
    if instance.split:
        bidding.extend_timer(ctx)
    try:
        if waiting := _stage(ctx, run):
            return waiting
    except InputError as error:
        return ctx.end(EndReason.INVALID, str(error))
    except Missing as error:
        return ctx.end_unstored(error)
    except ServiceError as error:
        waited_s = ctx.now() - max(instance.held_from or 0, attempt.created_at)
        if waited_s > time_limits.boot_timeout_s(ctx):
            return ctx.end(EndReason.ERROR, str(error))
        return ctx.retry(error)

    # Committed first: no command starts for an order that is cancelled or no longer ours.
    with ctx.commit():
        if not attempt.stop_reason:
            allocation.state, allocation.parks = AllocationState.RUNNING, bool(run.park)
            allocation.started_at, attempt.base_work_s = ctx.now(), job.saved_work_s
            allocation.max_idle_s = run.max_idle_s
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
    return ctx.again(min(0.3 if instance.split else 1, ctx.settings.poll_interval))


def _stage(ctx: StepContext, run: Run) -> Transition | None:
    """Returns the next step if the machine does not have everything yet."""
    if waiting := downloads.follow(ctx):
        return waiting
    cached = caching.with_cache(ctx, replace(run, taken=job_inputs.entries(ctx)))
    if cached is None:
        return Transition(AllocationState.STAGING, min(ctx.settings.poll_interval, 2), True)
    if (
        ctx.allocation.route is None
        and downloads.begin(ctx, cached)
        and (waiting := downloads.follow(ctx))
    ):
        return waiting
    job, downloaded = ctx.job, downloads.downloaded(ctx, cached)
    ctx.host.stage(cached, ctx.runtime.artifacts, job.inputs, job.checkpoint, downloaded)
    if cached.cache and cached.cache.is_set_up:
        ctx.note("reused", "setup is skipped, since it has already run on this machine")
    return None


def start_command(ctx: StepContext) -> None:
    """Safe to repeat: the runner starts the command only once."""
    ctx.host.start(partial(exit_watch.wake, ctx.runtime, ctx.order.id))


def note_start(ctx: StepContext) -> None:
    resumed = ", from its checkpoint" if ctx.job.checkpoint else ""
    ctx.note("started", f"attempt {ctx.attempt.number} started on {ctx.instance.provider}{resumed}")
    if ctx.stores_checkpoint:
        checkpoints.warn_about_resume(ctx)
