"""Reading and following a job's log in the artifact store."""

import time
from collections.abc import Iterator

from gpusched.artifacts.store import LogCursor
from gpusched.runtime import Runtime
from gpusched.services import ids
from gpusched.store import jobs, orders, steps
from gpusched.store.states import Step
from gpusched.text import PrintableStream
from gpusched.wording import overall_status

FOLLOW_S = 60
MOST_TAIL_CHUNKS = 200


class LogReader:
    """Reads a job's log in pieces, each time from where the last read ended."""

    def __init__(self, runtime: Runtime, job_id: str) -> None:
        self._runtime, self._job_id = runtime, job_id
        self._cursor: LogCursor | None = None
        self._text = PrintableStream()

    def read(self) -> Iterator[str]:
        for cursor, data in self._runtime.artifacts.read_log(self._job_id, self._cursor):
            self._cursor = cursor
            yield self._text.feed(data)

    def request_fast_polling(self) -> None:
        """Have the workers poll the machine more often for the next `FOLLOW_S` seconds."""
        runtime, now = self._runtime, self._runtime.now()
        with runtime.db.read() as session:
            live = orders.of_jobs(session, [self._job_id], only_live=True)
        for order in live:
            if order.step == Step.MONITOR and order.allocation.followed_until < now + FOLLOW_S / 2:
                with runtime.db.write() as session:
                    (locked,) = orders.lock(session, [order.id])
                    locked.allocation.followed_until = now + FOLLOW_S
                    messages = steps.wake([locked], now)
                runtime.send_steps(messages)

    def follow(self) -> Iterator[str]:
        while not self._has_ended():
            self.request_fast_polling()
            yield from self.read()
            time.sleep(0.3)
        yield from self.read()

    def _has_ended(self) -> bool:
        with self._runtime.db.read() as session:
            return overall_status(jobs.counts(session, [self._job_id])) in jobs.ENDED


def read(runtime: Runtime, id: str, *, follow: bool = False) -> Iterator[str]:
    reader = LogReader(runtime, ids.find_job(runtime, id))
    return reader.follow() if follow else reader.read()


def tail(runtime: Runtime, job_id: str, max_bytes: int) -> bytes:
    """The end of the log as it is stored. Pass it through `printable` before showing it."""
    return runtime.artifacts.tail_log(job_id, max_bytes)


def tail_by_attempt(runtime: Runtime, job_id: str, max_bytes: int) -> tuple[dict[int, bytes], bool]:
    """Likewise, with whether there is more before it."""
    return runtime.artifacts.tail_by_attempt(job_id, max_bytes, MOST_TAIL_CHUNKS)
