"""How far a transfer has come."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    what: str  # such as "uploading the outputs"
    bytes: int
    total_bytes: int
    bytes_per_s: float

    @property
    def seconds_left(self) -> float | None:
        left = max(self.total_bytes - self.bytes, 0)
        return round(left / self.bytes_per_s, 1) if self.bytes_per_s >= 1 else None

    def __str__(self) -> str:
        unit, size = ("GB", 1e9) if self.total_bytes >= 1e9 else ("MB", 1e6)
        amount = f"{self.bytes / size:.1f} of {self.total_bytes / size:.1f} {unit}"
        text = f"{self.what}: {amount}, {self.bytes_per_s / 1e6:.1f} MB/s"
        if (left_s := self.seconds_left) is None:
            return text
        return (
            f"{text}, {left_s:.0f} s left"
            if left_s < 120
            else f"{text}, {left_s / 60:.0f} min left"
        )


class Tracker:
    """Counts the bytes of one transfer at a time. Any thread may add to it or read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: tuple[str, int, float] | None = None
        self._done = 0

    @contextmanager
    def tracking(self, what: str, total_bytes: int) -> Iterator[None]:
        self._current, self._done = (what, total_bytes, time.monotonic()), 0
        try:
            yield
        finally:
            self._current = None

    def add(self, count: int) -> None:
        with self._lock:
            self._done += count

    def counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            self.add(len(chunk))

    def read(self) -> Progress | None:
        """None between transfers."""
        if (current := self._current) is None:
            return None
        what, total, began = current
        done = min(self._done, total)
        return Progress(what, done, total, round(done / max(time.monotonic() - began, 1e-3)))
