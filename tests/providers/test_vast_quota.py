"""Vast's daily quota under the real scans, matches and purchases, on a simulated clock."""

import pytest

from benchmarks import vast_day
from gpusched.scheduler import offer_cache
from gpusched.store import jobs, prices


@pytest.fixture
def day():
    with vast_day.simulated(workers=2) as day:
        yield day


def add(day, **fields):
    return day.client.add(command="true", **{"gpu": "4090", "max_price": 0.35, **fields})["id"]


def host(day, price, spot=None, **fields):
    return day.market.add(price, spot, never_boots=True, **fields)


def reason(day, job_id):
    with day.runtimes[0].db.read() as session:
        return jobs.shape_reasons(session)[jobs.get(session, job_id).shape]


def searches(day):
    return day.sandbox.ledger.calls("vast", "search")


def test_five_shapes_get_their_price_drops_within_the_budget():
    scene = vast_day.SCENES["limit-3-workers"]
    result = vast_day.play(scene, hours=0.15, start_hour=12, mean_gap_s=120)
    assert result.waits.keys() == vast_day.SHAPES.keys()
    assert result.worst_s <= vast_day.TARGET_S
    assert result.refusals == 0
    assert result.rows < 11_000


def test_with_no_job_one_survey_feeds_the_history_for_hours(day):
    host(day, "0.40", "0.30")
    day.run(1800)
    assert len(searches(day)) == 2
    with day.runtimes[0].db.read() as session:
        assert len(prices.series(session)) == 2


def test_many_shapes_take_turns_and_keep_their_offers_and_reasons(day):
    day.market.quirks.update(vast_day.HARSH)
    host(day, "0.40")
    day.quota.used = 17_500
    ids = [add(day, cpus=cpus) for cpus in range(1, 7)]
    day.run(120)
    asked = len(searches(day))
    day.run(480)
    assert len(searches(day)) == asked
    assert all("cheapest RTX 4090 is $0.40" in reason(day, job_id) for job_id in ids)
    day.run(120)
    assert "prices were last checked at 00:00 UTC" in reason(day, ids[0])


def test_the_reserve_still_buys_and_a_spent_quota_pauses_vast_until_midnight():
    with vast_day.simulated(workers=2, start_hour=23.85) as day:
        first, second = host(day, "0.40"), host(day, "0.41")
        add(day, max_price=0.1)
        day.run(1)
        day.quota.used = 19_500
        day.run(60)
        add(day, max_price=1)
        day.run(5)
        assert first.live

        day.quota.used = 20_000
        job_id = add(day, max_price=1)
        day.run(240)
        job = day.client.show(job_id)
        assert (job["status"], len(job["orders"]), day.quota.refusals) == ("pending", 1, 1)
        assert "quota is spent until 00:00 UTC" in reason(day, job_id)
        assert any("vast is paused" in note for note in day.client.status()["notes"])

        day.run(330)
        assert second.live


def test_an_offer_is_found_behind_many_cheaper_hosts_that_no_filter_leaves_out(day):
    blocked = [host(day, "0.10").id for _ in range(80)]
    fitting = host(day, "0.30")
    add(day, placement={"blocked_hosts": blocked})
    day.run(10)
    assert fitting.live


def test_a_drop_is_seen_behind_a_few_such_hosts(day):
    day.market.quirks.update(vast_day.HARSH)
    blocked = [host(day, "0.10").id for _ in range(5)]
    dear = host(day, "0.50")
    add(day, placement={"blocked_hosts": blocked})
    day.run(240)
    day.market.set_price(dear, "0.30")
    day.run(130)
    assert dear.live


def test_a_first_choice_of_gpu_is_not_hidden_by_a_cheaper_second(day):
    for _ in range(100):
        host(day, "0.10", gpu="RTX 3090")
    first = host(day, "0.30")
    add(day, gpu=["4090", "3090"])
    day.run(10)
    assert first.live


def test_a_job_that_fits_nothing_hears_of_the_nearest_miss(day):
    host(day, "0.10", gpu="Tesla P40")
    job_id = add(day, gpu=[], min_vram_gb=16)
    day.run(10)
    assert "compute capability is 6.1" in reason(day, job_id)


def test_an_old_survey_is_neither_bought_from_nor_quoted_as_the_price(day):
    was_cheap = host(day, "0.30")
    day.run(120)
    day.market.set_price(was_cheap, "0.60")
    job_id = add(day)
    day.run(10)
    assert day.client.show(job_id)["orders"] == []
    assert "cheapest RTX 4090 is $0.60" in reason(day, job_id)


def test_a_running_job_is_searched_for_rarely_and_its_offers_stay(day):
    host(day, "0.30"), host(day, "0.32")
    add(day)
    day.run(10)
    asked = len(searches(day))
    day.run(600)
    assert len(searches(day)) == asked
    runtime = day.runtimes[1]
    with runtime.db.read() as session:
        stock = offer_cache.snapshot(runtime, session)
    assert len(stock.ranker._table.offers) == 2
