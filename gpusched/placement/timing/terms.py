"""What the timing policy is told, and what it answers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from gpusched.placement.timing.drop import Drops, study_drops
from gpusched.placement.timing.history import History
from gpusched.placement.timing.spells import Spells, tally_spells

WORK_MARGIN = 1.05  # the policy may wait until the last moment, and run times are estimates
LEAST_SHARE_LEFT = 0.01  # a run that outlasts its estimate is still not done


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
        return tally_spells(self.history, self.usd_per_hour is not None)

    @cached_property
    def drops_at(self) -> Callable[[float], Drops]:
        return lru_cache(maxsize=1)(partial(study_drops, self.history))

    @cached_property
    def rate(self) -> float:
        """The price now, or else the last one seen, or else infinity."""
        if self.usd_per_hour is not None:
            return self.usd_per_hour
        return next((price for _, price in reversed(self.history) if price is not None), math.inf)


class Task(NamedTuple):
    """A job with a deadline.

    `launch_s` is all the time that a change of machine costs: noticing the loss, starting the next
    one and redoing work since the last checkpoint. The policy adds no margin to these estimates.
    `work_s` is the whole job, which one without checkpoints repeats on each new machine.
    `budget_usd` is what is left to spend.
    """

    remaining_s: float
    deadline: float
    launch_s: float
    checkpointed: bool
    work_s: float
    budget_usd: float | None = None


def padded_s(work_s: float, done_s: float = 0) -> float:
    """The work left, as the scheduler tells it to the policy."""
    return max(work_s - done_s, work_s * LEAST_SHARE_LEFT) * WORK_MARGIN


class Holding(NamedTuple):
    """The machine that the job runs on now, at the price that it pays."""

    key: str
    spot: bool
    usd_per_hour: float


class Advice(NamedTuple):
    """Run on the market `key`, or wait if it is None: for `reason`, to `until` at the latest."""

    key: str | None
    reason: str
    until: float | None = None
    at_risk: bool = False
