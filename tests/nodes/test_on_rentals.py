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

    market.preempt(rental_of(world, job["orders"][1]))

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


def rental_of(world, order):
    (found,) = (each for each in world.ledger.rentals() if order["machine_id"].endswith(each.label))
    return found


def test_a_cancel_holds_although_a_lost_node_has_closed_before_it(world):
    market = gcp(world)
    job_id = world.add(world.held, nodes=2, kind="spot", **ON_GCP)
    world.started(2)
    stuck = market.fail("delete", "500", times=None)
    market.preempt(rental_of(world, world.client.show(job_id)["orders"][1]))
    world.stack.until(job_id, lambda job: job["orders"][1]["closed_at"])

    world.client.cancel(job_id)
    stuck.clear()

    assert world.stack.ended(job_id)["status"] == "cancelled"
    assert len(world.ledger.rentals()) == 2


def test_ending_one_machine_moves_the_job_and_fails_nothing(world):
    gcp(world)
    job_id = add_training(world.stack, env={"HOLD_AT": "3"}, **ON_GCP)
    job = world.stack.until(job_id, has_saved("step-3"), 90)

    world.client.end_machine(job["orders"][0]["instance_id"])

    job = world.stack.ended(job_id, 120)
    assert endings(job)[0] == (0, "moved")
    assert fetched(world.stack, job_id) == uninterrupted_weights()


def test_a_node_whose_command_has_returned_is_still_part_of_the_job(world):
    market = gcp(world)
    command = f"[ $NODE_RANK$GPUSCHED_ATTEMPT != 01 ] || {{ {world.pause}; exit 1; }}"
    job_id = world.add(command, nodes=2, kind="spot", **ON_GCP)
    job = world.stack.until(job_id, lambda job: (1, "completed") in endings(job))

    market.preempt(rental_of(world, job["orders"][1]))
    world.let_go()

    job = world.stack.ended(job_id)
    assert (job["status"], endings(job)[1]) == ("completed", (1, "preempted"))


def test_nodes_that_park_with_no_worker_up_give_their_last_save(make_world):  # noqa: F811
    world = make_world("gcp", dead_man_grace=2)
    gcp(world)
    save = "mkdir -p ck/step-1; echo $NODE_RANK >ck/step-1/rank$NODE_RANK.pt; sleep 1; exit 3"
    job_id = world.add(
        f"{world.held}; {save}", nodes=2, checkpoint="ck", kind="on-demand", **ON_GCP
    )
    world.started(2)
    world.process.kill()
    world.let_go()
    until(lambda: [each.state for each in world.ledger.rentals()] == ["stopped"] * 2)

    world.stack.start()

    assert world.ends(job_id, "failed")["exit_code"] == 3
    stored = fetched(world.stack, job_id, checkpoint=True)
    assert stored == {"step-1/rank0.pt": "0\n", "step-1/rank1.pt": "1\n"}


def test_a_market_with_no_private_network_is_refused_with_the_reason(world):
    world.vast.add("0.20"), world.vast.add("0.20")

    world.reason(world.add(nodes=2), "vast has no private network that joins several nodes")

    assert not world.ledger.rentals()
