"""Rate limits, as adapters see them. Workers share one through the database."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Protocol

DAY_S = 86400
RESERVE = 0.05


def time_of_day(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%H:%M} UTC"


@dataclass(frozen=True)
class SearchQuota:
    """A daily quota of search results."""

    rows: int
    remaining: int
    resets_at: float

    @property
    def reserve(self) -> int:
        """The rows that only the quote before a purchase may use."""
        return int(self.rows * RESERVE)

    def in_words(self) -> str:
        left = (
            f"has {self.remaining:,} of {self.rows:,} rows left" if self.remaining else "is spent"
        )
        return f"the daily search quota {left} until {time_of_day(self.resets_at)}"


class RateLimiter(Protocol):
    def take(self, bucket: str, gap_s: float, *, urgent: bool = False) -> None:
        """Block until a call may be sent, or raise RateLimited if the wait would be long.

        Calls in one bucket are at least `gap_s` apart. Urgent ones (teardown) go first.
        """

    def hold(self, bucket: str, seconds: float) -> None:
        """Block the bucket for all workers, as after an HTTP 429."""

    def allowance(self, quota: str) -> SearchQuota | None:
        """The quota as last reported. A quota's name is `PROVIDER:ACCOUNT`."""

    def report(self, quota: str, allowance: SearchQuota) -> None:
        """Share a quota with all workers. While it is used up, nothing is rented there."""


class NoRateLimiter:
    def __init__(self) -> None:
        self._allowances: dict[str, SearchQuota] = {}

    def allowance(self, quota: str) -> SearchQuota | None:
        return self._allowances.get(quota)

    def report(self, quota: str, allowance: SearchQuota) -> None:
        self._allowances[quota] = allowance

    def take(self, bucket: str, gap_s: float, *, urgent: bool = False) -> None:
        pass

    def hold(self, bucket: str, seconds: float) -> None:
        pass
