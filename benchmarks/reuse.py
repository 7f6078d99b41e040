"""What reusing machines saves: a sweep and the debug loop on the sandbox, and a simulated sweep.

Run from the repository's root: python -m benchmarks.reuse. Exits 1 if a target is missed.
"""

import json
import logging
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from unittest import mock

from benchmarks.faults.campaign import isolate
from gpusched.sandbox import Sandbox
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import submit
from gpusched.spec import parse_job
from tests.faults import model
from tests.faults.promises import Promises
from tests.support.stack import QUICK, Stack
from tests.support.waiting import until

MOST_MACHINE_TIME = 1.15
MOST_HANDOVER_S = 1.5
MOST_UPDATE_S = 3
UPDATES = 5


@contextmanager
def market():
    """A worker with the default timers, and three hosts that boot in 5 s."""
    with tempfile.TemporaryDirectory(prefix="reuse-") as name:
        folder, timers = Path(name), dict.fromkeys(QUICK.keys() - {"rate_limit_scale"})
        with (
            Sandbox(folder / "markets") as sandbox,
            Stack(folder, sandbox.env("vast"), **timers) as stack,
        ):
            for _ in range(3):
                sandbox.market("vast").add("0.30", boot_s=5)
            stack.start()
            yield sandbox.ledger, stack


def sweep():
    """Twelve jobs of 20 s with a setup of 10 s. Returns the machine time and each handover."""
    with market() as (ledger, stack):
        journal = stack.folder / "journal"
        note = f'echo "$HOME $(date +%s.%N)" >> {journal}'
        fields = {
            "sweep": {"n": list(range(12))},
            "max_running": 3,
            "outputs": ["out"],
            "max_price": 1,
        }
        group = stack.add(f"{note}; sleep 20; echo {{n}} > out; {note}", setup="sleep 10", **fields)
        assert stack.ended(group, 600)["status"] == "completed"
        until(lambda: not ledger.live())
        times = defaultdict(list)
        for home, at in map(str.split, journal.read_text().splitlines()):
            times[home].append(float(at))
        gaps = [b - a for each in times.values() for a, b in list(pairwise(each))[1::2]]
        return sum(each.ended_at - each.created_at for each in ledger.rentals()), gaps


def updates():
    """From typing `retry --update` until the changed line is in `gpusched logs -f`."""
    with market() as (_, stack):
        script, file = stack.work / "train.py", stack.work / "job.json"
        script.write_text("print('version 0')\n")
        fields = {
            "command": "python train.py; sleep 1",
            "setup": "sleep 10",
            "inputs": ["train.py"],
        }
        file.write_text(json.dumps(fields | {"max_price": 1, "keep_warm": "10m"}))
        job_id, seconds = stack.client.add(file)["id"], []
        for version in range(1, UPDATES + 1):
            stack.ended(job_id)
            script.write_text(f"print('version {version}')\n")
            began, log = time.monotonic(), ""
            stack.cli("retry", job_id, "--update")
            pieces = stack.client.logs(job_id, follow=True)
            while f"version {version}" not in log:
                log += next(pieces)
            seconds.append(time.monotonic() - began)
        return seconds


def simulated(**fields):
    """The real scheduler on a simulated clock. Returns machines, relative cost and hours."""
    boot_s, setup_s, run_s, jobs = 180, 300, 600, 100
    placement = {"compute_s": run_s, "setup_s": setup_s, "probe_transfer_mb": 0, "image_size_gb": 0}
    placement |= fields.pop("placement", {})
    fields |= {
        "command": f"{run_s} 0 {{n}}",
        "setup": str(setup_s),
        "sweep": {"n": list(range(jobs))},
    }
    spec = parse_job(
        fields | {"max_price": model.MAX_PRICE, "providers": "runpod", "placement": placement}
    )
    with mock.patch.object(model, "BOOT_S", boot_s):
        promises = Promises(None, max_concurrent_jobs=jobs)
        world, began = promises.world, promises.world.clock()
        promises.on_pause = lambda: None  # its checks read every row after every task
        try:
            submit.submit(world.runtime, submit.Submission(spec, SubmitContext()))
            while not promises.is_quiet():
                world.work(60)
            promises.check_the_end()
        finally:
            world.close()
    boxes = promises.ours()
    machine_s = sum(each.ended_at - each.created_at for each in boxes)
    least_s = boot_s + setup_s + jobs * run_s
    return len(boxes), machine_s / least_s, (max(each.ended_at for each in boxes) - began) / 3600


def main():
    isolate()
    logging.disable(logging.WARNING)
    machine_s, gaps = sweep()
    ratio, handover_s = machine_s / 285, statistics.median(gaps)
    print(f"sweep: {machine_s:.0f} s of machine time, {ratio:.2f} times the least possible")
    print(f"handover: median {handover_s:.2f} s, worst {max(gaps):.2f} s, of {len(gaps)}")
    seconds = updates()
    print(f"retry --update: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
    for name, fields in (
        ("one rental per job", {"reuse": False}),
        ("reuse", {}),
        ("objective cost", {"placement": {"objective": "cost"}}),
    ):
        machines, cost, hours = simulated(**fields)
        print(f"simulated, {name}: {machines} machines, {cost:.2f} times the bound, {hours:.1f} h")
    met = (
        ratio <= MOST_MACHINE_TIME and handover_s < MOST_HANDOVER_S and max(seconds) < MOST_UPDATE_S
    )
    print("targets met" if met else "target missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
