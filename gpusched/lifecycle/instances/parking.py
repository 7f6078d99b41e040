"""Starts a rental that stopped while no worker was up, so that its results can be fetched.

A provider does not say whether a machine parked itself or was outbid. Either way its disk holds
the job's newest work.
"""

from gpusched.billing import metering
from gpusched.errors import ServiceError
from gpusched.lifecycle.allocations import activity, agent, checkpoints, logs, uploads
from gpusched.lifecycle.allocations.checkpoints import duration_in_words
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.instances import status
from gpusched.lifecycle.transitions import Transition
from gpusched.providers.base import OfferUnavailable, ProviderError
from gpusched.remote.errors import RemoteError
from gpusched.remote.run import IDLE_PARK_S
from gpusched.settings import Settings
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState

MOST_POLLS_BETWEEN_TRIES = 6
DEADLINE_SHARE = 0.1  # of the time that is left, which a job may spend waiting for its GPU


def may_be_parked(order: Order, settings: Settings, now: float) -> bool:
    """A machine parks only when no worker has seen its command run for the dead-man grace.

    After a stop at max_idle it waits for less.
    """
    allocation = order.allocation
    unseen_s = now - (allocation.started_at or now) - allocation.elapsed_s
    has_results = allocation.state not in (
        AllocationState.HELD,
        AllocationState.CLEANING,
        AllocationState.DONE,
    )
    is_wanted = order.attempt.live and order.attempt.stop_reason != EndReason.CANCELLED
    least_s = settings.dead_man_grace
    if allocation.max_idle_s is not None:
        least_s = min(least_s, IDLE_PARK_S + activity.until_max_idle_s(allocation))
    return allocation.parks and has_results and is_wanted and unseen_s >= least_s


def resume_if_parked(ctx: StepContext) -> Transition | None:
    instance = ctx.instance
    if instance.machine_state != "stopped" or not may_be_parked(ctx.order, ctx.settings, ctx.now()):
        return None
    ctx.allocation.unreachable_since, ctx.allocation.progress = ctx.now(), None
    ctx.note(
        "restarting",
        "the machine stopped while no worker was up, and is being started to fetch what is on its "
        f"disk, which costs ${instance.disk_usd_per_hour:.4f}/h",
    )
    return Transition(InstanceState.PARKED)


def await_restart(ctx: StepContext) -> Transition:
    allocation, settings = ctx.allocation, ctx.settings
    if ctx.attempt.stop_reason == EndReason.CANCELLED:
        return _give_up(ctx, "the job was cancelled")
    allocation.unreachable_since = allocation.unreachable_since or ctx.now()
    waited_s, limit_s = ctx.now() - allocation.unreachable_since, _patience_s(ctx)
    longest_s = settings.poll_interval
    try:
        machine = status.poll(ctx)
        if machine and machine.state == "gone":
            return _give_up(ctx, "it is gone")
        if machine and machine.state == "running" and machine.access:
            limit_s += settings.boot_timeout
            return _resume(ctx)
        if machine and machine.state == "booting":
            limit_s += settings.boot_timeout
        else:  # a start that waits for the GPU can look like a failure
            ctx.runtime.artifacts.check(unless_within_s=settings.poll_interval)
            ctx.provider.start(ctx.instance.machine_id or "")
        problem: Exception | str = "it is starting"
    except ServiceError as error:  # there is nowhere to put the results yet
        allocation.unreachable_since = None
        return ctx.retry(error, longest_s=MOST_POLLS_BETWEEN_TRIES * longest_s)
    except OfferUnavailable:
        problem, longest_s = "its GPU is taken", MOST_POLLS_BETWEEN_TRIES * longest_s
        if _was_outbid_after_uploading(ctx):
            return _give_up(ctx, problem)
        _tell_of_taken_gpu(ctx, limit_s)
    except (ProviderError, RemoteError) as error:
        problem = error
    if waited_s > limit_s:
        return _give_up(ctx, f"{problem} after {duration_in_words(waited_s)}")
    return ctx.retry(problem, longest_s=longest_s)


def _patience_s(ctx: StepContext) -> float:
    deadline, patience_s = ctx.spec.deadline, ctx.settings.park_timeout
    left_s = (deadline or 0) - ctx.now()
    return min(patience_s, left_s * DEADLINE_SHARE) if left_s > 0 else patience_s


def _was_outbid_after_uploading(ctx: StepContext) -> bool:
    """Then its disk holds little that the bucket does not."""
    is_spot = agent.is_direct(ctx) and ctx.instance.kind == "spot"
    return is_spot and ctx.offer.biddable and not uploads.has_reported_exit(ctx)


def _tell_of_taken_gpu(ctx: StepContext, limit_s: float) -> None:
    if ctx.row.last_error != "its GPU is taken":
        limit = duration_in_words(limit_s)
        checkpoints.note_once(
            ctx,
            "parked",
            f"the job's results are on stopped machine {ctx.instance.machine_id}, whose GPU is "
            f"taken. gpusched tries to start it for {limit}, and then gives them up. To give them "
            "up now, cancel the job and retry it",
        )


def _resume(ctx: StepContext) -> Transition:
    instance, attempt, allocation = ctx.order
    if (stopped_for_s := ctx.host.rearm()) is not None:
        last_up_at = (allocation.started_at or 0) + allocation.elapsed_s
        metering.correct_stop(instance, max(ctx.now() - stopped_for_s, last_up_at))
    allocation.unreachable_since = None
    disk_usd = metering.cost(instance, ctx.now()).disk
    ctx.note("restarted", f"the machine runs again; its disk has cost ${disk_usd:.4f} in all")
    # Rent had been counted while it was parked. If money is really short, that is seen again.
    ctx.withdraw_stop(EndReason.BUDGET)
    if (
        attempt.end_reason is None
        and (report := ctx.host.poll(allocation.log_offset)).phase == "lost"
    ):
        logs.store(ctx, report)
        return ctx.end(
            EndReason.PREEMPTED, f"preempted on {instance.provider} while no worker was up"
        )
    return Transition(allocation.state, transfer=allocation.state == AllocationState.COLLECTING)


def _give_up(ctx: StepContext, why: Exception | str) -> Transition:
    allocation, attempt = ctx.allocation, ctx.attempt
    allocation.parks, detail = False, f"the stopped machine was given up, since {why}"
    if attempt.stop_reason == EndReason.CANCELLED:
        return ctx.end_as_asked(reachable=False)
    if allocation.state == AllocationState.COLLECTING:
        ctx.note("warning", detail)
    return ctx.end(
        EndReason.PREEMPTED, f"preempted on {ctx.instance.provider}: {detail}", reachable=False
    )
