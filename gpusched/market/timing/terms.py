"""What the timing policy is told, and what it answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpusched.market.timing.history import History
from gpusched.market.timing.spells import Spells, fit_spells


@dataclass(frozen=True)
class Quote:
    """One market. `usd_per_hour` is None when it has nothing within the job's limits now.

    What is learnt from `history` is kept on the quote, so share one quote among jobs.
    """

    key: str
    spot: bool
    usd_per_hour: float | None
    history: History = ()

    @cached_property
    def spells(self) -> Spells:
        return fit_spells(self.history, self.usd_per_hour is not None)

    @cached_property
    def last_price(self) -> float | None:
        """The price now, or else the last one seen."""
        if self.usd_per_hour is not None:
            return self.usd_per_hour
        return next((price for _, price in reversed(self.history) if price is not None), None)


class Task(NamedTuple):
    """A job with a deadline.

    `launch_s` is the billed delay of each launch, work lost since the last checkpoint included.
    `work_s` is the whole job, which one without checkpoints repeats on each new machine.
    `budget_usd` is what is left to spend.
    """

    remaining_s: float
    deadline: float
    launch_s: float
    checkpointed: bool
    work_s: float
    budget_usd: float | None = None


class Holding(NamedTuple):
    """The machine that the job runs on now, at the price that it pays."""

    key: str
    spot: bool
    usd_per_hour: float


class Advice(NamedTuple):
    """Run on the market `key`, or wait if it is None: for `reason`, and to `until` at the latest."""

    key: str | None
    reason: str
    until: float | None = None
    at_risk: bool = False
