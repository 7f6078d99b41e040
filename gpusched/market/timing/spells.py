"""How long a spot market stays in stock, and how long it stays away.

Both are heavy-tailed: the longer a spell has lasted, the less likely it is to end soon. So the
model is a hazard (endings per second) for each band of a spell's age.
"""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

from gpusched.market.timing.history import History

HOUR = 3600.0
DAY = 24 * HOUR

# Where each age band starts: 0, 5 minutes, then doubling to 21 hours and over.
AGES = (0.0, *(300.0 * 2**n for n in range(9)))
WIDTHS = (*(end - start for start, end in pairwise(AGES)), AGES[-1])
# With no history, a spell is expected to last about as long again as it has.
PRIOR = tuple(0.8 / (age + width / 2 + HOUR / 4) for age, width in zip(AGES, WIDTHS, strict=True))
PRIOR_ENDINGS = 3.0
HALF_LIFE_S = 7 * DAY
MEMORY_S = 4 * HALF_LIFE_S

Hazards = tuple[float, ...]


class Spells(NamedTuple):
    """Hazards of losing and of regaining stock, and when the present spell began, if known."""

    loss: Hazards
    regain: Hazards
    since: float | None

    def age(self, now: float) -> float:
        return 0.0 if self.since is None else max(now - self.since, 0.0)

    def band(self, now: float) -> int:
        return bisect_right(AGES, self.age(now)) - 1

    def survival(self, now: float, run_s: float) -> tuple[float, float]:
        """The chance that stock lasts `run_s` more, and the mean time that it does last of that."""
        age = self.age(now)
        chance, mean_s = 1.0, 0.0
        for start, end, hazard in zip(AGES, (*AGES[1:], math.inf), self.loss, strict=True):
            inside = min(end, age + run_s) - max(start, age)
            if inside > 0:
                lost = -math.expm1(-hazard * inside)
                mean_s += chance * lost / hazard
                chance *= 1 - lost
        return chance, mean_s


def fit_spells(history: History, in_stock: bool) -> Spells:
    flips: list[tuple[float, bool]] = []
    for time, price in history:
        if not flips or flips[-1][1] != (price is not None):
            flips.append((time, price is not None))
    if not flips:
        return Spells(PRIOR, PRIOR, None)
    since = flips[-1][0] if flips[-1][1] == in_stock else None
    # Whole days only: the fit, and so the plan made from it, then changes once a day at most.
    cut = flips[-1][0] // DAY * DAY
    return Spells(_hazards(flips, True, cut), _hazards(flips, False, cut), since)


def _hazards(flips: list[tuple[float, bool]], in_stock: bool, cut: float) -> Hazards:
    """Endings over time at risk in each band, recent spells counting most, shrunk to the prior."""
    endings = [PRIOR_ENDINGS] * len(AGES)
    at_risk_s = [PRIOR_ENDINGS / hazard for hazard in PRIOR]
    for (start, state), (end, _) in pairwise(flips):
        if state != in_stock or start >= cut or end < cut - MEMORY_S:
            continue
        seen_to = min(end, cut)
        weight = 0.5 ** ((cut - seen_to) / HALF_LIFE_S)
        last = bisect_right(AGES, seen_to - start) - 1
        for band in range(last):
            at_risk_s[band] += weight * WIDTHS[band]
        at_risk_s[last] += weight * (seen_to - start - AGES[last])
        if end < cut:
            endings[last] += weight
    return tuple(count / time for count, time in zip(endings, at_risk_s, strict=True))
