"""Deadlines, alerts and notifications on a live market."""

import time
from datetime import datetime

import pytest

from gpusched.store import prices
from tests.flow.conftest import one_after_another
from tests.support.waiting import until

HOUR = 3600


def test_spot_then_on_demand_then_spot_and_done_in_time(world):
    spot = world.vast.add(spot="0.10")
    world.vast.add("0.50")
    # Too little slack to wait for spot to return, and enough to go back to it when it does.
    deadline = time.time() + 24 * HOUR * 1.05 + 1.25 * HOUR
    job_id = world.add(
        f"echo $GPUSCHED_ATTEMPT >> saved/attempts; {world.held}",
        checkpoint="saved",
        checkpoint_every=0.5,
        outputs=["saved"],
        deadline=deadline,
        placement={"compute_s": 24 * HOUR, "image_size_gb": 0},
    )
    world.stack.event(job_id, "checkpoint")

    world.vast.remove(spot)
    world.vast.preempt(world.ledger.rentals()[0])
    world.started(2)
    world.vast.add(spot="0.10")
    world.started(3)
    world.let_go()

    job = world.ends(job_id, "completed", "preempted", "moved", "completed")
    assert [order["kind"] for order in job["orders"]] == ["spot", "on-demand", "spot"]
    assert datetime.fromisoformat(job["finished_at"]).timestamp() < deadline
    assert one_after_another(world.ledger.rentals())
    world.client.fetch(job_id, world.stack.work)
    assert (world.stack.work / "saved/attempts").read_text() == "1\n2\n3\n"


def test_a_job_with_slack_waits_for_a_likely_drop_and_one_without_a_deadline_does_not(make_world):
    world = make_world(start=False)
    host = world.vast.add("0.50")
    world.vast.add("0.50")
    runtime, now = world.client._runtime, time.time()
    with runtime.db.write() as session:
        for hours_ago in range(72, 0, -1):
            price = host.price if hours_ago % 6 else host.price / 2
            lowest = {("RTX 4090", 1, "on-demand"): (price, 1)}
            prices.record(session, "vast", lowest, lambda *_: True, now - hours_ago * HOUR)
    patient = world.add(deadline="40h", placement={"compute_s": HOUR})
    late = world.add(gpu="H100", deadline="1h", placement={"compute_s": 2 * HOUR})
    world.stack.start()

    world.ends(world.add(), "completed")
    reason = world.reason(patient, "waiting for on-demand to drop")["reason"]
    assert "until 20" in reason
    assert "can no longer be met" in world.stack.event(late, "late")["reason"]

    outlook = world.client.offers(gpu="4090", max_price=0.3)["outlook"][0]
    assert outlook["share_met"] == pytest.approx(1 / 6, abs=0.02)
    assert "USD/h" in world.stack.cli("prices", "--gpu", "4090", "--history", "3d").stdout

    world.vast.set_price(host, "0.25")
    assert world.ends(patient, "completed")["orders"][0]["usd_per_hour"] < 0.26


def test_an_alert_fires_once_per_crossing_across_workers_and_restarts(make_world, inbox):
    world = make_world(production=True, notify_urls=inbox.url)
    world.stack.worker()
    host = world.vast.add("0.41")
    alert = world.stack.json("alert", "add", "rtx4090", "$0.35")

    world.vast.set_price(host, "0.30")
    until(lambda: inbox.received)
    world.process.kill()
    world.stack.start()
    world.vast.set_price(host, "0.29")
    world.rounds("search", 6)
    world.vast.set_price(host, "0.50")
    until(lambda: not world.client.alerts()["alerts"][0]["met"])
    world.vast.set_price(host, "0.35")
    until(lambda: len(inbox.received) == 2)

    fired = [e["message"] for e in world.client.events(history=True, timeout=0)]
    assert fired == inbox.received
    assert [message.split()[3] for message in fired] == ["$0.300/h", "$0.350/h"]
    world.stack.cli("alert", "remove", alert["id"])
    assert world.stack.json("alert", "list") == {"alerts": []}


def test_a_dead_notification_endpoint_delays_nothing(make_world, inbox):
    inbox.answering.clear()
    world = make_world(notify_urls=inbox.url, lease=100)
    world.vast.add("0.90", spot="0.20")
    job_id, rental = world.running(kind="spot", name="trial")
    until(lambda: inbox.received)

    world.vast.preempt(rental)
    world.started(2)
    world.let_go()
    world.ends(job_id, "completed")
    world.ends(world.add("false", name="trial"), "failed")
    assert len(inbox.received) == 1

    inbox.answering.set()
    until(lambda: len(inbox.received) == 6, what=lambda: inbox.received)
    kinds = [line.split()[2].rstrip(":") for line in inbox.received]
    assert kinds == ["started", "preempted", "started", "completed", "started", "failed"]
