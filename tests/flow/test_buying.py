"""Between a match and a running command: prices, lost replies and bad hosts."""

import signal
import time
from decimal import Decimal

import pytest

from gpusched.sandbox.faults import Quota
from gpusched.scheduler.scan import scan_market
from tests.flow.conftest import one_after_another
from tests.support.waiting import until


@pytest.mark.parametrize("market", ["vast", "clore", "runpod", "shadeform", "gcp"])
def test_a_create_without_a_reply_is_found_and_never_resent(make_world, market):
    world = make_world(market, start=False, listing_grace=5)
    shop = world.markets.market(market)
    strangers_host = shop.add("0.90", gpu="L4", stock=1)
    shop.add("0.30", gpu="L4", stock=1 if market in ("vast", "clore") else 5)
    strangers = shop.rent(shop.account, strangers_host, label="gs-0123456789-0123456789ab")
    shop.listing_delay_s = 1
    shop.fail("create", "500" if market == "vast" else "lost", after=True)
    world.stack.start()

    job = world.ends(world.add(max_price=0.8), "completed", "completed")

    assert len(world.ledger.calls(market, "create")) == 1
    assert world.ledger.live() == [strangers]
    assert job["orders"][0]["machine_id"] is not None


def test_a_create_that_never_happened_is_given_up_and_the_next_offer_taken(world):
    first, second = world.vast.add("0.20"), world.vast.add("0.30")
    world.vast.fail("create", "500")

    job = world.ends(world.add(), "completed", "not_created", "completed")

    assert [order["offer_id"] for order in job["orders"]] == [first.id, second.id]
    assert job["orders"][0]["cost_usd"] == 0
    assert f"also admitted: vast {second.id}" in world.stack.cli("show", job["id"]).stdout


def test_rent_counts_from_the_create_however_late_its_reply(make_world):
    world = make_world(provider_timeout=30)
    world.vast.add("0.30")
    in_flight = world.vast.fail("create", "hold", after=True)
    job_id = world.add()
    (rental,) = until(world.ledger.live)
    world.rounds(count=5)
    in_flight.clear()

    (order,) = world.ends(job_id, "completed")["orders"]

    assert order["held_s"] > rental.ended_at - rental.created_at - 1


def test_a_cancel_during_the_create_ends_the_late_machine(make_world):
    world = make_world(provider_timeout=30)
    world.vast.add("0.30")
    in_flight = world.vast.fail("create", "hold")
    job_id = world.add(world.held)
    until(lambda: in_flight.hits)

    world.client.cancel(job_id)
    assert world.client.show(job_id)["status"] == "running"
    in_flight.clear()

    world.ends(job_id, "cancelled", "cancelled")
    assert [rental.reason for rental in world.ledger.rentals()] == ["deleted"]
    assert not world.starts()


def test_cancel_works_at_every_step(make_world):
    world = make_world(max_concurrent_jobs=9)
    world.vast.add("0.30", gpu="L4", never_boots=True)
    world.vast.add("0.30", gpu="A10", real_mbps=2)
    world.vast.add("0.30", gpu="T4")
    waiting = world.add(gpu="H100")
    steps = {
        world.add(gpu="L4"): "await_ready",
        world.add(gpu="A10", placement={"probe_transfer_mb": 32}): "probe_network",
        world.add(world.held, gpu="T4"): "monitor_order",
    }
    world.started()

    for job_id, step in steps.items():
        world.stack.until(job_id, lambda job, s=step: [o["step"] for o in job["orders"]] == [s])
        world.client.cancel(job_id)
    world.client.cancel(waiting)

    for job_id in steps:
        world.ends(job_id, "cancelled", "cancelled")
    assert world.ends(waiting, "cancelled")["orders"] == []
    assert not world.ledger.live()


def test_ten_jobs_and_three_offers_that_could_be_sold_twice(make_world, production):
    world = make_world(production=production, max_concurrent_jobs=10)
    world.stack.worker()
    world.vast.oversell = True
    hosts = [world.vast.add("0.30") for _ in range(3)]
    ids = [world.add(world.held) for _ in range(10)]

    world.started(3)
    world.reason(ids[-1], "in use")
    world.rounds("search")

    assert sorted(r.host.id for r in world.ledger.rentals()) == sorted(h.id for h in hosts)
    assert world.client.status()["counts"] | {"pending": 7, "running": 3} == {
        "pending": 7,
        "running": 3,
        "completed": 0,
        "failed": 0,
        "cancelled": 0,
    }
    assert {start.partition(":")[0] for start in world.starts()} == set(ids[:3])


def test_priority_then_age_under_a_cap_that_holds_across_workers(make_world):
    world = make_world(start=False, production=True, max_concurrent_jobs=1)
    for _ in range(4):
        world.vast.add("0.30")
    unfit = world.add(world.begin, priority="urgent", gpu="H100")
    low, old, new, high = (
        world.add(world.begin, priority=priority)
        for priority in ("low", "normal", "normal", "high")
    )
    world.stack.start(), world.stack.worker()

    world.ends(low, "completed")

    assert world.starts() == [f"{job_id}:1" for job_id in (high, old, new, low)]
    assert one_after_another(world.ledger.rentals())
    assert world.client.show(unfit)["status"] == "pending"


def test_never_rents_on_a_stale_quote(make_world):
    world = make_world(scan_interval=600)
    host = world.vast.add("0.30")
    world.reason(world.add(max_price=0.1), "cheapest RTX 4090 is $0.30")

    world.vast.set_price(host, "0.43")
    job_id = world.add(max_price=0.35)

    job = world.stack.until(job_id, lambda job: job["orders"] and job["status"] == "pending")
    assert job["orders"][0]["end_reason"] == "repriced"
    assert not world.ledger.calls("vast", "create")


def test_a_real_rate_over_the_limit_is_read_back_and_ended(world):
    world.vast.add("0.30", markup=2)
    world.vast.add("0.33")

    job = world.ends(world.add(world.begin, max_price=0.35), "completed", "overpriced", "completed")

    assert job["orders"][0]["usd_per_hour"] == pytest.approx(0.60, abs=0.01)
    assert len(world.starts()) == 1


def test_a_bid_is_over_the_floor_under_on_demand_and_raised_against_a_rival(world):
    host = world.vast.add("0.44", spot="0.28", disk_price=0)
    job_id, rental = world.running(kind="spot")
    assert rental.rent == Decimal("0.308")

    world.vast.set_price(host, rival="0.30")
    job = world.stack.event(job_id, "bid")

    assert rental.rent == Decimal("0.33")
    assert job["orders"][0]["usd_per_hour"] == 0.33
    assert rental.state == "running"


def test_four_gpus_are_priced_as_one_machine_in_each_markets_unit(make_world):
    names = ("vast", "clore", "runpod", "shadeform")
    world = make_world(*names, max_concurrent_jobs=4)
    for name in names:
        world.markets.market(name).add("1.20", gpu_count=4)
    too_low = world.add(gpu_count=4, max_price=1.19)

    for job_id in [world.add(gpu_count=4, max_price=1.30, providers=[name]) for name in names]:
        (order,) = world.ends(job_id, "completed")["orders"]
        (rental,) = world.ledger.rentals(order["provider"])
        assert order["usd_per_hour"] == pytest.approx(float(rental.usd_per_hour), abs=0.005)
    assert not world.client.show(too_low)["orders"]


def test_bad_hosts_are_ended_remembered_and_replaced_without_a_retry(make_world):
    world = make_world(boot_timeout=3, cooldown=0.5, max_losses=9)
    world.vast.add("0.10", never_boots=True)
    world.vast.add("0.20", cuda_broken=True)
    world.vast.add("0.30", real_gpu="RTX 3060")
    slow = world.vast.add("0.40", real_mbps=10)
    world.vast.add("0.90")
    floor = {"min_measured_download_mbps": 40, "probe_transfer_mb": 1}

    job = world.ends(
        world.add(world.begin, placement=floor),
        "completed",
        *("bad_host", "bad_host", "bad_host", "too_slow", "completed"),
    )

    assert "CUDA" in job["orders"][1]["end_detail"]
    assert job["orders"][3]["probe"]["network"]["download_mbps"] == pytest.approx(10, rel=0.5)
    assert all(order["cost_usd"] > 0 for order in job["orders"])
    assert one_after_another(world.ledger.rentals())
    assert world.starts() == [f"{job['id']}:1"]
    # Too slow for that job is not broken for all.
    admitted = [offer["offer_id"] for offer in world.client.offers(max_price=1)["admitted"]]
    assert slow.id in admitted
    assert len(admitted) == 2


def test_a_machine_that_is_up_and_never_answers_says_so_and_is_replaced(make_world):
    world = make_world("gcp", boot_timeout=4, cooldown=0.5)
    gcp = world.markets.market("gcp")
    gcp.add("0.30", gpu="L4", stock=2)
    in_flight = gcp.fail("create", "hold", after=True)
    job_id = world.add(world.begin)
    gcp.cut_off(until(world.ledger.live)[0])
    in_flight.clear()

    job = world.ends(job_id, "completed", "bad_host", "completed")

    assert "it does not answer yet: ssh failed" in job["orders"][0]["end_detail"]
    assert one_after_another(world.ledger.rentals())


def test_a_host_is_not_blamed_for_its_markets_outage(make_world):
    world = make_world(boot_timeout=3, cooldown=0.5)
    world.vast.add("0.30")
    outage = world.vast.fail("get", "500", times=None)
    job_id = world.add()
    world.stack.event(job_id, "ending")
    outage.clear()

    world.ends(job_id, "completed", "lost", "completed")


def test_a_booting_machine_is_watched_through_the_listing(make_world):
    world = make_world("runpod")
    runpod = world.markets.market("runpod")
    runpod.add("0.30", never_boots=True)
    job_id = world.add()
    (rental,) = until(world.ledger.live)
    world.rounds(count=6, market="runpod")
    calls = [call.operation for call in world.ledger.calls() if call.at > rental.created_at]
    assert calls.count("get") <= calls.count("list") / 2 + 1

    runpod.change(rental, "running")

    world.ends(job_id, "completed", "completed")


def test_a_low_quota_goes_to_teardown_and_not_to_buying(make_world):
    world = make_world("runpod")
    runpod = world.markets.market("runpod")
    runpod.add("0.30", stock=2)
    first, _ = world.running()
    runpod.quota = Quota(10_000, 3600, used=9000, resets_at=time.time() + 3600)
    world.rounds(count=2, market="runpod")

    second = world.add()
    world.reason(second, "waiting for the rate limit")
    world.let_go()

    world.ends(first, "completed")
    assert len(world.ledger.rentals()) == 1


def test_a_frozen_worker_that_buys_late_records_and_ends_what_it_bought(make_world):
    world = make_world(production=True, provider_timeout=60, lease=2)
    world.vast.add("0.20"), world.vast.add("0.30")
    in_flight = world.vast.fail("create", "hold")
    job_id = world.add(world.begin)
    until(lambda: in_flight.hits)
    world.process.send_signal(signal.SIGSTOP)
    world.stack.start()
    world.ends(job_id, "completed", "not_created", "completed")

    in_flight.clear()
    world.process.send_signal(signal.SIGCONT)

    job = world.stack.until(job_id, lambda job: job["orders"][0]["held_s"] > 0)
    until(lambda: not world.ledger.live())
    assert job["orders"][0]["machine_id"] == world.ledger.rentals()[-1].id
    assert world.starts() == [f"{job_id}:1"]


def test_an_ambiguous_match_on_clore_is_reported_and_never_ended(make_world):
    world = make_world("clore", provider_timeout=30)
    clore = world.markets.market("clore")
    host = clore.add("0.30", stock=2)
    in_flight = clore.fail("create", "hold", after=True)
    job_id = world.add(world.begin)
    (ours,) = until(world.ledger.live)
    clore.rent(clore.account, host, image=ours.image, extra=dict(ours.extra))
    in_flight.clear()

    world.note("cannot tell which")
    world.rounds(market="clore")

    assert len(world.ledger.live()) == 2
    assert not world.starts()
    assert world.client.show(job_id)["status"] == "running"


@pytest.mark.parametrize(("listed", "is_ours"), [("docker.io/me/net:latest", True), ("x", False)])
def test_an_image_that_clore_spells_differently_never_hides_our_machine(
    make_world, listed, is_ours
):
    world = make_world("clore", provider_timeout=30)
    clore = world.markets.market("clore")
    clore.add("0.30"), clore.add("0.31")
    in_flight = clore.fail("create", "hold", after=True)
    job_id = world.add(image="me/net")
    until(world.ledger.live)[0].image = listed
    in_flight.clear()

    if is_ours:
        world.ends(job_id, "completed", "completed")
    else:
        world.note("cannot tell which")
    assert len(world.ledger.rentals()) == 1


def test_floors_that_a_market_does_not_advertise_are_checked_on_the_machine(make_world):
    world = make_world("shadeform", max_losses=1)
    world.markets.market("shadeform").add("0.30", real_mbps=10, cpus=96, memory_gb=900)
    floor = {"min_host_download_mbps": 100, "probe_transfer_mb": 0.5}

    job = world.ends(world.add(cpus=96, memory_gb=900, placement=floor), "failed", "too_slow")

    assert "download, and the job needs 100" in job["reason"]


def test_a_market_in_trouble_is_a_note_and_delays_no_other(make_world):
    names = ("vast", "clore", "runpod", "shadeform")
    world = make_world(*names, env={"RUNPOD_API_KEY": "wrong-key"}, provider_timeout=100)
    world.markets.market("shadeform").fail("*", "hold", times=None)
    world.markets.market("clore").fail("*", "html", times=None)
    world.vast.malformed_offers = 1
    world.vast.add("0.30")

    world.ends(world.add(), "completed", "completed")

    for words in ("runpod", "clore", "1 malformed offer", "GPUSCHED_GCP_PROJECT"):
        world.note(words)
    assert "wrong-key" not in str(world.client.status()) + world.stack.logs()


def test_workers_share_clores_one_request_a_second(make_world):
    world = make_world("clore", production=True, rate_limit_scale=0.2)
    world.stack.worker()
    clore = world.markets.market("clore")
    clore.rate_scale = 0.1  # half ours, since a loaded machine delays calls unevenly
    for _ in range(3):
        clore.add("0.30")

    for job_id in [world.add() for _ in range(3)]:
        world.ends(job_id, "completed")

    times = sorted(call.at for call in world.ledger.calls("clore"))
    assert (times[-1] - times[0]) / (len(times) - 1) >= 0.2 * 0.95


def test_an_empty_balance_pauses_buying_and_costs_the_job_nothing(make_world):
    world = make_world(cooldown=2, max_losses=1)
    world.vast.add("0.30")
    job_id, _ = world.running()

    world.vast.set_balance(0)
    world.reason(job_id, "balance at vast is empty")
    world.vast.set_balance(10)
    world.let_go()

    assert world.ends(job_id, "completed")["orders"][0]["end_reason"] == "no_funds"


def test_a_missing_secret_fails_before_anything_is_bought(world):
    world.vast.add("0.30")

    job = world.ends(world.add(secrets=["VAST_API_KEY"]), "failed", "invalid")

    assert job["reason"] == "GPUSCHED_SECRET_VAST_API_KEY is not set on the worker"
    assert not world.ledger.rentals()


def test_ports_are_shown_and_ssh_opens_the_jobs_folder(world):
    world.vast.add("0.30")
    job_id, _ = world.running(f"echo here > mark; {world.held}", ports=["8080", "9000/udp"])

    assert set(world.client.show(job_id)["ports"]) >= {"8080/tcp", "9000/udp"}
    assert "here" in world.stack.cli("ssh", job_id, input="cat mark; exit\n").stdout


@pytest.mark.parametrize("first", ["vast", "clore"])
def test_the_first_market_to_answer_decides_nothing(make_world, first):
    world = make_world(first, "shadeform", start=False)
    runtime = world.client._runtime
    world.markets.market(first).add("0.90")
    cheap = world.markets.market("shadeform")
    cheap.add("0.10")
    job_id = world.add(max_cost=0.08)  # less than Clore's creation fee
    runtime.arrived_at = runtime.now() + 3600  # however slow this machine is, it has just arrived

    scan_market(runtime, first)
    assert world.client.show(job_id)["orders"] == []
    scan_market(runtime, "shadeform")

    assert [order["provider"] for order in world.client.show(job_id)["orders"]] == ["shadeform"]
