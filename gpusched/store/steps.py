"""Scheduling the steps of instances and allocations, and leasing each to one worker at a time."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from sqlalchemy import Select, Update, bindparam, or_, select, tuple_, update
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import set_committed_value

from gpusched.store.models import Allocation, Attempt, Instance, Job
from gpusched.store.orders import JOINED, LOCK_ORDER, WITH_HOLDER, WITH_JOBS, Order
from gpusched.store.states import STEPS, Step

Model = type[Instance] | type[Allocation]
MODELS: tuple[Model, ...] = (Instance, Allocation)
# Others may write these while a step runs, so each of the step's commits reads them again.
_SHARED_ON_ATTEMPT = (
    *(Attempt.live, Attempt.stop_reason, Attempt.stop_detail, Attempt.stop_asked_at),
    *(Attempt.committed_usd, Attempt.carried_usd),
)
_SHARED_ON_INSTANCE = (
    *(Instance.bytes_in, Instance.bytes_out),
    *(Instance.holder_id, Instance.reuse_key, Instance.split, Instance.idle_until),
)
# An instance's step sees the order that holds it, and an allocation's sees its own.
_ORDER_OF = {Instance: WITH_HOLDER, Allocation: JOINED}


class StepMessage(NamedTuple):
    """All that a step's message and its routing need."""

    row_id: str
    job_id: str
    step: Step
    token: int
    transfer: bool
    worker_host: str | None
    due_at: float


def _model(step: Step) -> Model:
    return Allocation if step == Step.MONITOR else Instance


def _claim(step: Step) -> Update:
    model = _model(step)
    states = [model.state == state for state, its_step in STEPS.items() if its_step == step]
    is_free = (model.token == bindparam("held"), model.lease_until <= bindparam("now"))
    return (
        update(model)
        .where(model.id == bindparam("row_id"), *is_free, or_(*states))
        .values(token=model.token + 1, lease_until=bindparam("until"), woken=False)
    )


def _fence(model: Model) -> Select[*tuple[Any, ...]]:
    query = select(model.woken, *_SHARED_ON_ATTEMPT, *_SHARED_ON_INSTANCE)
    query = query.select_from(_ORDER_OF[model])
    is_held = (model.id == bindparam("row_id"), model.token == bindparam("held"))
    return query.where(*is_held).with_for_update(of=LOCK_ORDER)


# Building a statement costs more than running it, so those that every step uses are built once.
_CLAIM = {step: _claim(step) for step in Step}
_LOAD = {
    Instance: WITH_JOBS.where(
        Instance.id == bindparam("row_id"), Allocation.id == Instance.holder_id
    ),
    Allocation: WITH_JOBS.where(Allocation.id == bindparam("row_id")),
}
_FENCE = {model: _fence(model) for model in MODELS}


def claim(
    session: Session, step: Step, row_id: str, token: int, now: float, lease_s: float
) -> tuple[Order, Job] | None:
    """Compare and swap: of all the messages that carry this token, exactly one gets the order."""
    values = {"row_id": row_id, "held": token, "now": now, "until": now + lease_s}
    if not session.connection().execute(_CLAIM[step], values).rowcount:
        return None
    *rows, job = session.execute(_LOAD[_model(step)], values).one()
    return Order._make(rows), job


def fence(session: Session, order: Order, row: Instance | Allocation) -> bool:
    """If the row's token still holds, lock the order, reread its shared columns and attach it.

    The session then writes only the columns that the step has changed.
    """
    values = {"row_id": row.id, "held": row.token}
    found = session.connection().execute(_FENCE[type(row)], values).mappings().one_or_none()
    if found is None:
        return False
    set_committed_value(row, "woken", found["woken"])
    for target, columns in (
        (order.attempt, _SHARED_ON_ATTEMPT),
        (order.instance, _SHARED_ON_INSTANCE),
    ):
        for column in columns:
            set_committed_value(target, column.key, found[column.key])
    session.add_all(order)
    return True


def renew_leases(
    session: Session, model: Model, held: Collection[tuple[str, int]], until: float
) -> dict[tuple[str, int], float | None]:
    """For each id and token that is still held, returns when its attempt was asked to stop."""
    still_held = (tuple_(model.id, model.token).in_(held), model.lease_until > 0)
    session.connection().execute(update(model).where(*still_held).values(lease_until=until))
    query = select(model.id, model.token, Attempt.stop_asked_at).select_from(_ORDER_OF[model])
    rows = session.connection().execute(query.where(*still_held))
    return {(row_id, token): asked_at for row_id, token, asked_at in rows}


def message(order: Order) -> StepMessage:
    """The message for an open order's next step."""
    row, job_id, host = order.active, order.attempt.job_id, order.instance.worker_host
    step, due_at = STEPS[row.state], row.next_run_at or 0
    return StepMessage(row.id, job_id, step, row.token, row.transfer, host, due_at)


def wake(locked: Iterable[Order], now: float) -> list[StepMessage]:
    """Make the orders' steps due now. A step that is running sees `woken`, and runs again."""
    messages = []
    for order in locked:
        if (row := order.active).next_run_at is not None:
            row.woken, row.next_run_at, row.message_at = True, now, now
            if row.lease_until <= now:
                messages.append(message(order))
    return messages


def ask_to_stop(
    locked: Collection[Order], reason: str, detail: str, now: float
) -> list[StepMessage]:
    for order in locked:
        if order.closed_at is None:
            attempt = order.attempt
            attempt.stop_reason, attempt.stop_detail = reason, detail
            attempt.stop_asked_at = attempt.stop_asked_at or now
    return wake(locked, now)


def revoke_leases(locked: Order) -> None:
    """Make any step that is running on the order fail at its next commit."""
    for row in (locked.instance, locked.allocation):
        row.token, row.lease_until = row.token + 1, 0


def suspend(locked: Allocation) -> None:
    """Take its step away, and make one that is running fail at its next commit."""
    locked.token, locked.lease_until, locked.next_run_at = locked.token + 1, 0, None


def take_overdue(
    session: Session, now: float, horizon_s: float, patience_s: float
) -> list[StepMessage]:
    """Steps due soon that have no message, or whose message or worker seems to be lost."""
    messages = []
    for model in MODELS:
        query = select(model.id, Attempt.job_id, model.state, model.token, model.transfer)
        query = query.add_columns(Instance.worker_host, model.next_run_at).select_from(
            _ORDER_OF[model]
        )
        query = query.where(
            model.next_run_at <= now + horizon_s,
            model.lease_until <= now,
            model.message_at <= now - patience_s,
        )
        # Skipping locked rows keeps one frozen worker from stalling everyone's recovery.
        query = query.with_for_update(of=model, skip_locked=True)
        rows: list[Any] = list(session.connection().execute(query))
        if rows:
            mark = update(model).where(model.id == bindparam("row_id")).values(message_at=now)
            session.connection().execute(mark, [{"row_id": row[0]} for row in rows])
        messages += [StepMessage(id, job, STEPS[state], *rest) for id, job, state, *rest in rows]
    return messages
