from decimal import Decimal

import pytest

from gpusched.placement import bids
from tests.placement.build import job, offer, ranker


def spot(floor):
    return offer("a", floor, kind="spot", biddable=True, disk_usd_per_gb_hour=Decimal("0.001"))


@pytest.mark.parametrize(
    ("floor", "limit", "bid"),
    [("0.28", 1, "0.308"), ("0.42", 1, "0.439"), ("0.28", 0.31, "0.29"), ("0.28", 0.30, "0.28")],
)
def test_the_opening_bid_stays_under_the_limit_and_on_demand(floor, limit, bid):
    [candidate] = ranker([spot(floor), offer("a", "0.44")]).rank(job(kind="spot", max_price=limit))
    assert candidate.rent_usd_per_hour == Decimal(bid)
    assert candidate.usd_per_hour == Decimal(bid) + Decimal("0.02")
    compute = next(part for part in candidate.record()["parts"] if part["name"] == "compute")
    assert compute["usd"] == float(bid)


def test_a_floor_above_the_on_demand_price_is_refused():
    [taken], [refused] = ranker([spot("0.907"), offer("a", "0.40")]).explain(job(kind="any"))
    assert taken.offer.kind == "on-demand"
    assert "no cheaper than the same machine on demand" in refused.reason


@pytest.mark.parametrize(
    ("others", "ceiling"),
    [
        ([], "0.98"),
        ([offer("a", "0.44"), offer("b", "0.35")], "0.439"),
        ([offer("b", "0.35"), offer("c", "0.32", gpu="L4")], "0.349"),
        ([offer("b", "0.10")], "0.308"),
    ],
)
def test_the_ceiling_for_raises(others, ceiling):
    assert ranker(others).rent_ceiling(job(kind="any"), spot("0.28")) == Decimal(ceiling)


@pytest.mark.parametrize(
    ("rival", "ceiling", "raised"),
    [
        ("0.28", "1", None),  # far behind
        ("0.308", "1", None),  # our own bid
        ("0.30", "1", "0.33"),
        ("0.40", "1", "0.44"),
        ("0.30", "0.32", "0.32"),
        ("0.40", "0.402", None),  # cannot be beaten by 1%
    ],
)
def test_a_bid_is_raised_when_a_rival_comes_close(rival, ceiling, raised):
    bid = bids.raised_rent(Decimal("0.308"), Decimal(rival), Decimal(ceiling), 0.1)
    assert bid == (raised and Decimal(raised))
