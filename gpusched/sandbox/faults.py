"""Faults of a market's API, as opposed to those of its machines."""

import threading
from dataclasses import dataclass, field
from typing import Literal

FaultKind = Literal["429", "500", "html", "lost", "delay", "hold"]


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
