"""How quickly gpusched starts, buys and recovers, and what it costs to leave running.

    python -m benchmarks.responsiveness [help] [buying] [idle] [recovery]

The market is the sandbox's Vast. Settings are the defaults, except where a part says otherwise.
"""

import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from gpusched.sandbox import Sandbox
from tests.support.servers import Postgres, Redis
from tests.support.stack import QUICK, Stack
from tests.support.waiting import until


@contextmanager
def scene(**settings):
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox(Path(folder, "market")) as sandbox,
        Stack(Path(folder), sandbox.env("vast"), **dict.fromkeys(QUICK) | settings) as stack,
    ):
        yield stack, sandbox.market("vast"), sandbox.ledger


def spread(values):
    return f"median {statistics.median(values):.2f} s, worst {max(values):.2f} s of {len(values)}"


def help_time():
    with scene() as (stack, _, _):
        times = []
        for _ in range(10):
            began = time.monotonic()
            stack.cli("--help")
            times.append(time.monotonic() - began)
    return spread(times)


def buying():
    """From the search that first shows a fitting price to the create; a scan every 3 s."""
    with scene(scan_interval=3, poll_interval=1) as (stack, vast, ledger):
        host, delays = vast.add("0.41"), []
        stack.start()
        for round_ in range(5):
            vast.set_price(host, "0.41")
            job_id = stack.add(max_price=0.35, gpu="RTX 4090")
            stack.until(job_id, lambda job: "$0.41" in job["reason"])
            time.sleep(2.5)  # keeps this create clear of Vast's gap after the last one
            dropped_at = time.time()
            vast.set_price(host, "0.30")
            stack.ended(job_id)
            seen = next(call for call in ledger.calls("vast", "search") if call.at >= dropped_at)
            delays.append(ledger.calls("vast", "create")[round_].at - seen.at)
    return spread(delays)


def idle():
    """The embedded supervisor, worker and beat, while one job waits for its price."""
    with scene() as (stack, vast, _):
        vast.add("0.41")
        run = stack.spawn("gpusched", "run", "--command", "true", "--max-price", "0.35")
        until(lambda: "$0.41" in run.log.read_text())
        run.terminate()
        run.wait()
        processes = stack.running()

        def cpu_s():
            return sum(sum(process.cpu_times()[:4]) for process in processes)

        before = cpu_s()
        time.sleep(65)  # takes in one scan
        return f"{(cpu_s() - before) / 65:.1%} of a core over 65 s"


def recovery():
    """kill -9 of a worker that holds the leases of ten orders, which is then replaced."""
    with Postgres(durable=True) as postgres, Redis() as redis:
        urls = {"database_url": postgres.url(), "broker_url": redis.url}
        with scene(**urls, max_concurrent_jobs=10, rate_limit_scale=0) as (stack, vast, ledger):
            for _ in range(10):
                vast.add("0.30")
            booting = vast.fail("get", "hold", times=None)
            ids = [stack.add("sleep 999", max_price=1) for _ in range(10)]
            doomed, _ = stack.worker(), stack.beat()
            until(lambda: len(ledger.calls("vast", "get")) >= 10)
            doomed.kill()
            killed_at = time.monotonic()
            booting.clear()
            stack.worker()
            for job_id in ids:
                stack.event(job_id, "ready", timeout=300)
            return f"all ten moved on within {time.monotonic() - killed_at:.0f} s"


PARTS = {"help": help_time, "buying": buying, "idle": idle, "recovery": recovery}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(f"{name:10}{PARTS[name]()}", flush=True)
