"""With no bucket, a rental keeps its results on its stopped disk until a worker returns."""

import time

import pytest

from gpusched.periodic import emergency
from tests.support.waiting import until

RESULT = "echo result > out; echo finished"


def park(make_world, market="vast", price="0.30", command=RESULT, settings=None, **fields):
    """A job that has ended with every worker down, and its stopped rental."""
    world = make_world(market, dead_man_grace=1, **settings or {})
    world.markets.market(market).add(price)
    fields = {"outputs": ["out"], "max_price": 40, **fields}
    job_id, rental = world.running(f"{world.held}; {command}", **fields)
    world.process.kill()
    world.let_go()
    until(lambda: rental.state == "stopped")
    return world, job_id, rental


@pytest.mark.parametrize("market", ["vast", "gcp", "aws"])
def test_it_completes_on_the_one_rental_and_pays_no_rent_while_parked(make_world, market):
    world, job_id, rental = park(make_world, market, price="36.00")
    until(lambda: time.time() > rental.stopped_at + 4)

    world.stack.start()

    job = world.ends(job_id, "completed", "completed")
    assert (world.ledger.rentals(), world.starts()) == ([rental], [f"{job_id}:1"])
    world.client.fetch(job_id, world.stack.work)
    assert (world.stack.work / "out").read_text() == "result\n"
    assert world.stack.log(job_id) == "finished\n"
    (order,), bill = job["orders"], rental.bill()
    # A second's rent is a cent, and it was parked for over four.
    assert order["rent_usd"] == pytest.approx(float(bill.rent), abs=0.03)
    assert order["disk_usd"] == pytest.approx(float(bill.disk), rel=0.3)
    assert any("its disk has cost" in event["message"] for event in job["events"])


def test_a_taken_gpu_is_reported_and_waited_for(make_world, inbox):
    world, job_id, rental = park(make_world, settings={"notify_urls": inbox.url})
    rental.gpu_is_taken = True
    world.stack.start()

    reason = world.reason(job_id, "its GPU is taken")["reason"]
    assert "parked on vast" in reason and "$0.0040/h for its disk" in reason
    until(lambda: any("GPU is taken" in line for line in inbox.received))
    world.rounds("manage", count=2)
    world.vast.free_gpu(rental)

    world.ends(job_id, "completed", "completed")


def test_a_gpu_that_stays_taken_is_given_up_for_the_stored_checkpoint(make_world):
    world = make_world(dead_man_grace=1, park_timeout=1)
    world.vast.add("0.30")
    command = f"echo $GPUSCHED_ATTEMPT >> saved/n; {world.held}; cp saved/n out"
    saving = {"checkpoint": "saved", "checkpoint_every": 0.5, "kind": "on-demand"}
    job_id, rental = world.running(command, outputs=["out"], **saving)
    world.stack.event(job_id, "checkpoint")
    world.process.kill()
    world.let_go()
    until(lambda: rental.state == "stopped")
    rental.gpu_is_taken = True

    world.stack.start()

    job = world.ends(job_id, "completed", "preempted", "completed")
    assert "its GPU is taken" in job["orders"][0]["end_detail"]
    world.client.fetch(job_id, world.stack.work)
    assert (world.stack.work / "out").read_text() == "1\n2\n"


def test_cancelling_a_parked_job_ends_its_machine_without_starting_it(make_world):
    world, job_id, rental = park(make_world)

    world.client.cancel(job_id)
    world.stack.start()

    world.ends(job_id, "cancelled")
    assert rental.restarted_at is None


def test_rent_that_was_never_due_uses_up_no_budget_and_ends_no_parked_machine(make_world):
    # $0.10 would pay for ten seconds.
    world, job_id, rental = park(
        make_world, price="36.00", max_cost=0.10, settings={"stop_grace": 0.1}
    )
    until(lambda: time.time() > rental.created_at + 11)

    emergency.end_overdue(world.client._runtime)
    assert rental.state == "stopped"
    world.stack.start()

    world.ends(job_id, "completed", "completed")


def test_a_machine_parks_again_if_the_workers_leave_again(make_world):
    world, job_id, rental = park(make_world, command="head -c 3000000 /dev/urandom > out")
    rental.host.real_mbps = 1
    worker = world.stack.start()
    world.stack.event(job_id, "restarted")

    worker.kill()
    until(lambda: rental.state == "stopped")
    rental.host.real_mbps = None
    world.stack.start()

    world.ends(job_id, "completed", "completed")


def test_an_outbid_machine_gives_up_its_newest_save(make_world):
    world = make_world(dead_man_grace=1)
    world.vast.add("0.90", spot="0.20")
    command = f"{world.held}; cat saved/n.json; echo '{{}}' > saved/n.json"
    command += "; [ $GPUSCHED_ATTEMPT = 2 ] || sleep 999"
    job_id, rental = world.running(command, checkpoint="saved", kind="spot")
    world.process.kill()
    world.let_go()
    until(lambda: list(world.markets.home(rental).glob(".gpusched/job*/work/saved/n.json")))
    world.vast.preempt(rental)
    world.vast.free_gpu(rental)
    until(lambda: time.time() > rental.stopped_at + 1)

    world.stack.start()

    world.ends(job_id, "completed", "preempted", "completed")
    assert world.stack.log(job_id).endswith("{}\n")


def test_submission_says_what_sleep_costs_where_nothing_parks(make_world):
    world = make_world("vast", "runpod", start=False)

    def warnings(**fields):
        return world.client.add(command="true", **fields)["warnings"]

    (line,) = warnings(max_price=0.35)
    for words in ("asleep", "on runpod,", "$0.35/h", "a bucket", "a server"):
        assert words in line
    assert warnings(max_price=0.35, providers="vast") == warnings() == []


def test_the_computer_is_kept_awake_only_while_a_rental_is_open(make_world, tmp_path):
    awake, tools = tmp_path / "awake", tmp_path / "tools"
    tools.mkdir()
    for name in ("systemd-inhibit", "caffeinate"):
        (tools / name).write_text(f'#!/bin/sh\necho "$@" > {awake}; cat; rm {awake}\n')
        (tools / name).chmod(0o755)
    world = make_world(start=False, keep_awake=True)
    env = {"PATH": f"{tools}:{world.stack.env['PATH']}"}
    worker = world.stack.start(env)
    world.vast.add("0.30")
    world.rounds()
    assert not awake.exists()

    job_id, _ = world.running()
    until(awake.exists)
    worker.kill()
    until(lambda: not awake.exists())
    world.stack.start(env)
    until(awake.exists)
    world.let_go()

    world.ends(job_id, "completed")
    until(lambda: not awake.exists())
