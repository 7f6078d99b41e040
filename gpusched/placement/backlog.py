"""How jobs with deadlines share what is limited: rentals, a group's slots and rare machines.

All times are seconds from now.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from gpusched.placement.offer import Offer

Place = tuple[str, str]  # a provider, and a claim or host there


class Due(NamedTuple):
    """A line of waiting jobs, each of which holds a slot for `run_s` on demand."""

    within_s: float
    run_s: float
    jobs: int


class Backlog:
    """Lines that share `size` slots. `busy_s` says when each of those `in_use` will be free."""

    def __init__(
        self,
        waiting: Mapping[str, Due],
        size: int,
        in_use: int = 0,
        busy_s: Callable[[], Iterable[float]] = tuple,
    ) -> None:
        self._waiting = dict(waiting)  # in the order of service, once they contend
        self._jobs = sum(due.jobs for due in waiting.values())
        self._size, self._free = size, size - in_use
        self._busy_s = cache(lambda: list(busy_s()))  # costly, and needed only if jobs contend
        self._taken_s: list[float] = []
        self._is_ordered = False
        self._spare_s: dict[str, float] | None = None

    def spare_s(self, key: str) -> float:
        """How long this line may delay before it, or one that is served after it, is late."""
        if key not in self._waiting or self._jobs <= self._free:
            return math.inf
        if self._spare_s is None:
            self._put_in_order()
            self._spare_s, least_s = {}, math.inf
            for each, slack_s in reversed(self._slack_s(self._waiting).items()):
                self._spare_s[each] = least_s = min(least_s, slack_s)
        return self._spare_s[key]

    def must_precede(self, key: str, run_s: float) -> str | None:
        """The line to serve first, if a job of `key` would make one late by taking a slot."""
        if not self._jobs or self._jobs - (key in self._waiting) < self._free:
            return None
        self._put_in_order()
        if (first := next(iter(self._waiting))) == key:
            return None
        slack_s = self._slack_s(_less_one(dict(self._waiting), key), run_s)
        return first if min(slack_s.values()) < 0 else None

    def take(self, key: str, run_s: float) -> None:
        if key != next(iter(self._waiting), None):  # otherwise all goes as it was planned
            self._spare_s = None
        self._jobs -= key in self._waiting
        self._free -= 1
        self._taken_s.append(run_s)
        _less_one(self._waiting, key)

    def excuse(self, key: str) -> None:
        """One job of the line runs somewhere else."""
        self._jobs, self._spare_s = self._jobs - (key in self._waiting), None
        _less_one(self._waiting, key)

    def drop(self, key: str) -> None:
        if due := self._waiting.pop(key, None):
            self._jobs, self._spare_s = self._jobs - due.jobs, None

    def _put_in_order(self) -> None:
        """Earliest deadline first is best for one slot; among several, a long job must lead."""
        if not self._is_ordered:
            lines = self._waiting.items()
            by_deadline = dict(sorted(lines, key=lambda line: line[1].within_s))
            by_start = dict(sorted(lines, key=lambda line: line[1].within_s - line[1].run_s))
            self._waiting = max(by_deadline, by_start, key=lambda o: min(self._slack_s(o).values()))
            self._is_ordered = True

    def _slack_s(self, waiting: Mapping[str, Due], *more_taken_s: float) -> dict[str, float]:
        """How early each line's last job ends, if each job takes the first slot to be free."""
        ends_s = sorted([0.0] * self._size + [*self._busy_s(), *self._taken_s, *more_taken_s])
        slots = [end_s for end_s in ends_s[-self._size :] if end_s < math.inf]
        return {
            key: due.within_s - _last_end_s(slots, due) if slots else -math.inf
            for key, due in waiting.items()
        }


def _less_one(waiting: dict[str, Due], key: str) -> dict[str, Due]:
    if due := waiting.get(key):
        waiting[key] = due._replace(jobs=due.jobs - 1)
        if due.jobs == 1:
            del waiting[key]
    return waiting


def _last_end_s(slots: list[float], due: Due) -> float:
    """Add a line's jobs to a heap of the times at which slots are free."""
    left, end_s = due.jobs, 0.0
    while left:
        # Slots that are within one run of each other take turns, so whole rounds can be skipped.
        if (rounds := (left - 1) // len(slots)) and max(slots) - slots[0] <= due.run_s:
            slots[:] = [free_s + rounds * due.run_s for free_s in slots]
            left -= rounds * len(slots)
        for _ in range(min(left, len(slots))):
            heapq.heapreplace(slots, end_s := slots[0] + due.run_s)
            left -= 1
    return end_s


class Backlogs:
    """Every limit that jobs with deadlines wait under. Each is planned as if it were alone."""

    def __init__(self, dues: Mapping[str, Due], rentals: Backlog) -> None:
        self._dues, self._rentals = dues, rentals
        self._of_group: dict[str | None, Backlog] = {}
        self._of_claim: defaultdict[Place, list[Backlog]] = defaultdict(list)
        self._of_line = {key: [rentals] for key in dues}

    def limit_group(self, group_id: str, keys: Collection[str], backlog: Backlog) -> None:
        self._of_group[group_id] = backlog
        for key in keys:
            self._of_line[key].append(backlog)

    def limit_machines(self, claims: Collection[Place], keys: Collection[str]) -> None:
        """These lines can be sure of nothing but these single machines."""
        backlog = Backlog({key: self._dues[key] for key in keys}, len(claims))
        for claim in claims:
            self._of_claim[claim].append(backlog)
        for key in keys:
            self._of_line[key].append(backlog)

    def spare_s(self, key: str) -> float:
        if (due := self._dues.get(key)) is None:
            return math.inf
        return min(due.within_s - due.run_s, *(each.spare_s(key) for each in self._of_line[key]))

    def must_precede(
        self, key: str, group_id: str | None, offer: Offer, run_s: float
    ) -> str | None:
        run_s = self._run_s(key, run_s)
        ahead = (each.must_precede(key, run_s) for each in self._used(group_id, offer))
        return next(filter(None, ahead), None)

    def take(self, key: str, group_id: str | None, offer: Offer, run_s: float) -> None:
        used = self._used(group_id, offer)
        for backlog in used:
            backlog.take(key, self._run_s(key, run_s))
        for backlog in self._of_line.get(key, ()):
            if backlog not in used:
                backlog.excuse(key)

    def drop(self, key: str) -> None:
        """The line cannot be served now, so no other should wait for it."""
        for backlog in self._of_line.get(key, ()):
            backlog.drop(key)

    def _run_s(self, key: str, otherwise_s: float) -> float:
        return self._dues[key].run_s if key in self._dues else otherwise_s

    def _used(self, group_id: str | None, offer: Offer) -> list[Backlog]:
        used = [self._rentals] if offer.rental else []
        if group_id in self._of_group:
            used.append(self._of_group[group_id])
        for claim in offer.claims:
            used += self._of_claim.get((offer.provider, claim), ())
        return list(dict.fromkeys(used))
