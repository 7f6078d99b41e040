"""Faults and limits of a market's API, as opposed to those of its machines."""

import math
import threading
from dataclasses import dataclass, field
from typing import Literal

FaultKind = Literal["429", "500", "html", "lost", "delay", "hold"]
DAY_S = 86400


@dataclass(eq=False)
class Fault:
    operation: str  # "*" is any
    kind: FaultKind
    times: int | None  # None: until cleared
    after: bool  # the call takes effect first
    seconds: float  # of a delay, or the Retry-After of a 429
    hits: int = 0  # calls that have reached the fault
    _cleared: threading.Event = field(default_factory=threading.Event, repr=False)
    _claimed: int = 0

    def clear(self) -> None:
        """Stop failing, and let held and delayed calls go on."""
        self._cleared.set()

    def claim(self, operation: str) -> bool:
        spent = self._cleared.is_set() or (self.times is not None and self._claimed >= self.times)
        if spent or self.operation not in ("*", operation):
            return False
        self._claimed += 1
        return True

    def stall(self) -> None:
        self._cleared.wait(self.seconds if self.kind == "delay" else None)


@dataclass
class Quota:
    """So many calls in a window, which begins with its first call. Announced as Runpod does."""

    calls: int
    window_s: int = 60
    used: int = 0
    resets_at: float = 0

    def spend(self, now: float) -> float:
        """The wait, if no call is left."""
        if now >= self.resets_at:
            self.used, self.resets_at = 0, now + self.window_s
        if self.used >= self.calls:
            return self.resets_at - now
        self.used += 1
        return 0

    def headers(self, now: float) -> dict[str, str]:
        reset_s = max(math.ceil(self.resets_at - now), 0)
        return {
            "RateLimit-Policy": f'"minute";q={self.calls};w={self.window_s}',
            "RateLimit": f'"minute";r={self.calls - self.used};t={reset_s}',
        }


@dataclass
class RowQuota:
    """So many rows of search results a day, from midnight UTC. Announced as Vast does."""

    rows: int = 20_000
    used: int = 0
    resets_at: int = 0
    refusals: int = 0

    def left(self, now: float) -> int:
        if now >= self.resets_at:
            self.used, self.resets_at = 0, (int(now) // DAY_S + 1) * DAY_S
        return self.rows - self.used

    def spend(self, rows: int, now: float) -> bool:
        if self.left(now) < max(rows, 1):
            self.refusals += 1
            return False
        self.used += rows
        return True

    def headers(self, now: float) -> dict[str, str]:
        return {
            "X-RateLimit-Limit": str(self.rows),
            "X-RateLimit-Remaining": str(self.left(now)),
            "X-RateLimit-Reset": str(self.resets_at),
        }
