"""Orders: claiming steps, waking them, and finding them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, bindparam, func, select, tuple_, update
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import set_committed_value

from gpusched.store.jobs import among
from gpusched.store.models import Job, Order
from gpusched.store.spending import FOR_BUDGETS

OPEN = Order.closed_at.is_(None)
_QUIET = {"synchronize_session": False}


class StepMessage(NamedTuple):
    """All that a step's message and its routing need."""

    order_id: str
    job_id: str
    step: str
    token: int
    transfer: bool
    worker_host: str | None
    next_run_at: float
    lease_until: float


_HINT = (
    Order.id,
    Order.job_id,
    Order.step,
    Order.token,
    Order.transfer,
    Order.worker_host,
    Order.next_run_at,
    Order.lease_until,
)
_CLAIM = (
    update(Order)
    .where(
        Order.id == bindparam("order_id"),
        Order.step == bindparam("claimed_step"),
        Order.token == bindparam("claimed_token"),
        Order.lease_until <= bindparam("now"),
        OPEN,
    )
    .values(token=Order.token + 1, lease_until=bindparam("until"), woken=False)
    .returning(Order)
    .execution_options(**_QUIET)
)
_FENCE = (
    select(Order.woken, Order.live, Order.stop_reason, Order.stop_detail, Order.stop_asked_at)
    .add_columns(Order.bytes_in, Order.bytes_out)
    .where(Order.id == bindparam("order_id"), Order.token == bindparam("held_token"))
    .with_for_update()
)
_HOLDINGS = select(
    Order.provider, Order.claim, Order.host_id, Order.rental, Order.group_id, Order.live
).where(OPEN)
_RECENT_ENDINGS = select(
    *(Order.provider, Order.offer_id, Order.kind, Order.host_id, Order.rental),
    *(Order.end_reason, Order.ended_at),
).where(
    OPEN | (Order.closed_at >= bindparam("since")),
    Order.end_reason != "completed",
    Order.end_reason != "failed",
)


def hint(order: Order) -> StepMessage:
    return StepMessage._make(getattr(order, column.key) for column in _HINT)


def claim(
    session: Session, order_id: str, step: str, token: int, now: float, lease_s: float
) -> Order | None:
    """Compare and swap: of all messages that carry this token, one wins."""
    values = {"order_id": order_id, "claimed_step": step, "claimed_token": token, "now": now}
    return session.scalars(_CLAIM, {**values, "until": now + lease_s}).one_or_none()


def fence(session: Session, order: Order) -> bool:
    """If the token still holds: lock the row, read what others asked of it, and join the session.

    Only the columns that the step changed are written when the session commits.
    """
    values = {"order_id": order.id, "held_token": order.token}
    asked = session.connection().execute(_FENCE, values).mappings().one_or_none()
    if asked is None:
        return False
    for column, value in asked.items():
        set_committed_value(order, column, value)
    session.add(order)
    return True


def renew_leases(
    session: Session, held: Collection[tuple[str, int]], until: float
) -> dict[tuple[str, int], float | None]:
    """When each order that is still held was asked to stop."""
    rows = session.execute(
        update(Order)
        .where(tuple_(Order.id, Order.token).in_(held), Order.lease_until > 0)
        .values(lease_until=until)
        .returning(Order.id, Order.token, Order.stop_asked_at),
        execution_options=_QUIET,
    )
    return {(order_id, token): asked_at for order_id, token, asked_at in rows}


def _hinted(session: Session, *where: ColumnElement[bool], **values: Any) -> list[StepMessage]:
    statement = update(Order).where(OPEN, *where).values(values).returning(*_HINT)
    return [StepMessage._make(row) for row in session.connection().execute(statement)]


def wake(
    session: Session, order_ids: Collection[str], now: float, **values: Any
) -> list[StepMessage]:
    """Make steps due now. One that is running sees `woken`, and goes again at once."""
    due = {"woken": True, "next_run_at": now, "hinted_at": now}
    hints = _hinted(session, Order.id.in_(order_ids), **due, **values) if order_ids else []
    return [each for each in hints if each.lease_until <= now]


def ask_to_stop(
    session: Session, order_ids: Collection[str], reason: str, detail: str, now: float, **more: Any
) -> list[StepMessage]:
    asked_at = func.coalesce(Order.stop_asked_at, now)
    return wake(
        session,
        order_ids,
        now,
        stop_reason=reason,
        stop_detail=detail,
        stop_asked_at=asked_at,
        **more,
    )


def take_unhinted(
    session: Session, now: float, horizon_s: float, patience_s: float
) -> list[StepMessage]:
    """Steps due soon that have no message, or whose message or worker seems lost."""
    due = select(Order.id).where(
        OPEN,
        Order.next_run_at <= now + horizon_s,
        Order.lease_until <= now,
        Order.hinted_at <= now - patience_s,
    )
    # Skipping locked rows keeps one frozen worker from stalling everyone's recovery.
    return _hinted(session, Order.id.in_(due.with_for_update(skip_locked=True)), hinted_at=now)


def record_machine(session: Session, order_id: str, machine_id: str | None, now: float) -> Order:
    """Keep what a create returned, even for a worker that has lost its token."""
    order = locked(session, order_id)
    order.machine_id = order.machine_id or machine_id
    order.create_done_at = now
    return order


def locked(session: Session, order_id: str) -> Order:
    return session.get_one(Order, order_id, with_for_update=True)


def changed_at(session: Session, order_id: str) -> float | None:
    return session.scalar(select(Order.changed_at).where(Order.id == order_id))


def change(session: Session, order_id: str, **values: Any) -> None:
    session.connection().execute(update(Order).where(Order.id == order_id).values(values))


def budgeted(session: Session, *, all_that_cost: bool) -> Sequence[tuple[Order, str | None]]:
    """Open orders that a budget applies to, oldest first, each with its job's max_cost."""
    costs = Order.rent_usd_per_hour + Order.disk_usd_per_hour > 0
    query = select(Order, Job.spec["max_cost"].as_string()).join(Job, Job.id == Order.job_id)
    query = query.options(FOR_BUDGETS).order_by(Order.created_at)
    capped = costs if all_that_cost else Order.funded_until.is_not(None)
    return session.execute(query.where(OPEN, capped)).all()


def stranded(session: Session, due_before: float, served_hosts: Collection[str]) -> Sequence[Order]:
    """Live orders that only one host can serve, where no worker is left."""
    query = select(Order).where(
        OPEN,
        Order.live,
        Order.next_run_at < due_before,
        Order.worker_host.is_not(None),
        Order.worker_host.not_in(served_hosts),
    )
    return session.scalars(query).all()


def neglected_rentals(session: Session, now: float, poll_s: float) -> Sequence[Order]:
    """Open rentals whose step is overdue and not being worked on, or whose money is at its end."""
    is_stalled = (Order.next_run_at < now - poll_s) & (Order.lease_until < now)
    query = select(Order).where(OPEN, Order.rental)
    return session.scalars(query.where(is_stalled | (Order.funded_until <= now))).all()


def any_rental(session: Session) -> bool:
    return bool(session.scalar(select(select(Order.id).where(OPEN, Order.rental).exists())))


def holdings(session: Session) -> Sequence[Any]:
    """What open orders use up. Reads few columns, since every match needs it."""
    return session.connection().execute(_HOLDINGS).all()


def recent_endings(session: Session, since: float) -> Sequence[Any]:
    return session.connection().execute(_RECENT_ENDINGS, {"since": since}).all()


def watched(session: Session, provider: str) -> Sequence[Any]:
    columns = (
        Order.id,
        Order.label,
        Order.step,
        Order.account,
        Order.offer_id,
        Order.machine_id,
        Order.machine_state,
        Order.seen_at,
        Order.changed_at,
        Order.billed_usd,
        Order.rent_usd_per_hour,
        Order.disk_usd_per_hour,
    )
    return (
        session.connection().execute(select(*columns).where(OPEN, Order.provider == provider)).all()
    )


def providers_in_use(session: Session) -> set[str]:
    return set(session.scalars(select(Order.provider).where(OPEN).distinct()))


def by_label(session: Session, label: str) -> Order | None:
    return session.scalars(select(Order).where(Order.label == label)).one_or_none()


def by_machine(session: Session, provider: str, machine_id: str) -> Order | None:
    query = select(Order).where(Order.provider == provider, Order.machine_id == machine_id)
    return session.scalars(query.order_by(Order.created_at.desc())).first()


def tombstones(session: Session, provider: str, offer_id: str) -> Sequence[Order]:
    """Closed orders whose create was sent, and whose machine was never found."""
    query = select(Order).where(
        Order.provider == provider,
        Order.machine_id.is_(None),
        Order.offer_id == offer_id,
        Order.create_sent_at.is_not(None),
        ~OPEN,
    )
    return session.scalars(query).all()


def rename_account(session: Session, provider: str, old: str, new: str) -> None:
    same = (Order.provider == provider, Order.account == old, OPEN)
    session.connection().execute(update(Order).where(*same).values(account=new))


def of_jobs(session: Session, job_ids: Collection[str], *, only_live: bool = False) -> list[Order]:
    query = select(Order).where(Order.job_id.in_(job_ids)).order_by(Order.created_at)
    return list(session.scalars(query.where(Order.live) if only_live else query))


def unclosed(session: Session, ids: Collection[str]) -> Sequence[Order]:
    """The open orders of these jobs and groups."""
    query = select(Order).join(Job, Job.id == Order.job_id)
    return session.scalars(query.where(among(ids), OPEN)).all()


def troubled(session: Session) -> Sequence[Order]:
    return session.scalars(select(Order).where(OPEN, Order.alarmed_at.is_not(None))).all()


def awaiting_bills(session: Session, closed_after: float) -> Sequence[Order]:
    query = select(Order).where(
        Order.closed_at > closed_after,
        Order.rental,
        Order.machine_id.is_not(None),
        ~Order.bill_final,
    )
    return session.scalars(query).all()


def on_host(session: Session, host: str) -> Sequence[str]:
    return session.scalars(select(Order.id).where(OPEN, Order.worker_host == host)).all()
