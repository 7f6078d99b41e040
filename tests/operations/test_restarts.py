"""Workers that are stopped, replaced, out of date, or lose their broker."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psycopg
import pytest
from redis import Redis

from gpusched.errors import ServiceError
from gpusched.periodic.heartbeat import Heartbeat
from tests.operations.support import after_gate, worker_pids
from tests.support.waiting import until


def test_sigterm_lets_a_purchase_finish_and_be_recorded(markets, vast, make_stack, production):
    stack = make_stack(markets.env("vast"), production, provider_timeout=60)
    slow_create = vast.fail("create", "hold", after=True)
    job_id, worker = stack.add(max_price=0.35), stack.worker()
    until(lambda: slow_create.hits, what=stack.logs)

    worker.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        worker.wait(2.5)  # its loop looks for a signal every 2 s
    slow_create.clear()

    assert worker.wait(60) == 0
    (order,), (rental,) = stack.client.show(job_id)["orders"], markets.ledger.live()
    assert order["machine_id"] == str(rental.id) and order["step"] != "launch_job"
    assert not worker_pids(stack)


def test_a_rolling_restart_under_load_loses_nothing(markets, vast, make_stack, tmp_path):
    stack = make_stack(markets.env("vast"), True, max_concurrent_jobs=6, listing_grace=30)
    old, ran, sent = [stack.worker(), stack.worker()], tmp_path / "ran", []
    stack.beat()
    fields = {"command": f"echo $GPUSCHED_JOB_ID >> '{ran}'; sleep 0.5", "max_price": 0.35}
    fields["reuse"] = False  # so that every job has a purchase for the restart to interrupt
    until(lambda: len(worker_pids(stack)) == 2, what=stack.logs)

    for leaving in old:
        new = stack.worker()
        until(lambda new=new: new.pid in worker_pids(stack), what=stack.logs)
        rented = len(markets.ledger.rentals())
        for _ in range(6):
            sent.append(stack.client._runtime.celery.send_task("gpusched.launch", kwargs=fields).id)
        until(lambda rented=rented: len(markets.ledger.rentals()) > rented, what=stack.logs)
        leaving.terminate()
        assert leaving.wait(60) == 0

    until(lambda: stack.client.status()["counts"]["completed"] == len(sent), what=stack.logs)
    assert sorted(ran.read_text().split()) == sorted(sent)
    assert len(markets.ledger.rentals()) == len(sent)
    assert not markets.ledger.live()


def test_a_worker_outlives_redis_while_it_holds_a_countdown(
    markets, vast, make_stack, redis, tmp_path
):
    stack = make_stack(markets.env("vast"), True)
    worker, beat = stack.worker(), stack.beat()
    job_id = stack.add(after_gate(tmp_path / "gate"), max_price=0.35)
    stack.event(job_id, "started")
    countdown = stack.client._runtime.celery.send_task("gpusched.reconcile", countdown=55).id
    with Redis.from_url(redis.url) as broker:
        until(lambda: any(countdown.encode() in held for held in broker.hvals("unacked")))

    redis.stop()
    until(lambda: "broker" in worker.log.read_text(), what=stack.logs)
    (tmp_path / "gate").touch()
    redis.start()

    assert stack.ended(job_id)["status"] == "completed"
    assert (worker.poll(), beat.poll()) == (None, None)
    assert len(markets.ledger.rentals()) == 1 and not markets.ledger.live()


def test_a_worker_that_arrives_while_the_database_is_down_catches_up_later(make_stack, monkeypatch):
    runtime, sent = make_stack().client._runtime, []
    monkeypatch.setattr(runtime, "send", lambda task, **_: sent.append(task))
    heartbeat = Heartbeat(runtime)
    with monkeypatch.context() as outage:
        outage.setattr(runtime.db, "write", Mock(side_effect=ServiceError("down")))
        heartbeat.arrive()
        assert not sent
    try:
        until(lambda: "reconcile" in sent)
    finally:
        heartbeat.leave()


def test_a_closed_channel_only_loses_its_message_but_a_bug_is_raised(make_stack, monkeypatch):
    runtime, connection = make_stack().client._runtime, None
    monkeypatch.setattr(runtime.celery, "send_task", lambda *_, **__: connection.client)
    assert runtime.send("reconcile") is False

    monkeypatch.setattr(runtime.celery, "send_task", lambda *_, **__: runtime.misspelt)
    with pytest.raises(AttributeError):
        runtime.send("reconcile")


def test_threads_that_send_while_redis_restarts_only_lose_their_messages(make_stack, redis):
    runtime = make_stack(broker_url=redis.url).client._runtime
    done, outcomes = threading.Event(), []

    def keep_sending():
        while not done.wait(0.001):
            outcomes.append(runtime.send("reconcile"))

    with ThreadPoolExecutor() as pool:
        senders = [pool.submit(keep_sending) for _ in range(4)]
        try:
            for change, outcome in ((redis.stop, False), (redis.start, True)) * 2:
                change()
                outcomes.clear()
                until(lambda wanted=outcome: outcomes.count(wanted) >= 8)
        finally:
            done.set()
    assert [sender.exception() for sender in senders] == [None] * 4


def test_a_worker_refuses_an_older_or_newer_schema_and_names_the_mend(make_stack):
    stack = make_stack(production=True)

    older = stack.cli("worker", code=1).stderr
    assert older.count("\n") == 1 and "run `gpusched migrate`" in older

    stack.client.migrate()
    with psycopg.connect(stack.env["GPUSCHED_DATABASE_URL"]) as database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    newer = stack.cli("worker", code=1).stderr
    assert newer.count("\n") == 1 and "9999" in newer and "pip install --upgrade" in newer
