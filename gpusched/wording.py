"""How results are put in words. It loads no database code, so a server's clients start quickly."""

import math
from collections.abc import Sequence
from decimal import Decimal

from gpusched import results

NO_WORKER = "no worker is up; run `gpusched start`"
WAITING_ITS_TURN = "waiting for its turn"
ENDED = ("completed", "failed", "cancelled")


def overall_status(counts: results.Counts) -> str:
    """A group's status, from its jobs' counts. With all its jobs removed, it is cancelled."""
    ranked = ("running", "pending", "failed", "cancelled", "completed")
    return next((status for status in ranked if counts[status]), "cancelled")


def counts_in_words(counts: results.Counts) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "no jobs"


def gpu_use_in_words(use: results.GpuUse | None) -> str | None:
    if use is None:
        return None
    return "{percent}%, {memory_used_gb:.1f} of {memory_total_gb:.0f} GB".format(**use)


def some(paths: Sequence[str], most: int = 3) -> str:
    more = len(paths) - most
    return ", ".join(paths[:most]) + (f" and {more} more" if more > 0 else "")


def files_differ(paths: Sequence[str]) -> str:
    return (
        f"the job runs with its stored inputs, and your files differ ({some(paths)});"
        " `gpusched retry --update` sends them"
    )


def metric_of(goal: str | None) -> str:
    """The name in a goal such as "min loss". Empty where there is no goal."""
    return (goal or "").partition(" ")[2]


def columns(view: results.Results) -> tuple[list[str], list[str]]:
    """The names of a sweep's parameters, and those of its metrics with the goal's first."""
    params = dict.fromkeys(name for run in view["jobs"] for name in run["params"])
    metrics = dict.fromkeys(name for run in view["jobs"] for name in run["metrics"])
    return list(params), sorted(metrics, key=lambda name: name != metric_of(view["goal"]))


def rounded_up(usd_per_hour: float | Decimal) -> float:
    """To a tenth of a cent, so that the rate as it is shown would do as a limit."""
    return math.ceil(round(float(usd_per_hour) * 1000, 6)) / 1000
