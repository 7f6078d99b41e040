"""Matching jobs with several nodes."""

from decimal import Decimal

import pytest

from gpusched.errors import InputError
from gpusched.placement.plan import Owner
from gpusched.spec import parse_job
from tests.placement.test_matching import offer, placed, plan

PAIR = {"nodes": 2}


def in_zone(name, zone="a", **fields):
    return offer(name, network=zone, **fields)


def test_the_nodes_are_alike_in_one_network_and_on_different_hosts():
    offers = [
        in_zone("first", price="0.10", host_id="x"),
        in_zone("same host", price="0.11", host_id="x"),
        in_zone("other zone", "b", price="0.12"),
        in_zone("other card", price="0.13", gpu="L4"),
        offer("no network", "0.14"),
        in_zone("second", price="0.90"),
    ]

    result = plan(offers, [([1], PAIR)])

    assert placed(result) == [(1, "first"), (1, "second")]
    assert [each.rank for each in result.assignments] == [0, 1]


def test_the_nodes_share_each_budget():
    machine_type = [in_zone("type", claims=())]

    own = plan(machine_type, [([1], {**PAIR, "max_cost": "0.20"})])
    daily = plan(machine_type, [([1, 2], PAIR)], daily_left=Decimal("0.40"))

    assert [each.reserved_usd for each in own.assignments] == [Decimal("0.10")] * 2
    assert placed(daily) == [(1, "type")] * 2
    assert sum(each.reserved_usd for each in daily.assignments) == Decimal("0.40")


@pytest.mark.parametrize(("cap", "later"), [(3, []), (2, [(2, "type")])])
def test_free_rentals_are_kept_only_for_a_job_that_can_ever_fit(cap, later):
    lines = [([1], {"nodes": 3}), ([2], {})]

    result = plan([in_zone("type", claims=())], lines, max_rentals=cap, rentals=1)

    assert placed(result) == later
    assert result.reasons["0"].startswith(f"it needs 3 nodes, and 1 of {cap} rentals are live")


def test_a_users_cap_counts_every_node():
    owners = {"default": Owner(machines=1, max_machines=2)}

    result = plan([in_zone("type", claims=())], [([1], PAIR), ([2], {})], owners=owners)

    assert not result.assignments
    assert "max_machines" in result.reasons["0"] and "kept for an earlier" in result.reasons["1"]


def test_a_job_of_a_higher_priority_may_take_a_kept_slot():
    lines = [([1], PAIR), ([2], {}), ([3], {"priority": "high", "disk_gb": 5})]
    offers = [in_zone(name) for name in "abc"]

    result = plan(offers, lines, claims={("vast", "a")})

    assert placed(result) == [(3, "b")]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"nodes": 0}, "nodes"),
        ({"nodes": 65}, "nodes"),
        ({**PAIR, "keep_warm": 5}, "keep_warm: the machines of a job with several nodes"),
        ({**PAIR, "deadline": "2h"}, "deadline: works only on one node"),
        ({**PAIR, "env": {"MASTER_PORT": "$PORT"}}, "MASTER_PORT must be a port number"),
    ],
)
def test_what_cannot_work_on_several_nodes_is_refused(fields, words):
    with pytest.raises(InputError, match=words):
        parse_job({"command": "x", **fields})
