"""The first release's database, with an order in every state, opens in this version."""

import json
import shutil
import signal
import socket
import sqlite3
import sys
from contextlib import closing
from decimal import Decimal
from unittest import mock

import pytest
from alembic import command
from sqlalchemy import MetaData, create_engine, select, text

from gpusched.billing import budgets
from gpusched.spec.job import DEFAULT_IMAGE
from gpusched.store import instances, schema
from gpusched.store.budgets import Scope
from gpusched.store.database import Database
from gpusched.store.models import Group, Job
from tests.store.test_stored_by_earlier_versions import FIXTURES, as_far_as
from tests.support.waiting import until

STORED = FIXTURES / "release-4fbbd7f"
MARKETS = ("vast", "clore")


def copy_to_postgres(file, url):
    """Into the release's own schema, so that the migration then runs on these rows."""
    source, target = create_engine(f"sqlite:///{file}"), create_engine(url)
    tables, config = MetaData(), schema.alembic_config()
    tables.reflect(source, only=lambda name, _: name != "alembic_version")
    with source.connect() as reading, target.begin() as writing:
        config.attributes["connection"] = writing
        command.upgrade(config, "0001")
        writing.execute(text("DELETE FROM installation"))
        for table in tables.sorted_tables:
            for row in reading.execute(table.select()).mappings():
                writing.execute(table.insert(), {k: v for k, v in row.items() if v is not None})
        serials = {"jobs": "seq", "events": "id", "observations": "id", "price_series": "id"}
        for name, key in serials.items():
            writing.execute(text(f"SELECT setval('{name}_{key}_seq', max({key})) FROM {name}"))
    source.dispose()
    target.dispose()


@pytest.fixture
def installed(make_stack, markets, production):
    """A stack that holds the released data, and what the release reported about that data."""
    for name in MARKETS:
        market = markets.market(name)
        market.account.key = f"sandbox-{name}"
        market.accounts = {market.account.key: market.account}
    settings = {"daily_budget_usd": 500, "local_gpus": "0,1 2,3 4", "retention": "100000d"}
    stack = make_stack(markets.env(*MARKETS), production, **settings)

    # The stored machines' address becomes a port that is ours, and that refuses connections.
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))

        def read(name):
            stored = (STORED / name).read_text().replace("/installation", str(stack.folder))
            for prefix in ("127.0.0.1:", '"port": '):
                stored = stored.replace(f"{prefix}65535", f"{prefix}{refusing.getsockname()[1]}")
            return stored.replace("laptop", socket.gethostname())

        shutil.copytree(STORED / "artifacts", stack.home / "artifacts")
        with closing(sqlite3.connect(file := stack.home / "gpusched.db")) as connection:
            connection.executescript(read("database.sql"))
        if production:
            copy_to_postgres(file, stack.env["GPUSCHED_DATABASE_URL"].replace(":", "+psycopg:", 1))
        yield stack, json.loads(read("released.json"))


def money_left(runtime, session, now):
    left = {"day": budgets.daily_left(runtime, session, now)}
    left |= budgets.group_left(session, session.scalars(select(Group)).all())
    jobs = session.scalars(select(Job))
    caps = {job.id: Decimal(job.spec["max_cost"]) for job in jobs if "max_cost" in job.spec}
    totals = budgets.committed(session, Scope.JOB, caps)
    left |= {key: caps[key] - usd for key, usd in totals.items()}
    return {key: float(usd) for key, usd in left.items()}


def test_jobs_costs_budgets_and_claims_are_as_the_release_left_them(installed, monkeypatch):
    stack, released = installed
    monkeypatch.setattr(Database, "now", lambda _: released["now"])
    client = stack.client

    for then in released["shown"]:
        now = client.show(then["id"])
        if then["status"] == "pending":  # its reason depends on the workers, and is not stored
            now["reason"] = then["reason"]
        assert as_far_as(then, now) == then
    assert {job_id: stack.log(job_id) for job_id in released["logs"]} == released["logs"]
    for by, then in released["costs"].items():
        assert as_far_as(then, client.costs(by)) == then
    then = released["costs_of_last_hour"]
    assert as_far_as(then, client.costs(since="1h")) == then
    runtime = client._runtime
    with runtime.db.read() as session:
        left = money_left(runtime, session, released["now"])
        # Each order's share of yesterday is now rounded to a micro-dollar.
        assert left == pytest.approx(released["left_usd"], abs=1e-5)
        assert instances.claims(session) == {tuple(claim[:2]) for claim in released["claims"]}


def test_a_migration_ends_this_hosts_old_workers_and_names_the_others(make_stack):
    stack = make_stack()
    waiting = (sys.executable, "-c", "import time; time.sleep(100)")
    worker, stranger = stack.spawn(*waiting, "workers"), stack.spawn(*waiting)
    here = socket.gethostname()
    with closing(sqlite3.connect(stack.home / "gpusched.db")) as connection, connection:
        connection.executescript((STORED / "database.sql").read_text())
        rows = [(here, worker.pid), (here, stranger.pid), ("elsewhere", 7)]
        connection.executemany("INSERT INTO workers VALUES (?, ?, 1e12)", rows)

    said = stack.cli("status").stderr

    assert (worker.wait(), stranger.poll()) == (-signal.SIGKILL, None)
    assert "worker 7 on elsewhere runs an earlier version" in said


def put_back(markets, machine, created_at):
    """The provider has the machine again, under its ids, but nothing answers on its SSH port."""
    market = markets.market(machine["market"])
    with mock.patch("gpusched.sandbox.market._numbers", map(int, (machine["host"], machine["id"]))):
        host = market.add("0.30")
        fields = {"label": machine["label"], "image": DEFAULT_IMAGE, "sshd": False}
        market.rent(market.account, host, created_at=created_at, **fields)
    market.remove(host)


def test_workers_end_every_order_and_machine_and_buy_none_again(installed, markets):
    stack, released = installed
    for machine in released["machines"]:
        put_back(markets, machine, released["now"] - 400)
    jobs = {job["name"]: job for job in released["shown"] if "spec" in job}

    def orders_now():
        return [order for job in jobs.values() for order in stack.client.show(job["id"])["orders"]]

    stack.start(env={"GPUSCHED_UNREACHABLE_TIMEOUT": "3", "GPUSCHED_OUTPUT_GRACE": "0.1"})
    until(lambda: not markets.ledger.live(), 120, stack.logs)
    assert stack.ended(jobs["waiting"]["id"])["status"] == "completed"
    until(lambda: all(order["closed_at"] for order in orders_now()), 120, stack.logs)

    assert len(markets.ledger.rentals()) == len(released["machines"])
    ended = {name: stack.client.show(job["id"]) for name, job in jobs.items()}
    for status, names in {
        "completed": ("before the teardown", "stuck teardown", "running slot"),
        "cancelled": ("asked to stop", "stopping", "forced", "unconfirmed and forced", "reopened"),
        "failed": ("kept", "fetch pending"),  # no success without the outputs
        "pending": ("before the create", "killed in the create", "booting", "probing", "staging"),
    }.items():
        assert {name: ended[name]["status"] for name in names} == dict.fromkeys(names, status)
    assert ended["running n=1"]["has_checkpoint"]
    assert "Traceback" not in stack.logs()
