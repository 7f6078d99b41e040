"""How long the dashboard's pages take with 100,000 jobs stored.

Run `python -m benchmarks.dashboard`. The rows are written directly, and no worker runs.
"""

import tempfile
import time
from decimal import Decimal
from pathlib import Path

from sqlalchemy import insert, text

from gpusched.store.models import (
    Allocation,
    Attempt,
    Charge,
    Group,
    Instance,
    Job,
    PricePoint,
    PriceSeries,
)
from gpusched.web.app import make_app
from tests.support.orders import new_order
from tests.support.servers import Postgres
from tests.support.stack import Stack

WAITING, RUNNING, ENDED = 50_000, 5_000, 45_000
DAY_S = 86400
RATE = Decimal("0.3")
PATHS = (
    *("/", "/?status=completed&page=900", "/jobs/job-0", "/jobs/group-99", "/groups"),
    *("/prices?span=7d", "/spend", "/providers", "/metrics"),
)


def _order(job_id, group_id, at, ended):
    attempt = {"group_id": group_id, "live": not ended, "committed_usd": RATE}
    return new_order(
        job_id,
        job_id,
        state="terminated" if ended else "ready",
        rent_usd_per_hour=RATE,
        attempt=attempt | {"placement": {"score_usd": 0.3}},
        allocation={"state": "done" if ended else "running", "next_run_at": None if ended else at},
        **dict.fromkeys(("created_at", "held_from", "rent_from"), at),
        **dict.fromkeys(("held_until", "closed_at"), at + 600 if ended else None),
    )


def fill(runtime):
    now, jobs, orders = runtime.now(), [], []
    for n, status in enumerate(
        ["completed"] * ENDED + ["running"] * RUNNING + ["pending"] * WAITING
    ):
        ids, ended = {"id": f"job-{n}", "group_id": f"group-{n // 1000}"}, status == "completed"
        at = now - 600 - (14 * DAY_S * (1 - n / ENDED) if ended else 0)
        spec = {"command": f"python train.py --seed {n}", "gpu": ["RTX 4090"], "max_price": "0.3"}
        job = {"name": f"run {n}", "spec": spec, "origin": {}, "shape": ids["group_id"]}
        jobs.append(ids | job | {"status": status, "created_at": at})
        if status != "pending":
            orders.append(_order(ids["id"], ids["group_id"], at, ended))
    charges = [
        {"instance_id": each["id"], "attempt_id": each["id"], "kind": "rent", "usd": RATE}
        | {"billed_from": each["held_from"], "billed_until": each["held_until"]}
        for each, *_ in orders[:ENDED]
    ]
    groups = [{"id": f"group-{n}", "name": "sweep", "created_at": now} for n in range(100)]
    series = [
        {"id": n, "provider": ("vast", "clore")[n % 2], "gpu": "RTX 4090", "gpu_count": n // 2 + 1}
        | {"kind": "spot", "stock": 1, "seen_at": now}
        for n in range(12)
    ]
    points = [
        {"series_id": n, "at": int(now) - 600 * k, "usd_per_hour": Decimal(30 + k % 9) / 100}
        for n in range(12)
        for k in range(1000)
    ]
    tables = {Group: groups, Job: jobs, PriceSeries: series, PricePoint: points}
    for part, model in enumerate((Instance, Attempt, Allocation)):
        tables[model] = [order[part] for order in orders]
    tables[Charge] = charges
    for model, rows in tables.items():
        for start in range(0, len(rows), 2000):
            with runtime.db.write() as session:
                session.connection().execute(insert(model), rows[start : start + 2000])
    if not runtime.db.embedded:
        with runtime.db.write() as session:
            session.execute(text("ANALYZE"))  # as autovacuum would have


def seconds(web, path):
    began, used = time.perf_counter(), time.process_time()
    assert web.get(path).status_code == 200
    return time.perf_counter() - began, time.process_time() - used


def main():
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        for name, url in (("SQLite", None), ("PostgreSQL", postgres.new_database())):
            with Stack(
                Path(folder, name), database_url=url, lease=30, daily_budget_usd=50
            ) as stack:
                fill(stack.client._runtime)
                web = make_app(stack.client._runtime, "127.0.0.1").test_client()
                for path in PATHS:
                    wall_s, cpu_s = min(seconds(web, path) for _ in range(3))
                    print(f"{name:11}{path:30}{wall_s:6.2f} s, best of 3 ({cpu_s:.2f} s of CPU)")


if __name__ == "__main__":
    main()
