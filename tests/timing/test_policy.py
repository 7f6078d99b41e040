import subprocess
import sys

import pytest

from gpusched.placement.timing import Holding, Quote, Task, advise, limit_outlook

HOUR = 3600
NOW = 1_800_000_000
ON_DEMAND = Quote("od", False, 3.0)
ON_OD, ON_SPOT = Holding("od", False, 3.0), Holding("spot", True, 1.0)


def task(work_h=10, within_h=20, checkpointed=True, budget=None, launch_s=600):
    work_s = work_h * HOUR
    return Task(work_s, NOW + within_h * HOUR, launch_s, checkpointed, work_s, budget)


def market(key, spot, *steps):
    """A quote from (hours, price) steps, the last of which runs up to now."""
    time, history = NOW - sum(hours for hours, _ in steps) * HOUR, []
    for hours, price in steps:
        history.append((time, price))
        time += hours * HOUR
    return Quote(key, spot, steps[-1][1], history)


def ask(job, *quotes, holding=None):
    return advise(job, quotes, holding, NOW, 60)


STEADY = market("spot", True, (200, 1.0))
AWAY = market("spot", True, (20, 1.0), (0.5, None))
FLICKERING = market("spot", True, *[(0.5, None), (0.1, 1.0)] * 50)
SWINGING = market("od", False, *[(3, 2.0), (3, 3.0)] * 12)


@pytest.mark.parametrize(
    "job", [task(), task(0.003, 1, launch_s=5), task(0.003, 1), task(200, 300, launch_s=30)]
)
def test_a_new_installation_takes_cheap_spot_and_otherwise_rents_at_once(job):
    assert ask(job, ON_DEMAND, Quote("spot", True, 1.0)).key == "spot"
    assert ask(job, ON_DEMAND, Quote("spot", True, 3.5)).key == "od"
    assert ask(job, ON_DEMAND, Quote("spot", True, None)).key == "od"


def test_waits_for_spot_and_says_until_when():
    advice = ask(task(), ON_DEMAND, AWAY)
    assert (advice.key, advice.at_risk) == (None, False)
    assert "$1.00" in advice.reason
    assert NOW < advice.until < NOW + 10 * HOUR - 600
    assert advise(task(), [ON_DEMAND, AWAY], None, NOW + 9.5 * HOUR, 60).key == "od"


@pytest.mark.parametrize("quotes", [[ON_DEMAND, AWAY], [SWINGING]])
def test_does_not_wait_when_the_next_decision_would_come_too_late(quotes):
    assert advise(task(), quotes, None, NOW, 9 * HOUR).key is None
    assert advise(task(), quotes, None, NOW, 10 * HOUR).key == "od"


def test_does_not_wait_for_spot_that_has_been_gone_for_days():
    assert ask(task(1, 100), ON_DEMAND, market("spot", True, (20, 1.0), (100, None))).key == "od"


def test_stops_waiting_sooner_when_on_demand_sells_out_at_times():
    patchy = market("od", False, (10, 3.0), (3, None), (10, 3.0))
    assert ask(task(), patchy, AWAY).until <= NOW + 4 * HOUR < ask(task(), ON_DEMAND, AWAY).until


def test_leaves_on_demand_only_for_spot_that_is_likely_to_last():
    assert ask(task(), ON_DEMAND, STEADY, holding=ON_OD).key == "spot"
    assert ask(task(), ON_DEMAND, FLICKERING, holding=ON_OD).key == "od"


@pytest.mark.parametrize(
    "job",
    [task(checkpointed=False), task(10, 10.3), task(0.05, 20), task(-1, 20), task(budget=30.1)],
)
def test_stays_when_a_move_is_impossible_unsafe_or_pointless(job):
    assert ask(job, ON_DEMAND, STEADY, holding=ON_OD).key == "od"


def test_keeps_on_demand_when_it_could_not_be_had_again():
    assert ask(task(), Quote("od", False, None), STEADY, holding=ON_OD).key == "od"


def test_moves_for_a_much_lower_price_only():
    assert ask(task(), Quote("other", False, 2.0), holding=ON_OD).key == "other"
    assert ask(task(), Quote("other", False, 2.9), holding=ON_OD).key == "od"
    assert ask(task(), ON_DEMAND, market("b", True, (50, 0.5)), holding=ON_SPOT).key == "b"
    assert ask(task(), ON_DEMAND, market("b", True, (50, 0.95)), holding=ON_SPOT).key == "spot"


def test_prefers_the_spot_market_that_lasts_to_a_slightly_cheaper_one():
    assert ask(task(), ON_DEMAND, FLICKERING, market("calm", True, (50, 1.1))).key == "calm"


def test_without_checkpoints_spot_needs_good_odds_and_time_to_start_over():
    assert ask(task(2, 5, checkpointed=False), ON_DEMAND, STEADY).key == "spot"
    assert ask(task(2, 4, checkpointed=False), ON_DEMAND, STEADY).key == "od"
    assert ask(task(2, 5, checkpointed=False), ON_DEMAND, FLICKERING).key == "od"
    nearly_done = task(2, 1, checkpointed=False)._replace(remaining_s=60)
    assert ask(nearly_done, ON_DEMAND).at_risk


def test_waits_for_a_drop_only_when_history_and_time_allow():
    advice = ask(task(), SWINGING)
    assert (advice.key, advice.until) == (None, NOW + 10 * HOUR - 600)
    assert "$3.000" in advice.reason
    assert ask(task(10, 10.17), SWINGING).key == "od"
    assert ask(task(), market("od", False, *[(3, 3.0), (3, 2.0)] * 12)).key == "od"
    assert ask(task(), market("od", False, (100, 2.0), (80, 3.0))).key == "od"
    assert ask(task(), market("od", False, (0.5, 2.0), (0.5, 3.0))).key == "od"


def test_waits_for_a_cheaper_market_only_if_it_is_often_in_stock():
    assert ask(task(), ON_DEMAND, market("b", False, *[(2, 2.0), (2, None)] * 18)).key is None
    assert ask(task(), ON_DEMAND, market("b", False, (0.01, 2.0), (70, None))).key == "od"


def test_an_impossible_deadline_is_flagged_and_the_job_still_runs():
    assert ask(task(10, 9), ON_DEMAND, STEADY)[::3] == ("od", True)
    assert ask(task(10, 9), STEADY)[::3] == ("spot", True)
    assert ask(task(10, 9), ON_DEMAND, holding=ON_OD)[::3] == ("od", True)


def test_with_nothing_on_offer_it_waits_and_warns_once_time_is_up():
    assert ask(task())[::3] == (None, False)
    assert ask(task(10, 10))[::3] == (None, True)


def test_a_budget_that_only_spot_can_keep():
    assert ask(task(budget=15), ON_DEMAND, STEADY)[::3] == ("spot", False)
    assert ask(task(budget=15), ON_DEMAND, AWAY)[::3] == (None, True)
    assert ask(task(budget=15), ON_DEMAND, STEADY, holding=ON_OD).key == "spot"


def test_a_hopeless_budget_is_flagged_without_waiting():
    advice = ask(task(budget=5), ON_DEMAND, STEADY)
    assert (advice.key, advice.at_risk) == ("spot", True)
    assert "budget" in advice.reason


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(3, 1.0), (2, 5.0), (3, 2.0), (1, None), (1, 5.0), (2, 1.0)], (8 / 12, HOUR, 12 * HOUR)),
        ([(4, 1.0)], (1, 0, 4 * HOUR)),
        ([(4, 5.0)], (0, None, 4 * HOUR)),
        ([(1, 5.0), (1, 1.0), (8, 5.0)], (0.1, None, 10 * HOUR)),
    ],
)
def test_limit_outlook(steps, expected):
    assert limit_outlook(market("m", False, *steps).history, 2.0, NOW) == expected


def test_no_outlook_without_history():
    assert limit_outlook([], 2.0, NOW) is None
    assert limit_outlook([(NOW, 1.0)], 2.0, NOW) is None


def test_the_policy_does_not_import_numpy():
    code = "import sys, gpusched.placement.timing; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
