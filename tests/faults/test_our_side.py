"""Trouble on our side never keeps a machine billing, or rents another. $36/h is a cent a second."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from sqlalchemy import text

from gpusched.store.database import RESERVE_BYTES
from tests.flow.conftest import World
from tests.support.needs import lacking
from tests.support.waiting import until

# A worker whose wall clock is off by the seconds in a file.
SHIFTED_WORKER = """
import datetime, pathlib, runpy, sys, time
file, true_time = pathlib.Path(sys.argv.pop()), time.time
time.time = lambda: true_time() + float(file.read_text())
time.time_ns = lambda: int(time.time() * 1e9)
import celery
celery.Celery.now = lambda app: datetime.datetime.fromtimestamp(time.time(), app.timezone)
runpy.run_module("workers", run_name="__main__")
"""


@pytest.fixture
def on_small_disk(markets, make_stack):
    mounted = []

    def make(megabytes):
        stack = make_stack(markets.env("vast"), rate_limit_scale=0.01)
        mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "none", stack.home]
        if subprocess.run(mount).returncode:
            lacking("mounting a small tmpfs needs root")
        mounted.append(stack.home)
        world = World(markets, stack)
        world.process = stack.start()
        world.vast.add("36.00"), world.vast.add("36.00")
        return world

    yield make
    for home in mounted:
        subprocess.run(["umount", "--lazy", home], check=True)


@contextmanager
def kept_full(world):
    """Whatever is freed meanwhile is taken at once."""
    filler = world.stack.home / "filler"
    refill = f"while :; do cat /dev/zero >>{filler} 2>/dev/null; sleep 0.02; done"
    with subprocess.Popen(["sh", "-c", refill]) as process:
        try:
            until(lambda: not shutil.disk_usage(world.stack.home).free)
            yield
        finally:
            process.kill()
    filler.unlink()


def leave_no_worker(world):
    world.process.kill(), world.process.wait()
    world.client.status()
    world.client._runtime.db.engine.dispose()  # the last connection takes the log's files along


def assert_booked_as_billed(world, job, within_s):
    assert job["cost_usd"] == pytest.approx(float(world.ledger.billed()), abs=within_s / 100)


def test_on_a_full_disk_a_job_ends_as_usual_and_the_next_waits_for_room(on_small_disk):
    world = on_small_disk(48)
    first, _ = world.running(max_price=40)
    until(lambda: (world.stack.home / "gpusched.db").stat().st_size > RESERVE_BYTES)

    with kept_full(world):
        second = world.add(max_price=40)
        world.reason(second, "is full")
        world.let_go()
        world.ends(first, "completed", "completed")
        world.note("DISK FULL")
        until(lambda: "is full" in world.stack.logs())
        assert len(world.ledger.rentals()) == 1

    world.ends(second, "completed", "completed")


def test_a_budget_holds_when_the_database_cannot_be_written(on_small_disk):
    world = on_small_disk(8)  # too small for a reserve
    job_id, rental = world.running(max_price=40, max_cost=0.15)
    # A reader that stays keeps the write-ahead log from starting over, so it must grow.
    with world.client._runtime.db.read() as session, kept_full(world):
        session.execute(text("SELECT * FROM jobs"))
        until(lambda: rental.ended_at, what=world.stack.logs)
        assert "cannot be written" in world.stack.logs()

    job = world.ends(job_id, "failed", "budget")
    assert rental.reason == "deleted"
    assert len(world.ledger.rentals()) == 1
    assert_booked_as_billed(world, job, within_s=3)


def test_cancel_and_reap_end_machines_on_a_full_disk_with_no_worker(on_small_disk):
    world = on_small_disk(8)
    job_id, rental = world.running(max_price=40)
    label = f"{world.client._runtime.label_prefix}0123456789ab"
    leave_no_worker(world)
    orphan = world.vast.rent(world.vast.account, world.vast.add("0.01"), label=label, image="any")

    with kept_full(world):
        world.stack.cli("reap", "--yes")
        assert (orphan.state, rental.state) == ("ended", "running")
        assert "recorded once there is room" in world.stack.cli("cancel", job_id).stderr
        assert rental.state == "ended"

    world.stack.start()
    job = world.ends(job_id, "cancelled", "cancelled")
    assert len(world.ledger.rentals()) == 2
    assert_booked_as_billed(world, job, within_s=2)


def test_a_worker_that_cannot_start_on_a_full_disk_still_keeps_a_budget(on_small_disk):
    world = on_small_disk(8)
    _, rental = world.running(max_price=40, max_cost=0.12)
    leave_no_worker(world)

    with kept_full(world):
        until(lambda: world.stack.start().wait() and rental.ended_at, what=world.stack.logs)

    assert rental.reason == "deleted"


def test_a_budget_holds_with_no_beat_and_no_broker(markets, make_stack, redis):
    world = World(markets, make_stack(markets.env("vast"), production=True, lease=2))
    world.vast.add("36.00")
    world.stack.worker()
    _, rental = world.running(max_price=40, max_cost=0.12)

    redis.stop()

    until(lambda: rental.ended_at, what=world.stack.logs)
    assert rental.reason == "deleted"


class Clock:
    """That of the embedded worker, or that of the PostgreSQL server."""

    def __init__(self, stack, production):
        self._stack, self._production = stack, production
        self._file = stack.folder / "clock"
        self._file.write_text("0")
        if production:
            self.set(0)
            self._run("SET search_path = public, pg_catalog")

    def _run(self, setting):
        with self._stack.client._runtime.db.write() as session:
            name = session.scalar(text("SELECT current_database()"))
            session.execute(text(f'ALTER DATABASE "{name}" {setting}'))
        self._stack.client._runtime.db.engine.dispose()

    def set(self, off_s):
        if not self._production:
            self._file.with_suffix(".new").write_text(str(off_s))
            self._file.with_suffix(".new").replace(self._file)
            return
        with self._stack.client._runtime.db.write() as session:
            session.execute(
                text(
                    "CREATE OR REPLACE FUNCTION public.clock_timestamp() RETURNS timestamptz "
                    f"RETURN pg_catalog.clock_timestamp() + interval '{off_s} s'"
                )
            )


def test_work_goes_on_when_the_clock_is_set_back(markets, make_stack, production):
    stack = make_stack(markets.env("runpod"), production, rate_limit_scale=0.01)
    world, clock = World(markets, stack), Clock(stack, production)
    markets.market("runpod").add("36.00", stock=2)
    first = world.add(world.held, max_price=40)
    second = world.add(max_price=40, after=[first])
    stack.spawn(sys.executable, "-P", "-c", SHIFTED_WORKER, "embedded", stack.folder / "clock")
    world.started()

    clock.set(-3600)
    until(lambda: "the clock was set back by 360" in stack.logs(), what=stack.logs)
    world.rounds("list", market="runpod"), world.rounds("search", market="runpod")
    world.let_go()

    # The second goes first: until its machine is gone, this process would meter by its own clock.
    jobs = [world.ends(job_id, "completed", "completed") for job_id in (second, first)]
    assert stack.logs().count("the clock was set back") == 1
    assert_booked_as_billed(world, {"cost_usd": sum(job["cost_usd"] for job in jobs)}, within_s=3)


def test_the_traffic_of_failed_transfers_is_booked(markets, make_stack):
    world = World(markets, make_stack(markets.env("vast")))
    world.vast.add("0.01", download_price=5, upload_price=5)
    tools, tries = world.stack.folder / "tools", world.stack.folder / "tries"
    tools.mkdir(), tries.touch()
    # An ssh whose first five large downloads fail just before their end, and so start over.
    (tools / "ssh").write_text(
        f'#!/bin/sh\n[ $(wc -l <{tries}) -lt 5 ] || exec {shutil.which("ssh")} "$@"\n'
        f'out=$(mktemp -p {tools}); {shutil.which("ssh")} "$@" >$out; code=$?\n'
        "head -c 1000 $out; [ $(wc -c <$out) -lt 1000000 ] && tail -c +1001 $out && exit $code\n"
        f"echo >>{tries}; tail -c +1001 $out | head -c -2000; exit 1\n"
    )
    (tools / "ssh").chmod(0o755)
    world.stack.start(env={"PATH": f"{tools}:{world.stack.env['PATH']}"})

    command, no_probe = "head -c 4000000 /dev/urandom >result", {"probe_transfer_mb": 0}
    job_id = world.add(command, outputs=["result"], placement=no_probe)

    (order,) = world.ends(job_id, "completed", "completed")["orders"]
    bill = world.ledger.rentals()[0].bill()
    assert tries.read_text() == "\n" * 5
    assert order["traffic_usd"] == pytest.approx(float(bill.download + bill.upload), rel=0.05)
