"""The real worker, with a file in place of each machine: python -m ...simulated FOLDER.

Only `Host` and the two probes are replaced. A lost machine's file goes on answering, so that
nothing but the provider's listing can give the loss away.
"""

import json
import runpy
import sys
import time
from functools import partial
from pathlib import Path

from gpusched.lifecycle import context
from gpusched.remote import probes
from gpusched.remote.cache import Survey
from gpusched.remote.host import RunStatus
from gpusched.remote.run_status import Activity


def log_line(step):
    return f"step {step:06} loss={1 / (step + 1):.6f}\n".encode()


REPORT_S, LINE_BYTES = 10, len(log_line(0))
WITH_METRICS = "with metrics"  # a file that switches the jobs' output and samples on


def begin(folder, label, started_at, length_s):
    (folder / label).write_text(json.dumps([started_at, length_s]))


class SimulatedHost:
    """Runs `sleep N`, which can use its GPU and print a loss every ten seconds."""

    def __init__(self, folder, access, label, *_):
        self.folder, self.label = folder, label

    def connect(self):
        return "simulated"

    def stage(self, run, *_):
        self.length_s = float(run.command.split()[1])
        return 0

    def start(self, on_exit):
        begin(self.folder, self.label, time.time(), self.length_s)

    def poll(self, log_offset, limit_s):
        started_at, length_s = json.loads((self.folder / self.label).read_text())
        if (elapsed_s := time.time() - started_at) < length_s:
            if not (self.folder / WITH_METRICS).exists():
                return RunStatus("running", elapsed_s=elapsed_s)
            steps = range(log_offset // LINE_BYTES, int(elapsed_s / REPORT_S))
            log, sample = b"".join(map(log_line, steps)), Activity(0, 0, elapsed_s, 95, 20, 24)
            return RunStatus("running", elapsed_s=elapsed_s, log=log, activity=sample)
        return RunStatus("exited", 0, elapsed_s=length_s)

    def await_exit(self, timeout_s):
        return False

    def survey(self, *_):
        return Survey()

    def vacate(self, how):
        return ""

    def close(self):
        pass


if __name__ == "__main__":
    context.Host = partial(SimulatedHost, Path(sys.argv[1]))
    probes.probe_machine = lambda *_: probes.MachineReport({})
    probes.probe_network = lambda *_: probes.NetworkReceipt(900, 900, 2_000_000, 1, "")
    sys.argv = ["workers", "worker"]
    runpy.run_module("workers", run_name="__main__")
