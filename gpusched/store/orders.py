"""Orders: an allocation together with its instance and its attempt.

A transaction that changes an order locks its instance first, then its attempt and its allocation.
The queue's lock, if it is needed, comes before all three.
"""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, bindparam, func, insert, join, select, update
from sqlalchemy.orm import Session, selectinload

from gpusched.store.jobs import among
from gpusched.store.models import Allocation, Attempt, Claim, Instance, Job, Json
from gpusched.store.states import STEPS, AllocationState, InstanceState, Step


class Order(NamedTuple):
    instance: Instance
    attempt: Attempt
    allocation: Allocation

    @property
    def id(self) -> str:
        return self.allocation.id

    @property
    def active(self) -> Instance | Allocation:
        """The row whose step runs next. A ready instance leaves that to its allocation."""
        return self.allocation if self.instance.state == InstanceState.READY else self.instance

    @property
    def step(self) -> Step | None:
        """The step as users see it. None once the order is closed."""
        return shown_step(self.active.state)


class NewOrder(NamedTuple):
    """The columns of each row of an order that is about to be stored."""

    instance: Json
    attempt: Json
    allocation: Json
    claims: Sequence[str]


OPEN = Instance.closed_at.is_(None)
JOINED = join(Instance, Allocation).join(Attempt)
ORDERS = select(Instance, Attempt, Allocation).select_from(JOINED)
WITH_JOBS = ORDERS.add_columns(Job).join(Job, Job.id == Attempt.job_id)
LOCK_ORDER = (Instance, Attempt, Allocation)
_LOCK = ORDERS.where(Allocation.id.in_(bindparam("ids", expanding=True))).with_for_update(
    of=LOCK_ORDER
)
_INSERTS = tuple(insert(model) for model in (Instance, Attempt, Allocation, Claim))
_DUE_AT = func.coalesce(Instance.next_run_at, Allocation.next_run_at)
_RECENT_ENDINGS = (
    select(Instance.provider, Instance.offer_id, Instance.kind, Instance.host_id, Instance.rental)
    .add_columns(Attempt.end_reason, Attempt.ended_at, Instance.closed_at)
    .select_from(JOINED)
    .where(OPEN | (Instance.closed_at >= bindparam("since")))
    .where(Attempt.end_reason != "completed", Attempt.end_reason != "failed")
)


def shown_step(state: StrEnum) -> Step | None:
    """Everything after the command's end counts as `settle_cost`, as it always has in the API."""
    has_ended = state in (AllocationState.COLLECTING, AllocationState.HELD)
    return Step.SETTLE if has_ended else STEPS.get(state)


def find(session: Session, query: Select[*tuple[Any, ...]]) -> list[Order]:
    return [Order._make(row) for row in session.execute(query)]


def find_with_jobs(session: Session, query: Select[*tuple[Any, ...]]) -> list[tuple[Order, Job]]:
    return [(Order._make(rows), job) for *rows, job in session.execute(query)]


def add(session: Session, new: Sequence[NewOrder]) -> None:
    """Raises IntegrityError if a job already has a live attempt, or a claim is taken."""
    claims = [
        {"provider": each.instance["provider"], "key": key, "instance_id": each.instance["id"]}
        for each in new
        for key in each.claims
    ]
    tables: list[Any] = [*([each[part] for each in new] for part in range(3)), claims]
    for statement, rows in zip(_INSERTS, tables, strict=True):
        if rows:
            session.connection().execute(statement, rows)


def lock(session: Session, order_ids: Collection[str]) -> list[Order]:
    if not order_ids:
        return []
    return [Order._make(row) for row in session.execute(_LOCK, {"ids": list(order_ids)})]


def _lock_where(session: Session, *where: ColumnElement[bool]) -> list[Order]:
    return find(session, ORDERS.where(*where).with_for_update(of=LOCK_ORDER))


def lock_on_instances(session: Session, instance_ids: Collection[str]) -> list[Order]:
    return _lock_where(session, Instance.id.in_(instance_ids)) if instance_ids else []


def lock_of_attempts(session: Session, attempt_ids: Collection[str]) -> list[Order]:
    return _lock_where(session, Attempt.id.in_(attempt_ids))


def of_jobs(session: Session, job_ids: Collection[str], *, only_live: bool = False) -> list[Order]:
    """Oldest first, with their charges."""
    query = ORDERS.where(Attempt.job_id.in_(job_ids)).order_by(Attempt.created_at)
    query = query.options(selectinload(Instance.charges))
    return find(session, query.where(Attempt.live) if only_live else query)


def unclosed(session: Session, ids: Collection[str]) -> list[Order]:
    """The open orders of these jobs and groups."""
    return find(session, _unclosed(ids))


def lock_unclosed(session: Session, ids: Collection[str]) -> list[Order]:
    return find(session, _unclosed(ids).with_for_update(of=LOCK_ORDER))


def _unclosed(ids: Collection[str]) -> Select[*tuple[Any, ...]]:
    return ORDERS.join(Job, Job.id == Attempt.job_id).where(among(ids), OPEN)


def open_folders(session: Session) -> set[str]:
    return set(session.scalars(select(Allocation.folder).select_from(JOINED).where(OPEN)))


def set_progress(session: Session, order_id: str, progress: Json | None, now: float) -> None:
    statement = update(Allocation).where(Allocation.id == order_id)
    session.connection().execute(statement.values(progress=progress, progress_at=now))


def stuck(session: Session) -> list[Order]:
    return find(session, ORDERS.where(OPEN, Instance.alarmed_at.is_not(None)))


def with_access(session: Session) -> list[Order]:
    return find(session, ORDERS.where(OPEN, Instance.access.is_not(None)))


def on_host(session: Session, host: str) -> Sequence[str]:
    """The ids of the open orders that only this host can serve."""
    query = select(Allocation.id).select_from(JOINED).where(OPEN, Instance.worker_host == host)
    return session.scalars(query).all()


def stranded(session: Session, due_before: float, served_hosts: Collection[str]) -> list[Order]:
    """Live orders that only one host can serve, where no worker is left."""
    unserved = (Instance.worker_host.is_not(None), Instance.worker_host.not_in(served_hosts))
    return find(session, ORDERS.where(OPEN, Attempt.live, due_before > _DUE_AT, *unserved))


def neglected_rentals(session: Session, now: float, poll_s: float) -> list[Order]:
    """Open rentals whose step is overdue and not being worked on, or whose money has run out."""
    is_free = (Instance.lease_until < now) & (Allocation.lease_until < now)
    is_stalled = (now - poll_s > _DUE_AT) & is_free
    query = ORDERS.where(OPEN, Instance.rental, is_stalled | (Attempt.funded_until <= now))
    return find(session, query)


def recent_endings(session: Session, since: float) -> Sequence[Any]:
    """Of the orders that were open at any time since, those that ended for a machine's reason."""
    return session.connection().execute(_RECENT_ENDINGS, {"since": since}).all()


def unconfirmed(session: Session, provider: str, offer_id: str) -> list[tuple[Order, Job]]:
    """Closed orders whose create call was sent, and whose machine was never found."""
    sent = (Instance.create_sent_at.is_not(None), Instance.machine_id.is_(None), ~OPEN)
    query = WITH_JOBS.where(Instance.provider == provider, Instance.offer_id == offer_id, *sent)
    return find_with_jobs(session, query)
