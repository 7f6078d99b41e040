"""What users do to jobs that exist: cancel, retry and remove."""

import logging
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from gpusched.errors import InputError
from gpusched.lifecycle import attempts
from gpusched.runtime import Runtime
from gpusched.scheduler import queue
from gpusched.spec import JobSpec
from gpusched.store import Session, events, jobs, orders, steps
from gpusched.store.models import Job
from gpusched.store.states import EndReason, JobStatus

log = logging.getLogger(__name__)


def cancel(runtime: Runtime, target: str, *, force: bool) -> list[str]:
    """A running job stays `running` until its machine is gone, unless forced."""
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        now = runtime.now()
        cancelled = list(jobs.cancel_childless(session, [target], now))
        events.record_for_each(session, now, "cancelled", "cancelled", cancelled)
        for job in jobs.members(session, [target], "pending"):
            queue.finish(session, job, JobStatus.CANCELLED, "cancelled", now)
            cancelled.append(job.id)
        live = [order for order in orders.lock_unclosed(session, [target]) if order.attempt.live]
        stopping = [order.attempt.job_id for order in live]
        events.record_for_each(session, now, "cancelling", "asked to cancel", stopping)
        if force:
            detail, most = "cancelled by force; the teardown goes on", runtime.settings.max_losses
            messages = []
            for order in live:
                messages += attempts.abandon(session, order, EndReason.CANCELLED, detail, now, most)
        else:
            messages = steps.ask_to_stop(live, EndReason.CANCELLED, "cancelled", now)
    runtime.send_steps(messages)
    return cancelled + stopping


def retry(
    runtime: Runtime, target: str, changes: Mapping[str, Any], group_max_cost: Decimal | None
) -> list[str]:
    """Queue the failed and cancelled jobs again, from their checkpoints."""
    with runtime.db.read() as session:
        saved = jobs.members(session, [target], "failed", "cancelled")
    usable = {job.id: _stored_checkpoint(runtime, job) for job in saved}
    with runtime.db.write() as session:
        # A plan that was made under the old limits must not fail a job for lack of money.
        jobs.outdate_plans(jobs.lock_queue(session))
        ended = jobs.members(session, [target], "failed", "cancelled")
        if not ended:
            raise InputError(f"{target} has no failed or cancelled job to retry")
        if group_max_cost is not None and ended[0].group_id is None:
            raise InputError(f"group_max_cost: {target} is in no group; use max_cost")
        unconfirmed = {
            attempt.job_id
            for instance, attempt, _ in orders.unclosed(session, [target])
            if instance.rental
        }
        for job in ended:
            if job.id in unconfirmed:
                raise InputError(f"{job.id}'s last machine is not confirmed gone; try again later")
            lost = _fall_back(job, usable.get(job.id, job.checkpoint))
            _revive(session, job, changes, runtime.now())
            if lost:
                events.record(session, runtime.now(), "warning", lost, job.id)
                log.warning("note: %s: %s", job.id, lost)
        for job in ended:
            _count_parents(session, job)
        if group_max_cost is not None:
            for group in jobs.groups(session, {job.group_id for job in ended if job.group_id}):
                group.max_cost = group_max_cost
    runtime.ask_for_match()
    return [job.id for job in ended]


def _stored_checkpoint(runtime: Runtime, job: Job) -> str | None:
    pointers = filter(None, (job.checkpoint, job.previous_checkpoint))
    return next(filter(runtime.artifacts.is_whole, pointers), None)


def _fall_back(job: Job, usable: str | None) -> str | None:
    """Point the job at a checkpoint that the store still has. Returns what to tell the user."""
    was_pruned = job.pruned and (job.saved_work_s or job.checkpoint_details)
    if usable == job.checkpoint and not was_pruned:
        return None
    job.checkpoint, job.previous_checkpoint, job.checkpoint_details = usable, None, None
    job.saved_work_s = 0
    if usable:
        return (
            "The last checkpoint is no longer in the store, so the job resumes from the one before"
        )
    return "The checkpoint is no longer in the store, so the job starts afresh"


def _revive(session: Session, job: Job, changes: Mapping[str, Any], now: float) -> None:
    if not job.spec:
        raise InputError(f"{job.id} was never valid ({job.reason}); add it anew")
    if job.pruned and job.inputs:
        raise InputError(f"{job.id}'s inputs are past GPUSCHED_RETENTION; add it anew")
    if changes:
        spec = JobSpec.model_validate(job.spec | dict(changes))
        job.spec = spec.model_dump(mode="json", exclude_defaults=True)
        job.shape = f"changed-{job.id}-{now}"
    job.failures = job.losses = 0
    job.outputs = None
    job.runtime_s, job.exit_code, job.pruned, job.warned_late = 0, None, False, False
    queue.requeue(session, job, "retried by the user", now)


def _count_parents(session: Session, job: Job) -> None:
    if "after" in job.spec:
        parents = jobs.parents(session, job.id)
        if ended := [parent for parent in parents if parent.status in ("failed", "cancelled")]:
            raise InputError(f"{job.id} comes after {ended[0].id}; retry that one first")
        job.unfinished_parents = sum(parent.status != "completed" for parent in parents)


def remove(runtime: Runtime, target: str) -> list[str]:
    """Hide jobs and delete their artifacts. Their orders stay, and with them their costs."""
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        if live := orders.unclosed(session, [target]):
            raise InputError(f"{live[0].attempt.job_id} still has a machine; cancel it first")
        removed, now = jobs.members(session, [target]), runtime.now()
        for job in removed:
            queue.finish(session, job, JobStatus.CANCELLED, "removed", now)
        for job in removed:
            job.removed = True
            events.forget_job(session, job.id)
    for job in removed:
        prune_job(runtime, job.id)
    return [job.id for job in removed]


def prune_job(runtime: Runtime, job_id: str) -> None:
    """Delete an ended job's artifacts, and its inputs if no other job uses them."""
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        job = jobs.get(session, job_id)
        if job.status not in jobs.ENDED:
            return  # retried meanwhile
        job.pruned, job.checkpoint, job.previous_checkpoint, job.outputs = True, None, None, None
        session.flush()
        inputs = job.inputs if job.inputs and not jobs.inputs_in_use(session, job.inputs) else None
    runtime.artifacts.remove_job(job_id)
    if inputs:
        runtime.artifacts.remove(inputs)
