"""How an order can end, and what each ending means for its job."""

import math
from enum import StrEnum

from gpusched.billing import metering
from gpusched.placement.budgets import OWN, max_runtime_s
from gpusched.spec import JobSpec
from gpusched.store import Session, events, jobs, orders
from gpusched.store.models import Job, Order
from gpusched.store.orders import StepMessage


class EndReason(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"  # the command's doing, and the only ending that spends a retry
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    OUTPUTS_LOST = "outputs_lost"
    INVALID = "invalid"  # no machine could run the job as it is written
    BUDGET = "budget"
    MOVED = "moved"  # by the deadline policy
    PREEMPTED = "preempted"
    LOST = "lost"
    BAD_HOST = "bad_host"
    TOO_SLOW = "too_slow"
    OVERPRICED = "overpriced"
    REFUSED = "refused"  # for this job; the offer may suit another
    NO_ROOM = "no_room"  # for the cores or the RAM that this job asked for
    RATE_LIMITED = "rate_limited"
    ERROR = "error"  # ours
    CRASHED = "crashed"  # a bug of ours, which would strike again on another machine
    NO_FUNDS = "no_funds"
    OFFER_GONE = "offer_gone"
    REPRICED = "repriced"
    NOT_CREATED = "not_created"


FATAL = frozenset({EndReason.TIMEOUT, EndReason.OUTPUTS_LOST, EndReason.INVALID, EndReason.CRASHED})
# After these the same offer may be taken again as soon as a newer scan shows it.
FLEETING = frozenset({EndReason.REPRICED, EndReason.PREEMPTED})
HOST_AT_FAULT = frozenset(
    {EndReason.LOST, EndReason.BAD_HOST, EndReason.TOO_SLOW, EndReason.OVERPRICED}
)
OFFER_AT_FAULT = HOST_AT_FAULT | {EndReason.OFFER_GONE, EndReason.NOT_CREATED, EndReason.ERROR}


def is_last(job: Job, order: Order, spec: JobSpec) -> bool:
    """Whether the job ends with this order, by the way that the order ended."""
    end = order.end_reason
    return (
        end in FATAL
        or end in (EndReason.COMPLETED, EndReason.CANCELLED)
        or (end == EndReason.FAILED and job.failures >= spec.retries)
        or (end == EndReason.BUDGET and order.funded_by == OWN)
        or bool(job.origin.get("trial") and order.create_sent_at)  # `doctor --rent` buys once
    )


def release(session: Session, order: Order, now: float, max_losses: int) -> None:
    """Free the order's job: end it, or put it back at its old place. Needs the queue's lock."""
    order.live, order.reserved_usd = False, metering.spent(order, now)
    job = jobs.get(session, order.job_id)
    spec = JobSpec.model_validate(job.spec)
    end, detail = order.end_reason, order.end_detail or ""
    if order.started_at is not None:
        job.attempts = order.attempt
        job.runtime_s += order.elapsed_s
        job.exit_code = order.exit_code if end in (EndReason.COMPLETED, EndReason.FAILED) else None
    job.losses = 0 if order.progressed else job.losses + _is_loss(order)

    if end == EndReason.COMPLETED:
        finish(session, job, "completed", detail, now)
    elif end == EndReason.OUTPUTS_LOST and order.stop_reason == EndReason.CANCELLED:
        finish(session, job, "cancelled", f"cancelled; {detail}", now)  # which cut the fetch short
    elif end != EndReason.CANCELLED and is_last(job, order, spec):
        finish(session, job, "failed", detail, now)
    elif EndReason.CANCELLED in (end, order.stop_reason):
        finish(session, job, "cancelled", "cancelled", now)
    elif job.runtime_s >= (max_runtime_s(spec, job.created_at, rental=order.rental) or math.inf):
        finish(session, job, "failed", f"max_runtime is used up; {detail}", now)
    elif job.losses >= max_losses:
        reason = f"gave up after {job.losses} orders without progress; the last: {detail}"
        finish(session, job, "failed", reason, now)
    else:
        job.failures += end == EndReason.FAILED
        requeue(session, job, detail, now)


def _is_loss(order: Order) -> bool:
    """A try that wasted money or work, or that would be made again for ever."""
    if order.end_reason == EndReason.ERROR:
        return True
    had_a_stake = order.started_at is not None or (order.rental and order.machine_id is not None)
    return had_a_stake and order.end_reason not in (
        EndReason.FAILED,
        EndReason.NO_FUNDS,
        EndReason.OFFER_GONE,
    )


def base_shape(job: Job) -> str:
    """The shape that the job was queued with."""
    return job.shape.partition(":")[0]


def requeue(session: Session, job: Job, why: str, now: float) -> None:
    job.status, job.reason, job.finished_at = "pending", None, None
    # What it has spent and done now sets it apart from the jobs that it was queued with.
    job.shape = f"{base_shape(job)}:{job.id}"
    events.record(session, now, "requeued", f"waiting again: {why}", job.id)


def finish(session: Session, job: Job, status: str, reason: str, now: float) -> None:
    """End a job, and with a failure every job that waits for it."""
    ending = [(job, status, reason)]
    while ending:
        job, status, reason = ending.pop()
        if job.status in jobs.ENDED:
            continue
        job.status, job.reason, job.finished_at = status, reason, now
        events.record(session, now, status, reason, job.id)
        for child in jobs.waiting_children(session, job.id):
            if status == "completed":
                child.unfinished_parents -= 1
            else:
                ending.append((child, "failed", parent_ended(job)))


def parent_ended(parent: Job) -> str:
    ended = "was cancelled" if parent.status == "cancelled" else "failed"
    return f"not run, since {parent.id} ({parent.name}) {ended}"


def abandon(
    session: Session, order_id: str, end: EndReason, detail: str, now: float, max_losses: int
) -> list[StepMessage]:
    """Free the job without proof that its machine is gone. The order goes on to its teardown."""
    order = orders.locked(session, order_id)
    if order.live:
        if order.end_reason is None or order.fetch_pending:
            order.end_reason, order.end_detail, order.ended_at = end, detail, now
        order.stop_reason = order.stop_reason if end != EndReason.CANCELLED else end
        release(session, order, now, max_losses)
        events.record(session, now, "abandoned", detail, order.job_id, order.id)
        session.flush()
    return orders.ask_to_stop(session, [order_id], end, detail, now)
