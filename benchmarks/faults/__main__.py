"""Run from the repository's root: python -m benchmarks.faults. Exits 1 if a target is missed."""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.faults import report
from benchmarks.faults.campaign import run_campaign
from benchmarks.faults.guards import GUARDS
from benchmarks.faults.scene import Plan
from benchmarks.faults.strikes import KINDS

STACKS = ("production", "embedded")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    add = parser.add_argument
    add("--stacks", nargs="+", choices=STACKS, default=STACKS, help="they run side by side")
    add("--seed", type=int, default=1)
    add("--jobs", type=int, default=1010, help="per stack")
    add("--faults", type=int, default=700, help="per stack")
    add("--at-once", type=int, default=40, help="unfinished jobs per stack")
    add("--poll-s", type=float, default=2, help="the poll interval, which sets the other timers")
    add("--job-s", type=float, default=20, help="a job's mean length")
    add("--two-nodes", type=float, default=0.15, help="the share of jobs that have two nodes")
    add("--bucket", action="store_true", help="keep artifacts in an S3 server")
    add(
        "--outages", type=int, default=0, help="per stack: times that every worker is down for long"
    )
    add("--kinds", nargs="+", choices=KINDS, default=(), help="only these faults")
    add("--break", dest="broken_guard", choices=GUARDS, help="disable a guard in the workers")
    add("--keep", type=Path, help="a new folder for the logs, the journal and results.json")
    options = vars(parser.parse_args())
    stacks, keep = options.pop("stacks"), options.pop("keep")
    if keep and keep.exists():
        parser.error(f"--keep: {keep} exists; name a new folder")

    with (
        tempfile.TemporaryDirectory(prefix="faults-") as scratch,
        ProcessPoolExecutor(len(stacks), multiprocessing.get_context("spawn")) as processes,
    ):
        folder = (keep or Path(scratch)).resolve()
        runs = {
            stack: processes.submit(run_campaign, Plan(stack, **options), folder / stack)
            for stack in stacks
        }
        results = {stack: run.result() for stack, run in runs.items()}
        (folder / "results.json").write_text(json.dumps(results, indent=1))
    print("\n".join(report.lines(results)))
    missed = report.missed_targets(results)
    print(f"MISSED: {'; '.join(missed)}" if missed else "All targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
