"""The job that is replayed, and the recorded markets that it meets."""

from bisect import bisect_right
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from gpusched.placement.timing import History, Task
from gpusched.placement.timing.history import HOUR
from gpusched.placement.timing.terms import padded_s

LAUNCH_S = 720
WITH_MARGIN = "with_margin"  # the policy as the scheduler runs it; replayed only when named
# How much of the past a replayed policy is shown.
SHOWN_S = 7 * 24 * HOUR


class Job(NamedTuple):
    work_s: int
    deadline_s: int

    def task(self, began: float, left_s: float, margin: bool) -> Task:
        """As the policy is told it: exactly, or with the scheduler's margin on the work."""
        work_s: float = self.work_s
        if margin:
            left_s, work_s = padded_s(work_s, work_s - left_s), padded_s(work_s)
        return Task(left_s, began + self.deadline_s, LAUNCH_S, True, work_s)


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
