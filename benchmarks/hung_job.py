"""How long a hung job bills beyond its max_idle, on the sandbox and with the default timers.

Run from the repository's root: python -m benchmarks.hung_job. Exits 1 if that is over a minute.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.faults.campaign import isolate
from gpusched.sandbox import Sandbox
from tests.support.stack import QUICK, Stack
from tests.support.waiting import until

MAX_IDLE_S, MOST_EXTRA_S = 60, 60


def extra_s(has_worker):
    """From max_idle after its last output until its rent ends. The job ignores SIGTERM."""
    timers = dict.fromkeys(QUICK.keys() - {"rate_limit_scale"})
    with (
        tempfile.TemporaryDirectory(prefix="hung-") as name,
        Sandbox(Path(name, "markets"), ["vast"]) as sandbox,
        Stack(Path(name), sandbox.env(), **timers) as stack,
    ):
        sandbox.market("vast").add("0.30")
        worker, mark = stack.start(), stack.folder / "last output"
        command = f"trap '' TERM; sleep 12; echo last; touch out '{mark}'; sleep 9999"
        job_id = stack.add(command, max_price=1, max_idle=MAX_IDLE_S, outputs=["out"])
        until(mark.exists, 120)
        if not has_worker:
            worker.kill()
        (rental,) = sandbox.ledger.rentals()
        until(lambda: rental.state != "running", 300)
        seconds = time.time() - mark.stat().st_mtime - MAX_IDLE_S
        if not has_worker:
            stack.start()
        assert stack.ended(job_id, 300)["reason"].startswith("stopped at max_idle")
        return seconds


if __name__ == "__main__":
    isolate()
    with ThreadPoolExecutor() as threads:
        attended, alone = threads.map(extra_s, (True, False))
    print(f"the rent ends {attended:.0f} s after max_idle with a worker, {alone:.0f} s with none")
    sys.exit(max(attended, alone) > MOST_EXTRA_S)
