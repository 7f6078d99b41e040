"""A large checkpoint against plain `ssh cat` over a real sshd, and the cost of a local job.

Run from the repository's root: python -m benchmarks.checkpoint. Exits 1 if a target is missed.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import psutil

from gpusched.artifacts.store import Artifacts
from gpusched.remote.access import Access
from gpusched.remote.host import Host, Run
from tests.support.sshd import ssh_servers
from tests.support.waiting import until

LEAST_SHARE = 0.7
MOST_EXTRA_MB = 100
LOCAL_JOBS = 200


def timed(action):
    os.sync()  # so that neither side pays for the other's writes
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


def clocked(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def peak_mb():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def transfers(folder, artifacts, megabytes, rounds):
    run = Run(command="true", checkpoint="ckpt")
    seconds = defaultdict(list)
    with ssh_servers() as servers:
        access = Access(ssh=servers.rental(), root=str(folder))
        host = Host(access, "saving", servers.identity, None)
        host.stage(run, artifacts, None, None)
        host.start()
        until(lambda: host.poll(0).phase == "exited")
        weights = folder / "saving/run/work/ckpt/weights"
        with weights.open("wb") as file:
            for _ in range(megabytes):
                file.write(os.urandom(10**6))

        # The same cipher as ours, which is faster here than OpenSSH's default.
        plain = ["ssh", "-F", servers.config_file, "-c", "aes128-gcm@openssh.com"]
        plain += ["-o", "ProxyJump=none", "target"]
        before_mb = psutil.Process().memory_info().rss / 1e6
        for number in range(rounds):
            # Each side restores from the copy that it saved, so both ask as much of the memory.
            with tempfile.TemporaryFile(dir=folder) as saved:
                download, upload = [*plain, "cat", weights], [*plain, f"cat >{folder}/copy"]
                took, _ = timed(partial(subprocess.check_call, download, stdout=saved))
                seconds["plain save"].append(took)
                seconds["plain save and sync"].append(took + clocked(os.fsync, saved.fileno()))
                saved.seek(0)
                took, _ = timed(partial(subprocess.check_call, upload, stdin=saved))
                seconds["plain restore"].append(took)
            (folder / "copy").unlink()

            host.close()  # the plain copy pays for a new connection too
            took, pulled = timed(partial(host.pull_checkpoint, artifacts, "job", run, None, True))
            assert pulled.bytes == megabytes * 10**6
            seconds["save"].append(took)
            seconds["save and sync"].append(took + clocked(artifacts.bucket.sync, pulled.pointer))

            following = Host(access, f"restoring-{number}", servers.identity, None)
            took, _ = timed(partial(following.stage, run, artifacts, None, pulled.pointer))
            seconds["restore"].append(took)
            restored = folder / following.label / "run/work/ckpt/weights"
            subprocess.run(["cmp", weights, restored], check=True)
            following.end(clean=True)
            artifacts.remove_job("job")
        host.end(clean=True)
    speeds = {name: megabytes / statistics.median(times) for name, times in seconds.items()}
    return speeds, peak_mb() - before_mb


def local_job_cpu_ms(folder, artifacts):
    began = sum(os.times()[:4])
    for number in range(LOCAL_JOBS):
        host = Host(Access(ssh=None, root=str(folder)), f"local-{number}", None, None)
        run = Run(command="true", workdir=str(folder), log_file=f"{folder}/log/{number}")
        exited = threading.Event()
        host.stage(run, artifacts, None, None)
        host.start(exited.set)
        assert exited.wait(30) and host.poll(0).exit_code == 0
        host.pull_outputs(artifacts, "job", run)
        host.end(clean=True)
    return (sum(os.times()[:4]) - began) / LOCAL_JOBS * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="checkpoint-"))
    try:
        artifacts = Artifacts(str(folder / "store"), 10**12)
        print(f"a local job: {local_job_cpu_ms(folder, artifacts):.1f} ms of CPU")
        speeds, extra_mb = transfers(folder, artifacts, options.megabytes, options.rounds)
    finally:
        shutil.rmtree(folder)
    shares = {
        name: speeds[name] / speeds[f"plain {name}"] for name in speeds if "plain" not in name
    }
    for name, share in shares.items():
        print(f"{name}: {speeds[name]:.0f} MB/s, {share:.0%} of the same with ssh cat")
    print(f"extra memory: {extra_mb:.0f} MB")
    met = min(shares.values()) >= LEAST_SHARE and extra_mb < MOST_EXTRA_MB
    print("targets met" if met else "target missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
