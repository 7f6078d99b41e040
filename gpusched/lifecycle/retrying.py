"""Queues jobs again at the user's request, with new limits or new inputs."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from gpusched.errors import InputError
from gpusched.lifecycle import attempts
from gpusched.lifecycle.allocations.hold import KEPT
from gpusched.results import Retried
from gpusched.runtime import Runtime
from gpusched.scheduler import queue
from gpusched.spec import JobSpec
from gpusched.store import Session, curves, events, jobs, orders, snapshots, steps
from gpusched.store.models import Job, Json
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, JobStatus


class Update(NamedTuple):
    """A job's new columns."""

    spec: Json
    origin: Json
    inputs: str | None


def retryable(session: Session, target: str, *, even_completed: bool = False) -> list[Job]:
    """The jobs that have failed or were cancelled, even if a machine is still kept for them."""
    live = [order for order in orders.unclosed(session, [target]) if order.attempt.live]
    kept = {o.attempt.job_id for o in live} - {o.attempt.job_id for o in live if not _is_kept(o)}
    found = [
        job
        for job in jobs.members(session, [target])
        if job.status in ("failed", "cancelled")
        or job.id in kept
        or (even_completed and job.id == target and job.status == "completed")
    ]
    if not found:
        raise InputError(f"{target} has no failed or cancelled job to retry")
    return found


def _is_kept(order: Order) -> bool:
    allocation = order.allocation
    is_held = allocation.state == AllocationState.HELD and allocation.last_error == KEPT
    return is_held and order.attempt.live and order.attempt.stop_reason is None


def retry(
    runtime: Runtime,
    target: str,
    changes: Mapping[str, Any],
    group_max_cost: Decimal | None,
    updates: Mapping[str, Update] = {},
) -> Retried:
    """Queue the jobs again, from their checkpoints. A completed one starts afresh."""
    notes = []
    with runtime.db.read() as session:
        saved = retryable(session, target, even_completed=bool(updates))
    usable = {job.id: _stored_checkpoint(runtime, job) for job in saved}
    with runtime.db.write() as session:
        # A plan that was made under the old limits must not fail a job for lack of money.
        jobs.outdate_plans(jobs.lock_queue(session))
        unclosed, now = orders.lock_unclosed(session, [target]), runtime.now()
        ended = retryable(session, target, even_completed=bool(updates))
        if group_max_cost is not None and ended[0].group_id is None:
            raise InputError(f"group_max_cost: {target} is in no group; use max_cost")
        kept = _free_of_machines(session, unclosed, {job.id for job in ended}, now)
        for job in ended:
            if job.status == JobStatus.COMPLETED:
                _undo_completion(session, job)
            elif lost := _fall_back(job, usable.get(job.id, job.checkpoint)):
                events.record(session, now, "warning", lost, job.id)
                notes.append(f"{job.id}: {lost}")
            if job.id in updates:
                _update(session, job, updates[job.id], now)
            _revive(job, changes, job.id in updates, now)
            queue.requeue(session, job, f"retried by {runtime.actor.called}", now)
        for job in ended:
            _count_parents(session, job)
        if group_max_cost is not None:
            for group in jobs.groups(session, {job.group_id for job in ended if job.group_id}):
                group.max_cost = group_max_cost
        messages = steps.wake(kept, now)
    runtime.send_steps(messages)
    runtime.ask_for_match()
    return {"retried": [job.id for job in ended], "notes": notes}


def _free_of_machines(
    session: Session, unclosed: Sequence[Order], job_ids: set[str], now: float
) -> list[Order]:
    """Returns the orders that were kept for inspection. Their commands are known to have ended."""
    kept = []
    for order in (each for each in unclosed if each.attempt.job_id in job_ids):
        instance, attempt, _ = order
        if _is_kept(order):
            attempts.detach(session, order, now)
            kept.append(order)
        elif instance.rental and instance.idle_since is None:
            raise InputError(
                f"{attempt.job_id}'s last machine is not confirmed gone; try again later"
            )
    return kept


def _undo_completion(session: Session, job: Job) -> None:
    for child in jobs.unfinished_children(session, job.id):
        if child.status == JobStatus.RUNNING:
            raise InputError(f"{child.id} is running after {job.id}; cancel it first")
        child.unfinished_parents += 1
    job.checkpoint = job.previous_checkpoint = job.checkpoint_details = None
    job.saved_work_s, job.stopped_early = 0, False
    curves.forget(session, job.id)


def _update(session: Session, job: Job, update: Update, now: float) -> None:
    if update.inputs and snapshots.is_retired(session, update.inputs):
        raise InputError("the stored inputs have just been deleted; try again")
    if job.inputs not in (None, update.inputs) and not job.pruned:
        # Stored inputs are deleted with the last job that has them, so a removed one stands in.
        earlier = Job(id=secrets.token_hex(6), name=job.name, spec={}, origin={}, shape="")
        earlier.status, earlier.removed, earlier.inputs = JobStatus.CANCELLED, True, job.inputs
        earlier.owner = job.owner
        earlier.created_at = earlier.finished_at = now
        session.add(earlier)
    job.spec, job.origin, job.inputs, job.pruned = *update, False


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


def _revive(job: Job, changes: Mapping[str, Any], is_updated: bool, now: float) -> None:
    if not job.spec:
        raise InputError(f"{job.id} was never valid ({job.reason}); add it anew")
    if job.pruned and job.inputs:
        raise InputError(f"{job.id}'s inputs are past GPUSCHED_RETENTION; add it anew")
    if changes:
        spec = JobSpec.model_validate(job.spec | dict(changes))
        job.spec = spec.model_dump(mode="json", exclude_defaults=True)
    if changes or is_updated:  # jobs that were alike still are, and can share a machine
        job.shape = hashlib.sha256(f"{queue.base_shape(job)} {now}".encode()).hexdigest()[:16]
    job.failures = job.losses = 0
    job.outputs = None
    job.runtime_s, job.exit_code, job.pruned, job.warned_late = 0, None, False, False


def _count_parents(session: Session, job: Job) -> None:
    if "after" in job.spec:
        parents = jobs.parents(session, job.id)
        if ended := [parent for parent in parents if parent.status in ("failed", "cancelled")]:
            raise InputError(f"{job.id} comes after {ended[0].id}; retry that one first")
        if job.origin.get("reads_outputs") and (gone := [each for each in parents if each.pruned]):
            raise InputError(f"the outputs of {gone[0].id} have been deleted; add {job.id} anew")
        job.unfinished_parents = sum(parent.status != "completed" for parent in parents)
