"""Connections, transactions and the database's clock."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.orm import Session

from gpusched.errors import InputError, ServiceError
from gpusched.store.models import Base

CLOCK_SYNC_S = 30


class Database:
    def __init__(self, url: str, *, lease_s: float = 30) -> None:
        try:
            parsed = make_url(url)
        except (ArgumentError, ValueError):
            raise InputError("GPUSCHED_DATABASE_URL is not a database URL") from None
        if parsed.drivername not in ("sqlite", "postgresql+psycopg"):
            raise InputError("GPUSCHED_DATABASE_URL must start with postgresql:// or sqlite://")
        self.embedded = parsed.drivername == "sqlite"
        self.file = parsed.database if self.embedded else None
        self.engine = _sqlite(url) if self.embedded else _postgres(url, lease_s)
        self._reader = self.engine.execution_options(reading=True)
        # SQLite makes a second writer sleep and try again; within a process, a lock is quicker.
        self._writing = threading.RLock() if self.embedded else nullcontext()
        self._clock_offset = 0.0
        self._clock_synced_at = float("-inf")

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction. Never hold one over a network call."""
        self.now()  # so that reading the clock inside needs no second connection
        with (
            self._writing,
            explained(),
            Session(self.engine, expire_on_commit=False) as session,
            session.begin(),
        ):
            yield session

    @contextmanager
    def read(self) -> Iterator[Session]:
        with explained(), Session(self._reader) as session:
            yield session

    def now(self) -> float:
        """The database's time, which all workers agree on."""
        if not self.embedded and abs(time.time() - self._clock_synced_at) > CLOCK_SYNC_S:
            with explained(), self.engine.connect() as connection:
                before = time.time()
                theirs = connection.scalar(text("SELECT extract(epoch FROM clock_timestamp())"))
                after = time.time()
            if after - before < 1:  # a stalled reading says little about the offset
                self._clock_offset = float(theirs) - (before + after) / 2
                self._clock_synced_at = after
        return time.time() + self._clock_offset


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (DBAPIError, PoolTimeout) as error:
        is_outage = isinstance(error, OperationalError | InterfaceError | PoolTimeout)
        if not is_outage and not getattr(error, "connection_invalidated", False):
            raise
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        raise ServiceError(f"the database is not available: {cause}") from None


def insert_missing(session: Session, model: type[Base], **values: Any) -> None:
    dialect = sqlite if session.get_bind().dialect.name == "sqlite" else postgresql
    session.execute(dialect.insert(model).values(values).on_conflict_do_nothing())


def _sqlite(url: str) -> Engine:
    engine = create_engine(url, connect_args={"timeout": 30}, max_overflow=-1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        connection.isolation_level = None
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A plain BEGIN that later writes fails at once as "locked" instead of waiting its turn.
        reading = connection.get_execution_options().get("reading")
        connection.exec_driver_sql("BEGIN" if reading else "BEGIN IMMEDIATE")

    return engine


def _postgres(url: str, lease_s: float) -> Engine:
    engine = create_engine(
        url,
        pool_size=8,
        max_overflow=12,
        pool_pre_ping=True,
        hide_parameters=True,
        connect_args={"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30_000},
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        # A frozen worker must not keep its locks for longer than it keeps its leases.
        connection.execute(f"SET idle_in_transaction_session_timeout = {int(lease_s * 1000)}")
        connection.execute("SET statement_timeout = 120000")
        connection.commit()

    return engine
