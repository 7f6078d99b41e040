"""Reading and following a job's log in the artifact store."""

import base64
import time
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from gpusched.artifacts.store import LogCursor
from gpusched.errors import InputError
from gpusched.results import LogPiece
from gpusched.runtime import Runtime
from gpusched.services import ids
from gpusched.store import orders, steps
from gpusched.store.states import STEPS, Step
from gpusched.text import PrintableStream
from gpusched.wording import ENDED

FOLLOW_S = 60
MOST_TAIL_CHUNKS = 200
PIECE_BYTES = 1 << 20


class Position(NamedTuple):
    has_ended: bool
    attempt: int | None
    order_id: str | None
    log_offset: int | None
    is_polled_slowly: bool
    node: int


class LogReader:
    """Reads a job's log in pieces, each time from where the last read ended."""

    def __init__(self, runtime: Runtime, job_id: str, node: int = 0) -> None:
        ids.check_node(runtime, job_id, node)
        self._runtime, self._job_id, self._node = runtime, job_id, node
        self._cursor: LogCursor | None = None
        self._text = PrintableStream()

    def read(self) -> Iterator[str]:
        for cursor, data in self._runtime.artifacts.read_log(
            self._job_id, self._cursor, self._node
        ):
            self._cursor = cursor
            yield self._text.feed(data)

    def _positions(self) -> dict[str, Position]:
        return positions(self._runtime, [self._job_id], self._node)

    def read_live(self) -> Iterator[str]:
        """As `read`, for a caller that will soon ask again."""
        request_fast_polling(self._runtime, self._positions())
        return self.read()

    def follow(self) -> Iterator[str]:
        while not (found := self._positions())[self._job_id].has_ended:
            request_fast_polling(self._runtime, found)
            yield from self.read()
            time.sleep(0.3)
        yield from self.read()


def positions(runtime: Runtime, job_ids: Collection[str], node: int = 0) -> dict[str, Position]:
    """A job's position changes whenever its log has grown."""
    with runtime.db.read() as session:
        rows, soon = orders.log_positions(session, job_ids, node), runtime.now() + FOLLOW_S / 2
    return {
        row.id: Position(
            row.status in ENDED,
            row.number,
            row.order_id,
            row.log_offset,
            STEPS.get(row.state) == Step.MONITOR and row.followed_until < soon,
            node,
        )
        for row in rows
    }


def request_fast_polling(runtime: Runtime, found: Mapping[str, Position]) -> None:
    """Have the workers poll the machines more often for the next `FOLLOW_S` seconds."""
    for position in found.values():
        if position.order_id and position.is_polled_slowly:
            with runtime.db.write() as session:
                (locked,), now = orders.lock(session, [position.order_id]), runtime.now()
                locked.allocation.followed_until = now + FOLLOW_S
                messages = steps.wake([locked], now)
            runtime.send_steps(messages)


def locate(runtime: Runtime, id: str, node: int, *, follow: bool) -> tuple[str, Position]:
    """The job's full id, and its position."""
    if not (found := positions(runtime, [job_id := ids.find(runtime, id)], node)):
        raise InputError(f"{job_id} is a group; name one of its jobs")
    ids.check_node(runtime, job_id, node)
    if follow:
        request_fast_polling(runtime, found)
    return job_id, found[job_id]


def piece(runtime: Runtime, job_id: str, position: Position, cursor: str) -> LogPiece:
    """The log from a cursor on. Read `position` before calling."""
    store, (attempt, offset) = runtime.artifacts, map(int, cursor.split("-"))
    data, end = bytearray(), position.log_offset or 0
    is_near = attempt == position.attempt and 0 < end - offset < PIECE_BYTES
    if is_near and (chunk := store.log_chunk(job_id, attempt, offset, end, position.node)):
        data, offset = bytearray(chunk), end
    else:
        for reached, more in store.read_log(job_id, (attempt, offset), position.node):
            attempt, offset = reached
            data += more
            if len(data) >= PIECE_BYTES:
                break
    has_more = len(data) >= PIECE_BYTES
    return {
        "base64": base64.b64encode(data).decode(),
        "cursor": f"{attempt}-{offset}",
        "has_more": has_more,
        "has_ended": position.has_ended and not has_more,
    }


def read(runtime: Runtime, id: str, *, follow: bool = False) -> Iterator[str]:
    reader = LogReader(runtime, ids.find_job(runtime, id))
    return reader.follow() if follow else reader.read()


def tail(runtime: Runtime, job_id: str, max_bytes: int) -> bytes:
    """The end of the log as it is stored. Pass it through `printable` before showing it."""
    return runtime.artifacts.tail_log(job_id, max_bytes)


def tail_by_attempt(runtime: Runtime, job_id: str, max_bytes: int) -> tuple[dict[int, bytes], bool]:
    """Likewise, with whether there is more before it."""
    return runtime.artifacts.tail_by_attempt(job_id, max_bytes, MOST_TAIL_CHUNKS)
