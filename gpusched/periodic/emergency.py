"""Ends machines when the steps cannot run, with no write to the database and no message.

What was done is noted in the names of empty files in the home, which a full disk still takes.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpusched.billing.budgets import budget_reached
from gpusched.lifecycle import control
from gpusched.lifecycle.endings import EndReason
from gpusched.lifecycle.engine import SETTLE, provider_of
from gpusched.periodic import heartbeat
from gpusched.providers.base import ProviderError
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.store import Session, events, jobs, orders
from gpusched.store.database import NotWritable
from gpusched.store.models import Order
from gpusched.store.orders import StepMessage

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
        found = [order for order in found if max(order.next_run_at, order.lease_until) < long_ago]
    due = [(order, end) for order in found if (end := _due_ending(runtime, order, now))]
    # Each is ended again until its order closes, so with few turns the new ones must go first.
    _end_all(runtime, sorted(due, key=lambda each: _was_ended(runtime, each[0])))


def _due_ending(runtime: Runtime, order: Order, now: float) -> str | None:
    settings = runtime.settings
    if order.stop_reason or (order.step == SETTLE and not order.fetch_pending):
        return order.stop_reason or order.end_reason
    if order.funded_until is not None and now >= order.funded_until:
        return EndReason.BUDGET
    # Results that wait to be fetched are kept for as long as the machine itself would keep them.
    if order.step == SETTLE and now > order.next_run_at + settings.dead_man_grace:
        return order.end_reason
    if order.started_at is None and now > order.next_run_at + settings.unreachable_timeout:
        return EndReason.ERROR
    return None


def _was_ended(runtime: Runtime, order: Order) -> bool:
    return bool(order.terminate_sent_at or _notes(runtime, _ENDED, order.id))


def _end_all(runtime: Runtime, due: Iterable[tuple[Order, str]]) -> None:
    for order, end in due:
        if order.worker_host not in (None, runtime.host):
            continue
        try:
            provider = provider_of(runtime, order)
            machine_id = order.machine_id
            if machine_id is None and order.create_sent_at is not None:
                machine_id = {m.label: m.id for m in provider.machines()}.get(order.label)
            if machine_id is None:
                continue
            provider.terminate(machine_id)
        except ProviderError as error:
            log.error("job %s: its machine may still bill: %s", order.job_id, error)
            continue
        if not _was_ended(runtime, order):
            log.warning("job %s: ended %s machine %s", order.job_id, order.provider, machine_id)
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
                hints = _record_end(session, order_id, end, note.stat().st_mtime, runtime.now())
            note.unlink()
            runtime.send_steps(hints)


def _record_end(
    session: Session, order_id: str, end: str, at: float, now: float
) -> list[StepMessage]:
    order = session.get(Order, order_id, with_for_update=True)
    if order is None or order.closed_at is not None or order.terminate_sent_at is not None:
        return []
    at = min(at, now)
    if order.end_reason is None:
        order.end_reason, order.ended_at = end, at
        order.end_detail = (
            budget_reached(order) if end == EndReason.BUDGET else order.stop_detail or _WHY
        )
    elif order.end_reason == EndReason.COMPLETED and order.fetch_pending:
        order.end_reason = EndReason.OUTPUTS_LOST
        order.end_detail = f"outputs lost: the command succeeded, but {_WHY}"
    order.terminate_sent_at = order.teardown_began_at = at
    order.token, order.lease_until, order.transfer = order.token + 1, 0, False
    order.fetch_pending = False
    if order.machine_id is not None:  # else the launch must first find it, or the reaper
        order.step = SETTLE
    message = f"the machine was ended directly, since {_WHY}"
    events.record(session, at, "warning", message, order.job_id, order.id)
    session.flush()
    return orders.wake(session, [order_id], now)
