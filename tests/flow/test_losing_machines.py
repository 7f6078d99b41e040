"""Preemptions, lost hosts, dead workers and teardowns that fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.flow.conftest import one_after_another
from tests.support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "spirals"
SAVING = {"checkpoint": "saved", "checkpoint_every": 0.5}


def counting(world):
    """Adds its attempt to the checkpoint and to the log, and waits."""
    return f"echo $GPUSCHED_ATTEMPT >> saved/attempts; cat saved/attempts; {world.held}"


def test_one_job_crosses_three_markets_through_a_bucket(make_world, s3):
    world = make_world("vast", "clore", "shadeform", env=s3.env, storage_url=s3.url)
    long_run = {"compute_s": 36000}
    job_id = world.add(
        counting(world), kind="spot", outputs=["saved"], placement=long_run, **SAVING
    )
    # One market has stock at a time, since a job waits only briefly for a slow scan.
    for attempt, name in enumerate(("vast", "clore"), 1):
        market = world.markets.market(name)
        host = market.add("0.99", spot="0.30")
        world.stack.event(job_id, "checkpoint", attempt)
        market.remove(host)
        market.preempt(*world.ledger.live())
    world.markets.market("shadeform").add("0.99", spot="0.30")
    world.started(3)
    world.let_go()

    job = world.ends(job_id, "completed", "preempted", "preempted", "completed")

    assert [order["provider"] for order in job["orders"]] == ["vast", "clore", "shadeform"]
    assert one_after_another(world.ledger.rentals())
    assert world.stack.log(job_id) == "1\n" + "1\n2\n" + "1\n2\n3\n"
    world.client.fetch(job_id, world.stack.work)
    assert (world.stack.work / "saved/attempts").read_text() == "1\n2\n3\n"


def test_a_preempted_job_keeps_its_place_and_its_retries(make_world):
    world = make_world(max_concurrent_jobs=1)
    world.vast.add("0.90", spot="0.20"), world.vast.add("0.90", spot="0.21")
    first, rental = world.running(kind="spot")
    second = world.add(world.begin, kind="spot")

    world.vast.preempt(rental)
    world.started(2)
    world.let_go()

    world.ends(second, "completed")
    world.ends(first, "completed", "preempted", "completed")
    assert world.starts() == [f"{first}:1", f"{first}:2", f"{second}:1"]


def test_every_way_to_lose_a_host_ends_it_first_and_is_never_a_success(make_world):
    world = make_world(unreachable_timeout=2, max_losses=4)
    for _ in range(5):
        world.vast.add("0.30")
    vast = world.vast
    job_id = world.add(world.held)

    for count, mishap in enumerate((vast.vanish, vast.cut_off, vast.restart, vast.change_host_key)):
        world.started(count + 1)
        mishap(world.ledger.rentals()[-1])

    job = world.ends(job_id, "failed", "lost", "lost", "lost", "bad_host")
    assert "gave up after 4 orders without progress" in job["reason"]
    assert one_after_another(world.ledger.rentals())
    assert world.starts() == [f"{job_id}:{attempt}" for attempt in (1, 2, 3, 4)]


def test_a_short_outage_a_failed_listing_and_a_skipped_row_lose_nothing(world):
    world.vast.add("0.30"), world.vast.add("0.30")
    job_id, rental = world.running()

    world.vast.cut_off(rental)
    rental.listings_to_miss = 3
    world.rounds(count=4)
    world.vast.fail("list", "500", times=3)
    world.rounds(count=4)
    world.vast.reconnect(rental)
    world.let_go()

    world.ends(job_id, "completed", "completed")


def test_new_workers_reattach_and_a_restarted_container_does_not_rerun(make_world, production):
    world = make_world(production=production)
    world.vast.add("0.30")
    done = world.stack.folder / "done"
    job_id, rental = world.running(f"{world.held}; touch {done}")

    world.process.kill()
    world.let_go()
    until(lambda: list(world.markets.home(rental).glob(".gpusched/*/exit")))
    world.vast.restart(rental)
    world.stack.start()

    world.ends(job_id, "completed", "completed")
    assert world.starts() == [f"{job_id}:1"]


def test_failing_deletes_keep_the_order_open_growing_and_loud(make_world):
    world = make_world(teardown_alarm=1)
    world.vast.add("36.00")
    broken = world.vast.fail("delete", "500", times=None)
    job_id = world.add(max_price=40)

    earlier = world.stack.event(job_id, "stuck")
    world.note("STUCK")
    later = world.client.show(job_id)
    assert later["status"] == "running"
    assert later["cost_usd"] > earlier["cost_usd"]
    with pytest.raises(ValueError, match="still has a machine"):
        world.client.remove(job_id)

    broken.clear()
    job = world.ends(job_id, "completed", "completed")
    assert job["cost_usd"] == pytest.approx(float(world.ledger.billed()), abs=0.02)


def test_a_second_delete_that_finds_nothing_is_a_success(world):
    world.vast.add("0.30")
    world.vast.fail("delete", "lost")

    world.ends(world.add(), "completed", "completed")

    assert [rental.reason for rental in world.ledger.rentals()] == ["deleted"]


def test_another_accounts_empty_listing_is_an_alarm_and_never_gone(world):
    world.vast.add("0.30"), world.vast.add("0.30")
    job_id, rental = world.running()
    world.process.kill()
    other = world.stack.start(env={"VAST_API_KEY": world.vast.open_account().key})
    world.rounds(count=5)
    world.let_go()

    world.note("another key")
    assert world.client.show(job_id)["status"] == "running"
    assert world.ledger.rentals() == world.ledger.live() == [rental]

    other.kill()
    world.stack.start()
    world.ends(job_id, "completed", "completed")


def test_a_new_key_of_the_same_account_carries_on(world):
    world.vast.add("0.30")
    job_id, _ = world.running()
    world.process.kill()
    world.vast.accounts["rotated-key"] = world.vast.account
    world.stack.start(env={"VAST_API_KEY": "rotated-key"})
    world.let_go()

    world.ends(job_id, "completed", "completed")


def test_our_label_with_no_order_pauses_buying_until_it_is_reaped(world):
    world.vast.add("0.30")
    world.ends(world.add(), "completed")
    label = world.ledger.rentals()[0].label[:-12] + "0" * 12
    orphan = world.vast.rent(world.vast.account, world.vast.add("0.50"), label=label)
    world.note("ORPHAN")

    job_id = world.add()
    world.reason(job_id, "gpusched reap")
    assert [each["outcome"] for each in world.stack.json("reap")["orphans"]] == ["listed"]
    assert world.ledger.live() == [orphan]

    world.stack.cli("reap", "--yes")
    world.ends(job_id, "completed")
    assert not world.ledger.live()


def test_with_every_worker_down_the_machine_stops_the_job_and_ends_itself(make_world):
    world = make_world(dead_man_grace=1)
    world.vast.add("0.30")
    job_id, rental = world.running(max_runtime=3, unattended="end")

    world.process.kill()

    until(lambda: rental.state == "ended")
    assert rental.reason == "self"
    world.stack.start()
    job = world.ends(job_id, "failed")
    assert "max_runtime" in job["reason"]
    assert len(world.ledger.rentals()) == 1


def test_our_own_limit_ends_a_rental_whose_provider_ignores_its_timer(make_world):
    world = make_world("shadeform")
    shadeform = world.markets.market("shadeform")
    shadeform.add("0.30")
    shadeform.ignore_timers = True

    job_id = world.add(f"echo so far > partial; {world.held}", max_runtime=1, outputs=["partial"])

    assert world.ends(job_id, "failed", "timeout")["exit_code"] is None
    assert world.client.fetch(job_id, world.stack.work)["files"]


def test_a_cancel_during_a_checkpoint_transfer_leaves_the_last_whole_one(make_world):
    world = make_world(last_fetch=2, lease=2)
    world.vast.add("0.30", real_mbps=8)
    grow = "head -c 200000000 /dev/zero > big; mv big saved/; sleep 999"
    command = f"echo whole > saved/small; {world.held}; {grow}"
    job_id, rental = world.running(
        command, kind="on-demand", placement={"probe_transfer_mb": 0}, **SAVING
    )
    world.stack.event(job_id, "checkpoint")
    world.let_go()
    until(lambda: rental.bytes_out > 500_000)

    world.client.cancel(job_id)

    world.ends(job_id, "cancelled", "cancelled")
    files = world.client.fetch(job_id, world.stack.work, checkpoint=True)["files"]
    assert [Path(file).read_text() for file in files] == ["whole\n"]


def test_the_readme_example_is_preempted_and_ends_with_the_same_weights(make_stack, tmp_path):
    plain = [sys.executable, EXAMPLE / "train.py"]
    subprocess.run(plain, cwd=tmp_path, check=True, capture_output=True)
    # A shell set up for production, all of which the rehearsal must ignore.
    stack = make_stack(
        {"VAST_API_KEY": "real-key"},
        database_url="postgresql://127.0.0.1:9/none",
        broker_url="redis://127.0.0.1:9/0",
        local_gpus="0",
    )
    for name in ("train.py", "job.toml"):
        (stack.work / name).write_bytes((EXAMPLE / name).read_bytes())

    done = stack.cli("run", "job.toml", "--sandbox")

    assert "cheapest RTX 4090 is $0.41/h, limit $0.35" in done.stderr
    assert "resuming after epoch" in done.stdout
    assert "preempted" in done.stdout
    weights = (stack.work / "out/weights.json").read_text()
    assert weights == (tmp_path / "out/weights.json").read_text()
    assert not stack.running()
    assert not list(stack.home.iterdir())


def test_a_worker_that_is_offline_gives_up_no_machine(make_world):
    world = make_world(unreachable_timeout=0.5)
    world.vast.add("0.30")
    job_id, rental = world.running()

    offline = world.vast.fail("*", "lost", times=None, after=False)
    world.vast.cut_off(rental)
    world.rounds("get", count=6)
    world.vast.reconnect(rental)
    offline.clear()
    world.let_go()

    world.ends(job_id, "completed", "completed")


def test_a_machine_that_goes_silent_during_the_upload_is_given_up(make_world):
    world = make_world(unreachable_timeout=1, max_losses=1)
    world.vast.add("0.30", real_mbps=8)
    (world.stack.work / "data").write_bytes(os.urandom(30_000_000))
    job_id = world.add(inputs=["data"], placement={"probe_transfer_mb": 0})
    (rental,) = until(world.ledger.live)
    until(lambda: rental.bytes_in > 500_000)

    world.vast.cut_off(rental)

    assert "unreachable" in world.ends(job_id, "failed", "lost")["reason"]


def test_a_machine_that_is_never_seen_running_is_still_paid_for(make_world):
    world = make_world("gcp", max_losses=1)
    market = world.markets.market("gcp")
    market.add(spot="36")
    blind = [market.fail(operation, "500", times=None) for operation in ("get", "list")]
    job_id = world.add(max_price=40, kind="spot")
    (rental,) = until(lambda: [each for each in world.ledger.live() if each.state == "running"])
    until(lambda: rental.bill().rent > 0.03)

    market.preempt(rental)
    for fault in blind:
        fault.clear()

    (order,) = world.ends(job_id, "failed", "preempted")["orders"]
    assert order["rent_usd"] >= 0.8 * float(rental.bill().rent)
