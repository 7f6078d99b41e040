"""100 trivial commands on 4 slots, start-up included, beside the tools that people use for it.

    python -m benchmarks.local_queue [--peers VENV] [--only NAME ...]

The peers are installed from PyPI into an environment of their own, made if VENV lacks them.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.stack import isolated_environment

JOBS, SLOTS, ROUNDS = 100, ["0", "1", "2", "3"], 3
PEERS = ("simple-gpu-scheduler", "submitit", "gpuqueue", "mle-scheduler")

SUBMITIT = f"""
import submitit
from concurrent.futures import ThreadPoolExecutor
executor = submitit.LocalExecutor("submitit")
job = submitit.helpers.CommandFunction(["true"], verbose=False)
with ThreadPoolExecutor({len(SLOTS)}) as slots:
    list(slots.map(lambda _: executor.submit(job).result(), range({JOBS})))
"""
MLE = f"""
from mle_scheduler import MLEQueue
open("job.py", "w").close()
open("config.yaml", "w").close()
MLEQueue("local", "job.py", config_filenames=["config.yaml"], experiment_dir="runs",
         random_seeds=list(range({JOBS})), max_running_jobs={len(SLOTS)}).run()
"""


def commands(peers):
    """For each tool: its argv, and how often it is run. The slow ones run once."""
    tools, python = peers / "bin", peers / "bin/python"
    return {
        "gpusched": (["gpusched", "queue", "--available_gpus", *SLOTS], ROUNDS),
        "simple-gpu-scheduler": ([tools / "simple_gpu_scheduler", "--gpus", *SLOTS], ROUNDS),
        "submitit": ([python, "-c", SUBMITIT], 1),
        "gpuqueue": ([tools / "gpuqueue", *["true"] * JOBS, "--available_gpus", *SLOTS], 1),
        "mle-scheduler": ([python, "-c", MLE], 1),
    }


def seconds(argv, folder, peers):
    environment = isolated_environment() | {"GPUSCHED_HOME": f"{folder}/home"}
    environment["PATH"] = f"{peers}/bin:{environment['PATH']}"
    began = time.monotonic()
    subprocess.run(
        argv, input=b"true\n" * JOBS, cwd=folder, env=environment, check=True, capture_output=True
    )
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--only", nargs="+")
    options = parser.parse_args()
    peers = options.peers.absolute()
    if not (peers / "bin/gpuqueue").exists():
        subprocess.run([sys.executable, "-m", "venv", peers], check=True)
        subprocess.run([peers / "bin/pip", "install", "-q", *PEERS], check=True)

    ours = None
    for name, (argv, rounds) in commands(peers).items():
        if name in (options.only or [name]):
            with tempfile.TemporaryDirectory() as folder:
                times = [seconds(argv, folder, peers) for _ in range(rounds)]
            median = statistics.median(times)
            ours = median if name == "gpusched" else ours
            ratio = f"{median / ours:5.2f} times ours" if ours else ""
            runs = " ".join(f"{each:.2f}" for each in times)
            print(f"{name:22}{median:7.2f} s  {ratio}  (runs: {runs})", flush=True)


if __name__ == "__main__":
    main()
