"""Connections, transactions and the database's clock."""

import logging
import math
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, NullPool, create_engine, event, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import (
    ArgumentError,
    DBAPIError,
    InterfaceError,
    InvalidatePoolError,
    OperationalError,
)
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.orm import Session

from gpusched.errors import InputError, ServiceError
from gpusched.store import clock
from gpusched.store.models import Base

log = logging.getLogger(__name__)

CLOCK_SYNC_S = 30
CLOCK_SYNC_FOR_WRITES_S = 1
PING_AFTER_IDLE_S = 0.25
RESERVE_BYTES = 6_000_000  # SQLite lets its log grow to 4 MB
_SPARE_BYTES = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
_RESERVE = f"""
    CREATE TABLE IF NOT EXISTS reserve AS SELECT zeroblob({RESERVE_BYTES});
    DROP TABLE IF EXISTS reserve;
"""
# The last two are PostgreSQL's codes for a full disk and for a read-only server.
_NOT_WRITABLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "53100", "25006")


class NotWritable(ServiceError):
    """The database refuses changes, but may still be read."""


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
        # On PostgreSQL a transaction would only add round trips, and drop prepared statements.
        self._reader = self.engine.execution_options(
            reading=True, **({} if self.embedded else {"isolation_level": "AUTOCOMMIT"})
        )
        # SQLite makes a second writer sleep and try again; within a process, a lock is quicker.
        self._writing = threading.RLock() if self.embedded else nullcontext()
        self._clock_offset = 0.0
        self._clock_read_at = float("-inf")
        self._own_origin = self._origin = 0.0  # this host's and our time when monotonic time was 0
        self._following = threading.Lock()

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction. Never hold one over a network call."""
        self._follow_clock()
        with self._transaction() as session:
            yield session

    @contextmanager
    def _transaction(self) -> Iterator[Session]:
        with (
            self._writing,
            explained(),
            Session(self.engine, expire_on_commit=False) as session,
            session.begin(),
        ):
            yield session

    @contextmanager
    def read(self) -> Iterator[Session]:
        # Or `now` would need a second connection, and a burst of readers would deadlock the pool.
        self._read_clock(CLOCK_SYNC_S / 2)
        with explained(), self._connect_reader() as connection, Session(connection) as session:
            yield session

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        """Like `read`, but every query sees the database as it was at the first."""
        if self.embedded:  # SQLite always reads so
            with self.read() as session:
                yield session
            return
        self._read_clock(CLOCK_SYNC_S / 2)
        with explained(), self.engine.begin() as connection, Session(connection) as session:
            connection.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
            yield session

    def _connect_reader(self) -> Connection:
        try:
            return self._reader.connect()
        except OperationalError as error:
            if self.file is None or _code(error) != "SQLITE_IOERR_SHMSIZE":
                raise
            # The disk has no room for the write-ahead log's index, so keep that in memory.
            uri = f"{Path(self.file).absolute().as_uri()}?mode=ro&readonly_shm=1"
            connect = partial(sqlite3.connect, uri, uri=True)
            return create_engine("sqlite://", creator=connect, poolclass=NullPool).connect()

    def now(self) -> float:
        """The database's time, which all workers agree on."""
        self._read_clock(CLOCK_SYNC_S)
        return time.time() + self._clock_offset

    def _read_clock(self, most_age_s: float) -> None:
        if self.embedded:
            return
        was_set = abs(time.time() - time.monotonic() - self._own_origin) > 1
        if was_set or time.monotonic() - self._clock_read_at > most_age_s:
            with explained(), self.engine.connect() as connection:
                before = time.monotonic()
                theirs = connection.scalar(text("SELECT extract(epoch FROM clock_timestamp())"))
                took_s = time.monotonic() - before
            if took_s < 1:  # a stalled reading says little about the offset
                self._clock_offset = float(theirs) + took_s / 2 - time.time()
                self._clock_read_at = time.monotonic()
                self._own_origin = time.time() - self._clock_read_at

    def _follow_clock(self) -> None:
        """Before this process first writes, and after the clock is set back, fix stored times."""
        self._read_clock(CLOCK_SYNC_FOR_WRITES_S)
        with self._following:
            origin = self.now() - time.monotonic()
            if not self._origin or origin < self._origin - clock.LEAST_STEP_S:
                self._follow_step(max(self._origin - origin, 0))
            self._origin = origin

    def _follow_step(self, measured_s: float) -> None:
        with self.read() as session:
            if clock.lead_s(session, self.now()) < clock.LEAST_STEP_S:
                return
        if not self.embedded:  # by then no other process writes by the old clock
            time.sleep(2 * CLOCK_SYNC_FOR_WRITES_S)
        with self._transaction() as session:
            if step_s := clock.follow_step(session, self.now(), measured_s):
                log.warning("the clock was set back by %.0f s; live records follow it", step_s)

    def keep_reserve(self) -> None:
        """Grow SQLite's files ahead of need, since room inside them outlasts a full disk."""
        if self.file is None:
            return
        with explained(), self._writing, self.engine.connect() as connection:
            raw: Any = connection.connection.driver_connection  # outside any transaction
            try:
                (spare,) = raw.execute(_SPARE_BYTES).fetchone()
                is_kept = min(2 * spare, os.path.getsize(f"{self.file}-wal")) >= RESERVE_BYTES
                if not is_kept and shutil.disk_usage(self.file).free > 4 * RESERVE_BYTES:
                    raw.executescript(_RESERVE)
                raw.execute("PRAGMA wal_checkpoint")  # lets the log start over in its file
            except sqlite3.OperationalError as error:
                raise NotWritable(f"no reserve was made for the database: {error}") from None


def _code(error: Exception) -> str:
    cause = getattr(error, "orig", None)
    return getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None) or ""


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (DBAPIError, PoolTimeout) as error:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        if _code(error).startswith(_NOT_WRITABLE):
            raise NotWritable(
                f"the database cannot be written ({cause}); its disk may be full or read-only"
            ) from None
        is_outage = isinstance(error, OperationalError | InterfaceError | PoolTimeout)
        if not is_outage and not getattr(error, "connection_invalidated", False):
            raise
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
        pool_size=20,
        max_overflow=0,  # those would be opened and closed anew for each use
        pool_use_lifo=True,
        hide_parameters=True,
        connect_args={"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30_000},
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        # A frozen worker must not keep its locks for longer than it keeps its leases.
        connection.execute(f"SET idle_in_transaction_session_timeout = {int(lease_s * 1000)}")
        connection.execute("SET statement_timeout = 120000")
        connection.commit()

    @event.listens_for(engine, "checkin")
    def note_use(_connection: Any, record: Any) -> None:
        record.info["used_at"] = time.monotonic()

    @event.listens_for(engine, "checkout")
    def ping(connection: Any, record: Any, _proxy: Any) -> None:
        """As `pool_pre_ping`, but without the round trip for a connection that has just worked."""
        if time.monotonic() - record.info.get("used_at", math.inf) > PING_AFTER_IDLE_S:
            try:
                engine.dialect.do_ping(connection)
            except engine.dialect.loaded_dbapi.Error as error:
                raise InvalidatePoolError from error

    return engine
