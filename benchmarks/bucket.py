"""A large job through a bucket, against rclone on the same S3 server, and a restore on a slow link.

Run from the repository's root: python -m benchmarks.bucket. Exits 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from unittest import mock

from s3fs import S3FileSystem

from benchmarks.faults.campaign import isolate
from gpusched.sandbox import Sandbox
from tests.support.gateway import Gateway
from tests.support.needs import need
from tests.support.s3 import BUCKET, Place, Seaweed
from tests.support.stack import Stack
from tests.support.waiting import until

MOST_THROUGH_WORKER = 0.01
LEAST_SHARE = 0.8
MOST_EXTRA_MB = 50
MOST_ENDING_S = 60
HOME_MBPS = 20
PATIENCE_S = 900
RCLONE_STREAMS = ["--s3-upload-concurrency=8", "--multi-thread-streams=8", "--s3-chunk-size=32M"]


class Rig:
    """A sandbox Vast market and a worker with the default timers, but for a quicker scan."""

    def __init__(self, parts, env):
        self.folder = Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="bucket-")))
        self.sandbox = parts.enter_context(Sandbox(self.folder / "markets"))
        self.vast, self.rentals = self.sandbox.market("vast"), self.sandbox.ledger.rentals
        self.host = self.vast.add("0.90", spot="0.30", stock=2)
        parts.enter_context(mock.patch.dict(os.environ, env))
        S3FileSystem.clear_instance_cache()  # it has kept an earlier server's address
        timers = dict.fromkeys(("poll_interval", "lease", "provider_timeout"))
        self.stack = parts.enter_context(
            Stack(self.folder, self.sandbox.env("vast") | env, **timers)
        )
        self.worker = self.stack.start()

    def peak_mb(self):
        status = Path(f"/proc/{self.worker.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1000

    def add(self, command, **fields):
        return self.stack.add(command, max_price=1, **fields)

    def completed(self, job_id):
        job = self.stack.ended(job_id, PATIENCE_S)
        assert job["status"] == "completed", job["reason"]
        return job


def write_random(path, megabytes):
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(10**6))


def copy_job(rig, megabytes):
    """Runs a job whose input is also its output, and returns it."""
    write_random(rig.stack.work / "data", megabytes)
    return rig.completed(rig.add("mv data out", inputs=["data"], outputs=["out"]))


def through_the_worker(server, megabytes):
    """The worker's share of the bytes, and how much more memory it needs than for 1% of them."""
    with ExitStack() as parts:
        place = Place(server, parts.enter_context(Gateway(server.port)))
        rig = Rig(parts, place.env | {"GPUSCHED_STORAGE_URL": place.url})
        copy_job(rig, megabytes // 100)
        small_mb = rig.peak_mb()
        write_random(rig.stack.work / "data", megabytes)
        held = rig.vast.fail("create", "hold")
        job_id = rig.add("mv data out", inputs=["data"], outputs=["out"])
        place.gateway.traffic.clear()  # `add` has uploaded the input, from the user's computer
        held.clear()
        rig.completed(job_id)
        rental = rig.rentals()[-1]
        relayed = place.gateway.traffic["worker"] + rental.bytes_in + rental.bytes_out
        extra_mb = rig.peak_mb() - small_mb
        rig.stack.client.fetch(job_id, rig.stack.work)
        subprocess.run(["cmp", "data", "out"], cwd=rig.stack.work, check=True)
        return relayed / (2e6 * megabytes), extra_mb


def our_times(rig, job_id):
    """For the download, the upload and the machine's end after it, with no worker up."""
    pattern = ".gpusched/*/agent"
    until(lambda: len(rig.rentals()) and rig.sandbox.ledger.live(), PATIENCE_S)
    home = rig.sandbox.home(rental := rig.rentals()[-1])
    rig.stack.event(job_id, "started", timeout=PATIENCE_S)
    (agent,) = home.glob(pattern)
    download_s = (agent / "ready").stat().st_mtime - (agent / "process").stat().st_mtime
    rig.worker.kill()
    os.sync()
    (rig.folder / "gate").touch()
    until((agent.parent / "exit").exists, PATIENCE_S)
    exited_at = (agent.parent / "exit").stat().st_mtime
    until(lambda: (agent.parent / "delivered").exists() or rental.ended_at, PATIENCE_S)
    delivered_at = time.time()
    until(lambda: rental.ended_at, PATIENCE_S)
    (rig.folder / "gate").unlink()
    rig.worker = rig.stack.start()
    rig.completed(job_id)
    return download_s, delivered_at - exited_at, max(rental.ended_at - delivered_at, 0)


def rclone_s(server, source, target):
    """The quicker of rclone's defaults and eight streams. It computes no checksum, as we do not."""
    remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENV_AUTH": "true"}
    remote["ENDPOINT"] = server.env()["AWS_ENDPOINT_URL"]
    env = server.env() | {f"RCLONE_CONFIG_STORE_{name}": value for name, value in remote.items()}
    copy = [need("rclone", "rclone"), "copyto", "-q", "--config=/dev/null", "--ignore-times"]
    copy += ["--ignore-checksum", "--s3-disable-checksum", source, target]
    times = []
    for options in ([], RCLONE_STREAMS):
        os.sync()
        began = time.perf_counter()
        subprocess.run([*copy, *options], env=env, check=True)
        times.append(time.perf_counter() - began)
    return min(times)


def speeds(megabytes, rounds):
    """Each round has a server of its own, so that the disk holds one round's data at a time."""
    seconds = {
        name: [] for name in ("download", "upload", "ending", "rclone download", "rclone upload")
    }
    for _ in range(rounds):
        with Seaweed() as server, ExitStack() as parts:
            rig = Rig(parts, server.env() | {"GPUSCHED_STORAGE_URL": f"s3://{BUCKET}/ours"})
            write_random(data := rig.stack.work / "data", megabytes)
            theirs = f"store:{BUCKET}/theirs"
            took = [rclone_s(server, data, theirs)]
            took.insert(0, rclone_s(server, theirs, rig.folder / "copy"))
            (rig.folder / "copy").unlink()
            held = rig.vast.fail("create", "hold")
            command = f"until [ -e {rig.folder}/gate ]; do sleep 0.1; done; mv data out"
            job_id = rig.add(command, inputs=["data"], outputs=["out"])
            os.sync()
            held.clear()
            for name, each in zip(seconds, [*our_times(rig, job_id), *took], strict=True):
                seconds[name].append(each)
    return {name: statistics.median(times) for name, times in seconds.items()}


def restore_idle_s(server, megabytes, *, with_bucket):
    """From the second machine's purchase to its command's start, on a slow home link."""
    with ExitStack() as parts:
        place = Place(server, parts.enter_context(Gateway(server.port)))
        rig = Rig(parts, place.env | {"GPUSCHED_STORAGE_URL": place.url} if with_bucket else {})
        save = f"head -c {megabytes}000000 /dev/urandom >saved/weights; touch saved/done; sleep 999"
        fields = {"checkpoint": "saved", "checkpoint_marker": "done", "checkpoint_every": 2}
        job_id = rig.add(f"[ -e saved/done ] || {{ {save}; }}", kind="spot", **fields)
        rig.stack.event(job_id, "checkpoint", timeout=PATIENCE_S)
        rig.host.real_mbps = place.gateway.mbps["worker"] = HOME_MBPS  # SSH, and the worker's S3
        rig.vast.preempt(rig.rentals()[0])
        events = rig.completed(job_id)["events"]
        started = [event["at"] for event in events if event["kind"] == "started"][-1]
        return datetime.fromisoformat(started).timestamp() - rig.rentals()[-1].created_at


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--restore-megabytes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    isolate()
    with Seaweed() as server:
        share, extra_mb = through_the_worker(server, options.megabytes)
        print(f"through the worker: {share:.2%} of the bytes, with {extra_mb:.0f} MB more memory")
        for with_bucket in (False, True):
            idle_s = restore_idle_s(server, options.restore_megabytes, with_bucket=with_bucket)
            how = "with a" if with_bucket else "without a"
            print(f"paid idle time of a restore {how} bucket: {idle_s:.1f} s")
    seconds = speeds(options.megabytes, options.rounds)
    shares = [seconds[f"rclone {way}"] / seconds[way] for way in ("download", "upload")]
    for way, of_rclone in zip(("download", "upload"), shares, strict=True):
        print(
            f"{way}: {options.megabytes / seconds[way]:.0f} MB/s, {of_rclone:.0%} of rclone's speed"
        )
    print(f"from the upload to the machine's end, with no worker: {seconds['ending']:.1f} s")
    met = share < MOST_THROUGH_WORKER and extra_mb < MOST_EXTRA_MB
    met = met and min(shares) >= LEAST_SHARE and seconds["ending"] < MOST_ENDING_S
    print("targets met" if met else "target missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
