"""Ends machines when the steps cannot run, with no write to the database and no message.

What was done is noted in the names of empty files in the home, which a full disk still takes.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpusched.billing.budgets import exhausted_message
from gpusched.lifecycle import attempts, control, transitions
from gpusched.lifecycle.context import provider_of
from gpusched.lifecycle.instances import parking
from gpusched.periodic import heartbeat
from gpusched.providers.base import Provider, ProviderError
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.spec import JobSpec
from gpusched.store import Session, events, jobs, orders, steps
from gpusched.store.database import NotWritable
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState, Step
from gpusched.store.steps import StepMessage

log = logging.getLogger(__name__)

_CANCEL, _ENDED = "unrecorded-cancel", "unrecorded-end"
_WHY = "the workers could not run its steps"


def cancel(runtime: Runtime, target: str, *, force: bool) -> list[str]:
    """`control.cancel`, and the teardown too where a full disk keeps workers from making it."""
    try:
        cancelled = control.cancel(runtime, target, force=force)
    except NotWritable as error:
        with runtime.db.read() as session:
            cancelled = [job.id for job in jobs.members(session, [target], "pending", "running")]
        # Only workers that share this home read the note.
        if runtime.db.embedded and _note(runtime, _CANCEL, target):
            log.warning("note: %s. The cancel is recorded once there is room", error)
        else:
            log.warning("WARNING: %s. Cancel again once there is room, or the job reruns", error)
    else:
        with runtime.db.read() as session:
            if not disk_space.full_disk(runtime) or heartbeat.workers_are_up(runtime, session):
                return cancelled
    with runtime.db.read() as session:
        held = orders.unclosed(session, [target])
    _end_all(runtime, [(order, EndReason.CANCELLED) for order in held])
    return cancelled


def end_overdue(runtime: Runtime, *, steps_may_run: bool = False) -> None:
    """End the rentals that their steps would have ended by now.

    With `steps_may_run`, an order is spared unless its own step is well overdue.
    """
    with runtime.db.read() as session:
        now = runtime.now()
        found = orders.neglected_rentals(session, now, runtime.settings.poll_interval)
    if steps_may_run:
        long_ago = now - runtime.settings.lease
        found = [
            order
            for order in found
            if max(order.active.next_run_at or 0, order.active.lease_until) < long_ago
        ]
    due = [(order, end) for order in found if (end := _due_ending(runtime, order, now))]
    # Each is ended again until its order closes, so under a rate limit the new ones must go first.
    _end_all(runtime, sorted(due, key=lambda each: _was_ended(runtime, each[0])))


def _due_ending(runtime: Runtime, order: Order, now: float) -> str | None:
    settings, (_, attempt, allocation) = runtime.settings, order
    is_collecting = allocation.state == AllocationState.COLLECTING
    overdue_s = now - (order.active.next_run_at or now)
    if attempt.stop_reason or (order.step == Step.SETTLE and not is_collecting):
        return attempt.stop_reason or attempt.end_reason
    if attempt.funded_until is not None and now >= attempt.funded_until:
        return EndReason.BUDGET
    # Results that wait to be fetched are kept for as long as the machine itself would keep them.
    if is_collecting and overdue_s > settings.dead_man_grace * (1 + allocation.parks):
        return attempt.end_reason
    if allocation.started_at is None and overdue_s > settings.unreachable_timeout:
        return EndReason.ERROR
    return None


def _was_ended(runtime: Runtime, order: Order) -> bool:
    return bool(order.instance.terminate_sent_at or _notes(runtime, _ENDED, order.id))


def _is_parked(runtime: Runtime, order: Order, provider: Provider) -> bool:
    """Such a machine bills only for its disk, and holds the job's results."""
    if not parking.may_be_parked(order, runtime.settings, runtime.now()):
        return False
    machine = provider.machine(order.instance.machine_id or "")
    return machine is not None and machine.billing != "full"


def _end_all(runtime: Runtime, due: Iterable[tuple[Order, str]]) -> None:
    due = list(due)
    due_ids = {order.id for order, _ in due}
    for order, end in due:
        if order.instance.worker_host not in (None, runtime.host):
            continue
        with runtime.db.read() as session:
            if any(other.id not in due_ids for other in orders.beside(session, order)):
                continue  # the runner stops this job by itself, and the others go on
        try:
            provider = provider_of(runtime, order.instance)
            machine_id = order.instance.machine_id
            if machine_id is None and order.instance.create_sent_at is not None:
                machine_id = {m.label: m.id for m in provider.machines()}.get(order.instance.label)
            if machine_id is None:
                continue
            if end != EndReason.CANCELLED and _is_parked(runtime, order, provider):
                continue
            provider.terminate(machine_id)
        except ProviderError as error:
            log.error("job %s: its machine may still bill: %s", order.attempt.job_id, error)
            continue
        if not _was_ended(runtime, order):
            log.warning(
                "job %s: ended %s machine %s",
                order.attempt.job_id,
                order.instance.provider,
                machine_id,
            )
            _note(runtime, _ENDED, order.id, end)


def _note(runtime: Runtime, *words: str) -> bool:
    with suppress(OSError):
        (runtime.settings.home / ".".join(words)).touch()
        return True
    return False


def _notes(runtime: Runtime, *words: str) -> list[Path]:
    return list(runtime.settings.home.glob(f"{'.'.join(words)}.*"))


def record_notes(runtime: Runtime) -> None:
    """Write down what was done meanwhile, before a step takes an ended machine for a lost one."""
    for note in _notes(runtime, _CANCEL):
        control.cancel(runtime, note.name.partition(".")[2], force=False)
        note.unlink(missing_ok=True)
    for note in _notes(runtime, _ENDED):
        _, order_id, end = note.name.split(".")
        with suppress(FileNotFoundError):  # another thread has recorded it
            with runtime.db.write() as session:
                messages = _record_end(runtime, session, order_id, end, note.stat().st_mtime)
            note.unlink()
            runtime.send_steps(messages)


def _record_reason(session: Session, order: Order, end: str, at: float) -> None:
    _, attempt, allocation = order
    if attempt.end_reason is None:
        attempt.end_reason, attempt.ended_at = end, at
        is_spent = end == EndReason.BUDGET
        attempt.end_detail = exhausted_message(attempt) if is_spent else attempt.stop_detail or _WHY
    elif allocation.state == AllocationState.COLLECTING:
        spec = JobSpec.model_validate(jobs.get(session, attempt.job_id).spec)
        attempts.lose_outputs(attempt, spec, _WHY)


def _record_end(
    runtime: Runtime, session: Session, order_id: str, end: str, at: float
) -> list[StepMessage]:
    now = runtime.now()
    found = orders.lock(session, [order_id])
    if not found or found[0].closed_at or found[0].instance.terminate_sent_at:
        return []
    instance, attempt, _ = order = found[0]
    at = min(at, now)
    _record_reason(session, order, end, at)
    instance.terminate_sent_at = instance.teardown_began_at = at
    steps.revoke_leases(order)
    if instance.machine_id is not None:  # otherwise the launch or the reaper must find it first
        for other in orders.lock_beside(session, order):
            steps.suspend(other.allocation)
            _record_reason(session, other, _due_ending(runtime, other, now) or EndReason.LOST, at)
            transitions.finish_allocation(other)
        transitions.enter(order, InstanceState.TERMINATING, now)
    message = f"the machine was ended directly, since {_WHY}"
    events.record(session, at, "warning", message, attempt.job_id, order.id)
    return steps.wake([order], now)
