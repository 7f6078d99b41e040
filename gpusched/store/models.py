"""The schema. Times are Unix seconds on the database's clock; money is whole micro-dollars."""

import math
import struct
from decimal import Decimal
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Dialect,
    Double,
    Enum,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Text,
    TypeDecorator,
    false,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, validates

from gpusched.actor import DEFAULT_OWNER
from gpusched.store.states import AllocationState, InstanceState, JobStatus, check_transition

Json = dict[str, Any]
# SQLite numbers rows by itself only for a plain INTEGER key.
Serial = BigInteger().with_variant(Integer, "sqlite")


class MicroDollars(TypeDecorator[Decimal]):
    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: Decimal | None, dialect: Dialect) -> int | None:
        return None if value is None else round(value * 1_000_000)

    def process_result_value(self, value: int | None, dialect: Dialect) -> Decimal | None:
        return None if value is None else Decimal(value).scaleb(-6)


class Points(TypeDecorator[list[Any]]):
    """A curve's points as little-endian doubles, which are far quicker to convert than JSON."""

    impl = LargeBinary
    cache_ok = True
    _POINT = struct.Struct("<3d")

    def process_bind_param(self, value: list[Any] | None, dialect: Dialect) -> bytes:
        pack = self._POINT.pack
        return b"".join([pack(x, math.nan if y is None else y, at) for x, y, at in value or ()])

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> list[Any]:
        points = self._POINT.iter_unpack(value or b"")
        return [each if each[1] == each[1] else (each[0], None, each[2]) for each in points]


def _partial(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    return Index(
        name, *columns, unique=unique, sqlite_where=text(where), postgresql_where=text(where)
    )


def _by_value(kind: type[StrEnum]) -> Enum:
    return Enum(kind, native_enum=False, length=20, values_callable=lambda _: list(map(str, kind)))


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(column_0_label)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        float: Double,
        Decimal: MicroDollars,
        Json: JSON(none_as_null=True),
        list[str]: JSON(none_as_null=True),
        list[int]: JSON(none_as_null=True),
        InstanceState: _by_value(InstanceState),
        AllocationState: _by_value(AllocationState),
    }


class Installation(Base):
    """One row. Locking it orders every change of a job's status, and so all reservations."""

    __tablename__ = "installation"
    row: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    id: Mapped[str]
    ssh_private_key: Mapped[str | None]
    ssh_public_key: Mapped[str | None]
    matched_at: Mapped[float] = mapped_column(default=0)


class Owned:
    owner: Mapped[str] = mapped_column(default=DEFAULT_OWNER, server_default=DEFAULT_OWNER)


class User(Base):
    __tablename__ = "users"
    name: Mapped[str] = mapped_column(primary_key=True)
    is_admin: Mapped[bool] = mapped_column(default=False)
    daily_budget_usd: Mapped[Decimal | None]
    monthly_budget_usd: Mapped[Decimal | None]
    max_machines: Mapped[int | None]
    grants: Mapped[Json] = mapped_column(default=dict)  # as `Actor.grants`
    created_at: Mapped[float]
    removed: Mapped[bool] = mapped_column(default=False)  # kept, since its limits still apply


class Token(Base):
    __tablename__ = "tokens"
    id: Mapped[str] = mapped_column(primary_key=True)
    user_name: Mapped[str] = mapped_column(ForeignKey("users.name"))
    digest: Mapped[str] = mapped_column(unique=True)
    parent_id: Mapped[str | None]  # for a dashboard session: the token that was signed in with
    created_at: Mapped[float]
    expires_at: Mapped[float | None]
    revoked_at: Mapped[float | None]


class Secret(Base):
    __tablename__ = "secrets"
    owner: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    ciphertext: Mapped[bytes]
    updated_at: Mapped[float]


class Group(Owned, Base):
    __tablename__ = "groups"
    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    max_running: Mapped[int | None]
    max_cost: Mapped[Decimal | None]
    batch_key: Mapped[str | None] = mapped_column(index=True)  # finds a `queue` call again
    created_at: Mapped[float]


class Shape(Base):
    """Waiting jobs that placement cannot tell apart are ranked once, and share one reason."""

    __tablename__ = "shapes"
    key: Mapped[str] = mapped_column(primary_key=True)
    reason: Mapped[str | None]


class Job(Owned, Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index("ix_jobs_queue", "status", "unfinished_parents", "shape", "seq"),
        Index("ix_jobs_owner", "owner", "seq"),
        CheckConstraint(
            "status IN ('pending', 'running', 'completed', 'failed', 'cancelled')", name="status"
        ),
    )
    seq: Mapped[int] = mapped_column(Serial, primary_key=True)  # the place in the queue
    id: Mapped[str] = mapped_column(unique=True)
    group_id: Mapped[str | None] = mapped_column(ForeignKey("groups.id"), index=True)
    name: Mapped[str] = mapped_column(index=True)
    spec: Mapped[Json]
    origin: Mapped[Json]
    shape: Mapped[str]
    status: Mapped[str] = mapped_column(default="pending")
    unfinished_parents: Mapped[int] = mapped_column(default=0)
    reason: Mapped[str | None]
    exit_code: Mapped[int | None]

    attempts: Mapped[int] = mapped_column(default=0)  # those on which the command started
    failures: Mapped[int] = mapped_column(default=0)  # retries spent
    losses: Mapped[int] = mapped_column(default=0)  # machines lost since the last progress
    runtime_s: Mapped[float] = mapped_column(default=0)  # over finished attempts
    saved_work_s: Mapped[float] = mapped_column(default=0)  # running time in the checkpoint
    warned_late: Mapped[bool] = mapped_column(default=False)
    stopped_early: Mapped[bool] = mapped_column(default=False, server_default=false())

    inputs: Mapped[str | None]  # these four point into the artifact store
    checkpoint: Mapped[str | None]
    previous_checkpoint: Mapped[str | None]
    outputs: Mapped[str | None]
    checkpoint_details: Mapped[Json | None]  # which save it is, and what is known about it

    created_at: Mapped[float]
    finished_at: Mapped[float | None]
    pruned: Mapped[bool] = mapped_column(default=False)  # its artifacts are deleted
    removed: Mapped[bool] = mapped_column(default=False)  # hidden, but kept for its costs

    @validates("status")
    def _check(self, _key: str, status: str) -> str:
        check_transition(JobStatus, self.status, status)
        return str(status)


class Dependency(Base):
    __tablename__ = "dependencies"
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    parent_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True, index=True)


class Curve(Base):
    """The values of one of a job's metrics. gpusched/metrics/curves.py keeps them bounded."""

    __tablename__ = "curves"
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    attempt_id: Mapped[str]  # the one that wrote the last point
    from_file: Mapped[bool]
    axis: Mapped[str]
    last_step: Mapped[float]
    last_value: Mapped[float | None]  # None: not a finite number
    points: Mapped[list[Any]] = mapped_column(Points, deferred=True)


class Leased:
    """The columns through which the engine schedules a row's step and gives it to one worker."""

    id: Mapped[str] = mapped_column(primary_key=True)
    next_run_at: Mapped[float | None]  # None while the row's state has no step
    message_at: Mapped[float] = mapped_column(default=0)  # when its last message is due
    transfer: Mapped[bool] = mapped_column(default=False)  # the step runs on the transfer queue
    token: Mapped[int] = mapped_column(default=0)  # raised by each claim, to fence earlier ones
    lease_until: Mapped[float] = mapped_column(default=0)
    woken: Mapped[bool] = mapped_column(default=False)  # while its step ran; it then runs again
    retry_count: Mapped[int] = mapped_column(default=0)  # failed tries in a row
    last_error: Mapped[str | None]  # why the row is not moving on


class Instance(Leased, Base):
    """A rented machine or a pool's slot, from the intent to buy it until it is confirmed gone."""

    __tablename__ = "instances"
    __table_args__ = (
        _partial("ix_instances_due", "next_run_at", where="next_run_at IS NOT NULL"),
        Index("ix_instances_machine", "provider", "machine_id"),
        CheckConstraint("(state = 'terminated') = (closed_at IS NOT NULL)", name="closed"),
    )
    state: Mapped[InstanceState]
    label: Mapped[str] = mapped_column(unique=True)
    provider: Mapped[str]
    account: Mapped[str | None]
    rental: Mapped[bool]
    offer: Mapped[Json]
    offer_id: Mapped[str]
    kind: Mapped[str]
    host_id: Mapped[str | None]
    worker_host: Mapped[str | None]  # the only host whose workers can reach it
    created_at: Mapped[float]
    closed_at: Mapped[float | None] = mapped_column(index=True)

    holder_id: Mapped[str | None]  # the order in whose name its own steps run

    # Sharing it between jobs.
    reuse_key: Mapped[str | None]  # jobs with the same key may take it; None once no job may
    capacity: Mapped[Json | None]  # the disk that was bought, and what the probe has verified
    setup_key: Mapped[str | None]  # the setup that was last run on it
    split: Mapped[Json | None]  # see billing/shares.py; None while it has had only one order
    idle_since: Mapped[float | None]
    idle_until: Mapped[float | None]

    # Buying and ending it.
    quoted_at: Mapped[float | None]
    earlier_machines: Mapped[list[str] | None]  # already listed, where there are no labels
    create_sent_at: Mapped[float | None]
    create_done_at: Mapped[float | None]
    timer_at: Mapped[float | None]  # when the provider's own timer ends the machine
    bid_checked_at: Mapped[float] = mapped_column(default=0)
    teardown_began_at: Mapped[float | None]
    terminate_sent_at: Mapped[float | None]
    alarmed_at: Mapped[float | None]  # when the user was last told that it is stuck

    # What the provider and the machine last reported.
    machine_id: Mapped[str | None]
    machine_state: Mapped[str | None]
    seen_at: Mapped[float | None]
    changed_at: Mapped[float | None]  # about when the listing began to disagree with this row
    absent_since: Mapped[float | None]
    access: Mapped[Json | None]
    host_key: Mapped[str | None]
    private_address: Mapped[str | None]
    ports: Mapped[Json | None]
    probe: Mapped[Json | None]

    # Metering. Disk is billed while the machine is held, and rent while it runs.
    rent_usd_per_hour: Mapped[Decimal]
    disk_usd_per_hour: Mapped[Decimal]
    earlier_rent_usd: Mapped[Decimal] = mapped_column(default=Decimal(0))  # at earlier rates
    held_from: Mapped[float | None]
    held_until: Mapped[float | None]
    rent_from: Mapped[float | None]
    rent_until: Mapped[float | None]
    estimated_stop_at: Mapped[float | None]  # where the last rent ended, if that is only a guess
    bytes_in: Mapped[int] = mapped_column(BigInteger, default=0)
    bytes_out: Mapped[int] = mapped_column(BigInteger, default=0)
    billed_usd: Mapped[Decimal | None]  # the provider's own figure
    bill_final: Mapped[bool] = mapped_column(default=False)
    charges: Mapped[list["Charge"]] = relationship(viewonly=True)

    @property
    def usd_per_hour(self) -> Decimal:
        return self.rent_usd_per_hour + self.disk_usd_per_hour

    @validates("state")
    def _check(self, _key: str, state: InstanceState) -> InstanceState:
        check_transition(InstanceState, self.state, state)
        return state


class Attempt(Owned, Base):
    """One node's try at a job. It is live while it holds the job, which is then `running`."""

    __tablename__ = "attempts"
    __table_args__ = (
        _partial("uq_attempts_live_job", "job_id", "rank", where="live", unique=True),
        _partial("ix_attempts_gang", "gang_id", where="gang_id IS NOT NULL"),
        Index("ix_attempts_owner", "owner", "created_at"),
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    group_id: Mapped[str | None] = mapped_column(index=True)
    number: Mapped[int]  # a try whose command never started passes its number on
    gang_id: Mapped[str | None]  # with several nodes, the id of rank 0's attempt
    rank: Mapped[int] = mapped_column(default=0, server_default="0")
    live: Mapped[bool] = mapped_column(default=True)
    placement: Mapped[Json]  # why its offer won
    created_at: Mapped[float]
    base_work_s: Mapped[float] = mapped_column(default=0)  # in the checkpoint that it began from
    progressed: Mapped[bool] = mapped_column(default=False)  # it has stored a checkpoint

    stop_reason: Mapped[str | None]
    stop_detail: Mapped[str | None]
    stop_asked_at: Mapped[float | None]
    end_reason: Mapped[str | None]
    end_detail: Mapped[str | None]
    ended_at: Mapped[float | None]

    # What it takes from its budgets: a reservation at first, and its cost in the end.
    committed_usd: Mapped[Decimal] = mapped_column(default=Decimal(0))
    carried_usd: Mapped[Decimal] = mapped_column(default=Decimal(0))  # the part from before today
    funded_until: Mapped[float | None]
    funded_by: Mapped[str | None]  # the tightest budget
    charges: Mapped[list["Charge"]] = relationship(cascade="all, delete-orphan")


class Allocation(Leased, Base):
    """An attempt's run on its instance."""

    __tablename__ = "allocations"
    __table_args__ = (
        Index("uq_allocations_attempt", "attempt_id", unique=True),
        _partial("ix_allocations_due", "next_run_at", where="next_run_at IS NOT NULL"),
        _partial("ix_allocations_idle", "idle_since", where="idle_since IS NOT NULL"),
        _partial(
            "ix_allocations_unsaved",
            "checkpoint_overdue_at",
            where="checkpoint_overdue_at IS NOT NULL",
        ),
    )
    state: Mapped[AllocationState]
    attempt_id: Mapped[str] = mapped_column(ForeignKey("attempts.id"))
    instance_id: Mapped[str] = mapped_column(ForeignKey("instances.id"), index=True)
    folder: Mapped[str]  # the name of the run's folder on the machine

    gpus: Mapped[list[int] | None]  # its own, if the instance may run several jobs at once
    staging_at: Mapped[float | None]  # when the machine was ready for it
    started_at: Mapped[float | None]
    elapsed_s: Mapped[float] = mapped_column(default=0)
    setup_s: Mapped[float | None]  # the part of `elapsed_s` before the command, once that is over
    left_at: Mapped[float | None]  # when its order closed, if that was before its instance did
    joined: Mapped[Json | None]  # the instance's cost per GPU when it came
    billed_usd: Mapped[Decimal | None]  # its share of a shared instance's bill
    log_offset: Mapped[int] = mapped_column(BigInteger, default=0)
    followed_until: Mapped[float] = mapped_column(default=0)  # a user is following its log
    unreachable_since: Mapped[float | None]
    stop_sent_at: Mapped[float | None]
    exit_code: Mapped[int | None]
    exited_cleanly: Mapped[bool] = mapped_column(default=False)

    # With several nodes.
    set_up_at: Mapped[float | None]  # when it was seen waiting for the others, or past that
    outputs: Mapped[Json | None]  # its own part, until rank 0 merges them

    max_idle_s: Mapped[float | None]  # as its runner was told
    polled_at: Mapped[float | None]
    activity: Mapped[Json | None]  # what the runner last measured of its GPUs and its output
    idle_since: Mapped[float | None]  # set once it has been idle for long enough to warn
    metrics_cursor: Mapped[Json | None]  # how far its metrics have been read

    checkpoint_due_at: Mapped[float | None]
    checkpoint_overdue_at: Mapped[float | None]  # with nothing stored by then, users are warned
    checkpoint_problem: Mapped[str | None]  # why the last try stored nothing
    awaited_save: Mapped[str | None]  # the save that the last try found unfinished
    warned_unsaved_at: Mapped[float | None]

    parks: Mapped[bool] = mapped_column(default=False, server_default=false())  # if unattended
    route: Mapped[str | None]  # None: through the worker, with no agent tried
    agent: Mapped[Json | None]  # how much of what the agent reported has been taken in
    urls_renewed_at: Mapped[float | None]
    progress: Mapped[Json | None]  # of the transfer that is under way
    progress_at: Mapped[float | None]  # when that last changed

    @validates("state")
    def _check(self, _key: str, state: AllocationState) -> AllocationState:
        check_transition(AllocationState, self.state, state)
        return state


class Claim(Base):
    """An offer, slot or GPU that only one instance may hold. The row is deleted on release."""

    __tablename__ = "claims"
    provider: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    instance_id: Mapped[str] = mapped_column(ForeignKey("instances.id"), index=True)


class Charge(Base):
    """A part of a closed order's cost. A terminated instance's charges add up to its cost."""

    __tablename__ = "charges"
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    instance_id: Mapped[str] = mapped_column(ForeignKey("instances.id"), index=True)
    attempt_id: Mapped[str] = mapped_column(ForeignKey("attempts.id"), index=True)  # the payer
    kind: Mapped[str]  # rent, disk, traffic or fees
    usd: Mapped[Decimal]
    billed_from: Mapped[float | None]
    billed_until: Mapped[float | None]


class Budget(Base):
    """The running total of what attempts have spent or reserved, for one job, group or day.

    The limit stays where the user set it. A total that has no row yet is summed from the attempts.
    """

    __tablename__ = "budgets"
    scope: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    committed_usd: Mapped[Decimal]


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (_partial("ix_events_unsent", "id", where="unsent"),)
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    at: Mapped[float]
    kind: Mapped[str]
    message: Mapped[str]
    job_id: Mapped[str | None] = mapped_column(index=True)
    order_id: Mapped[str | None]
    owner: Mapped[str | None]  # of a price alert, which has no job
    unsent: Mapped[bool] = mapped_column(default=False)  # a notification is owed


class ProviderState(Base):
    """A provider's last scan and its health. Each host's local slots are `local@HOST`."""

    __tablename__ = "providers"
    name: Mapped[str] = mapped_column(primary_key=True)
    offers: Mapped[str] = mapped_column(default="[]", deferred=True)
    offers_digest: Mapped[str] = mapped_column(default="")
    offer_count: Mapped[int] = mapped_column(default=0)
    wants: Mapped[list[str]] = mapped_column(default=list)  # what the scan looked for
    searches: Mapped[Json | None]  # where searches have a quota: when each was made, and its finds
    scanned_at: Mapped[float | None]
    listed_at: Mapped[float | None]
    scan_note: Mapped[str | None]
    list_note: Mapped[str | None]
    errors: Mapped[int] = mapped_column(default=0)
    paused_until: Mapped[float] = mapped_column(default=0)
    pause_reason: Mapped[str | None]
    private_pool: Mapped[Json | None]  # a pool that came with jobs, and serves only them
    worker_host: Mapped[str | None]


class Orphan(Base):
    """A machine that looks like ours, but that no order accounts for."""

    __tablename__ = "orphans"
    provider: Mapped[str] = mapped_column(primary_key=True)
    machine_id: Mapped[str] = mapped_column(primary_key=True)
    label: Mapped[str | None]  # None: an ambiguous match, which is reported and never ended
    usd_per_hour: Mapped[Decimal | None]


class Duty(Base):
    """Periodic work that one worker does at a time, however many beats ask for it."""

    __tablename__ = "duties"
    name: Mapped[str] = mapped_column(primary_key=True)
    started_at: Mapped[float] = mapped_column(default=0)
    busy_until: Mapped[float] = mapped_column(default=0)


class RateLimit(Base):
    __tablename__ = "rate_limits"
    bucket: Mapped[str] = mapped_column(primary_key=True)
    free_at: Mapped[float] = mapped_column(default=0)


class Quota(Base):
    """An allowance that a provider renews at a set time, as its last reply stated it."""

    __tablename__ = "quotas"
    name: Mapped[str] = mapped_column(primary_key=True)
    allowance: Mapped[int]
    remaining: Mapped[int]
    resets_at: Mapped[float]


class Worker(Base):
    __tablename__ = "workers"
    host: Mapped[str] = mapped_column(primary_key=True)
    pid: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    alive_until: Mapped[float]
    secrets: Mapped[list[str] | None]  # the names of those that it has


class PriceSeries(Base):
    __tablename__ = "price_series"
    __table_args__ = (Index("uq_series", "provider", "gpu", "gpu_count", "kind", unique=True),)
    id: Mapped[int] = mapped_column(primary_key=True)
    provider: Mapped[str]
    gpu: Mapped[str]
    gpu_count: Mapped[int]
    kind: Mapped[str]
    usd_per_hour: Mapped[Decimal | None]  # None: out of stock
    stock: Mapped[int]
    seen_at: Mapped[float]


class PricePoint(Base):
    """The lowest price from this second until the series' next point."""

    __tablename__ = "price_points"
    __table_args__ = ({"sqlite_with_rowid": False},)
    series_id: Mapped[int] = mapped_column(ForeignKey("price_series.id"), primary_key=True)
    at: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    usd_per_hour: Mapped[Decimal | None]
    unseen: Mapped[bool | None]  # the price was not looked at from here on, and is the last known


class Alert(Owned, Base):
    __tablename__ = "alerts"
    id: Mapped[str] = mapped_column(primary_key=True)
    gpu: Mapped[str]
    gpu_count: Mapped[int]
    kind: Mapped[str]
    max_price: Mapped[Decimal]
    below: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[float]


class Observed(Base):
    """What placement remembers about hosts and runs."""

    __tablename__ = "observations"
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    at: Mapped[float]
    provider: Mapped[str]
    host_id: Mapped[str | None]
    country: Mapped[str | None]
    what: Mapped[str]
    subject: Mapped[str]
    value: Mapped[float]
