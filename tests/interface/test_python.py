"""`launch.delay()`, `send_task` and `Client`, also while servers are down."""

import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery, chain, chord

import gpusched
from gpusched import Client, InputError, JobFailed, ServiceError, launch
from tests.support.servers import Postgres
from tests.support.waiting import until


def test_delay_stores_the_job_and_its_result_reads_the_table(here, both_ways, production):
    stack = here(production=production, local_gpus="0 1")
    client = stack.client
    events = client.events(timeout=60)
    good, bad = launch.delay(command="echo hi"), launch.delay(command="exit 3")
    waiting = launch.apply_async(kwargs={"command": "true", "gpu_count": 8}, task_id="mine")
    sweep = launch.delay(command="true {n}", sweep={"n": [1, 2]})

    assert (client.show(good.id)["status"], good.state, good.ready()) == (
        "pending",
        "PENDING",
        False,
    )
    with pytest.raises(TimeoutError):
        good.get(timeout=0.1)
    stack.start()

    assert good.get(timeout=60) == client.show(good.id)
    with pytest.raises(JobFailed, match="exited with code 3") as failure:
        bad.get(timeout=60)
    assert pickle.loads(pickle.dumps(failure.value)).job["exit_code"] == 3
    assert launch.AsyncResult(good.id).successful()
    assert launch.AsyncResult(bad.id).state == "FAILURE"
    assert sweep.get(timeout=60)["counts"]["completed"] == 2
    waiting.revoke()
    assert (waiting.id, waiting.state) == ("mine", "REVOKED")
    assert next(e for e in events if e["kind"] == "failed")["job_id"] == bad.id


def test_a_bad_field_or_a_canvas_raises_in_the_caller(here, both_ways):
    stack = here()
    job = launch.si(command="true")

    with pytest.raises(InputError, match="did you mean max_price"):
        launch.delay(command="true", max_prise=1)
    with pytest.raises(InputError, match="keywords"):
        launch.delay("true")
    for canvas in (
        lambda: launch.apply_async(kwargs={"command": "true"}, link=job),
        lambda: chain(job, job).delay(),
        lambda: chord([job])(job),
    ):
        with pytest.raises(InputError, match="after="):
            canvas()
    assert stack.client.status()["jobs"] == []


def test_a_result_is_its_own_jobs_and_waits_for_it_to_be_stored(here, both_ways):
    stack = here()
    other = launch.apply_async(kwargs={"command": "true"}, task_id="run-10")
    other.revoke()
    unstored = launch.AsyncResult("run-1")

    assert unstored.state == "PENDING"
    with pytest.raises(TimeoutError, match="not stored"):
        unstored.get(timeout=0.1)
    with pytest.raises(InputError, match="run-1"):
        unstored.revoke()

    stack.client.remove(other.id)
    for use in (other.get, lambda: launch.apply_async((), {"command": "true"}, other.id)):
        with pytest.raises(InputError, match="was removed"):
            use()


@pytest.mark.parametrize("option", ["time_limit", "soft_time_limit", "priority"])
def test_a_celery_option_that_would_be_ignored_is_refused(here, option):
    here()
    with pytest.raises(InputError, match=f"^{option}: "):
        launch.apply_async(kwargs={"command": "true"}, **{option: 5})


def test_a_forked_producer_has_connections_of_its_own(here, both_ways):
    stack = here(production=True)
    assert stack.client.status()["jobs"] == []
    script = """if True:
        import multiprocessing
        from gpusched import launch
        def add(_):
            return launch.delay(command="true").id
        add(0)
        with multiprocessing.get_context("fork").Pool(3) as pool:
            pool.map_async(add, range(60)).get(20)
    """

    assert stack.spawn(sys.executable, "-c", script).wait() == 0, stack.logs()
    assert stack.client.status()["counts"]["pending"] == 61


def test_callers_that_race_with_one_task_id_share_one_job(here, both_ways):
    stack = here(production=True)
    assert stack.client.status()["jobs"] == []
    together = threading.Barrier(4)

    def add(task_id):
        together.wait(30)
        return launch.apply_async(kwargs={"command": "true"}, task_id=task_id).id

    ids = [f"run-{n}" for n in range(10) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add, ids)) == ids
    assert stack.client.status()["counts"]["pending"] == 10


def test_a_burst_of_jobs_shares_its_matches_and_leaves_none_for_the_next_poll(
    here, both_ways, production
):
    stack = here(production=production, local_gpus="0", poll_interval=3600, scan_interval=3600)
    stack.start()
    launch.delay(command="true").get(timeout=60)

    for _ in range(50):
        launch.delay(command="true", gpu_count=8)  # these wait, so no ending brings a match
    last = launch.delay(command="true")

    assert last.get(timeout=60)["status"] == "completed"


def test_a_remote_broker_needs_a_shared_store(tmp_path):
    client = Client(
        home=tmp_path, broker_url="redis://broker.invalid", database_url=f"sqlite:///{tmp_path}/db"
    )

    with pytest.raises(InputError, match=r"GPUSCHED_STORAGE_URL.*send_task"):
        client.add(command="true")


def test_send_task_needs_only_the_broker_and_outlasts_the_database(make_stack, redis):
    with Postgres() as postgres:
        stack = make_stack(database_url=postgres.url(), broker_url=redis.url, local_gpus="0")
        producer = Celery(broker=redis.url, set_as_current=False)

        def send(task_id, **fields):
            producer.send_task("gpusched.launch", kwargs=fields, queue="gpusched", task_id=task_id)

        def stored():
            return {job["id"]: job for job in stack.client.status()["jobs"]}

        stack.start()
        send("twice", command="true"), send("twice", command="true")
        send("typo", command="true", max_prise=1)
        send("path", command="true", inputs=["/etc/hostname"])
        until(lambda: len(stored()) == 3)
        assert stack.ended("twice")["status"] == "completed"
        assert "did you mean max_price" in stack.ended("typo")["reason"]
        assert "URL" in stack.ended("path")["reason"]

        send("child", command="true", after=["parent"])
        until(lambda: "launch: after: no job" in stack.logs())
        send("parent", command="true")
        until(lambda: "child" in stored())
        assert stack.ended("child")["status"] == "completed"

        postgres.stop()
        with pytest.raises(ServiceError, match="database is not available"):
            stack.client.add(command="true")
        done = stack.cli("status", code=1)
        assert done.stderr.count("\n") == 1
        send("late", command="true")
        until(lambda: "launch: the database is not available" in stack.logs())
        postgres.start()

        until(lambda: "late" in stored())
        assert stack.ended("late")["status"] == "completed"
        assert len(stored()) == 6


def test_a_job_accepted_while_the_broker_is_down_runs_later(make_stack, redis):
    stack = make_stack(production=True, local_gpus="0")
    stack.client.migrate()
    redis.stop()

    done = stack.cli("add", "--command", "true")

    assert "broker is not available" in done.stderr
    redis.start()
    stack.start()
    assert stack.ended(done.stdout.split()[1])["status"] == "completed"


def test_only_the_listed_names_are_exported():
    with pytest.raises(AttributeError):
        gpusched.Runtime  # noqa: B018
