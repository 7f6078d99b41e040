"""Budgets, caps and turns of several users, with a real worker on the sandbox."""

import pytest

from gpusched.billing import budgets
from gpusched.store import orders, users
from gpusched.store.models import Charge, Job, User
from tests.support.orders import new_order
from tests.support.waiting import until


@pytest.fixture
def start(make_server, markets):
    def make(price="0.30", **settings):
        for _ in range(4):
            markets.market("vast").add(price)
        server = make_server(markets.env("vast"), **settings)
        server.stack.start()
        return server

    return make


def test_a_sweep_of_ten_thousand_does_not_starve_one_job_or_lend_it_a_machine(start, production):
    server = start(max_concurrent_jobs=1, production=production)
    ada, bob = server.user("ada"), server.user("bob")
    sweep = ada.client.add(
        command="true {n}", sweep="n.range=0,10000", max_price=1, priority="urgent"
    )
    until(lambda: ada.client.status(limit=0)["own_counts"]["completed"], what=ada.logs)

    single = bob.ended(bob.add(max_price=1))

    assert single["status"] == "completed"
    ended = ada.client.status(sweep["id"], statuses=["completed"])["jobs"]
    assert (
        len(
            [
                job
                for job in ended
                if single["created_at"] < job["finished_at"] < single["finished_at"]
            ]
        )
        <= 2
    )
    theirs = {
        order["machine_id"] for job in ended for order in ada.client.show(job["id"])["orders"]
    }
    assert single["orders"][0]["machine_id"] not in theirs
    rows = server.stack.client.costs("user")["rows"]
    assert [row["id"] for row in rows] == ["ada", "bob"]
    assert [row["id"] for row in bob.client.costs("user")["rows"]] == ["bob"]


def test_a_users_cap_holds_back_only_their_own_jobs(start, markets):
    server = start()
    ada, bob = server.user("ada", max_machines=1), server.user("bob")
    first, second = (ada.add("sleep 600", max_price=1) for _ in range(2))

    ada.until(second, lambda job: "ada has 1 of 1 machines" in job["reason"])
    assert bob.ended(bob.add(max_price=1))["status"] == "completed"
    assert [ada.client.show(each)["status"] for each in (first, second)] == ["running", "pending"]
    server.change("ada", max_machines=2)
    ada.event(second, "started")


@pytest.mark.parametrize("period", ["daily", "monthly"])
def test_a_users_budget_stops_their_jobs_in_time_and_nobody_elses(start, markets, period):
    server = start("36", reserve_ahead=12)  # a cent a second
    ada, bob = server.user("ada", **{f"{period}_budget_usd": "0.2"}), server.user("bob")
    job_id = ada.add("sleep 600", max_price=40, placement={"probe_transfer_mb": 0})

    job = ada.until(job_id, lambda job: f"owner's {period} budget is spent" in job["reason"], 90)

    assert job["orders"][0]["end_reason"] == "budget" and 0.1 < job["cost_usd"] < 0.3
    assert bob.ended(bob.add(max_price=40))["status"] == "completed"
    assert ada.client.show(job_id)["status"] == "pending"


def test_a_budget_counts_only_the_part_of_an_order_in_its_own_period(make_stack):
    runtime, day = make_stack().client._runtime, budgets.DAY_S
    march = 1772323200  # 2026-03-01
    # Each costs $24 a day: one in February, one across the month's start, and one across midnight.
    spans = [
        (march - 3 * day, march - 2 * day),
        (march - day, march + day),
        (march + 1.5 * day, march + 2.25 * day),
    ]
    with runtime.db.write() as session:
        session.add(User(name="ada", daily_budget_usd=10, monthly_budget_usd=100, created_at=0))
        for n, (began, until_) in enumerate(spans):
            usd = round((until_ - began) / 3600)
            session.add(Job(id=str(n), name="a", spec={}, origin={}, shape="", created_at=0))
            session.flush()
            rows = new_order(
                str(n),
                str(n),
                state="terminated",
                rent_usd_per_hour=1,
                attempt={"owner": "ada", "live": False, "committed_usd": usd},
                allocation={"state": "done"},
                **dict.fromkeys(("created_at", "held_from", "rent_from"), began),
                **dict.fromkeys(("held_until", "closed_at"), until_),
            )
            orders.add(session, [rows])
            session.add(Charge(instance_id=str(n), attempt_id=str(n), kind="rent", usd=usd))

    with runtime.db.read() as session:
        left = budgets.user_left(session, users.find(session, "ada"), march + 2.5 * day)

    assert left == {"owner's daily budget": 10 - 6, "owner's monthly budget": 100 - 24 - 18}
