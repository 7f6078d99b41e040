"""The least that each job could have cost with the whole trace known, by dynamic programming.

Both programmes track time lost to waiting and launching: work done is the time passed less that.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpusched.backtest.prices import STEP_S, Prices
from gpusched.backtest.scene import LAUNCH_S, Job, Outcome
from gpusched.backtest.spot import ON_DEMAND_USD, SPOT_USD, Markets
from gpusched.errors import InputError
from gpusched.placement.timing.history import HOUR

MAX_STATES = 30_000_000
# Jobs are solved this many at a time, which keeps the arrays in the processor's cache.
BATCH = 20


def spot_optimum(markets: Markets, job: Job, starts: Sequence[int]) -> list[Outcome]:
    unit_s = math.gcd(markets.tick_s, LAUNCH_S)
    _check_size(markets.ticks_for(job) * (job.deadline_s - job.work_s) // unit_s)
    in_stock = np.array([[True] * markets.ticks, *markets.in_stock.values()])
    outcomes = []
    for first in range(0, len(starts), BATCH):
        ticks = np.add.outer(starts[first : first + BATCH], range(markets.ticks_for(job)))
        costs = _spot_batch(in_stock[:, ticks], markets.tick_s, unit_s, job)
        outcomes += [Outcome(cost) for cost in costs.tolist()]
    return outcomes


def _spot_batch(
    in_stock: NDArray[np.bool_], tick_s: int, unit_s: int, job: Job
) -> NDArray[np.float32]:
    """`in_stock` is [market, job, tick], on-demand first. Costs are [market, job, units lost]."""
    markets, jobs, ticks = in_stock.shape
    rates = np.array([ON_DEMAND_USD] + [SPOT_USD] * (markets - 1), np.float32) / np.float32(HOUR)
    rent = np.where(in_stock, rates[:, None, None] * tick_s, np.float32(np.inf))
    wait, launch = tick_s // unit_s, LAUNCH_S // unit_s
    launch_ticks = math.ceil(LAUNCH_S / tick_s)
    states = (job.deadline_s - job.work_s) // unit_s + 1

    held = np.full((markets, jobs, states), np.inf, np.float32)
    free = np.full((jobs, states), np.inf, np.float32)
    free[:, 0] = 0
    # Giving up a launch never beats waiting, so one is a single move from some ticks back.
    earlier = deque([free], maxlen=launch_ticks)
    best = np.full(jobs, np.inf, np.float32)
    for end in range(1, ticks + 1):
        held += rent[:, :, end - 1, None]
        if end >= launch_ticks:
            launch_rent = rent[:, :, end - launch_ticks : end].sum(axis=2, keepdims=True)
            launched = held[:, :, launch:]
            np.minimum(launched, earlier[0][:, :-launch] + launch_rent, out=launched)
        if (ahead_s := end * tick_s - job.work_s) >= 0:
            lost = np.arange(max(ahead_s // unit_s - wait, 0), min(ahead_s // unit_s + 1, states))
            unused = rates[:, None, None] * (ahead_s - lost * unit_s).astype(np.float32)
            best = np.minimum(best, (held[:, :, lost] - unused).min(axis=(0, 2), initial=np.inf))
            held[:, :, lost] = np.inf
        free = held.min(axis=0)
        np.minimum(free[:, wait:], earlier[-1][:, :-wait], out=free[:, wait:])
        earlier.append(free)
    return best


def price_optimum(prices: Prices, job: Job, starts: Sequence[int]) -> list[Outcome]:
    work = math.ceil(job.work_s / STEP_S)
    spare = (job.deadline_s - job.work_s) // STEP_S
    _check_size(spare * work * work)
    usd, first = np.array(prices.usd), np.array(starts)
    done_s = np.minimum(np.arange(work + 1) * STEP_S, job.work_s)
    costs = np.full((work + 1, len(starts)), np.inf)  # [steps of work done, job]
    costs[0] = 0
    for lost in range(spare):
        # Each round loses one step, to a wait or to the launch of a rental of any length. Going
        # backwards, a rental never builds on another of the same round.
        for done in reversed(range(work)):
            hours = (LAUNCH_S + done_s[done + 1 :] - done_s[done]) / HOUR
            rented = costs[done] + np.outer(hours, usd[first + lost + done])
            np.minimum(costs[done + 1 :], rented, out=costs[done + 1 :])
    return [Outcome(cost) for cost in costs[work].tolist()]


def _check_size(states: int) -> None:
    if states > MAX_STATES:
        raise InputError(
            f"policy: optimum needs {states:,} states a job, over the limit of {MAX_STATES:,};"
            " name the other policies, or shorten the job or its deadline"
        )
