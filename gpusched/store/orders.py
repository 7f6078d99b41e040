"""Orders: an allocation together with its instance and its attempt.

A transaction that changes an order locks its instance first, then its attempt and its allocation.
The queue's lock, if it is needed, comes before all three.
"""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, bindparam, func, insert, join, select, update
from sqlalchemy.orm import Session, selectinload

from gpusched.store.jobs import among, owned_by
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
        """The row whose step runs next. A ready instance leaves that to its allocations."""
        instance = self.instance
        is_its_turn = instance.state != InstanceState.READY and instance.holder_id == self.id
        return instance if is_its_turn else self.allocation

    @property
    def closed_at(self) -> float | None:
        return self.allocation.left_at or self.instance.closed_at

    @property
    def is_packed(self) -> bool:
        """Whether other orders may be open on its instance."""
        return self.allocation.gpus is not None

    @property
    def step(self) -> Step | None:
        """The step as users see it. None once the order is closed."""
        is_ready = self.instance.state == InstanceState.READY
        row = self.allocation if is_ready else self.instance
        return None if self.closed_at else shown_step(row.state)


class NewOrder(NamedTuple):
    """The columns of each row of an order that is about to be stored."""

    instance: Json | None  # None if it exists, or comes with an earlier order
    attempt: Json
    allocation: Json
    claims: Sequence[Json]


HELD = Instance.closed_at.is_(None)  # of an instance
OPEN = HELD & Allocation.left_at.is_(None)  # of an order
UNENDED = OPEN & Attempt.live & Attempt.end_reason.is_(None)  # its attempt has not ended
JOINED = join(Instance, Allocation).join(Attempt)
WITH_HOLDER = join(Instance, Allocation, Allocation.id == Instance.holder_id).join(Attempt)
ORDERS = select(Instance, Attempt, Allocation).select_from(JOINED)
WITH_JOBS = ORDERS.add_columns(Job).join(Job, Job.id == Attempt.job_id)
LOCK_ORDER = (Instance, Attempt, Allocation)
_LOCK = ORDERS.where(Allocation.id.in_(bindparam("ids", expanding=True))).with_for_update(
    of=LOCK_ORDER
)
_INSERTS = tuple(insert(model) for model in (Instance, Attempt, Allocation, Claim))
_DUE_AT = func.coalesce(Instance.next_run_at, Allocation.next_run_at)
_AFTER_THE_COMMAND = (AllocationState.COLLECTING, AllocationState.HELD, AllocationState.CLEANING)
_RECENT_ENDINGS = (
    select(Instance.provider, Instance.offer_id, Instance.kind, Instance.host_id, Instance.rental)
    .add_columns(Attempt.end_reason, Attempt.ended_at, Instance.closed_at)
    .select_from(JOINED)
    .where(HELD | (Instance.closed_at >= bindparam("since")))
    .where(Attempt.end_reason != "completed", Attempt.end_reason != "failed")
)
_IS_OF_NODE = Attempt.rank == bindparam("node")
_LOG_POSITIONS = (
    select(Job.id, Job.status, Attempt.number, Allocation.id.label("order_id"))
    .add_columns(Allocation.log_offset, Allocation.state, Allocation.followed_until)
    .outerjoin(Attempt, (Attempt.job_id == Job.id) & Attempt.live & _IS_OF_NODE)
    .outerjoin(Allocation, Allocation.attempt_id == Attempt.id)
    .where(Job.id.in_(bindparam("ids", expanding=True)))
)


def shown_step(state: StrEnum) -> Step | None:
    """Everything after the command's end counts as `settle_cost`, as it always has in the API."""
    return Step.SETTLE if state in _AFTER_THE_COMMAND else STEPS.get(state)


def find(session: Session, query: Select[*tuple[Any, ...]]) -> list[Order]:
    return [Order._make(row) for row in session.execute(query)]


def find_with_jobs(session: Session, query: Select[*tuple[Any, ...]]) -> list[tuple[Order, Job]]:
    return [(Order._make(rows), job) for *rows, job in session.execute(query)]


def add(session: Session, new: Sequence[NewOrder]) -> None:
    """Raises IntegrityError if a job already has a live attempt, or a claim is taken."""
    tables: list[Any] = [
        [each.instance for each in new if each.instance],
        [each.attempt for each in new],
        [each.allocation for each in new],
        [claim for each in new for claim in each.claims],
    ]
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
    """The orders that are open on these instances, or that closed with them."""
    still_on = Instance.id.in_(instance_ids), Allocation.left_at.is_(None)
    return _lock_where(session, *still_on) if instance_ids else []


def lock_all_on(session: Session, instance_id: str) -> list[Order]:
    return _lock_where(session, Instance.id == instance_id)


def _beside(order: Order) -> Select[*tuple[Any, ...]]:
    others = ORDERS.where(Instance.id == order.instance.id, OPEN, Allocation.id != order.id)
    return others.order_by(Attempt.created_at, Attempt.id)


def beside(session: Session, order: Order) -> list[Order]:
    """The other open orders on its instance, oldest first."""
    return find(session, _beside(order)) if order.is_packed else []


def lock_beside(session: Session, order: Order) -> list[Order]:
    return find(session, _beside(order).with_for_update(of=LOCK_ORDER)) if order.is_packed else []


def lock_of_attempts(session: Session, attempt_ids: Collection[str]) -> list[Order]:
    return _lock_where(session, Attempt.id.in_(attempt_ids))


def of_jobs(session: Session, job_ids: Collection[str]) -> list[Order]:
    """Oldest first, with their charges. Of several nodes, rank 0 comes last."""
    query = ORDERS.where(Attempt.job_id.in_(job_ids)).options(selectinload(Attempt.charges))
    return find(session, query.order_by(Attempt.created_at, Attempt.rank.desc()))


def gang_of(session: Session, order: Order) -> list[Order]:
    """The orders of all the nodes of its try, by rank. `order` itself is among them as it is."""
    if order.attempt.gang_id is None:
        return [order]
    others = ORDERS.where(Attempt.gang_id == order.attempt.gang_id, Attempt.id != order.attempt.id)
    return sorted([order, *find(session, others)], key=lambda each: each.attempt.rank)


def unclosed(session: Session, ids: Collection[str]) -> list[Order]:
    """The open orders of these jobs and groups."""
    return find(session, _unclosed(ids))


def lock_unclosed(session: Session, ids: Collection[str]) -> list[Order]:
    return find(session, _unclosed(ids).with_for_update(of=LOCK_ORDER))


def _unclosed(ids: Collection[str]) -> Select[*tuple[Any, ...]]:
    query = ORDERS.join(Job, Job.id == Attempt.job_id).where(among(ids), OPEN)
    return query.order_by(Attempt.rank.desc())  # rank 0 frees the job, so it comes last


def log_positions(session: Session, job_ids: Collection[str], node: int) -> Sequence[Any]:
    """Each job's id and status, and what that node's live order tells of its log."""
    return session.connection().execute(_LOG_POSITIONS, {"ids": list(job_ids), "node": node}).all()


def open_folders(session: Session) -> set[str]:
    return set(session.scalars(select(Allocation.folder).select_from(JOINED).where(OPEN)))


def set_progress(session: Session, order_id: str, progress: Json | None, now: float) -> None:
    statement = update(Allocation).where(Allocation.id == order_id)
    session.connection().execute(statement.values(progress=progress, progress_at=now))


def on_rentals(session: Session, owner: str | None) -> list[tuple[Order, Job]]:
    """The open orders of all rentals, oldest first."""
    query = WITH_JOBS.where(OPEN, Instance.rental, owned_by(owner))
    return find_with_jobs(session, query.order_by(Instance.created_at, Attempt.created_at))


def on_available_instances(session: Session) -> list[Order]:
    """The open orders of the instances that can take a job now, or once they are cleaned."""
    is_finishing = Allocation.state.in_(_AFTER_THE_COMMAND) & (
        (Allocation.state == AllocationState.CLEANING) | ~Attempt.live
    )
    has_room = (Instance.state == InstanceState.READY) & (
        Allocation.gpus.is_not(None) | is_finishing
    )
    is_available = (Instance.state == InstanceState.IDLE) | has_room
    return find(session, ORDERS.where(OPEN, Instance.reuse_key.is_not(None), is_available))


def packed(session: Session) -> list[tuple[Order, Job]]:
    is_ready = Instance.state == InstanceState.READY
    return find_with_jobs(session, WITH_JOBS.where(OPEN, is_ready, Allocation.gpus.is_not(None)))


def stuck(session: Session) -> list[Order]:
    return find(session, ORDERS.where(OPEN, Instance.alarmed_at.is_not(None)))


def idle(session: Session, group_id: str | None, limit: int) -> list[tuple[Order, Job]]:
    """The running jobs that users have been warned of, the longest idle first."""
    query = WITH_JOBS.where(UNENDED)
    query = query.where(Allocation.idle_since.is_not(None)).order_by(Allocation.idle_since)
    query = query.where(Attempt.group_id == group_id) if group_id else query
    return find_with_jobs(session, query.limit(limit))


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
    sent = (Instance.create_sent_at.is_not(None), Instance.machine_id.is_(None), ~HELD)
    query = WITH_JOBS.where(Instance.provider == provider, Instance.offer_id == offer_id, *sent)
    return find_with_jobs(session, query)
