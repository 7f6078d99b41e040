"""With a bucket, data goes straight between the machine and the store, with or without workers."""

import json
import os
import re
import time

import psutil
import pytest

from tests.support.gateway import reply
from tests.support.waiting import until

SAVING = {"checkpoint": "saved", "checkpoint_every": 0.5}
BIG = 20_000_000


@pytest.fixture
def make_world(make_world, s3):
    def make(market="vast", price="0.30", **settings):
        world = make_world(market, env=s3.env, storage_url=s3.url, **settings)
        world.host = world.markets.market(market).add(price, spot="0.20")
        return world

    return make


def saving(step):
    return f"echo '[{step}]' > saved/new.tmp; mv saved/new.tmp saved/step.json"


def history(job, kind):
    return [event["message"] for event in job["events"] if event["kind"] == kind]


def fetched(world, job_id, name, **options):
    world.client.fetch(job_id, world.stack.work / "fetched", **options)
    return (world.stack.work / "fetched" / name).read_bytes()


def uploaded(s3, name="record"):
    keys = [key for key in s3.keys("uploads") if key.endswith(f"/{name}")]
    return json.loads(s3.get(keys[-1])) if keys else {}


def agent_of(world, rental):
    (file,) = world.markets.home(rental).glob(".gpusched/*/agent/process")
    return psutil.Process(int(file.read_text().split()[0]))


def test_with_every_worker_killed_it_delivers_and_ends_itself(make_world, s3, production):
    world = make_world(price="36.00", production=production)
    data = os.urandom(BIG)
    (world.stack.work / "data").write_bytes(data)
    command = f"echo before; env > env; {world.held}; cat data data > out; echo after"
    fields = {"inputs": ["data"], "outputs": ["out", "env"], "max_price": 40, "kind": "on-demand"}
    job_id, rental = world.running(command, placement={"probe_transfer_mb": 0}, **fields)
    world.process.kill()
    s3.gateway.traffic.clear()

    secret = s3.server.secret.encode()
    files = [path for path in world.markets.home(rental).resolve().rglob("*") if path.is_file()]
    assert len(files) > 10 and not [path for path in files if secret in path.read_bytes()]
    assert s3.server.secret not in str(agent_of(world, rental).environ())
    world.let_go()
    until(lambda: rental.state == "ended")
    assert rental.reason == "self"
    until(lambda: time.time() > rental.ended_at + 5)
    world.stack.start()

    job = world.ends(job_id, "completed", "completed")
    assert (world.ledger.rentals(), job["exit_code"]) == ([rental], 0)
    assert s3.gateway.traffic["worker"] + rental.bytes_in + rental.bytes_out < BIG / 10
    assert fetched(world, job_id, "out") == data + data
    assert secret not in fetched(world, job_id, "env")
    assert world.stack.log(job_id) == "before\nafter\n"
    # A second's rent is a cent, and no worker came for five.
    assert job["orders"][0]["rent_usd"] == pytest.approx(float(rental.bill().rent), abs=0.035)
    assert job["orders"][0]["traffic_usd"] == pytest.approx(3 * BIG * 0.004 / 1e9, rel=0.05)
    until(lambda: not s3.keys("uploads"))


def test_a_job_preempted_meanwhile_resumes_from_the_checkpoint_that_it_uploaded(make_world, s3):
    world = make_world(dead_man_grace=1)
    first = f"{world.held}; echo saving; {saving(7)}; sleep 999"
    command = f"if [ $GPUSCHED_ATTEMPT = 1 ]; then {first}; fi; cat saved/step.json"
    job_id, rental = world.running(command, kind="spot", max_runtime=60, **SAVING)
    world.process.kill()
    world.let_go()
    until(lambda: uploaded(s3).get("save"))
    world.vast.preempt(rental)
    until(lambda: time.time() > rental.stopped_at + 1)

    world.stack.start()

    job = world.ends(job_id, "completed", "preempted", "completed")
    assert world.stack.log(job_id) == "saving\n[7]\n"
    assert not history(job, "relayed")


def test_a_delivery_that_the_workers_overlooked_still_completes_the_job(make_world, s3):
    world = make_world("shadeform")
    job_id, rental = world.running(f"{world.held}; echo 1 > out", outputs=["out"])
    world.process.kill()
    world.let_go()
    until(lambda: uploaded(s3, "result"))
    (order,) = world.client.show(job_id)["orders"]
    world.markets.market("shadeform").end(rental)
    (world.stack.home / f"unrecorded-end.{order['id']}.budget").touch()  # as on a full disk

    world.stack.start()

    world.ends(job_id, "completed", "completed")
    assert fetched(world, job_id, "out") == b"1\n"


def test_a_stop_brings_the_last_save_and_the_outputs_and_secrets_are_masked(make_world, s3):
    world = make_world(start=False)
    worker = world.stack.start({"GPUSCHED_SECRET_TOKEN": "hunter2-hunter2"})
    command = f"{world.begin}; sleep 1; echo $TOKEN | tee out; {saving(1)}; sleep 999"
    fields = {"secrets": "TOKEN", "outputs": ["out"], "checkpoint": "saved", "max_runtime": 4}
    job_id, rental = world.running(command, **fields)
    worker.kill()
    until(lambda: rental.state == "ended")

    world.stack.start({"GPUSCHED_SECRET_TOKEN": "hunter2-hunter2"})

    world.ends(job_id, "failed", "timeout")
    assert world.stack.log(job_id).startswith("*" * 15 + "\n")
    assert fetched(world, job_id, "step.json", checkpoint=True) == b"[1]\n"
    assert fetched(world, job_id, "out") == b"hunter2-hunter2\n"


@pytest.mark.parametrize("lack", ["no Python", "cannot reach", "no longer running", "keep failing"])
def test_the_worker_takes_over_and_the_history_says_why(make_world, s3, lack):
    world = make_world(unreachable_timeout=5, last_fetch=2)
    world.host.image_env_lost = lack == "no Python"

    def cut_off(caller, _):
        return b"" if caller == "machine" else None

    if lack == "cannot reach":
        s3.gateway.refuse = cut_off
    (world.stack.work / "data").write_text("data\n")
    job_id, rental = world.running(f"{world.held}; cp data out", inputs=["data"], outputs=["out"])
    if lack == "no longer running":
        agent_of(world, rental).kill()
    elif lack == "keep failing":
        s3.gateway.refuse = cut_off
    world.let_go()

    job = world.ends(job_id, "completed", "completed")
    assert lack in history(job, "relayed")[0]
    assert fetched(world, job_id, "out") == b"data\n"


def test_expired_urls_are_renewed(make_world, s3):
    world = make_world(url_lifetime=4)
    job_id, rental = world.running(f"{world.held}; echo 1 > out", outputs=["out"])
    world.process.kill()
    (status,) = world.markets.home(rental).glob(".gpusched/*/agent/status")
    until(lambda: json.loads(status.read_text())["is_denied"])
    world.let_go()

    world.stack.start({"GPUSCHED_URL_LIFETIME": "1h"})

    job = world.ends(job_id, "completed", "completed")
    assert "HTTP 403" in history(job, "renewed")[0]
    assert not history(job, "relayed")


@pytest.mark.parametrize("trouble", ["down", "full"])
def test_a_failing_store_is_named_and_costs_no_checkpoint(make_world, s3, trouble):
    world = make_world(start=False, output_grace=1)
    world.stack.start({"AWS_MAX_ATTEMPTS": "1"})
    end = world.stack.folder / "end"
    command = f"{saving(1)}; {world.held}; {saving(2)}"
    command += f"; until [ -e {end} ]; do sleep 0.1; done; echo 1 > out"
    job_id, _ = world.running(command, outputs=["out"], **SAVING)
    world.stack.event(job_id, "checkpoint")

    def refuse(_, data):
        if trouble == "down":
            return reply(404, "NoSuchBucket")  # of the outages, the one that no library retries
        return reply(403, "QuotaExceeded") if data.startswith(b"PUT") else None

    s3.gateway.refuse = refuse
    world.let_go()
    words = {"down": "check the bucket's name", "full": "it is full"}[trouble]
    world.stack.until(job_id, lambda job: words in str(job["warnings"]))
    end.touch()
    world.reason(job_id, words)
    world.rounds(count=4)
    s3.gateway.reset()

    job = world.ends(job_id, "completed", "completed")
    assert not history(job, "relayed")
    assert fetched(world, job_id, "out") == b"1\n"
    assert fetched(world, job_id, "step.json", checkpoint=True) in (b"[1]\n", b"[2]\n")


def test_results_that_the_store_would_not_take_are_parked(make_world, s3):
    world = make_world(dead_man_grace=1)
    job_id, rental = world.running(f"{world.held}; echo 1 > out", outputs=["out"], kind="on-demand")
    world.process.kill()
    s3.gateway.refuse = lambda *_: b""
    world.let_go()
    until(lambda: rental.state == "stopped")
    s3.gateway.reset()

    world.stack.start()

    world.ends(job_id, "completed", "completed")
    assert fetched(world, job_id, "out") == b"1\n"


def test_rubbish_is_refused_and_the_good_checkpoint_stays(make_world, s3):
    world = make_world()
    job_id, rental = world.running(f"{saving(1)}; {world.held}", kind="spot", **SAVING)
    world.stack.event(job_id, "checkpoint")
    world.process.kill()
    record = uploaded(s3) | {"sequence": 9, "checkpoint": 999}
    world.vast.preempt(rental)
    inbox = s3.keys("uploads")[0].rpartition("/")[0]
    s3.put(f"{inbox}/999", b"rubbish")
    s3.put(f"{inbox}/record", json.dumps(record).encode())
    world.vast.remove(world.host)

    world.stack.start()

    job = world.stack.event(job_id, "requeued")
    assert "was refused, because the manifest" in job["warnings"][0]
    assert fetched(world, job_id, "step.json", checkpoint=True) == b"[1]\n"


def test_long_transfers_show_their_progress(make_world, s3):
    world = make_world()
    (world.stack.work / "data").write_bytes(os.urandom(BIG))
    s3.gateway.mbps = {"machine": 8}
    job_id = world.add(f"{world.held}; cp data out", inputs=["data"], outputs=["out"])

    for what in ("downloading the inputs", "uploading the outputs"):
        job = world.stack.until(job_id, lambda job: (job["transfer"] or {}).get("bytes"))
        assert (job["transfer"]["what"], job["transfer"]["total_bytes"]) == (what, BIG)
        assert re.search(rf"{what}: [\d.]+ of 20.0 MB, [\d.]+ MB/s, \d+ s left", job["reason"])
        s3.gateway.mbps = {}
        world.started()
        s3.gateway.mbps = {} if world.stack.folder.joinpath("gate").exists() else {"machine": 8}
        world.stack.until(job_id, lambda job: not job["transfer"])
        world.let_go()

    world.ends(job_id, "completed")


def test_a_sweeps_outputs_are_copied_to_the_bucket_that_it_names(make_world, s3):
    world = make_world()
    make = "mkdir out; head -c 2000000 /dev/zero > out/big; echo {n} > out/n; ln -s n out/link"
    outputs = [
        {"src": "out", "dst": f"{s3.url}/results", "exclude": "*.tmp"},
        {"src": "out/n", "dst": f"{s3.url}/one/number"},
    ]
    group = world.add(f"{make}; touch out/x.tmp", outputs=outputs, sweep={"n": [1]})

    (job,) = world.ends(group, "completed")["jobs"]

    (folder,) = {key.split("/")[1] for key in s3.keys("results")}
    assert s3.keys("results") == [f"results/{folder}/{name}" for name in ("big", "link", "n")]
    assert s3.get(f"results/{folder}/big") == bytes(2_000_000)
    assert s3.get(f"results/{folder}/link") == s3.get(f"one/{folder}/number") == b"1\n"
    assert fetched(world, job["id"], f"{folder}/out/n") == b"1\n"


def test_outputs_that_cannot_be_copied_fail_the_job_and_can_be_fetched(make_world, s3):
    world = make_world(output_grace=1)
    outputs = [{"src": "out", "dst": f"{s3.url}/results/"}]
    job_id, _ = world.running(f"{world.held}; echo 1 > out", outputs=outputs)
    s3.gateway.refuse = lambda _, data: (
        reply(403, "AccessDenied") if b"/results/" in data[:99] else None
    )
    world.let_go()

    assert "were not copied" in world.ends(job_id, "failed", "outputs_lost")["reason"]
    assert fetched(world, job_id, "out") == b"1\n"
