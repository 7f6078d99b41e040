"""The order of a sweep's runs by its goal."""

import math
from collections.abc import Mapping, Sequence

from gpusched.metrics.early_stop import standing
from gpusched.store.models import Job

Values = Mapping[str, Mapping[str, float | None]]  # the last ones, by job and name


def goal_of(runs: Sequence[Job]) -> str | None:
    """In a pipeline, that of its first sweep that has one."""
    with_goals = [job for job in runs if job.spec.get("goal")]
    first = min(with_goals, key=lambda job: "params" not in job.origin, default=None)
    return first.spec["goal"] if first else None


def best_first(runs: Sequence[Job], values: Values) -> tuple[Job | None, list[Job]]:
    """The best run, if one has reported the goal and not failed, and all of them in order."""
    goal = goal_of(runs)
    direction, _, name = (goal or "").partition(" ")

    def key(job: Job) -> tuple[int, float]:
        value = values.get(job.id, {}).get(name) if job.spec.get("goal") == goal else None
        score = -value if value and direction == "max" else value
        return standing(job.status, job.stopped_early, score)

    ranked = sorted(runs, key=key)
    has_best = ranked and key(ranked[0]) < standing("failed", False, -math.inf)
    return ranked[0] if has_best else None, ranked
