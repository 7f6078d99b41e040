"""The deadline policy. Guards here keep the deadline and the budget; forecasts only save money."""

import math
from collections.abc import Sequence

from gpusched.placement.timing.history import HOUR, RECENT_S, stretches
from gpusched.placement.timing.terms import Advice, Holding, Quote, Task

# A smaller share of the price is not worth a wait or the risk of spot.
LEAST_SAVING = 0.002
# A running job moves only to save this share of its rate, so that noise cannot churn it.
MOVE_SAVING = 0.1

TOO_LATE = "too little time is left to meet the deadline"
OVER_BUDGET = "the budget does not cover the job at the present prices"


def advise(
    task: Task, quotes: Sequence[Quote], holding: Holding | None, now: float, tick_s: float
) -> Advice:
    """Where the job should run until the next decision, which is `tick_s` from now.

    If on-demand can finish in time and stays on offer, following the advice meets the deadline
    whatever the spot markets do.
    """
    if task.remaining_s < 0:  # it has outrun its estimate
        task = task._replace(remaining_s=0.0)
    if holding is None:
        return _place(task, quotes, now, tick_s)
    slack_s = task.deadline - now - task.remaining_s
    can_move = task.checkpointed and slack_s >= 2 * task.launch_s
    if can_move and (move := _move(task, quotes, holding, slack_s - task.launch_s, now)):
        return move
    if slack_s < 0:
        return Advice(holding.key, TOO_LATE, None, True)
    if not _affords(task, holding.usd_per_hour * task.remaining_s):
        return Advice(holding.key, OVER_BUDGET, None, True)
    return Advice(holding.key, "no move would pay")


def _place(task: Task, quotes: Sequence[Quote], now: float, tick_s: float) -> Advice:
    launch_s = task.launch_s
    work_s = task.remaining_s if task.checkpointed else task.work_s
    run_s = work_s + launch_s
    last_start = task.deadline - run_s
    spare_s = last_start - now
    fallback = _cheapest_on_demand(quotes)
    if fallback is None or spare_s < 0 or not _affords(task, fallback.rate * run_s):
        return _make_do(task, quotes, run_s, now, tick_s)

    price = fallback.rate
    spot = _best_spot(quotes, price, work_s, launch_s, now)
    if spot is None:
        return _rent_or_wait(quotes, fallback, last_start, now, tick_s)
    forecast = spot.spells.forecast(now)
    if not task.checkpointed:
        # At worst the machine is lost just before the end, and the whole job runs again.
        if forecast.in_stock and spare_s >= run_s and _affords(task, (spot.rate + price) * run_s):
            chance, billed_s = forecast.survival(run_s)
            if spot.rate * billed_s < chance * price * run_s:
                return Advice(spot.key, "spot is likely to last, with time in hand to start over")
        return _rent_or_wait(quotes, fallback, last_start, now, tick_s)

    if spare_s < launch_s or not _affords(task, spot.rate * launch_s + price * run_s):
        return Advice(fallback.key, "on-demand, with no time or budget to spare for spot")
    if forecast.in_stock and forecast.pays(spot.rate / price, work_s, spare_s, launch_s, False):
        return Advice(spot.key, "spot is cheaper, with time in hand to finish on-demand")
    until = last_start - max(forecast.reserve_s(work_s, launch_s), _margin_s(fallback, now))
    if now < until and spare_s >= tick_s:
        awaited = "prove steady" if forecast.in_stock else "come back"
        return Advice(None, f"waiting for spot at about ${spot.rate:.2f}/h to {awaited}", until)
    return Advice(fallback.key, "on-demand, keeping the spare time for later spells of spot")


def _rent_or_wait(
    quotes: Sequence[Quote], best: Quote, last_start: float, now: float, tick_s: float
) -> Advice:
    until = last_start - _margin_s(best, now)
    if now + tick_s <= until:
        expected = min(
            quote.drops_at(now).price_after(until - now, best.rate)
            for quote in quotes
            if not quote.spot
        )
        if expected < best.rate * (1 - LEAST_SAVING):
            reason = f"waiting for on-demand to drop from ${best.rate:.3f}/h to ${expected:.3f}/h"
            return Advice(None, reason, until)
    return Advice(best.key, "on-demand, since a lower price is unlikely in time")


def _make_do(
    task: Task, quotes: Sequence[Quote], run_s: float, now: float, tick_s: float
) -> Advice:
    """On-demand gives no guarantee: there is none, it is over budget, or it is too late."""
    last_start = task.deadline - run_s
    can_wait = now + tick_s <= last_start
    in_stock = [quote for quote in quotes if quote.usd_per_hour is not None]
    if not in_stock:
        reason = "waiting for an offer within the job's limits"
        if not can_wait:
            return Advice(None, f"{reason}; {TOO_LATE}", None, True)
        return Advice(None, reason, last_start)
    affordable = [quote for quote in in_stock if _affords(task, quote.rate * run_s)]
    if not affordable:
        if can_wait and any(_was_affordable(task, quote, run_s, now) for quote in quotes):
            return Advice(None, f"waiting for a lower price; {OVER_BUDGET}", last_start, True)
        return Advice(min(in_stock, key=lambda quote: quote.rate).key, OVER_BUDGET, None, True)
    choice = _cheapest_on_demand(affordable) or min(
        affordable, key=lambda quote: _useful_rate(quote, run_s, task.launch_s, now)
    )
    if now > last_start:
        return Advice(choice.key, TOO_LATE, None, True)
    if last_start - now < (task.launch_s if task.checkpointed else run_s):
        return Advice(
            choice.key, "only spot is to be had, and losing it may miss the deadline", None, True
        )
    return Advice(choice.key, "spot, with no on-demand offer within the job's limits")


def _move(
    task: Task, quotes: Sequence[Quote], holding: Holding, spare_s: float, now: float
) -> Advice | None:
    """Advice to move a running job through its checkpoint, if that pays."""
    ceiling = holding.usd_per_hour * (1 - MOVE_SAVING)
    cheaper = [
        quote
        for quote in quotes
        if quote.usd_per_hour is not None and quote.rate < ceiling and quote.key != holding.key
    ]
    if not cheaper:
        return None
    work_s, launch_s, rate = task.remaining_s, task.launch_s, holding.usd_per_hour
    run_s = work_s + launch_s
    fallback = _cheapest_on_demand(quotes)
    price = fallback.rate if fallback else math.inf
    if spot := _best_spot(cheaper, price, work_s, launch_s, now):
        if holding.spot:
            pays = _useful_rate(spot, work_s, launch_s, now) < ceiling
        else:
            # An on-demand machine is given up only if one can be had again.
            forecast, ratio = spot.spells.forecast(now), spot.rate / rate
            pays = bool(fallback) and forecast.pays(ratio, work_s, spare_s, launch_s, True)
        # A move must not put at risk a budget that staying is sure to keep.
        is_sure = _affords(task, (price if holding.spot else rate) * work_s)
        if pays and (not is_sure or _affords(task, spot.rate * launch_s + price * run_s)):
            return Advice(spot.key, "spot is cheaper there and likely to last")
    if fallback and fallback.key != holding.key and price * run_s < ceiling * work_s:
        return Advice(fallback.key, "on-demand is cheaper there, even after a new launch")
    return None


def _margin_s(on_demand: Quote, now: float) -> float:
    """How much earlier to stop waiting, since the market may be sold out at the last moment."""
    return 2 * on_demand.drops_at(now).longest_outage_s if on_demand.history else 0.0


def _cheapest_on_demand(quotes: Sequence[Quote]) -> Quote | None:
    best = None
    for quote in quotes:
        if quote.spot or quote.usd_per_hour is None:
            continue
        if best is None or quote.rate < best.rate:
            best = quote
    return best


def _best_spot(
    quotes: Sequence[Quote], price: float, work_s: float, launch_s: float, now: float
) -> Quote | None:
    """Of the spot markets under `price`, the best in stock, or else the first likely to be."""
    ceiling = price * (1 - LEAST_SAVING)
    in_stock, away = [], []
    for quote in quotes:
        if quote.spot and quote.rate < ceiling:
            since = quote.spells.since
            if quote.usd_per_hour is not None:
                in_stock.append(quote)
            elif since is None or now - since < RECENT_S:
                away.append(quote)
    markets = in_stock or away
    if len(markets) < 2:
        return markets[0] if markets else None
    if in_stock:
        return min(in_stock, key=lambda quote: _useful_rate(quote, work_s, launch_s, now))
    return min(away, key=lambda quote: quote.spells.forecast(now).lasts_s())


def _useful_rate(spot: Quote, work_s: float, launch_s: float, now: float) -> float:
    """The price of an hour of work, counting the launches that it will likely take."""
    launches = 1 + work_s / spot.spells.forecast(now).lasts_s()
    return spot.rate * (1 + launches * launch_s / max(work_s, 1.0))


def _affords(task: Task, rate_times_seconds: float) -> bool:
    return task.budget_usd is None or rate_times_seconds / HOUR <= task.budget_usd


def _was_affordable(task: Task, quote: Quote, run_s: float, now: float) -> bool:
    recent = stretches(quote.history, now - RECENT_S, now)
    return any(price is not None and _affords(task, price * run_s) for _, price in recent)
