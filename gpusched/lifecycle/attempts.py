"""What the end of an attempt means for its job: completed, failed, cancelled or queued again."""

import math
from collections.abc import Sequence

from gpusched.billing import budgets, shares
from gpusched.placement.budgets import OWN, max_runtime_s
from gpusched.scheduler import queue
from gpusched.spec import JobSpec
from gpusched.store import Session, events, jobs, orders, steps
from gpusched.store.models import Attempt, Job
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, JobStatus
from gpusched.store.steps import StepMessage

FATAL = frozenset({EndReason.TIMEOUT, EndReason.OUTPUTS_LOST, EndReason.INVALID, EndReason.CRASHED})
_OF_THE_WHOLE_JOB = frozenset(
    {EndReason.COMPLETED, EndReason.STOPPED_EARLY, EndReason.TIMEOUT, EndReason.BUDGET}
    | {EndReason.CANCELLED, EndReason.PEER_ENDED}
)


# When one node fails, the others soon fail too. So a lost machine is blamed before a limit, and
# a limit before an exit code. Any reason that is not listed counts as a lost machine.
_BLAME = (
    *(EndReason.CANCELLED, None, EndReason.INVALID, EndReason.CRASHED, EndReason.TIMEOUT),
    *(EndReason.BUDGET, EndReason.STOPPED_EARLY, EndReason.MOVED, EndReason.FAILED),
    *(EndReason.OUTPUTS_LOST, EndReason.PEER_ENDED, EndReason.COMPLETED),
)


def deciding(gang: Sequence[Order]) -> Order:
    """The order whose end is the end of its whole try, among those that have ended."""

    def blame(order: Order) -> tuple[int, float, int]:
        _, attempt, allocation = order
        end = attempt.end_reason
        exited_at = (allocation.started_at or 0) + allocation.elapsed_s
        index = _BLAME.index(end if end in _BLAME else None) if end else len(_BLAME)
        return index, exited_at if end == EndReason.FAILED else 0, attempt.rank

    return min(gang, key=blame)


def is_last(job: Job, order: Order, spec: JobSpec) -> bool:
    """Whether the job ends with this attempt, given the reason that the attempt ended."""
    end = order.attempt.end_reason
    # `doctor --rent` buys only once.
    is_spent_trial = bool(job.origin.get("trial") and order.instance.create_sent_at)
    return (
        end in FATAL
        or end in (EndReason.COMPLETED, EndReason.STOPPED_EARLY, EndReason.CANCELLED)
        or (end == EndReason.FAILED and job.failures >= spec.retries)
        or (end == EndReason.BUDGET and order.attempt.funded_by == OWN)
        or is_spent_trial
    )


def lose_outputs(attempt: Attempt, spec: JobSpec, cause: str) -> bool:
    """Keep an attempt whose outputs cannot be fetched from completing. False if it would not."""
    if attempt.end_reason == EndReason.COMPLETED:
        what = "the command succeeded"
    elif attempt.end_reason == EndReason.STOPPED_EARLY and spec.outputs:
        what = "the run was stopped early"
    else:
        return False
    attempt.end_reason = EndReason.OUTPUTS_LOST
    attempt.end_detail = f"outputs lost: {what}, but {cause}"
    return True


def release(session: Session, order: Order, now: float, max_losses: int) -> None:
    """Free the attempt's job, and the money that it has not spent. Needs the queue's lock.

    Of several nodes, rank 0 frees the job, and must be the last to be released.
    """
    gang, job = detach(session, order, now)
    if order.attempt.rank:
        return
    end = deciding(gang).attempt.end_reason
    is_loss = end not in (EndReason.FAILED, EndReason.NO_FUNDS) and any(map(_is_loss, gang))
    job.losses = 0 if order.attempt.progressed else job.losses + is_loss
    status, reason = _outcome(job, gang, max_losses)
    if status == JobStatus.PENDING:
        job.failures += end == EndReason.FAILED
        queue.requeue(session, job, reason, now)
    else:
        job.stopped_early = end == EndReason.STOPPED_EARLY
        queue.finish(session, job, status, reason, now)


def detach(session: Session, order: Order, now: float) -> tuple[list[Order], Job]:
    """End the attempt's hold on its job, whose next status the caller must set.

    Returns the orders of all its nodes, and the job.
    """
    attempt = order.attempt
    attempt.live = False
    budgets.commit(session, [(attempt, shares.spent(order, now))], now)
    gang, job = orders.gang_of(session, order), jobs.get(session, attempt.job_id)
    if not attempt.rank and any(each.allocation.started_at is not None for each in gang):
        _, ended, exited = deciding(gang)
        job.attempts = attempt.number
        job.runtime_s += max(each.allocation.elapsed_s for each in gang)
        has_exited = ended.end_reason in (EndReason.COMPLETED, EndReason.FAILED)
        job.exit_code = exited.exit_code if has_exited else None
    return gang, job


def cause_in_words(order: Order) -> str:
    """Why it ended, with its node if the job has several."""
    attempt, detail = order.attempt, order.attempt.end_detail or ""
    if attempt.gang_id is None or attempt.end_reason in _OF_THE_WHOLE_JOB:
        return detail
    has_own_log = attempt.rank and attempt.end_reason == EndReason.FAILED
    hint = f"; see `gpusched logs {attempt.job_id} --node {attempt.rank}`" if has_own_log else ""
    return f"node {attempt.rank}: {detail}{hint}"


def _outcome(job: Job, gang: Sequence[Order], max_losses: int) -> tuple[JobStatus, str]:
    order = deciding(gang)
    end, detail = order.attempt.end_reason, cause_in_words(order)
    is_cancelled = any(each.attempt.stop_reason == EndReason.CANCELLED for each in gang)
    if end in (EndReason.COMPLETED, EndReason.STOPPED_EARLY):
        return JobStatus.COMPLETED, detail
    if end == EndReason.OUTPUTS_LOST and is_cancelled:
        return JobStatus.CANCELLED, f"cancelled; {detail}"  # the cancel cut the fetch short
    spec = JobSpec.model_validate(job.spec)
    if end != EndReason.CANCELLED and is_last(job, order, spec):
        return JobStatus.FAILED, detail
    if is_cancelled or end == EndReason.CANCELLED:
        return JobStatus.CANCELLED, "cancelled"
    limit_s = max_runtime_s(spec, job.created_at, rental=order.instance.rental)
    if job.runtime_s >= (limit_s or math.inf):
        return JobStatus.FAILED, f"max_runtime is used up; {detail}"
    if job.losses >= max_losses:
        reason = f"gave up after {job.losses} orders without progress; the last: {detail}"
        return JobStatus.FAILED, reason
    return JobStatus.PENDING, detail


def _is_loss(order: Order) -> bool:
    """Whether the attempt wasted money or work, or could be repeated for ever."""
    instance, attempt, allocation = order
    if attempt.end_reason == EndReason.ERROR:
        return True
    was_rented = instance.rental and instance.machine_id is not None
    is_exempt = attempt.end_reason in (EndReason.FAILED, EndReason.NO_FUNDS, EndReason.OFFER_GONE)
    return (allocation.started_at is not None or was_rented) and not is_exempt


def _has_exports(session: Session, order: Order) -> bool:
    return bool(JobSpec.model_validate(jobs.get(session, order.attempt.job_id).spec).exports)


def abandon(
    session: Session, order: Order, end: EndReason, detail: str, now: float, max_losses: int
) -> list[StepMessage]:
    """Free a locked order's job without proof that its machine is gone. Its teardown goes on."""
    attempt = order.attempt
    if attempt.live:
        is_unfinished = order.allocation.state == AllocationState.COLLECTING or (
            attempt.end_reason == EndReason.COMPLETED
            and (attempt.gang_id is not None or _has_exports(session, order))
        )
        if attempt.end_reason is None or is_unfinished:
            attempt.end_reason, attempt.end_detail, attempt.ended_at = end, detail, now
        if end == EndReason.CANCELLED:
            attempt.stop_reason = end
        release(session, order, now, max_losses)
        events.record(session, now, "abandoned", detail, attempt.job_id, order.id)
    return steps.ask_to_stop([order], end, detail, now)
