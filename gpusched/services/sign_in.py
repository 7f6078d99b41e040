"""Admitting requests, and limiting the failed sign-ins from each address."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpusched.errors import NotSignedIn
from gpusched.runtime import Runtime

MOST_FAILURES, WINDOW_S = 20, 60
SCHEMA_CHECK_LIFE_S = 2


class TooManyFailures(NotSignedIn):
    def __init__(self) -> None:
        super().__init__(f"over {MOST_FAILURES} sign-ins have failed; wait a minute")


class Throttle:
    """Counts failures within this process, and forgets them all once a minute."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._since, self._lock = time.monotonic(), threading.Lock()

    def is_blocked(self, address: str) -> bool:
        with self._lock:
            if time.monotonic() - self._since > WINDOW_S:
                self._failures, self._since = Counter(), time.monotonic()
            return self._failures[address] >= MOST_FAILURES

    @contextmanager
    def counting(self, address: str) -> Iterator[None]:
        """A sign-in that succeeds passes, so that one bad script cannot lock out an office."""
        try:
            yield
        except NotSignedIn:
            if self.is_blocked(address):
                raise TooManyFailures from None
            with self._lock:
                self._failures[address] += 1
            raise


class SchemaCheck:
    """`Runtime.require_schema`, which is too slow to repeat for every request."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._passed_at = runtime, -math.inf

    def __call__(self) -> None:
        if time.monotonic() - self._passed_at > SCHEMA_CHECK_LIFE_S:
            self._runtime.require_schema()
            self._passed_at = time.monotonic()
