"""Real Trainer and Lightning runs, each preempted in mid-run and in mid-save.

    python -m benchmarks.frameworks PYTHON [trainer] [lightning]

PYTHON has examples/finetune/requirements.txt installed, and stands for the image. The market is
the sandbox's Vast. Exits with 1 unless the weights equal those of an uninterrupted run.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from gpusched.sandbox import Sandbox
from gpusched.sandbox.image import Image
from tests.support.stack import QUICK, Stack
from tests.support.waiting import until

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune"
RUNS = {"trainer": ("job.toml", "train.py"), "lightning": ("lightning.toml", "train_lightning.py")}
PATIENCE_S = 1800
TIMERS = dict.fromkeys(QUICK) | {"scan_interval": 2, "poll_interval": 1, "rate_limit_scale": 0}


def image_env(python):
    """Downloads the model once. The runs then find it as if the image had it built in."""
    subprocess.run(
        [python, "-Bc", "import reviews; reviews.examples(); reviews.classifier()"],
        cwd=EXAMPLE,
        check=True,
        capture_output=True,
    )
    home = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    # One thread on the CPU gives the same sums every time.
    same_sums = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    offline = {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"}
    return {"HF_HOME": home, **offline, **same_sums}


def weights(folder):
    return hashlib.sha256((folder / "out/model.safetensors").read_bytes()).hexdigest()[:16]


def uninterrupted(python, script, env, folder):
    shutil.copytree(EXAMPLE, folder)
    subprocess.run([python, script], cwd=folder, env=env, check=True, capture_output=True)
    return weights(folder)


class Run:
    def __init__(self, sandbox, stack, job_file, script):
        self.sandbox, self.stack, self.script = sandbox, stack, script
        self.vast = sandbox.market("vast")
        for _ in range(3):
            self.vast.add("0.60", spot="0.20")
        shutil.copytree(EXAMPLE, stack.work, dirs_exist_ok=True)
        stack.start()
        self.id = stack.client.add(stack.work / job_file)["id"]

    def wait_for_a_save_on(self, attempt):
        def has_saved(job):
            if job["status"] not in ("pending", "running"):
                raise SystemExit(f"the job ended early: {job['reason']}\n{self.stack.log(self.id)}")
            order_ids = [order["id"] for order in job["orders"][attempt - 1 :]]
            return any(
                e["kind"] == "checkpoint" and e["order_id"] in order_ids for e in job["events"]
            )

        self.stack.until(self.id, has_saved, PATIENCE_S)
        (rental,) = self.sandbox.ledger.live()
        return rental

    def program(self, rental):
        home = self.sandbox.home(rental).resolve()
        for process in psutil.process_iter(["cmdline", "cwd"]):
            is_there = Path(process.info["cwd"] or "/").is_relative_to(home)
            if is_there and process.info["cmdline"][-1:] == [self.script]:
                return process
        raise SystemExit("the training ended before it could be preempted")

    def freeze(self, rental, *, in_a_save):
        """Stop the program while it is writing a large file, or while it is not."""
        program = self.program(rental)
        while True:
            if bool(being_written(program)) == in_a_save:
                program.suspend()
                until(lambda: program.status() == psutil.STATUS_STOPPED)
                if bool(found := being_written(program)) == in_a_save:
                    return found
                program.resume()

    def preempt(self, rental):
        self.vast.remove(rental.host)
        self.vast.preempt(rental)


def being_written(program):
    with suppress(FileNotFoundError):
        for file in program.open_files():
            if file.mode != "r" and (size := os.path.getsize(file.path)) > 10**6:
                return f"{Path(*Path(file.path).parts[-2:])}, at {size / 1e6:.0f} MB"
    return None


def interrupted(image, job_file, script, folder):
    with (
        Sandbox(folder / "market", ["vast"], image=image) as sandbox,
        Stack(folder, sandbox.env("vast"), **TIMERS) as stack,
    ):
        run = Run(sandbox, stack, job_file, script)
        rental = run.wait_for_a_save_on(attempt=1)
        run.freeze(rental, in_a_save=False)
        print("  preempting in mid-run")
        run.preempt(rental)

        rental = run.wait_for_a_save_on(attempt=2)
        print(f"  preempting in mid-save ({run.freeze(rental, in_a_save=True)})")
        # The half-written save stays in sight until the workers have found nothing more to store.
        stack.until(run.id, lambda job: "not being saved" in str(job["warnings"]), PATIENCE_S)
        run.preempt(rental)

        job = stack.ended(run.id, PATIENCE_S)
        for event in job["events"]:
            if event["kind"] in ("started", "checkpoint", "unsaved", "warning", "preempted"):
                print(f"  {event['kind']}: {event['message']}")
        for line in stack.log(run.id).splitlines():
            if line.startswith(("resuming", "starting", "checkpoints:")):
                print(f"  log: {line}")
        endings = [order["end_reason"] for order in job["orders"]]
        if endings != ["preempted", "preempted", "completed"] or sandbox.ledger.live():
            raise SystemExit(f"unexpected endings: {endings}\n{stack.log(run.id)}")
        if stack.log(run.id).count("resuming from") != 2:
            raise SystemExit(f"the job did not resume twice:\n{stack.log(run.id)}")
        if "-v1.ckpt" in stack.log(run.id):
            raise SystemExit("Lightning did not recognise its folder after a resume")
        stack.client.fetch(run.id, folder / "fetched")
        return weights(folder / "fetched")


def main(python, *names):
    python = os.path.abspath(python)
    env, are_equal = image_env(python), True
    for name in names or RUNS:
        job_file, script = RUNS[name]
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            resumed = interrupted(Image(python, env), job_file, script, Path(folder))
            plain = uninterrupted(python, script, env, Path(folder, "plain"))
        print(f"  weights: {resumed} after two preemptions, {plain} uninterrupted")
        are_equal &= resumed == plain
    return 0 if are_equal else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
