"""Jobs with two nodes, on a simulated market with a private network."""

import pytest

from tests.flow.conftest import make_world  # noqa: F401
from tests.nodes.support import add_training, endings, fetched, has_saved, uninterrupted_weights
from tests.support.waiting import until

ON_GCP = {"providers": "gcp", "max_price": 5, "image": "host"}


@pytest.fixture
def world(make_world):  # noqa: F811
    return make_world("gcp", "vast", max_concurrent_jobs=3, max_losses=2)


def gcp(world, **fields):
    market = world.markets.market("gcp")
    market.add(**{"price": "0.80", "spot": "0.30", "stock": 4, **fields})
    return market


def test_a_preempted_node_ends_its_set_and_the_job_resumes_on_a_new_one(world):
    market = gcp(world)
    job_id = add_training(world.stack, env={"HOLD_AT": "3"}, kind="spot", **ON_GCP)
    job = world.stack.until(job_id, has_saved("step-3"), 90)

    rented = job["orders"][1]["machine_id"]
    (second,) = (each for each in world.ledger.live() if rented.endswith(each.label))
    market.preempt(second)

    job = world.stack.ended(job_id, 120)
    assert job["status"] == "completed", job["reason"]
    assert endings(job)[1:] == [(1, "preempted"), (0, "completed"), (1, "completed")]
    assert fetched(world.stack, job_id) == uninterrupted_weights()
    assert (len(world.ledger.rentals()), world.ledger.live()) == (4, [])
    assert all(order["cost_usd"] for order in job["orders"])


def test_a_partial_purchase_is_released_and_not_repeated_for_ever(make_world):  # noqa: F811
    world = make_world("gcp", max_losses=2, cooldown=1)
    gcp(world, stock=1)

    job = world.stack.ended(world.add(world.held, nodes=2, **ON_GCP))

    assert job["reason"].startswith("gave up after 2 orders without progress; the last: node 1: ")
    assert endings(job) == [(0, "peer_ended"), (1, "offer_gone")] * 2
    assert (world.starts(), world.ledger.live()) == ([], [])


def test_max_cost_holds_for_all_nodes_together(make_world):  # noqa: F811
    world = make_world("gcp", last_fetch=2)
    gcp(world, price="36")
    fields = ON_GCP | {"max_price": 40, "max_cost": "0.36"}

    job = world.ends(world.add(world.held, nodes=2, **fields), "failed")

    assert "max_cost" in job["reason"] and len(world.starts()) == 2
    assert 0.15 < sum(each.bill().total for each in world.ledger.rentals()) <= 0.36


@pytest.mark.parametrize("force", [False, True])
def test_cancel_ends_every_node(world, force):
    gcp(world)
    job_id = world.add(world.held, nodes=2, **ON_GCP)
    world.started(2)

    world.client.cancel(job_id, force=force)

    assert world.stack.ended(job_id)["status"] == "cancelled"
    until(lambda: not world.ledger.live())


def test_a_market_with_no_private_network_is_refused_with_the_reason(world):
    world.vast.add("0.20"), world.vast.add("0.20")

    world.reason(world.add(nodes=2), "vast has no private network that joins several nodes")

    assert not world.ledger.rentals()
