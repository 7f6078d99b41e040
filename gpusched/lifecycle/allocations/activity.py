"""Keeps what the runner has sampled of a job's GPUs and output, and warns of an idle job."""

import math

from gpusched.lifecycle.allocations.checkpoints import duration_in_words
from gpusched.lifecycle.context import StepContext
from gpusched.remote.run import LONGEST_SAMPLE_S
from gpusched.remote.run_status import Activity, RunStatus
from gpusched.store.models import Allocation
from gpusched.store.orders import Order


def latest(allocation: Allocation) -> Activity | None:
    return Activity(**allocation.activity) if allocation.activity else None


def until_max_idle_s(allocation: Allocation) -> float:
    """How soon after the last poll the runner may stop the command. A sample can be late."""
    sample = latest(allocation)
    quiet_s = sample.quiet_s + LONGEST_SAMPLE_S if sample else 0
    return max((allocation.max_idle_s or math.inf) - quiet_s, 0)


def record(ctx: StepContext, report: RunStatus) -> None:
    allocation, activity = ctx.allocation, report.activity
    allocation.polled_at = ctx.now()
    if activity is None:
        return
    allocation.activity = activity._asdict()
    if report.phase != "running" or activity.quiet_s < ctx.settings.idle_warning:
        allocation.idle_since = None
    elif allocation.idle_since is None:
        allocation.idle_since = ctx.now() - activity.quiet_s
        ctx.note("idle", idle_warning(ctx.order))


def in_words(allocation: Allocation, seconds: float) -> str:
    activity = latest(allocation)
    is_known = activity is not None and activity.gpu_percent is not None
    return f"{'no GPU use and ' * is_known}no output for {duration_in_words(seconds)}"


def idle_warning(order: Order) -> str:
    """For an order whose `idle_since` is set."""
    instance, attempt, allocation = order
    quiet = in_words(allocation, (allocation.polled_at or 0) - (allocation.idle_since or 0))
    where = f"{instance.provider} machine {instance.machine_id}"
    cost = f", which bills ${instance.usd_per_hour:.3f}/h" if instance.rental else ""
    return (
        f"the job has had {quiet} on {where}{cost}. If it has hung, run `gpusched cancel"
        f" {attempt.job_id}`. Setting max_idle stops such a job by itself"
    )


def gpu_idle_s(order: Order, held_s: float) -> float | None:
    """The part of the time in which its GPUs did nothing, boot and transfers included."""
    activity = latest(order.allocation)
    if activity is None or not activity.gpu_sampled_s:
        return None
    busy_s = order.allocation.elapsed_s * (1 - activity.gpu_idle_s / activity.gpu_sampled_s)
    return round(max(held_s - busy_s, 0), 3)
