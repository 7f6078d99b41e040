"""Spot with a deadline, in the set-up of Wu et al., "Can't Be Late" (NSDI 2024)."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby

from gpusched.backtest.scene import LAUNCH_S, WITH_MARGIN, Job, Outcome, SpotTrace, shown
from gpusched.placement.timing import Holding, Quote, advise
from gpusched.placement.timing.history import HOUR

DEFAULT_JOB = Job(48 * 3600, 60 * 3600)
STARTS = 300
ON_DEMAND_USD, SPOT_USD = 3.06, 0.9731
ON_DEMAND = "on-demand"


class Markets:
    """Spot markets that are open at once, named by their position, beside one on-demand market."""

    def __init__(self, traces: Sequence[SpotTrace]) -> None:
        self.tick_s = traces[0].tick_s
        self.ticks = min(len(trace.in_stock) for trace in traces)
        self.in_stock = {str(n): trace.in_stock[: self.ticks] for n, trace in enumerate(traces)}

    def ticks_for(self, job: Job) -> int:
        return math.ceil(job.deadline_s / self.tick_s)

    def starts(self, job: Job, count: int = STARTS) -> list[int]:
        return [n * (self.ticks - self.ticks_for(job)) // (count - 1) for n in range(count)]

    @cached_property
    def first_in_stock(self) -> list[str | None]:
        return [
            next((key for key, stock in self.in_stock.items() if stock[tick]), None)
            for tick in range(self.ticks)
        ]

    @cached_property
    def quotes(self) -> list[tuple[Quote, ...]]:
        """What a scheduler would know at each tick."""
        columns = [[Quote(ON_DEMAND, False, ON_DEMAND_USD)] * self.ticks]
        for key, stock in self.in_stock.items():
            history: list[tuple[float, float | None]] = []
            column: list[Quote] = []
            for is_up, spell in groupby(stock):
                price = SPOT_USD if is_up else None
                history.append((len(column) * self.tick_s, price))
                quote = Quote(key, True, price, shown(history, len(history) - 1))
                column.extend(quote for _ in spell)
            columns.append(column)
        return list(zip(*columns, strict=True))


# (markets, job, first tick, this tick, work left, machine held) -> the market to use, or None.
Policy = Callable[[Markets, Job, int, int, float, Holding | None], str | None]


def replay(policy: Policy, markets: Markets, job: Job, start: int) -> Outcome:
    """Runs one job. Every launch is billed before work resumes; billing is by the second."""
    tick_s = markets.tick_s
    work_s, launch_left_s, cost = job.work_s, 0, 0.0
    held: Holding | None = None
    for tick in range(start, start + markets.ticks_for(job)):
        if held and held.spot and not markets.in_stock[held.key][tick]:
            held = None
        key = policy(markets, job, start, tick, work_s, held)
        if key is None:
            held = None
            continue
        if held is None or key != held.key:
            spot = key != ON_DEMAND
            assert not spot or markets.in_stock[key][tick], "the policy chose spot that is away"
            held, launch_left_s = Holding(key, spot, SPOT_USD if spot else ON_DEMAND_USD), LAUNCH_S
        if (left_s := launch_left_s + work_s) <= tick_s:
            late = (tick - start) * tick_s + left_s > job.deadline_s
            return Outcome((cost + left_s * held.usd_per_hour) / HOUR, late)
        cost += tick_s * held.usd_per_hour
        if launch_left_s > tick_s:
            launch_left_s -= tick_s
        else:
            work_s, launch_left_s = left_s - tick_s, 0
    # A late job is finished on-demand, so that lateness never looks cheap.
    left_s = work_s + (launch_left_s if held and not held.spot else LAUNCH_S)
    return Outcome((cost + left_s * ON_DEMAND_USD) / HOUR, True)


def on_demand(
    markets: Markets, job: Job, start: int, tick: int, work_s: float, held: Holding | None
) -> str | None:
    return ON_DEMAND


def greedy(
    markets: Markets, job: Job, start: int, tick: int, work_s: float, held: Holding | None
) -> str | None:
    if held and held.spot:
        return held.key
    if job.deadline_s - (tick - start) * markets.tick_s - work_s < 2 * LAUNCH_S:
        return ON_DEMAND
    return markets.first_in_stock[tick]


def uniform_progress(
    markets: Markets, job: Job, start: int, tick: int, work_s: float, held: Holding | None
) -> str | None:
    choice = greedy(markets, job, start, tick, work_s, held)
    elapsed_s = (tick - start) * markets.tick_s
    lead_s = (job.work_s - work_s) * job.deadline_s / job.work_s - elapsed_s
    if held and not held.spot and (choice is None or lead_s < 2 * LAUNCH_S):
        return ON_DEMAND
    return choice or (ON_DEMAND if lead_s < 0 else None)


def gpusched(
    markets: Markets,
    job: Job,
    start: int,
    tick: int,
    work_s: float,
    held: Holding | None,
    margin: bool = False,
) -> str | None:
    tick_s = markets.tick_s
    task = job.task(start * tick_s, work_s, margin)
    return advise(task, markets.quotes[tick], held, tick * tick_s, tick_s).key


POLICIES: dict[str, Policy] = {
    policy.__name__: policy for policy in (on_demand, greedy, uniform_progress, gpusched)
}
POLICIES[WITH_MARGIN] = partial(gpusched, margin=True)
