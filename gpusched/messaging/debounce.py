"""Lets many requests for a match share a few matches."""

import threading
import time
from collections.abc import Callable

FIRST_WAIT_S = 0.05
LONGEST_WAIT_S = 1.0
SLOW_S = 0.2


class Debouncer:
    """The first job is matched at once, and the waits double for as long as more keep coming.

    Needs no lock: threads that race ask for one match too many.
    """

    def __init__(self) -> None:
        self._match_at = float("-inf")
        self._wait_s = 0.0

    def wait_for(self, stored_at: float) -> float | None:
        """How far ahead to ask for a match, or None if one that was asked for will see the job."""
        if abs(stored_at - self._match_at) > LONGEST_WAIT_S:  # or the clock was set back
            wait_s = 0.0
        elif stored_at < self._match_at:
            return None
        else:
            wait_s = min(2 * self._wait_s or FIRST_WAIT_S, LONGEST_WAIT_S)
        self._wait_s, self._match_at = wait_s, stored_at + wait_s
        return wait_s


class Coalescer:
    """Runs work in one thread at a time. The requests that arrive meanwhile share the next run."""

    def __init__(self) -> None:
        self._requests: list[float] = []
        self._running = threading.Lock()

    def run(self, work: Callable[[float], None], asked_at: float) -> None:
        """`work` is given the time of the latest request."""
        self._requests.append(asked_at)
        while self._requests and self._running.acquire(blocking=False):
            try:
                began = time.monotonic()
                if requests := [self._requests.pop() for _ in range(len(self._requests))]:
                    work(max(requests))
                if self._requests and (took_s := time.monotonic() - began) > SLOW_S:
                    time.sleep(min(took_s, LONGEST_WAIT_S))  # leaves the CPU to the other tasks
            finally:
                self._running.release()
