"""Bring a huge log from a machine over real SSH, and read it back."""

import subprocess
import time
from contextlib import suppress

import psutil

from benchmarks.scale.rig import RENTAL, Figure, installation, megabytes, under
from tests.support.waiting import until

SIZES = {"mb": 1000}
LINE = "step 1000 loss 0.123456 lr 0.000300 tokens/s 123456 grad_norm 1.234567"
_DATABASE_MB = "SELECT pg_database_size(current_database()) / 1e6"


def run(mb):
    with installation() as rig:
        rig.market.add("0.30")
        worker = psutil.Process(rig.start()[0].pid)
        idle_mb, database_mb, began = megabytes(worker), rig.one(_DATABASE_MB), time.time()
        job = rig.client.add(command=f"yes {LINE} | head -c {mb * 10**6}", **RENTAL)["id"]
        peak_mb = _peak_mb(worker, lambda: rig.one("SELECT finished_at FROM jobs"))
        yield Figure(f"job {rig.client.show(job)['status']} after", f"{time.time() - began:.0f} s")
        yield under(f"worker growth from {idle_mb:.0f} MB", peak_mb - idle_mb, 250, "MB")
        yield under("database growth", float(rig.one(_DATABASE_MB) - database_mb), 5, "MB")

        copy = rig.stack.work / "log"
        with copy.open("wb") as output:
            reader = rig.stack.spawn(
                "gpusched", "logs", job, stdout=output, stdin=subprocess.DEVNULL
            )
        reader_mb = _peak_mb(psutil.Process(reader.pid), lambda: reader.poll() is not None)
        yield under("memory of gpusched logs", reader_mb, 250, "MB")
        size = copy.stat().st_size
        yield Figure("bytes read back", str(size), f"at least {mb} MB", size >= mb * 10**6)


def _peak_mb(process, is_done):
    seen = []

    def sample():
        with suppress(psutil.NoSuchProcess):
            seen.append(megabytes(process))
        time.sleep(0.05)
        return is_done()

    until(sample, 600, "the log")
    return max(seen)
