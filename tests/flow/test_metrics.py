"""Metrics, idle jobs and early stopping, with a real worker."""

import csv
import io
import os
from pathlib import Path

import pytest

from gpusched.web.app import make_app
from tests.support.waiting import until
from tests.web.records import samples

ROOT = Path(__file__).parents[2]
# The sandbox's GPUs are idle. This has its nvidia-smi report a load instead.
WORK_THE_GPU = "sed -i 's/^_shim_load=.*/_shim_load=87/' \"$(command -v nvidia-smi)\""


def points(stack, job_id, name):
    return [each["points"] for each in stack.client.curves(job_id, name)["curves"]]


def test_curves_survive_a_preemption_without_doubled_steps(world):
    world.vast.add("0.30", spot="0.20"), world.vast.add("0.31", spot="0.21")
    report = """file=$GPUSCHED_METRICS_FILE; echo "step $n loss=$GPUSCHED_ATTEMPT.$n"
        echo "{\\"step\\": $n, \\"acc\\": $GPUSCHED_ATTEMPT, \\"note\\": \\"x\\"}" >> $file"""
    steps = "$([ $GPUSCHED_ATTEMPT = 1 ] && echo 1 2 3 4 || echo 3 4 5)"
    job_id, rental = world.running(
        f"echo 1 > saved/model; for n in {steps}; do {report}; done;"
        f" {world.held}; printf 'step 6 loss=nan'",
        metrics=["loss", "absent"],
        checkpoint="saved",
        checkpoint_every=0.5,
    )
    world.stack.until(
        job_id, lambda job: job["last_save"] and job["metrics"] == {"acc": 1, "loss": 1.4}
    )
    world.vast.preempt(rental)
    world.started(2)
    world.let_go()

    job = world.ends(job_id, "completed", "preempted", "completed")

    assert job["metrics"] == {"acc": 2, "loss": None}
    expected = [(1, 1.1), (2, 1.2), (3, 2.3), (4, 2.4), (5, 2.5), (6, None)]
    assert points(world.stack, job_id, "loss") == [expected]
    assert points(world.stack, job_id, "acc") == [[(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]]
    assert any("never reported absent" in warning for warning in job["warnings"])
    shown = world.stack.cli("show", job_id).stdout
    assert "metrics: acc 2, loss NaN" in shown and "loss by step" in shown


def test_a_flood_of_points_and_names_is_bounded_and_fails_nothing(make_stack):
    stack = make_stack(local_gpus="0")
    (stack.work / "flood.py").write_text(
        "import json, os\n"
        "with open(os.environ['GPUSCHED_METRICS_FILE'], 'wb') as file:\n"
        "    file.write(os.urandom(5_000_000) + b'\\n')\n"
        '    for n in range(20_000): file.write(b\'{"step": %d, "loss": %d}\\n\' % (n, n))\n'
        "    file.write(json.dumps({f'n{n}': n for n in range(200)}).encode())\n"
    )
    stack.start()

    job = stack.ended(stack.add("python flood.py", placement={"probe_gpu": False}))

    assert job["status"] == "completed" and len(job["metrics"]) == 32
    assert job["metrics"]["loss"] == 19_999 and len(points(stack, job["id"], "loss")[0]) <= 600


def test_metrics_and_samples_arrive_through_the_bucket_with_no_worker(make_world, s3):
    world = make_world(env=s3.env, storage_url=s3.url)
    world.vast.add("0.30")
    late = """echo loss=0.5; echo '{"acc": 0.9}' > $GPUSCHED_METRICS_FILE"""
    job_id, rental = world.running(f"{world.held}; {late}", metrics="loss", outputs=["."])
    world.stack.until(job_id, lambda job: job["gpu_use"])
    world.process.kill(), world.process.wait()
    world.let_go()
    until(lambda: rental.ended_at, what="the machine to end itself")
    world.stack.start()

    job = world.ends(job_id, "completed", "completed")

    assert job["metrics"] == {"acc": 0.9, "loss": 0.5} and job["orders"][0]["gpu_idle_s"] > 0


def test_an_idle_job_is_reported_and_a_silent_one_that_uses_its_gpu_is_not(make_world, inbox):
    world = make_world(idle_warning=4, notify_urls=inbox.url)
    world.vast.add("0.30"), world.vast.add("0.30")
    busy, _ = world.running(f"{WORK_THE_GPU}; {world.held}")
    idle, rental = world.running()

    world.note(f"job {idle}: the job has had no GPU use and no output for")

    until(lambda: any(f"vast machine {rental.id}, which bills $0.30" in m for m in inbox.received))
    job = world.client.show(busy)
    assert job["gpu_use"]["percent"] == 87 and not job["warnings"]
    assert "87%, 0.0 of 24 GB" in world.stack.cli("status").stdout
    assert sorted(m["gpu_use"]["percent"] for m in world.client.machines()["machines"]) == [0, 87]
    scraped = samples(
        make_app(world.client._runtime, "127.0.0.1").test_client().get("/metrics").text
    )
    assert scraped[f"gpu_utilization_ratio {busy} vast"] == 0.87
    assert scraped[f"job_idle_seconds {idle} vast"] >= 4
    world.let_go()
    (order,) = world.ends(busy, "completed")["orders"]
    assert order["gpu_idle_s"] < order["held_s"] - order["run_s"] / 2
    assert not world.ends(idle, "completed")["warnings"]
    assert "the GPU was idle for 100% of the paid time" in world.stack.cli("show", idle).stdout


@pytest.mark.parametrize("has_worker", [True, False])
def test_max_idle_stops_a_hung_job_and_its_bill(world, has_worker):
    world.vast.add("0.30")
    chatter = "for n in $(seq 14); do echo $n | tee out; sleep 0.5; done"
    hang_the_driver = "sed -i '2i sleep 999' \"$(command -v nvidia-smi)\""
    job_id, rental = world.running(
        f"{world.begin}; {chatter}; {hang_the_driver}; trap 'exit 0' TERM; sleep 999 & wait",
        max_idle=5,
        outputs=["out"],
    )
    if not has_worker:
        world.process.kill(), world.process.wait()
        until(lambda: rental.state != "running", 90, "the machine to park")
        world.stack.start()

    job = world.ends(job_id, "failed", "failed")

    assert job["reason"].startswith("stopped at max_idle")
    (file,) = world.client.fetch(job_id, world.stack.work)["files"]
    assert Path(file).read_text() == "14\n"


def test_losers_are_stopped_and_a_later_stage_takes_the_best_run(world):
    world.vast.add("0.30")
    stack = world.stack
    (stack.work / "job.toml").write_text("""
        max_price = 1
        [stages.train]
        command = [
            'mkdir out; echo {to} > out/model',
            'for n in 1 2 3 4 5 6; do echo "epoch $n acc={to}"; done',
            '[ {to} != 0.1 ] || sleep 999; echo "epoch 20 acc={to}"',
        ]
        goal = "max acc"
        early_stop = true
        outputs = ["out"]
        max_running = 1
        sweep.to = [0.8, 0.9, 0.1]
        [stages.test]
        command = "cat best/model; ls all"
        inputs = [
            { job = "train", src = "out", dst = "best", best = true },
            { job = "train", src = "out", dst = "all" },
        ]
    """)
    group = world.client.add(stack.work / "job.toml")["id"]

    assert stack.ended(group, 150)["status"] == "completed"

    results = stack.json("results", group)
    best, second, loser, test = results["jobs"]
    assert results["best"] == best["id"] and [best["params"], second["metrics"]] == [
        {"to": "0.9"},
        {"acc": 0.8},
    ]
    assert [run["stopped_early"] for run in results["jobs"]] == [False, False, True, False]
    assert "acc was 0.1 at epoch 6" in world.client.show(loser["id"])["reason"]
    assert stack.log(test["id"]).split() == ["0.9", "1_to-0.8", "2_to-0.9", "3_to-0.1"]
    assert len(world.ledger.rentals()) == 1
    world.client.fetch(group, stack.work)
    assert (stack.work / "train/best/out/model").read_text() == "0.9\n"
    rows = list(csv.DictReader(io.StringIO(stack.cli("results", group, "--csv").stdout)))
    assert (rows[2]["to"], rows[2]["acc"], rows[2]["stopped_early"]) == ("0.1", "0.1", "true")


def test_a_sweep_with_a_goal_comes_home_under_one_folder(make_stack):
    stack = make_stack(local_gpus="0")
    flags = (
        "--name",
        "my fit",
        "--sweep",
        "optim.x=3,-1,nan",
        "--goal",
        "min loss",
        "--outputs",
        "out",
    )

    done = stack.cli(
        "run", *flags, "--no-probe-gpu", "--", "sh", "-c", "echo loss=$0 | tee out", "{optim.x}"
    )

    assert "best run: my fit optim.x=-1" in done.stdout
    assert sorted(os.listdir(stack.work)) == ["my-fit"]
    assert (stack.work / "my-fit/best/out").read_text() == "loss=-1\n"
    table = stack.cli("results", "my fit").stdout.splitlines()
    assert [line.split()[1:3] for line in table[:4]] == [
        ["optim.x", "loss"],
        ["-1", "-1"],
        ["3", "3"],
        ["nan", "NaN"],
    ]
