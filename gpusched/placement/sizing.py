"""How many machines to rent for jobs that can run one after another on each."""

import math
from typing import NamedTuple

from gpusched.placement.timing.terms import padded_s
from gpusched.spec import JobSpec

# What an hour of waiting for the whole sweep is worth, in hours of one machine.
_WORTH_OF_TIME = {"cost": 0.0, "auto": 1.0}


class Size(NamedTuple):
    machines: int
    why: str


def machines_for(
    spec: JobSpec, jobs: int, launch_s: float, compute_s: float | None, now: float
) -> Size:
    """Each further machine is paid for while it starts, and shortens the wait for the last job."""
    objective = spec.placement.objective
    worth = None if spec.placement.by_latency else _WORTH_OF_TIME.get(objective)
    if not spec.reuse:
        return Size(jobs, "reuse is false")
    if worth is None:
        return Size(jobs, f"the objective is {objective}")
    if compute_s is None and (worth or spec.deadline):
        return Size(jobs, "the run time is not known; see placement.compute_s")
    run_s = compute_s or 0

    def score(machines: int) -> float:
        return machines * launch_s + worth * math.ceil(jobs / machines) * run_s

    near = math.isqrt(int(worth * jobs * run_s / max(launch_s, 1)))
    best = min(range(1, min(jobs, 2 * near + 2) + 1), key=score)
    if spec.deadline is not None:
        rounds = max((spec.deadline - now - launch_s) // padded_s(run_s), 1)
        if (needed := math.ceil(jobs / rounds)) > best:
            return Size(needed, "fewer would miss the deadline")
    if best == jobs:
        return Size(best, "a job runs for longer than a machine takes to start")
    return Size(best, f"each takes {launch_s:.0f} s to start, and the objective is {objective}")
