from decimal import Decimal
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from gpusched.placement.budgets import DAILY, OWN, fund
from gpusched.placement.matching import match
from gpusched.placement.memory import Memory
from gpusched.placement.offer import Offer
from gpusched.placement.plan import Capacity, Line
from gpusched.placement.ranking import Ranker
from gpusched.spec import parse_job


class Job(NamedTuple):
    seq: int


def offer(name, price="0.30", **fields):
    fields = {"gpu": "RTX 4090", "gpu_count": 1, "claims": (name,), **fields}
    return Offer(provider="vast", id=name, rent_usd_per_hour=Decimal(price), **fields)


def plan(offers, lines, group_id=None, **capacity):
    ranker = Ranker(offers, Memory([], 0), ["vast"], 0.1)
    specs = [(seqs, parse_job({"command": "x", "max_price": 1, **job})) for seqs, job in lines]
    return match(
        [
            Line(
                key=str(number),
                spec=spec,
                jobs=map(Job, seqs),
                candidates=ranker.rank(spec),
                why_none=lambda spec=spec: ranker.why_none(spec),
                group_id=group_id,
            )
            for number, (seqs, spec) in enumerate(specs)
        ],
        Capacity(**{"max_rentals": 99, **capacity}),
    )


def placed(result):
    return [(each.job.seq, each.candidate.offer.id) for each in result.assignments]


def test_priority_then_age_across_lines_and_the_unfit_step_aside():
    offers = [offer(name, f"0.{n}") for n, name in enumerate("abcd", 1)]
    lines = [([1, 4, 6], {}), ([2, 5], {"disk_gb": 30}), ([9], {"priority": "high"})]

    result = plan(offers, [*lines, ([0], {"gpu": "H100", "priority": "urgent"})])

    assert placed(result) == [(9, "a"), (1, "b"), (2, "c"), (4, "d")]
    assert result.reasons.keys() == {"0", "1", "3"}


def test_free_slots_are_filled_first_and_do_not_count_as_rentals():
    offers = [offer("rented", "0.01"), offer("dear"), offer("slot", "0", rental=False)]

    result = plan(offers, [([1, 2, 3], {})], max_rentals=1)

    assert placed(result) == [(1, "slot"), (2, "rented")]
    assert "1 of 1 rentals" in result.reasons["0"]


def test_a_machine_type_is_bought_many_times_and_a_host_once():
    shared = [offer("a", "0.1", host_id="h"), offer("b", "0.2", host_id="h")]

    result = plan([*shared, offer("type", claims=())], [([1, 2, 3], {})])

    assert placed(result) == [(1, "a"), (2, "type"), (3, "type")]


def test_a_spent_group_fails_its_jobs_but_a_reserved_one_lets_them_wait():
    scene = ([offer("a")], [([1, 2], {})], "g")

    assert len(plan(*scene, group_left={"g": Decimal(0)}).unaffordable) == 2
    waiting = plan(*scene, group_left={"g": Decimal(0)}, active_groups={"g"})
    assert (waiting.unaffordable, list(waiting.reasons)) == ([], ["0"])


def test_only_a_shared_budget_is_reserved_just_ahead():
    assert fund(Decimal(2), {OWN: Decimal(10)}, 3600).seconds == 5 * 3600
    shared = fund(Decimal(2), {OWN: Decimal(10), DAILY: Decimal(50)}, 3600)
    assert (shared.seconds, shared.usd, shared.tightest) == (3600, 2, DAILY)
    assert fund(Decimal(2), {DAILY: Decimal(-1)}, 3600).seconds == 0


cents = st.integers(1, 300).map(lambda amount: Decimal(amount) / 100)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(cents, max_size=12), cents, cents, cents, st.integers(0, 6))
def test_no_plan_passes_a_cap_or_takes_an_offer_twice(prices, own, group, daily, most):
    fee = {"creation_fee_usd": Decimal("0.1")}
    offers = [offer(str(number), price, **fee) for number, price in enumerate(prices)]

    taken = plan(
        offers,
        [(range(20), {"max_cost": own})],
        "g",
        max_rentals=most,
        daily_left=daily,
        group_left={"g": group},
    ).assignments

    assert len({each.candidate.offer.id for each in taken}) == len(taken) <= most
    assert sum(each.reserved_usd for each in taken) <= min(group, daily)
    assert all(each.reserved_usd <= own and each.candidate.usd_per_hour <= 1 for each in taken)
