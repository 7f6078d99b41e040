"""The schema. Times are Unix seconds on the database's clock; money is whole micro-dollars."""

from decimal import Decimal
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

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


def _partial(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    return Index(
        name, *columns, unique=unique, sqlite_where=text(where), postgresql_where=text(where)
    )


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
    }


class Installation(Base):
    """One row. Locking it orders every change of a job's status, and so all reservations."""

    __tablename__ = "installation"
    row: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    id: Mapped[str]
    ssh_private_key: Mapped[str | None]
    ssh_public_key: Mapped[str | None]
    matched_at: Mapped[float] = mapped_column(default=0)


class Group(Base):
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


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index("ix_jobs_queue", "status", "unfinished_parents", "shape", "seq"),
        CheckConstraint(
            "status IN ('pending', 'running', 'completed', 'failed', 'cancelled')", name="status"
        ),
    )
    seq: Mapped[int] = mapped_column(Serial, primary_key=True)  # the place in the queue
    id: Mapped[str] = mapped_column(unique=True)
    group_id: Mapped[str | None] = mapped_column(ForeignKey("groups.id"), index=True)
    name: Mapped[str]
    spec: Mapped[Json]
    origin: Mapped[Json]
    shape: Mapped[str]
    status: Mapped[str] = mapped_column(default="pending")
    unfinished_parents: Mapped[int] = mapped_column(default=0)
    reason: Mapped[str | None]
    exit_code: Mapped[int | None]

    attempts: Mapped[int] = mapped_column(default=0)  # orders on which the command started
    failures: Mapped[int] = mapped_column(default=0)  # retries spent
    losses: Mapped[int] = mapped_column(default=0)  # machines lost since the last progress
    runtime_s: Mapped[float] = mapped_column(default=0)  # over closed orders
    saved_work_s: Mapped[float] = mapped_column(default=0)  # running time in the checkpoint
    warned_late: Mapped[bool] = mapped_column(default=False)

    inputs: Mapped[str | None]  # these four point into the artifact store
    checkpoint: Mapped[str | None]
    previous_checkpoint: Mapped[str | None]
    outputs: Mapped[str | None]
    checkpoint_details: Mapped[Json | None]  # which save it is, and what is known about it

    created_at: Mapped[float]
    finished_at: Mapped[float | None]
    pruned: Mapped[bool] = mapped_column(default=False)  # its artifacts are deleted
    removed: Mapped[bool] = mapped_column(default=False)  # hidden, but kept for its costs


class Dependency(Base):
    __tablename__ = "dependencies"
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    parent_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True, index=True)


class Order(Base):
    __tablename__ = "orders"
    __table_args__ = (
        _partial("uq_orders_live_job", "job_id", where="live", unique=True),
        _partial("uq_orders_live_claim", "provider", "claim", where="live", unique=True),
        _partial("ix_orders_due", "next_run_at", where="closed_at IS NULL"),
        Index("ix_orders_machine", "provider", "machine_id"),
        CheckConstraint("NOT (live AND closed_at IS NOT NULL)", name="live_is_open"),
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    group_id: Mapped[str | None] = mapped_column(index=True)
    label: Mapped[str] = mapped_column(unique=True)
    attempt: Mapped[int]
    provider: Mapped[str]
    account: Mapped[str | None]
    rental: Mapped[bool]
    offer: Mapped[Json]
    offer_id: Mapped[str]
    kind: Mapped[str]
    claim: Mapped[str | None]  # the offer's claims, one per line
    host_id: Mapped[str | None]
    worker_host: Mapped[str | None]
    placement: Mapped[Json]  # why this offer won
    created_at: Mapped[float]

    # A live order holds its job and its claim. One that is open but not live is a machine
    # still to be ended after its job has moved on.
    live: Mapped[bool] = mapped_column(default=True)
    closed_at: Mapped[float | None] = mapped_column(index=True)
    step: Mapped[str] = mapped_column(default="launch_job")
    transfer: Mapped[bool] = mapped_column(default=False)  # the step runs on the transfer queue
    token: Mapped[int] = mapped_column(default=0)
    lease_until: Mapped[float] = mapped_column(default=0)
    next_run_at: Mapped[float]
    hinted_at: Mapped[float] = mapped_column(default=0)  # when its last message is due
    setbacks: Mapped[int] = mapped_column(default=0)  # in a row, for backing off

    # Written from outside the step, without the token.
    woken: Mapped[bool] = mapped_column(default=False)
    stop_reason: Mapped[str | None]
    stop_detail: Mapped[str | None]
    stop_asked_at: Mapped[float | None]
    forced: Mapped[bool] = mapped_column(default=False)
    changed_at: Mapped[float | None]  # about when the listing began to disagree with this row
    followed_until: Mapped[float] = mapped_column(default=0)
    reserved_usd: Mapped[Decimal]
    funded_until: Mapped[float | None]
    funded_by: Mapped[str | None]  # the tightest budget
    warned_unsaved_at: Mapped[float | None]

    quoted_at: Mapped[float | None]
    earlier_machines: Mapped[list[str] | None]  # already listed, where there are no labels
    create_sent_at: Mapped[float | None]
    create_done_at: Mapped[float | None]
    machine_id: Mapped[str | None]
    machine_state: Mapped[str | None]
    seen_at: Mapped[float | None]
    absent_since: Mapped[float | None]
    access: Mapped[Json | None]
    host_key: Mapped[str | None]
    ports: Mapped[Json | None]
    timer_at: Mapped[float | None]  # when the provider's own timer ends the machine
    probe: Mapped[Json | None]

    started_at: Mapped[float | None]
    base_work_s: Mapped[float] = mapped_column(default=0)  # in the checkpoint that it began from
    elapsed_s: Mapped[float] = mapped_column(default=0)
    log_offset: Mapped[int] = mapped_column(BigInteger, default=0)
    unreachable_since: Mapped[float | None]
    checkpoint_due_at: Mapped[float | None]
    checkpoint_overdue_at: Mapped[float | None]  # with nothing stored by then, users are warned
    checkpoint_problem: Mapped[str | None]  # why the last look stored nothing
    awaited_save: Mapped[str | None]  # the one that the last look found unfinished
    progressed: Mapped[bool] = mapped_column(default=False)
    reviewed_at: Mapped[float] = mapped_column(default=0)  # its bid and its deadline
    stop_sent_at: Mapped[float | None]
    exit_code: Mapped[int | None]
    exited_cleanly: Mapped[bool] = mapped_column(default=False)

    end_reason: Mapped[str | None]
    end_detail: Mapped[str | None]
    ended_at: Mapped[float | None]
    fetch_pending: Mapped[bool] = mapped_column(default=False)
    teardown_began_at: Mapped[float | None]
    terminate_sent_at: Mapped[float | None]
    trouble: Mapped[str | None]  # why it is not moving
    alarmed_at: Mapped[float | None]

    rent_usd_per_hour: Mapped[Decimal]
    disk_usd_per_hour: Mapped[Decimal]
    earlier_rent_usd: Mapped[Decimal] = mapped_column(default=Decimal(0))  # at earlier bids
    held_from: Mapped[float | None]  # disk is billed while held, rent while rented
    held_until: Mapped[float | None]
    rent_from: Mapped[float | None]
    rent_until: Mapped[float | None]
    bytes_in: Mapped[int] = mapped_column(BigInteger, default=0)
    bytes_out: Mapped[int] = mapped_column(BigInteger, default=0)
    rent_usd: Mapped[Decimal] = mapped_column(default=Decimal(0))  # these four: once closed
    disk_usd: Mapped[Decimal] = mapped_column(default=Decimal(0))
    traffic_usd: Mapped[Decimal] = mapped_column(default=Decimal(0))
    fees_usd: Mapped[Decimal] = mapped_column(default=Decimal(0))
    billed_usd: Mapped[Decimal | None]
    bill_final: Mapped[bool] = mapped_column(default=False)

    @property
    def usd_per_hour(self) -> Decimal:
        return self.rent_usd_per_hour + self.disk_usd_per_hour


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (_partial("ix_events_unsent", "id", where="unsent"),)
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    at: Mapped[float]
    kind: Mapped[str]
    message: Mapped[str]
    job_id: Mapped[str | None] = mapped_column(index=True)
    order_id: Mapped[str | None]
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
    spent_at: Mapped[float]  # when some of it was last used


class Worker(Base):
    __tablename__ = "workers"
    host: Mapped[str] = mapped_column(primary_key=True)
    pid: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    alive_until: Mapped[float]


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


class Alert(Base):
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
