"""Rate limits, as adapters see them. Workers share one through the database."""

from typing import Protocol


class Pacer(Protocol):
    def take(self, bucket: str, gap_s: float, *, urgent: bool = False) -> None:
        """Return when a call may go out, or raise RateLimited if that is too far off.

        Calls in one bucket are at least `gap_s` apart. Urgent ones (teardown) go first.
        """

    def hold(self, bucket: str, seconds: float) -> None:
        """Keep everyone out of a bucket, because the provider said so."""


class Unpaced:
    def take(self, bucket: str, gap_s: float, *, urgent: bool = False) -> None:
        pass

    def hold(self, bucket: str, seconds: float) -> None:
        pass
