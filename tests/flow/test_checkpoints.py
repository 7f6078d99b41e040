"""What users are told about checkpoints, and results that survive trouble on the way home."""

import pickle
import shutil

import pytest

from tests.support.saves import trainer_files
from tests.support.waiting import until

SAVING = {"checkpoint": "ckpt", "checkpoint_every": 0.5}
NO_PROBE = {"probe_transfer_mb": 0}

# Saves as Trainer does, and resumes as `get_last_checkpoint` does. It stops in its third save.
TRAINER = """
import os, pathlib, pickle, time
saves = pickle.loads(pathlib.Path("saves").read_bytes())
begun = [int(path.name.split("-")[1]) for path in pathlib.Path("ckpt").glob("checkpoint-*")]
done = max(begun, default=0)
for name, content in saves.get(done, {}).items():
    assert pathlib.Path(f"ckpt/checkpoint-{done}/{name}").read_bytes() == content
print("resuming after", done)
os.makedirs("tb", exist_ok=True)
with open("ckpt/metrics.csv", "a", buffering=1) as metrics, open("tb/events", "w") as events:
    for step in range(done + 1, 5):
        os.mkdir(f"ckpt/checkpoint-{step}")
        for name, content in saves[step].items():
            while (step, name, done) == (3, "optimizer.pt", 0):
                print("paused", file=metrics)
                time.sleep(0.05)
            pathlib.Path(f"ckpt/checkpoint-{step}/{name}").write_bytes(content)
"""


def warnings(job):
    return "\n".join(job["warnings"])


def test_a_trainer_that_is_preempted_in_mid_save_resumes_from_the_save_before(world):
    world.vast.add("0.90", spot="0.20"), world.vast.add("0.90", spot="0.21")
    work = world.stack.work
    (work / "saves").write_bytes(pickle.dumps({step: trainer_files(step) for step in range(1, 5)}))
    (work / "train.py").write_text(TRAINER)
    job_id = world.add("python train.py", inputs=["train.py", "saves"], outputs=["tb"], **SAVING)

    stalled = world.stack.until(job_id, lambda job: "has no trainer_state.json" in warnings(job))
    assert stalled["last_save"]["name"] == "checkpoint-2"
    world.vast.preempt(world.ledger.live()[0])

    job = world.ends(job_id, "completed", "preempted", "completed")
    assert world.stack.log(job_id) == "resuming after 0\nresuming after 2\n"
    (warning,) = job["warnings"]
    assert "TensorBoard" in warning and "inside ckpt/" in warning
    fetched = world.stack.cli("fetch", job_id, "copy", "--checkpoint")
    assert "may not be the final save" in fetched.stderr


def test_a_job_that_is_not_being_saved_says_so_everywhere_until_it_is(make_world, inbox):
    world = make_world(notify_urls=inbox.url)
    world.vast.add("0.30")
    command = f"echo 1 >ckpt/state; {world.held}; touch ckpt/DONE; sleep 999"
    flags = ["--max-price=1", "--checkpoint=ckpt", "--checkpoint-every=2"]
    run = world.stack.spawn(
        "gpusched", "run", "--command", command, *flags, "--checkpoint-marker=DONE"
    )
    cause = "not being saved: the checkpoint folder has no DONE yet"

    until(lambda: cause in run.log.read_text(), what=world.stack.logs)
    until(lambda: any(cause in message for message in inbox.received))
    (job,) = world.client.status()["jobs"]
    shown = world.stack.cli("show", job["id"]).stdout
    assert f"warning: This job is {cause}" in shown
    assert "a preemption now would lose" in shown
    assert cause in world.stack.cli("status").stdout
    at_risk_s = world.client.show(job["id"])["work_at_risk_s"]
    assert at_risk_s >= 4

    world.let_go()
    saved = world.stack.event(job["id"], "checkpoint")
    assert cause not in warnings(saved)
    assert saved["work_at_risk_s"] < saved["orders"][0]["run_s"] + 2
    assert sum(cause in message for message in inbox.received) == 1


def test_a_save_that_cannot_be_known_as_finished_is_warned_of_at_once_and_at_the_resume(world):
    world.vast.add("0.90", spot="0.20"), world.vast.add("0.90", spot="0.21")
    job_id, rental = world.running(f"echo 1 | tee ckpt/a ckpt/b; {world.held}", **SAVING)

    assert "may store half a save" in warnings(world.stack.event(job_id, "checkpoint"))
    world.vast.preempt(rental)
    world.stack.event(job_id, "started", 2)

    assert "cannot tell whether that save was finished" in warnings(world.client.show(job_id))


def test_a_long_fetch_continues_where_it_stopped(make_world):
    world = make_world(output_grace=3)
    world.vast.add("0.30", real_mbps=8)
    size = 6_000_000
    command = f"head -c {size} /dev/urandom >out; cksum <out"
    job_id = world.add(command, outputs=["out"], placement=NO_PROBE)
    (rental,) = until(world.ledger.live)

    until(lambda: rental.bytes_out > 4_000_000, what=world.stack.logs)  # past the grace, at 1 MB/s
    world.vast.machines.hang_up(rental)

    world.ends(job_id, "completed", "completed")
    world.client.fetch(job_id, world.stack.work)
    assert rental.bytes_out < size * 1.4
    fetched = world.stack.spawn("sh", "-c", "cksum <out")
    fetched.wait()
    assert fetched.log.read_text() == world.stack.log(job_id)


@pytest.mark.parametrize("loss", ["wiped", "pruned"])
def test_a_retry_without_its_checkpoint_starts_afresh_and_says_so(make_world, loss):
    world = make_world(retention=1 if loss == "pruned" else None)
    world.vast.add("0.30")
    command = f"[ ! -e ckpt/state ] || exit 7; echo 1 >ckpt/state; {world.held}"
    job_id, _ = world.running(command, **SAVING)
    world.stack.event(job_id, "checkpoint")
    world.client.cancel(job_id)
    world.ends(job_id, "cancelled")
    if loss == "wiped":
        shutil.rmtree(world.stack.home / "artifacts")
    else:
        world.stack.until(job_id, lambda job: not job["has_checkpoint"])
    world.let_go()

    assert "starts afresh" in world.stack.cli("retry", job_id).stderr

    job = world.ends(job_id, "completed", "cancelled", "completed")
    assert "starts afresh" in warnings(job)


def test_a_save_made_on_the_stop_signal_is_kept(world):
    world.vast.add("0.30")
    (world.stack.work / "train.py").write_text(
        "import pathlib, signal, sys, time\n"
        "def save(*_):\n"
        "    time.sleep(0.3)\n"
        "    pathlib.Path('ckpt/a').write_text('a'), pathlib.Path('ckpt/b').write_text('b')\n"
        "    print('saved')\n"
        "    sys.exit(0)\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "print('ready')\n"
        "time.sleep(999)\n"
    )
    job_id = world.add("python train.py | tee log", inputs=["train.py"], checkpoint="ckpt")
    until(lambda: "ready" in world.stack.log(job_id), what=world.stack.logs)

    world.client.cancel(job_id)

    world.ends(job_id, "cancelled")
    assert world.stack.log(job_id) == "ready\nsaved\n"
    assert len(world.client.fetch(job_id, world.stack.work, checkpoint=True)["files"]) == 2


def test_secrets_are_masked_in_the_stored_log(make_world):
    secret = "it's-hunter2-or-longer"
    world = make_world(env={"GPUSCHED_SECRET_TOKEN": secret})
    world.vast.add("0.30")
    halves = f'printf "key %.9s" "$TOKEN"; {world.held}; echo "$TOKEN" | cut -c10-'
    job_id, _ = world.running(f'{halves}; set -x; : "$TOKEN"', secrets=["TOKEN"])
    until(lambda: world.stack.log(job_id) == "key ", what=lambda: world.stack.log(job_id))
    world.let_go()

    world.ends(job_id, "completed")

    log = world.stack.log(job_id)
    assert log.startswith(f"key {'*' * len(secret)}\n+")
    assert "hunter2" not in log
