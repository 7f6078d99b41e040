import random

import pytest

from gpusched.messaging.debounce import LONGEST_WAIT_S, Debouncer


def matches_for(times):
    bursts = Debouncer()
    return [at + wait_s for at in times if (wait_s := bursts.wait_for(at)) is not None]


def test_a_job_on_its_own_is_matched_at_once():
    assert matches_for([0, 5, 10]) == [0, 5, 10]


def test_a_long_burst_asks_about_once_a_second():
    assert 10 <= len(matches_for([n / 1000 for n in range(10_000)])) <= 16


@pytest.mark.parametrize("mean_gap_s", [0.001, 0.03, 0.5, 2])
def test_every_job_is_followed_by_a_match_within_the_longest_wait(mean_gap_s):
    dice, times = random.Random(7), [0.0]
    for _ in range(500):
        times.append(times[-1] + dice.expovariate(1 / mean_gap_s))

    matches = matches_for(times)

    assert all(any(at <= match <= at + LONGEST_WAIT_S for match in matches) for at in times)
