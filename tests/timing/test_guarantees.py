"""Properties that hold on any trace."""

import random
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusched.backtest import prices, spot
from gpusched.backtest.optimum import price_optimum, spot_optimum
from gpusched.backtest.scene import LAUNCH_S, Job, PriceTrace, SpotTrace
from gpusched.placement.timing import Holding, Quote, Task, advise

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@seeded
@given(
    scale_s=st.sampled_from([1, 60, 600, 7200]),
    work=st.integers(1, 40),
    launch=st.integers(0, 6),
    spare=st.integers(0, 40),
    checkpointed=st.booleans(),
    budget_share=st.none() | st.floats(1.001, 1.5),
    loss_rate=st.sampled_from([0.02, 0.2, 0.6]),
    seed=st.integers(0, 10**6),
)
def test_deadline_and_budget_are_kept_whenever_on_demand_could_keep_them(
    scale_s, work, launch, spare, checkpointed, budget_share, loss_rate, seed
):
    """Ticks are irregular, spot prices wander past on-demand's, and losses come at any moment."""
    rng = random.Random(seed)
    work_s, launch_s = work * scale_s, launch * scale_s
    deadline = work_s + launch_s + spare * scale_s
    budget = budget_share and budget_share * 3 * (work_s + launch_s) / 3600
    histories = {key: [(-rng.uniform(1, 1e6), 1.0)] for key in "ab"}
    now, left_s, launching_s, spent, held = 0, work_s, 0, 0.0, None
    while left_s > 0:
        assert now < deadline
        for history in histories.values():
            if rng.random() < loss_rate:
                history.append((now, rng.choice([None, None, 0.5, 1.0, 2.5, 4.0])))
        if held and held.spot and histories[held.key][-1][1] is None:
            held, left_s = None, left_s if checkpointed else work_s
        quotes = {key: Quote(key, True, past[-1][1], past[:]) for key, past in histories.items()}
        quotes["od"] = Quote("od", False, 3.0)
        tick_s = rng.randint(1, 4) * scale_s
        job = Task(left_s, deadline, launch_s, checkpointed, work_s, budget and budget - spent)
        advice = advise(job, list(quotes.values()), held, now, tick_s)
        assert not advice.at_risk
        if advice.key is None:
            assert held is None
            assert now < advice.until <= deadline
            now += tick_s
            continue
        if held is None or advice.key != held.key:
            assert checkpointed or held is None
            chosen = quotes[advice.key]
            held, launching_s = Holding(chosen.key, chosen.spot, chosen.usd_per_hour), launch_s
        billed_s = min(tick_s, launching_s + left_s)
        left_s -= max(billed_s - launching_s, 0)
        launching_s = max(launching_s - billed_s, 0)
        now, spent = now + billed_s, spent + billed_s * held.usd_per_hour / 3600
    assert now <= deadline
    assert budget is None or spent <= budget


def random_stock(rng, ticks):
    stock = []
    while len(stock) < ticks:
        stock += [rng.random() < 0.5] * rng.choice([1, 2, 5, 20])
    return stock[:ticks]


def test_the_backtest_never_shows_the_policy_the_future(monkeypatch):
    seen = []

    def watched(task, quotes, holding, now, tick_s):
        seen.extend(now - time for quote in quotes for time, _ in quote.history)
        return advise(task, quotes, holding, now, tick_s)

    rng = random.Random(1)
    monkeypatch.setattr(spot, "advise", watched)
    markets = spot.Markets([SpotTrace("t", "g", 600, random_stock(rng, 900))])
    spot.replay(spot.gpusched, markets, spot.DEFAULT_JOB, 200)
    assert min(seen) == 0

    seen.clear()
    monkeypatch.setattr(prices, "advise", watched)
    series = prices.Prices(PriceTrace("t", [(n * 1800, rng.random()) for n in range(300)], 540_000))
    for start in series.starts(prices.DEFAULT_JOB):
        prices.gpusched(series, prices.DEFAULT_JOB, start)
    assert min(seen) == 0


@pytest.mark.parametrize("seed", range(5))
def test_decisions_do_not_depend_on_what_comes_later(seed):
    def decisions(stock):
        made = []

        def recorded(*state):
            made.append(spot.gpusched(*state))
            return made[-1]

        spot.replay(
            recorded, spot.Markets([SpotTrace("t", "g", 600, stock)]), spot.DEFAULT_JOB, 300
        )
        return made

    past = random_stock(random.Random(seed), 400)
    plenty, famine = decisions(past + [True] * 300), decisions(past + [False] * 300)
    assert plenty[:100] == famine[:100]
    assert plenty != famine


@pytest.mark.parametrize(("tick_s", "seed"), list(product([500, 720, 1500], range(4))))
def test_the_spot_optimum_is_the_best_of_all_schedules(tick_s, seed):
    rng = random.Random(seed)
    traces = [SpotTrace("t", "g", tick_s, [rng.random() < 0.6 for _ in range(7)]) for _ in "ab"]
    markets, job = spot.Markets(traces), Job(int(2.3 * tick_s), int(6.7 * tick_s))
    options = [
        [None, spot.ON_DEMAND, *(key for key, stock in markets.in_stock.items() if stock[tick])]
        for tick in range(7)
    ]
    outcomes = (
        spot.replay(lambda *state, plan=plan: plan[state[3]], markets, job, 0)
        for plan in product(*options)
    )
    best = min(outcome.cost_usd for outcome in outcomes if not outcome.missed)
    assert spot_optimum(markets, job, [0])[0].cost_usd == pytest.approx(best, rel=1e-5)


def test_the_price_optimum_moves_to_a_later_bargain():
    """The price falls too late for the whole job: half the work is done before, half after."""
    series = prices.Prices(PriceTrace("t", [(0, 10.0), (6 * LAUNCH_S, 1.0)], 12 * LAUNCH_S))
    [outcome] = price_optimum(series, Job(10 * LAUNCH_S, 12 * LAUNCH_S), [0])
    assert outcome.cost_usd == pytest.approx(6 * 0.2 * 10 + 6 * 0.2 * 1)
