"""A machine runs one job after another, each from the folder that setup left."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from gpusched import InputError
from tests.support.sandbox import alive
from tests.support.servers import free_port
from tests.support.waiting import until

BIG = 3_000_000


def kinds(job):
    return [event["kind"] for event in job["events"]]


def completed(world, target):
    """Its machine may have gone on to another job."""
    job = world.stack.ended(target)
    assert job["status"] == "completed", json.dumps(job, indent=1) + world.stack.logs()
    return job


def all_gone(world):
    until(lambda: not world.client.machines()["machines"], what=world.stack.logs)
    assert not world.ledger.live()


def micro(usd):
    return round(usd * 1e6)


@pytest.fixture
def world(make_world):
    world = make_world(max_concurrent_jobs=1)
    world.vast.add("3.60", stock=5)
    world.setups = world.stack.folder / "setups"
    world.count = f"echo ran >> {world.setups}"
    return world


@pytest.mark.parametrize("market", ["vast", "shadeform"])
def test_a_sweep_shares_one_machine_one_setup_and_one_upload(make_world, production, market):
    world = make_world(market, production=production)
    world.markets.market(market).add("3.60")
    (world.stack.work / "data").write_bytes(os.urandom(BIG))
    (world.stack.work / "config").write_text("pristine\n")
    setups = world.stack.folder / "setups"
    setup = f"echo ran >> {setups}; mkdir .venv; echo cat $PWD/config > .venv/tool"
    command = "ls -A . saved | xargs; sh .venv/tool; echo {n} | tee -a config saved/n > out"
    fields = {
        "inputs": ["data", "config"],
        "outputs": ["out"],
        "checkpoint": "saved",
        "kind": "on-demand",
    }
    group = world.add(
        command,
        setup=setup,
        sweep={"n": [1, 2, 3]},
        max_running=1,
        max_price=4,
        placement={"probe_transfer_mb": 0},
        **fields,
    )

    jobs = [world.client.show(job["id"]) for job in completed(world, group)["jobs"]]
    all_gone(world)

    (rental,) = world.ledger.rentals()
    assert setups.read_text() == "ran\n"
    assert BIG < rental.bytes_in < 1.5 * BIG
    assert {world.stack.log(job["id"]) for job in jobs} == {
        ".: .venv config data saved saved:\npristine\n"
    }
    assert [
        Path(each).read_text() for each in world.client.fetch(group, world.stack.work)["files"]
    ] == ["1\n", "2\n", "3\n"]
    orders = [world.client.show(job["id"])["orders"][0] for job in jobs]
    assert len({order["instance_id"] for order in orders}) == 1
    assert [order["boot_s"] > 0 for order in orders] == [True, False, False]
    for order in orders:
        phases = (order[f"{name}_usd"] for name in ("boot", "setup", "compute", "idle"))
        assert sum(map(micro, phases)) == micro(order["cost_usd"]) > 0
    total = world.client.costs("provider")["total_usd"]
    assert sum(micro(order["cost_usd"]) for order in orders) == micro(total)
    assert total == pytest.approx(float(rental.bill().total), abs=0.002)

    def bills():
        return [world.client.show(job["id"])["orders"][0]["billed_usd"] for job in jobs]

    until(lambda: None not in bills() or market != "vast")
    if market == "vast":
        (billed,) = [row["billed_usd"] for row in world.client.costs("provider")["rows"]]
        assert sum(map(micro, bills())) == micro(billed)
        assert billed == pytest.approx(float(rental.bill().total), abs=0.001)


def test_a_job_finds_no_secret_or_process_of_the_one_before(make_world):
    world = make_world(start=False, max_concurrent_jobs=1)
    world.stack.start({"GPUSCHED_SECRET_TOKEN": "hunter2-hunter2"})
    world.vast.add("0.30")
    pid = world.stack.folder / "pid"
    stray = f"env -i setsid sh -c 'echo $$ > {pid}; exec /bin/sleep 999' >/dev/null 2>&1 </dev/null"
    first, rental = world.running(
        f"({stray} &); {world.held}", secrets="TOKEN", setup="echo $TOKEN > login"
    )
    second = world.add("echo ${TOKEN-none}; grep -rl 'hunter2-[h]' ~/.gpusched/; ls")
    stray_id = int(until(lambda: pid.exists() and pid.read_text()))
    world.let_go()

    try:
        completed(world, first), completed(world, second)
        assert not alive(stray_id)
    finally:
        if alive(stray_id):
            psutil.Process(stray_id).kill()
    assert (world.ledger.rentals(), world.stack.log(second)) == ([rental], "none\n")


@pytest.mark.parametrize(
    ("setup", "command"),
    [
        ("head -c 2000000 /dev/zero > big", "wc -c < big; echo more >> big"),
        ("sleep 999 & echo $! > server", "kill -0 $(cat server) && echo 2000000"),
    ],
    ids=["a large file was changed in place", "it leaves a server running"],
)
def test_setup_runs_again_when_its_result_cannot_be_kept(world, setup, command):
    group = world.add(
        f"{command} # {{n}}", setup=f"{world.count}; {setup}", sweep={"n": [1, 2]}, max_price=4
    )

    logs = [world.stack.log(job["id"]) for job in completed(world, group)["jobs"]]

    assert (logs, len(world.ledger.rentals())) == (["2000000\n"] * 2, 1)
    assert world.setups.read_text() == "ran\n" * 2


def test_another_setup_runs_anew_on_the_inputs_that_are_already_there(world):
    (world.stack.work / "data").write_bytes(os.urandom(BIG))
    fields = {"inputs": ["data"], "max_price": 4, "placement": {"probe_transfer_mb": 0}}
    first, rental = world.running(setup="touch a; rm data", **fields)
    second = world.add("ls; wc -c < data", setup="touch b", **fields)
    world.let_go()

    completed(world, first), completed(world, second)

    assert world.stack.log(second) == f"b\ndata\n{BIG}\n"
    assert (world.ledger.rentals(), rental.bytes_in < 1.5 * BIG) == ([rental], True)


@pytest.mark.parametrize(
    "fields",
    [{"reuse": False}, {"image": "other/image:1"}, {"disk_gb": 30}, {"ports": 80}],
    ids=str,
)
def test_a_job_that_does_not_fit_rents_its_own(world, fields):
    first, _ = world.running(max_price=4)
    second = world.add(max_price=4, **fields)
    world.let_go()

    assert "not reused" not in kinds(world.ends(first, "completed"))
    world.ends(second, "completed")
    assert len(world.ledger.rentals()) == 2


def test_a_much_cheaper_offer_wins_over_the_warm_machine(world):
    first, _ = world.running(max_price=4)
    world.vast.add("0.10")
    second = world.add(max_price=4)
    until(lambda: any(p["on_demand_usd_per_hour"] < 1 for p in world.client.prices()["prices"]))
    world.rounds()
    world.let_go()

    completed(world, first)
    assert completed(world, second)["orders"][0]["usd_per_hour"] < 0.2
    all_gone(world)


def test_a_machine_that_broke_is_not_handed_on(world):
    first, rental = world.running(f"{world.held}; exit 1", max_price=4)
    second = world.add(max_price=4)
    (smi,) = world.markets.home(rental).parent.glob("*/nvidia-smi")
    smi.write_text("#!/bin/sh\nexit 15\n")
    world.let_go()

    assert "not reused" in kinds(world.ends(first, "failed"))
    assert completed(world, second)["orders"][0]["machine_id"] != rental.id


def test_keep_warm_holds_it_for_a_later_job_and_charges_the_wait_as_idle(world):
    first = world.add(keep_warm="10m", max_price=4, name="first")
    completed(world, "first")
    (machine,) = world.client.machines()["machines"]
    assert (machine["state"], machine["jobs"]) == ("idle", [])
    assert "waits for a next job" in world.stack.cli("machines").stdout
    world.stack.until(first, lambda job: job["orders"][0]["idle_s"] > 2)

    second = completed(world, world.add(max_price=4))
    all_gone(world)

    assert second["orders"][0]["instance_id"] == machine["id"]
    (order,) = world.client.show(first)["orders"]
    assert order["idle_usd"] > 0.002 and order["closed_at"]


@pytest.mark.parametrize("how", ["time", "max_cost", "cancel", "end", "the cap", "preemption"])
def test_what_ends_a_warm_machine(world, how):
    fields = {"time": {"keep_warm": 2}, "max_cost": {"max_cost": 0.012}}.get(how, {})
    job_id = world.add(**{"keep_warm": "1h", "max_price": 4} | fields)
    (order,) = completed(world, job_id)["orders"]
    if how == "cancel":
        world.client.cancel(job_id)
    elif how == "end":
        world.stack.cli("machines", "end", order["instance_id"][:6])
    elif how == "the cap":
        world.vast.add("0.40")
        completed(world, world.add(image="other/image:1", max_price=4))
    elif how == "preemption":
        world.vast.preempt(world.ledger.rentals()[0])

    all_gone(world)

    assert completed(world, job_id)["cost_usd"] < fields.get("max_cost", 1)


def test_ending_a_busy_machine_moves_its_job(world):
    job_id, rental = world.running(max_price=4)

    assert world.client.end_machine(rental.id)["jobs"] == [job_id]
    world.started(2)
    world.let_go()

    world.ends(job_id, "completed", "moved", "completed")


def test_the_dead_man_switch_follows_the_newest_job(make_world):
    world = make_world(dead_man_grace=8)
    world.vast.add("0.30")
    command = f"[ {{n}} = 1 ] || {{ {world.held}; }}; echo {{n}} > out"
    group = world.add(command, sweep={"n": [1, 2]}, max_running=1, outputs=["out"])
    world.started()
    world.process.kill()
    (rental,), killed_at = world.ledger.rentals(), time.time()

    until(lambda: time.time() > killed_at + 11)
    assert rental.state == "running"
    world.let_go()
    until(lambda: rental.state == "stopped")
    world.stack.start()

    completed(world, group)
    all_gone(world)
    assert world.ledger.rentals() == [rental]


def test_a_warm_machine_ends_itself_if_the_workers_leave(make_world):
    world = make_world(dead_man_grace=8)
    world.vast.add("0.30")
    completed(world, world.add(keep_warm=3))
    world.process.kill()

    (rental,) = world.ledger.rentals()
    until(lambda: rental.state != "running")

    assert (rental.state, rental.reason) == ("ended", "self")


def test_with_a_bucket_the_machine_waits_for_its_next_job(make_world, s3):
    world = make_world(env=s3.env, storage_url=s3.url)
    world.vast.add("0.30")
    (world.stack.work / "data").write_bytes(os.urandom(BIG))
    fields = {"inputs": ["data"], "outputs": ["out"], "sweep": {"n": [1, 2, 3]}, "max_running": 1}
    group = world.add("wc -c < data > out # {n}", **fields)

    completed(world, group)

    files = world.client.fetch(group, world.stack.work)["files"]
    assert [Path(each).read_text() for each in files] == [f"{BIG}\n"] * 3
    assert len(world.ledger.rentals()) == 1 and BIG < s3.gateway.traffic["machine"] < 1.5 * BIG


def test_a_sweep_of_short_jobs_rents_fewer_machines_than_it_may(make_world):
    world = make_world()
    world.vast.add("0.30", stock=9), world.vast.add("0.30"), world.vast.add("0.30")
    fields = {"sweep": {"n": [1, 2, 3]}, "placement": {"compute_s": 5}, "max_price": 1}
    plan = world.client.offers(command="echo {n}", **fields)["plan"]
    assert (plan["machines"], plan["jobs"]) == (1, 3) and "to start" in plan["why"]

    group = world.add(f"{world.held} # {{n}}", **fields)
    world.started()
    world.stack.until(group, lambda found: "1 suffice" in found["jobs"][-1]["reason"])
    world.let_go()

    completed(world, group)
    assert len(world.ledger.rentals()) == 1


def write_job(world, **fields):
    work = world.stack.work
    (work / "train.sh").write_text("echo first; exit 1\n")
    (work / "requirements.txt").write_text("a\n")
    (work / "data").write_bytes(os.urandom(BIG))
    inputs = ["train.sh", "requirements.txt", "data"]
    fields = {"name": "tune", "command": "sh train.sh", "setup": world.count, **fields}
    (work / "job.json").write_text(json.dumps({"inputs": inputs, "max_price": 4, **fields}))
    return world.client.add(work / "job.json", placement={"probe_transfer_mb": 0})["id"]


@pytest.mark.parametrize("keep", ["keep_warm", "keep_on_failure"])
def test_retry_with_update_reruns_on_the_same_machine_without_setup(world, keep):
    job_id = write_job(world, **{keep: "10m"})

    def has_failed(times):
        kind = "failed" if keep == "keep_warm" else "kept"
        world.stack.event(job_id, kind, times)

    has_failed(1)
    (world.stack.work / "train.sh").write_text("echo fixed\n")
    assert "your files differ (train.sh)" in world.stack.cli("retry", "tune").stderr
    has_failed(2)
    world.stack.cli("retry", "tune", "--update")

    completed(world, job_id)
    (rental,) = world.ledger.rentals()
    assert (world.stack.log(job_id), world.setups.read_text()) == ("first\nfirst\nfixed\n", "ran\n")
    assert rental.bytes_in < 1.5 * BIG
    until(lambda: len(list(world.stack.home.glob("artifacts/inputs/*/manifest"))) == 1)


@pytest.mark.parametrize("why", ["asked", "its text", "a dependency list"])
def test_an_update_repeats_a_setup_that_has_changed(world, why):
    job_id, file = write_job(world, keep_warm="10m", command="true"), world.stack.work / "job.json"
    completed(world, job_id)
    with pytest.raises(InputError, match="no failed or cancelled job"):
        world.client.retry(job_id)
    if why == "its text":
        file.write_text(file.read_text().replace("echo ran", "true; echo ran"))
    elif why == "a dependency list":
        (world.stack.work / "requirements.txt").write_text("b\n")

    world.client.retry(job_id, update=True, setup=why == "asked")

    world.stack.event(job_id, "completed", 2)
    assert (world.setups.read_text(), len(world.ledger.rentals())) == ("ran\n" * 2, 1)


def test_ssh_has_the_jobs_folder_and_environment_and_forward_reaches_its_port(world):
    port, local_port = free_port(), free_port()
    serve = f"echo page > index.html; {world.begin}; python -m http.server -b 127.0.0.1 {port}"
    job_id, _ = world.running(serve, env={"LR": "1e-3"}, name="served", max_price=4)

    def ssh(*command, **options):
        return world.stack.cli("ssh", "served", "--", *command, stdin=subprocess.DEVNULL, **options)

    assert ssh("cat index.html; echo $LR $GPUSCHED_JOB_ID").stdout == f"page\n1e-3 {job_id}\n"
    assert ssh("python", "-c", "print('a  $b'); exit(7)", code=7).stdout == "a  $b\n"
    world.stack.spawn("gpusched", "forward", "served", port, "--local-port", local_port)

    def listens(number):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", number)) == 0

    until(lambda: listens(port) and listens(local_port), what=world.stack.logs)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"http://127.0.0.1:{local_port}/", timeout=30).read() == b"page\n"
