"""Caps on spending, and the books. $36/h is a cent a second."""

import csv
import io
from decimal import Decimal

import pytest

from gpusched.billing import budgets
from gpusched.store import orders
from gpusched.store.models import Charge
from tests.support.waiting import until

ON_TERM = "trap 'echo last > saved/state; exit 0' TERM"


def test_max_cost_saves_the_checkpoint_then_ends(world):
    world.vast.add("36.00")
    command = f"{ON_TERM}; echo first > saved/state; {world.held}"
    job_id = world.add(command, max_price=40, max_cost=0.12, checkpoint="saved", kind="on-demand")

    job = world.ends(job_id, "failed", "budget")

    assert "max_cost" in job["reason"]
    assert float(world.ledger.billed()) > 0.12 / 2
    world.client.fetch(job_id, world.stack.work, checkpoint=True)
    assert (world.stack.work / "state").read_text() == "last\n"

    world.let_go()
    world.client.retry(job_id, max_cost=50)
    world.ends(job_id, "completed")


def test_fifty_jobs_matched_at_once_cannot_all_pass_the_daily_budget(make_world):
    world = make_world(start=False, production=True, max_concurrent_jobs=50, daily_budget_usd=1.02)
    for _ in range(50):
        world.vast.add("0.50")
    ids = [world.add(world.held) for _ in range(50)]
    world.stack.start(), world.stack.worker()

    world.started(2)
    world.reason(ids[2], "today's budget")
    world.rounds("search")
    assert len(world.ledger.rentals()) == 2

    world.client.cancel(ids[0])
    world.started(3)
    assert len(world.ledger.live()) == 2


def test_a_shared_budget_is_renewed_until_spent_and_then_fails_the_rest(make_world):
    world = make_world(reserve_ahead=8, stop_grace=0.5)
    world.vast.add("36.00")
    group = world.add(world.held + " # {n}", sweep={"n": [1, 2]}, max_price=40, group_max_cost=0.16)

    first, second = world.stack.ended(group)["jobs"]

    order = world.ends(first["id"], "failed")["orders"][0]
    assert order["end_reason"] == "budget"
    assert order["held_s"] > 8  # past its first reservation
    assert "group's budget" in second["reason"]
    assert float(world.ledger.billed()) < 0.16 + 0.05


def test_a_kept_machine_ends_with_its_budget(world):
    world.vast.add("36.00")

    job_id = world.add("exit 1", max_price=40, max_cost=0.2, keep_on_failure="1h")

    assert "kept" in [event["kind"] for event in world.ends(job_id, "failed", "failed")["events"]]


def test_costs_have_their_parts_and_the_providers_bill(world):
    world.vast.add("36.00", disk_price="0.18", download_price=5, upload_price=5)
    world.vast.billing_delay_s = 1
    job_id = world.add("true", name="=1+1", max_price=50)
    world.ends(job_id, "completed")
    bill = world.ledger.rentals()[0].bill()

    until(lambda: world.client.costs()["rows"][0]["billed_usd"])
    (row,) = world.stack.json("costs")["rows"]

    assert row["billed_usd"] == pytest.approx(float(bill.total), abs=0.001)
    assert row["rent_usd"] == pytest.approx(float(bill.rent), abs=0.02)
    assert row["disk_usd"] == pytest.approx(float(bill.disk), abs=0.002)
    assert row["traffic_usd"] == pytest.approx(float(bill.download + bill.upload), rel=0.1)
    for by in ("group", "provider", "day"):
        assert world.client.costs(by)["total_usd"] == row["cost_usd"]
    (line,) = csv.DictReader(io.StringIO(world.stack.cli("costs", "--csv").stdout))
    assert line["name"] == "'=1+1"
    assert float(line["cost_usd"]) == row["cost_usd"]


def test_a_renewal_moves_the_providers_timer_too(make_world):
    world = make_world("shadeform", daily_budget_usd=5, reserve_ahead=20, dead_man_grace=4)
    world.markets.market("shadeform").add("0.30")
    job_id, rental = world.running()
    first_end = rental.ends_at

    until(lambda: rental.ends_at > first_end + 5)

    assert first_end < rental.created_at + 30
    world.let_go()
    world.ends(job_id, "completed", "completed")


def test_an_order_across_midnight_counts_in_each_utc_day(make_world):
    world = make_world(daily_budget_usd=10)
    world.vast.add("0.30")
    (order,) = world.ends(world.add(), "completed")["orders"]
    runtime = world.client._runtime
    midnight = (runtime.now() // 86400 - 3) * 86400
    with runtime.db.write() as session:
        ((instance, attempt, _),) = orders.lock(session, [order["id"]])
        instance.held_from = attempt.created_at = midnight - 3 * 3600
        instance.held_until = instance.closed_at = midnight + 3600
        attempt.charges = [Charge(instance_id=instance.id, kind="rent", usd=Decimal(8))]
        attempt.committed_usd = Decimal(8)

        assert budgets.daily_left(runtime, session, midnight + 7200) == 8
        assert budgets.daily_left(runtime, session, midnight + 86400) == 10
    assert [row["cost_usd"] for row in world.client.costs("day")["rows"]] == [6, 2]


def test_a_late_machine_of_an_old_order_takes_only_its_own_cost_from_the_budget(world):
    world.vast.add("0.20"), world.vast.add("0.30")
    in_flight = world.vast.fail("create", "hold")
    job_id, _ = world.running(max_cost=5)
    stuck = world.vast.fail("delete", "500", times=None)

    in_flight.clear()
    world.stack.event(job_id, "reaped")
    world.rounds(count=4)
    stuck.clear()
    world.let_go()

    assert world.stack.ended(job_id)["status"] == "completed"
    until(lambda: not world.ledger.live())
