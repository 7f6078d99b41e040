import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gpusched.lifecycle import job_secrets
from gpusched.store.schema import HEAD
from tests.fixtures.make import ENCRYPTION_KEY

FIXTURES = Path(__file__).parents[1] / "fixtures"


def as_far_as(then, now):
    """Later versions may add keys."""
    if isinstance(then, dict):
        return {key: as_far_as(value, now[key]) for key, value in then.items()}
    if isinstance(then, list):
        return [as_far_as(*pair) for pair in zip(then, now, strict=True)]
    return now


def test_this_schema_has_its_fixture():
    assert (FIXTURES / f"schema-{HEAD}").is_dir(), "run python -m tests.fixtures.make"


@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("schema-*")), ids=lambda path: path.name)
def test_it_opens_whole_and_its_jobs_go_on(stored, make_stack, markets):
    stack = make_stack(markets.env("vast"), encryption_key=ENCRYPTION_KEY)
    shutil.copytree(stored / "artifacts", stack.home / "artifacts")
    with closing(sqlite3.connect(stack.home / "gpusched.db")) as connection:
        connection.executescript((stored / "database.sql").read_text())
    client = stack.client
    jobs = {job["name"]: job for job in json.loads((stored / "jobs.json").read_text())}

    for job in jobs.values():
        now = client.show(job["id"]) | {"log": stack.log(job["id"])}
        if job["status"] == "pending":
            now["reason"] = job["reason"]
        assert as_far_as(job, now) == job
    assert client.costs()["total_usd"] == pytest.approx(sum(j["cost_usd"] for j in jobs.values()))
    assert [alert["max_price"] for alert in client.alerts()["alerts"]] == [0.25]
    assert all(series["points"] for series in client.prices(history="100000d")["history"])
    if stored.name >= "schema-0007":
        (ada,) = stack.json("users", "list")["users"]
        assert (ada["daily_budget_usd"], ada["pools"]) == (5, ["local"])
        assert job_secrets.read(client._runtime, "default", ["STORED"]) == {
            "STORED": "a stored value"
        }
    if stored.name >= "schema-0008":
        assert "".join(client.logs(jobs["nodes"]["id"], node=1)) == "1\n"
        client.fetch(jobs["nodes"]["id"], stack.work / "nodes")
        assert (stack.work / "nodes/node-1/out").read_text() == "1\n"
    assert {job["owner"] for job in client.status()["jobs"]} == {"default"}

    markets.market("vast").add("0.30"), markets.market("vast").add("0.30")
    client.retry(jobs["failed"]["id"])
    stack.start()
    for name in ("resumed", "failed", "waiting"):
        assert stack.ended(jobs[name]["id"])["status"] == "completed"
    assert stack.log(jobs["waiting"]["id"]) == "input\n"
    for name in ("resumed", "failed"):
        client.fetch(jobs[name]["id"], stack.work / name)
        assert (stack.work / name / "out").read_text() == "input\n1\n2\n"
