"""Reading a price history: a step series of (time of change, price or None), oldest first."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

History = Sequence[tuple[float, float | None]]

HOUR = 3600.0
# Older prices say little about the next ones.
RECENT_S = 72 * HOUR


class Outlook(NamedTuple):
    """How a price limit fared over the last `span_s`.

    `typical_wait_s` is the median wait of a job that arrived while the limit was not met: 0 if it
    always was, and None if most such jobs would still be waiting.
    """

    share_met: float
    typical_wait_s: float | None
    span_s: float


def stretches(history: History, start: float, end: float) -> list[tuple[float, float | None]]:
    """(duration, price) of each step between two times, leaving out time before the history."""
    first = max(bisect_right(history, start, key=itemgetter(0)) - 1, 0)
    found = []
    for time, price in reversed(history[first:]):
        if time < start:
            time = start
        if time < end:
            found.append((end - time, price))
            end = time
    found.reverse()
    return found


def limit_outlook(history: History, limit: float, now: float) -> Outlook | None:
    """How often `limit` was met and the likely wait, or None with no history to tell from."""
    steps = stretches(history, float("-inf"), now)
    if not steps:
        return None
    met_s = open_gap_s = 0.0
    gaps = []
    for duration, price in steps:
        if price is None or price > limit:
            open_gap_s += duration
        else:
            met_s += duration
            if open_gap_s:
                gaps.append(open_gap_s)
            open_gap_s = 0.0
    span_s = met_s + sum(gaps) + open_gap_s
    return Outlook(met_s / span_s, _median_wait(gaps, open_gap_s), span_s)


def _median_wait(gaps: list[float], open_gap_s: float) -> float | None:
    """The wait that serves half of all arrivals in gaps. It serves min(wait, gap) of each gap."""
    unserved = (sum(gaps) + open_gap_s) / 2
    if not unserved:
        return 0.0
    for shorter, gap in enumerate(sorted(gaps)):
        wait = unserved / (len(gaps) - shorter)
        if wait <= gap:
            return wait
        unserved -= gap
    return None
