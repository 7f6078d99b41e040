"""The deadline policy. Guards here keep the deadline and the budget; the plan only saves money."""

import math
from collections.abc import Sequence

from gpusched.market.timing.drop import LEAST_SAVING, WINDOW_S, wait_for_drop
from gpusched.market.timing.history import stretches
from gpusched.market.timing.plan import Move, best_move
from gpusched.market.timing.spells import HOUR
from gpusched.market.timing.terms import Advice, Holding, Quote, Task

# A running job moves for price alone only to save this share of its rate, so noise cannot churn it.
MOVE_SAVING = 0.1


def advise(
    task: Task, quotes: Sequence[Quote], holding: Holding | None, now: float, tick_s: float
) -> Advice:
    """Where the job should run until the next decision, which is `tick_s` from now.

    If on-demand can finish in time and stays on offer, following the advice meets the deadline
    whatever the spot markets do.
    """
    if holding is None:
        return _place(task, quotes, now, tick_s)
    return _review(task, quotes, holding, now)


def _place(task: Task, quotes: Sequence[Quote], now: float, tick_s: float) -> Advice:
    work_s = task.remaining_s if task.checkpointed else task.work_s
    run_s = work_s + task.launch_s
    last_start = task.deadline - run_s
    spare_s = last_start - now
    fallback, price = _cheapest_on_demand(quotes)
    if fallback is None or spare_s < 0 or not _affords(task, price * run_s):
        return _make_do(task, quotes, run_s, now, tick_s)

    spot = _best_spot(quotes, price, work_s, task.launch_s, now)
    if spot is not None and task.checkpointed:
        rate = _rate(spot)
        move = best_move(
            spot, rate / price, work_s, spare_s + task.launch_s, task.launch_s, False, now
        )
        if move is Move.WAIT and spare_s >= tick_s:
            return Advice(None, _awaited(spot), last_start)
        can_try = spare_s >= task.launch_s and _affords(task, rate * task.launch_s + price * run_s)
        if move is not Move.ON_DEMAND and spot.usd_per_hour is not None and can_try:
            return Advice(spot.key, "spot is cheaper, with time in hand to finish on-demand")
        return Advice(fallback.key, "on-demand, since waiting for spot would not pay")
    if spot is not None and spot.usd_per_hour is not None and spare_s >= run_s:
        chance, billed_s = spot.spells.survival(now, run_s)
        pays = spot.usd_per_hour * billed_s < chance * price * run_s
        if pays and _affords(task, (spot.usd_per_hour + price) * run_s):
            return Advice(spot.key, "spot is likely to last, with time in hand to start over")

    markets = [quote for quote in quotes if not quote.spot]
    waiting = wait_for_drop(markets, fallback, price, last_start, now, tick_s)
    return waiting or Advice(fallback.key, "on-demand, since a lower price is unlikely in time")


def _make_do(
    task: Task, quotes: Sequence[Quote], run_s: float, now: float, tick_s: float
) -> Advice:
    """On-demand gives no guarantee: there is none, it is over budget, or it is too late."""
    last_start = task.deadline - run_s
    can_wait = now + tick_s <= last_start
    in_stock = [quote for quote in quotes if quote.usd_per_hour is not None]
    if not in_stock:
        until = last_start if can_wait else None
        return Advice(None, "waiting for an offer within the job's limits", until, not can_wait)
    affordable = [quote for quote in in_stock if _affords(task, _rate(quote) * run_s)]
    if not affordable:
        reason = "the budget does not cover the job at today's prices"
        if can_wait and any(_was_affordable(task, quote, run_s, now) for quote in quotes):
            return Advice(None, f"waiting for a lower price: {reason}", last_start, True)
        return Advice(min(in_stock, key=_rate).key, reason, None, True)
    fallback, _ = _cheapest_on_demand(affordable)
    choice = fallback or min(affordable, key=lambda q: _useful_rate(q, run_s, task.launch_s, now))
    if now > last_start:
        return Advice(choice.key, "too little time is left to meet the deadline", None, True)
    relaunch_s = task.launch_s if task.checkpointed else run_s
    reason = "spot, with no on-demand offer within the job's limits to fall back on"
    return Advice(choice.key, reason, None, last_start - now < relaunch_s)


def _review(task: Task, quotes: Sequence[Quote], holding: Holding, now: float) -> Advice:
    work_s, launch_s, rate = task.remaining_s, task.launch_s, holding.usd_per_hour
    slack_s = task.deadline - now - work_s
    if task.checkpointed and slack_s >= 2 * launch_s:
        if move := _better_machine(task, quotes, holding, slack_s, now):
            return move
    if slack_s < 0:
        return Advice(holding.key, "too little time is left to meet the deadline", None, True)
    if not _affords(task, rate * work_s):
        return Advice(holding.key, "the budget does not cover the job at this price", None, True)
    return Advice(holding.key, "no move would pay")


def _better_machine(
    task: Task, quotes: Sequence[Quote], holding: Holding, slack_s: float, now: float
) -> Advice | None:
    work_s, launch_s, rate = task.remaining_s, task.launch_s, holding.usd_per_hour
    ceiling = rate * (1 - MOVE_SAVING)
    cheaper = [
        quote
        for quote in quotes
        if quote.usd_per_hour is not None
        and quote.usd_per_hour < ceiling
        and quote.key != holding.key
    ]
    if not cheaper:
        return None
    run_s = work_s + launch_s
    fallback, price = _cheapest_on_demand(quotes)
    spot = _best_spot(cheaper, min(price, rate), work_s, launch_s, now)
    if spot is not None and holding.spot:
        if _useful_rate(spot, work_s, launch_s, now) < ceiling:
            return Advice(spot.key, "another spot market is cheaper")
    # An on-demand machine is given up only if one can be had again.
    elif spot is not None and fallback is not None:
        spot_rate = _rate(spot)
        keeps_budget = _affords(task, spot_rate * launch_s + price * run_s)
        if keeps_budget or not _affords(task, rate * work_s):
            if best_move(spot, spot_rate / rate, work_s, slack_s, launch_s, True, now) is Move.SPOT:
                return Advice(spot.key, "spot is back and likely to last")
    if fallback is not None and fallback.key != holding.key and price * run_s < ceiling * work_s:
        return Advice(fallback.key, "on-demand is cheaper there, even after a new launch")
    return None


def _cheapest_on_demand(quotes: Sequence[Quote]) -> tuple[Quote | None, float]:
    best, lowest = None, math.inf
    for quote in quotes:
        if not quote.spot and quote.usd_per_hour is not None and quote.usd_per_hour < lowest:
            best, lowest = quote, quote.usd_per_hour
    return best, lowest


def _best_spot(
    quotes: Sequence[Quote], price: float, work_s: float, launch_s: float, now: float
) -> Quote | None:
    """Of the spot markets under `price`, the best in stock, or else the one last in stock."""
    ceiling = price * (1 - LEAST_SAVING)
    markets = [quote for quote in quotes if quote.spot and _rate(quote) < ceiling]
    if len(markets) < 2:
        return markets[0] if markets else None
    if in_stock := [quote for quote in markets if quote.usd_per_hour is not None]:
        return min(in_stock, key=lambda quote: _useful_rate(quote, work_s, launch_s, now))
    return min(markets, key=lambda quote: quote.spells.age(now))


def _useful_rate(spot: Quote, work_s: float, launch_s: float, now: float) -> float:
    """The price of an hour of work, with the launch spread over the time that it likely lasts."""
    _, lasts_s = spot.spells.survival(now, work_s)
    return _rate(spot) * (1 + launch_s / max(lasts_s, 1.0))


def _rate(quote: Quote) -> float:
    return math.inf if quote.last_price is None else quote.last_price


def _affords(task: Task, rate_times_seconds: float) -> bool:
    return task.budget_usd is None or rate_times_seconds / HOUR <= task.budget_usd


def _was_affordable(task: Task, quote: Quote, run_s: float, now: float) -> bool:
    recent = stretches(quote.history, now - WINDOW_S, now)
    return any(price is not None and _affords(task, price * run_s) for _, price in recent)


def _awaited(spot: Quote) -> str:
    if spot.usd_per_hour is None:
        return f"waiting for spot at about ${_rate(spot):.2f}/h to come back"
    return f"waiting to see whether spot at ${spot.usd_per_hour:.2f}/h lasts"
