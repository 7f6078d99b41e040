"""The job that is replayed, and the recorded markets that it meets."""

from bisect import bisect_right
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from gpusched.market.timing import History
from gpusched.market.timing.history import HOUR

LAUNCH_S = 720
# How much of the past a replayed policy is shown.
SHOWN_S = 7 * 24 * HOUR


class Job(NamedTuple):
    work_s: int
    deadline_s: int


class Outcome(NamedTuple):
    cost_usd: float
    missed: bool = False


@dataclass(frozen=True)
class SpotTrace:
    """Whether spot could be had at each tick. Traces of one `group` can stand in for each other."""

    name: str
    group: str
    tick_s: int
    in_stock: list[bool]


@dataclass(frozen=True)
class PriceTrace:
    """An on-demand price at each of its changes, watched until `end`."""

    name: str
    changes: list[tuple[float, float]]
    end: float


def index_at(history: History, time: float) -> int:
    """Which step of a history holds at `time`; -1 before it begins."""
    return bisect_right(history, time, key=itemgetter(0)) - 1


def shown(history: History, index: int) -> History:
    """What a policy may see while the step at `index` holds."""
    return history[max(index_at(history, history[index][0] - SHOWN_S), 0) : index + 1]
