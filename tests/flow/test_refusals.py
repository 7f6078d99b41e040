"""A provider that refuses a job, or cannot be asked, leaves the job to the others."""

import time

from gpusched.lifecycle.instances.launch import LONGEST_WAIT_TO_BUY_S
from gpusched.placement.refusals import MOST_PER_MARKET
from gpusched.sandbox.faults import Quota
from gpusched.sandbox.runpod import NO_STOCK
from gpusched.store import orders
from tests.support.waiting import until

UNHEARD_OF = "Placement was not possible"


def runpod_offers(world, count, **extra):
    runpod = world.markets.market("runpod")
    return [runpod.add("0.20", extra=dict(extra)) for _ in range(count)]


def creates(world):
    return len(world.ledger.calls("runpod", "create"))


def test_refusals_in_any_words_lead_to_the_next_offer_and_count_for_nothing(make_world):
    world = make_world("runpod", start=False, max_losses=1)
    for words in (*NO_STOCK, UNHEARD_OF, "Something went wrong", UNHEARD_OF):
        runpod_offers(world, 1, refuses=words)
    world.markets.market("runpod").add("0.60", gpu="L4")
    world.stack.start()

    ends = [order["end_reason"] for order in world.ends(world.add(), "completed")["orders"]]

    assert sorted(ends) == ["completed", *["offer_gone"] * len(NO_STOCK), *["refused"] * 3]


def test_a_sweep_that_every_offer_refuses_asks_once_fails_and_can_be_retried(make_world):
    world = make_world("runpod", start=False, max_concurrent_jobs=1)
    hosts = runpod_offers(world, 2, refuses=UNHEARD_OF) + runpod_offers(world, 1, refuses="No.")
    ids = [world.add(f"echo {number}") for number in range(4)]
    world.stack.start()

    for job_id in ids:
        reason = world.ends(job_id, "failed")["reason"]
        assert UNHEARD_OF in reason and "No." in reason
    assert creates(world) == 3

    for host in hosts:
        del host.extra["refuses"]
    world.client.retry(ids[0])
    world.ends(ids[0], "completed")
    world.ends(world.add(), "completed", "completed")


def test_a_wrong_request_is_not_sent_for_every_offer_of_a_large_market(make_world):
    world = make_world("runpod", start=False)
    runpod_offers(world, MOST_PER_MARKET + 5)
    world.stack.start()

    assert "image not found" in world.ends(world.add(image="mine:missing"), "failed")["reason"]
    assert creates(world) == MOST_PER_MARKET
    world.ends(world.add(), "completed", "completed")


def test_a_refused_job_waits_for_a_market_that_is_only_too_dear(make_world):
    world = make_world("runpod", "vast", start=False)
    runpod_offers(world, 1, refuses=UNHEARD_OF)
    dear = world.vast.add("1.50")
    job_id = world.add()
    world.stack.start()

    assert UNHEARD_OF in world.reason(job_id, "waiting for an offer from vast")["reason"]
    world.vast.set_price(dear, "0.50")

    world.ends(job_id, "completed", "refused", "completed")


def test_a_market_that_took_the_same_request_is_only_out_of_stock(make_world):
    world = make_world("runpod", start=False, cooldown=2)
    host = world.markets.market("runpod").add("0.20", stock=2)
    world.stack.start()
    world.running()
    host.extra["refuses"] = UNHEARD_OF

    second = world.add()
    world.reason(second, UNHEARD_OF)
    del host.extra["refuses"]

    world.ends(second, "completed")


def test_a_job_too_large_for_a_machine_type_leaves_it_to_smaller_jobs(make_world):
    world = make_world("runpod", start=False)
    runpod_offers(world, 1)
    large = world.add(memory_gb=512)
    world.stack.start()
    world.reason(large, "runpod refused the job")

    world.ends(world.add(), "completed", "completed")

    assert [order["end_reason"] for order in world.client.show(large)["orders"]] == ["no_room"]


def test_runpod_is_told_the_ram_and_cores_so_no_small_pod_is_rented(make_world):
    world = make_world("runpod", start=False)
    runpod, centre = world.markets.market("runpod"), {"centre": "EU-RO-1"}
    runpod.add("0.20", memory_gb=18, cpus=32, extra=centre)
    runpod.add("0.20", memory_gb=64, cpus=4, extra=centre)
    runpod.add("0.20", memory_gb=128, cpus=32, extra=centre)
    world.stack.start()

    world.ends(world.add(memory_gb=64, cpus=16), "completed", "completed")


def test_a_pod_with_no_public_ssh_port_is_replaced_at_once(make_world):
    world = make_world("runpod", start=False)
    runpod_offers(world, 1, public_ip=False)
    world.markets.market("runpod").add("0.60", gpu="L4")
    world.stack.start()

    job = world.ends(world.add(), "completed", "bad_host", "completed")

    assert "no public SSH port" in job["orders"][0]["end_detail"]


def test_orders_that_a_quota_would_hold_give_up_their_slots(make_world):
    world = make_world("runpod", "vast", start=False, max_losses=1, max_concurrent_jobs=1)
    runpod_offers(world, 1)
    quota = Quota(10_000, 86400, used=9000, resets_at=time.time() + 40_000)
    world.markets.market("runpod").quota = quota
    job_id = world.add()
    world.stack.start()
    world.reason(job_id, "runpod is paused: waiting for the rate limit")

    world.vast.add("0.90")

    world.ends(job_id, "completed", "rate_limited", "completed")


def test_short_waits_that_never_end_give_up_the_slot_too(make_world):
    world = make_world("runpod")
    runpod_offers(world, 1)
    limit = world.markets.market("runpod").fail("create", "429", times=None, seconds=0.2)
    job_id = world.add()
    until(lambda: limit.hits > 1)
    (order,) = world.client.show(job_id)["orders"]
    assert order["end_reason"] is None

    with world.client._runtime.db.write() as session:
        (locked,) = orders.lock(session, [order["id"]])
        locked.instance.created_at = time.time() - LONGEST_WAIT_TO_BUY_S

    job = world.reason(job_id, "runpod is paused")
    assert (job["status"], job["orders"][0]["end_reason"]) == ("pending", "rate_limited")
