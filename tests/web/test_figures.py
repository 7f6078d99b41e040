"""Pages and metrics on stored history, on both databases."""

import os
import re
import time
import tracemalloc
from decimal import Decimal

import pytest
from sqlalchemy import event

from gpusched.runtime import Runtime
from gpusched.services import spend
from gpusched.services.submit import submit_message
from gpusched.settings import load_settings
from gpusched.store import markets
from gpusched.store.models import Job, Orphan
from gpusched.web.app import make_app
from gpusched.web.charts import Frame
from tests.web.records import samples, store_order

HOUR, DAY = 3600, 86400


def test_spend_is_split_at_midnight_as_costs_does(make_stack, production, dashboard):
    stack = make_stack(production=production, daily_budget_usd=30)
    midnight = time.time() // DAY * DAY - 3 * DAY
    store_order(stack, midnight + HOUR, midnight + 3 * HOUR, "2")
    store_order(stack, midnight - HOUR, midnight + DAY + 2 * HOUR, "1", "clore")
    store_order(stack, midnight - 40 * DAY, midnight - 39 * DAY, "9")
    store_order(stack, midnight + 3 * DAY - HOUR, None, "0.5")

    with stack.client._runtime.db.read() as session:
        days = spend.by_day(session, time.time(), 14)

    assert days[midnight] == {"vast": 4, "clore": pytest.approx(Decimal(24))}
    totals = [float(sum(sums.values())) for sums in days.values() if sums]
    assert totals[:4] == pytest.approx([1, 28, 2, 0.5], abs=0.001)
    reported = sorted((row["id"], row["cost_usd"]) for row in stack.client.costs("day")["rows"])
    assert totals == pytest.approx([usd for _, usd in reported[1:]], abs=0.01)
    page = dashboard(stack).get("/spend").text
    assert "<b>$28.00</b>" in page and "$30.00 budget" in page


def test_metrics_show_lag_alarms_and_queues(make_stack, production, dashboard):
    stack, now = make_stack(production=production), time.time()
    runtime, web = stack.client._runtime, dashboard(stack)
    store_order(stack, now, rate="0.25", state="booting", next_run_at=now - 1000)
    store_order(stack, now, rate="0.5", state="terminating", alarmed_at=now, last_error="no answer")
    store_order(stack, now, provider="clore", next_run_at=now - 1000, lease_until=now + 1000)
    with runtime.db.write() as session:
        session.add(Orphan(provider="vast", machine_id="7", label="gs-x"))
        markets.state(session, "vast").scanned_at = now - 5000
        markets.state(session, "runpod").scan_note = "the key is wrong"
    before = samples(web.get("/metrics").text)
    runtime.send("reconcile", "gpusched.transfer"), runtime.send("reconcile", "gpusched.transfer")

    found = samples(web.get("/metrics").text)

    assert found["step_lag_seconds await_ready"] >= 999
    assert found["step_lag_seconds monitor_order"] == found["step_lag_seconds settle_cost"] == 0
    assert (found["usd_per_hour vast"], found["usd_per_hour clore"]) == (0.75, 1)
    assert (found["stuck_teardowns"], found["orphans"], found["workers"]) == (1, 1, 0)
    assert found["scan_age_seconds vast"] >= 4999
    assert found["scan_age_seconds runpod"] == float("inf")
    lengths = [each["queue_length gpusched.transfer"] for each in (before, found)]
    assert (lengths, found["broker_up"]) == ([0, 2], 1)
    page = web.get("/providers").text
    assert "STUCK" in page and "gs-x" in page and "badge paused" in page


def test_a_dead_broker_is_a_metric(make_stack, redis, dashboard):
    web = dashboard(make_stack(broker_url=redis.url))
    assert samples(web.get("/metrics").text)["broker_up"] == 1
    redis.stop()
    assert samples(web.get("/metrics").text)["broker_up"] == 0


def test_a_database_without_the_schema_is_unhealthy(postgres):
    runtime = Runtime(load_settings(database_url=postgres.new_database()))
    web = make_app(runtime, "127.0.0.1").test_client()
    assert [web.get(path).status_code for path in ("/healthz", "/metrics", "/")] == [503] * 3
    assert "gpusched migrate" in web.get("/").text
    runtime.db.engine.dispose()


def test_pages_load_only_the_jobs_that_they_show(make_stack, production, dashboard):
    stack = make_stack(production=production)
    group = stack.add("echo {n}", name="run", max_price=1, sweep={"n": list(range(1020))})
    web, loaded = dashboard(stack), []

    def note(job, _context):
        loaded.append(job.id)

    def runs(path):
        loaded.clear()
        page = web.get(path)
        assert page.status_code == 200 and len(loaded) <= 51
        return [int(n) for n in re.findall(r">run n=(\d+)<", page.text.partition('id="jobs"')[2])]

    event.listen(Job, "load", note)
    try:
        assert runs("/") == list(range(1019, 969, -1)) and loaded
        assert runs("/?status=pending&page=2") == list(range(969, 919, -1))
        assert runs(f"/jobs/{group}?page=21") == list(range(19, -1, -1))
        for path in ("/?status=failed", "/groups", "/prices", "/spend", "/metrics"):
            assert runs(path) == []
    finally:
        event.remove(Job, "load", note)


def test_a_gigabyte_of_log_shows_its_end_in_little_memory(make_stack, dashboard):
    stack = make_stack()
    job_id, web, size = stack.add(), dashboard(stack), 10**9
    folder = stack.home / "artifacts/jobs" / job_id / "log"
    folder.mkdir(parents=True)
    with open(folder / f"1-0-{size}", "wb") as log:
        log.write(b"the first line\n")
        log.truncate(size - 15)
        log.seek(0, os.SEEK_END)
        log.write(b"\nthe last line\n")
    web.get(f"/jobs/{job_id}")

    tracemalloc.start()
    page = web.get(f"/jobs/{job_id}").text
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert "the last line" in page and "only its end" in page and "the first line" not in page
    assert peak < 50_000_000


def test_a_job_that_was_refused_has_a_page(make_stack, dashboard):
    stack = make_stack()
    submit_message(stack.client._runtime, "sent-1", {"command": "true", "max_price": "cheap"})
    page = dashboard(stack).get("/jobs/sent-1").text
    assert "badge failed" in page and "max_price" in page


def test_a_line_breaks_while_sold_out_and_keeps_a_dip_narrower_than_a_pixel():
    frame = Frame(start=0, end=6000, low=0, high=2, tick=1)
    one, half = Decimal(1), Decimal("0.5")
    steps = [(0, one), (200, None), (400, one), (600, half), (601, one)]
    assert frame.path(steps, until=900) == "M0 103.0H20M40 103.0H60V149.5H60V103.0H90.0"


def test_a_removed_group_is_not_listed(make_stack, dashboard):
    stack = make_stack()
    kept, removed = (stack.add("true {n}", sweep={"n": [1, 2]}) for _ in range(2))
    stack.client.remove(removed)

    page = dashboard(stack).get("/groups").text

    assert kept in page and removed not in page
