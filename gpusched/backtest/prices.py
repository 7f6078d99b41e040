"""Waiting for a lower on-demand price. A rental keeps its price and is never interrupted."""

import math
import statistics
from collections.abc import Callable
from functools import cached_property, partial

from gpusched.backtest.scene import LAUNCH_S, WITH_MARGIN, Job, Outcome, PriceTrace, index_at, shown
from gpusched.placement.timing import Quote, advise
from gpusched.placement.timing.history import HOUR

DEFAULT_JOB = Job(8 * 3600, 48 * 3600)
STEP_S = LAUNCH_S
STEPS_PER_HOUR = 3600 // STEP_S
WARM_UP_STEPS = 72 * STEPS_PER_HOUR
KEY = "market"


class Prices:
    """A price series in steps from its first whole hour. The last price seen stands."""

    def __init__(self, trace: PriceTrace) -> None:
        self.changes = trace.changes
        first = math.ceil(trace.changes[0][0] / HOUR) * 3600
        self.times = range(first, int(trace.end) + 1, STEP_S)

    def starts(self, job: Job) -> range:
        return range(WARM_UP_STEPS, len(self.times) - job.deadline_s // STEP_S + 1, STEPS_PER_HOUR)

    @cached_property
    def usd(self) -> list[float]:
        return [self.changes[index_at(self.changes, time)][1] for time in self.times]

    @cached_property
    def quotes(self) -> list[tuple[Quote]]:
        """What a scheduler would know at each step."""
        indexes = [index_at(self.changes, time) for time in self.times]
        histories = {index: shown(self.changes, index) for index in set(indexes)}
        return [(Quote(KEY, False, self.changes[n][1], histories[n]),) for n in indexes]


def _last_start(job: Job, start: int) -> int:
    return start + (job.deadline_s - job.work_s - LAUNCH_S) // STEP_S


def _rent_at(prices: Prices, job: Job, start: int, step: int) -> Outcome:
    cost = prices.usd[step] * (job.work_s + LAUNCH_S) / HOUR
    return Outcome(cost, step > _last_start(job, start))


def now(prices: Prices, job: Job, start: int) -> Outcome:
    return _rent_at(prices, job, start, start)


def limit(prices: Prices, job: Job, start: int) -> Outcome:
    """Rents at the 25th percentile of the 72 hours before submission, or at the last moment."""
    past = prices.usd[start - WARM_UP_STEPS : start]
    target = round(statistics.quantiles(past, method="inclusive")[0], 12)
    last = _last_start(job, start)
    step = next((n for n in range(start, last) if round(prices.usd[n], 12) <= target), last)
    return _rent_at(prices, job, start, step)


def gpusched(prices: Prices, job: Job, start: int, margin: bool = False) -> Outcome:
    """With one market there is nowhere to move to, so the first rental is the only one."""
    task = job.task(prices.times[start], job.work_s, margin)
    for step in range(start, start + job.deadline_s // STEP_S):
        if advise(task, prices.quotes[step], None, prices.times[step], STEP_S).key:
            break
    return _rent_at(prices, job, start, step)


POLICIES: dict[str, Callable[[Prices, Job, int], Outcome]] = {
    policy.__name__: policy for policy in (now, limit, gpusched)
}
POLICIES[WITH_MARGIN] = partial(gpusched, margin=True)
