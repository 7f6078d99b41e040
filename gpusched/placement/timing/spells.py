"""How long a spot market stays in stock or away, and what that makes worth doing.

The constants were fitted on recorded AWS spot availability: see docs/timing.md.
"""

import math
from typing import NamedTuple

from gpusched.placement.timing.history import HOUR, History

# The past fades with this time constant: markets change character within a day.
MEMORY_S = 12 * HOUR
# One spell of this length is assumed beside those seen, so an empty history gives an answer.
PRIOR_SPELL_S = HOUR
# Spells are heavy-tailed: one of age a has about LASTING * sqrt(mean spell * (a + YOUNG_S)) to go.
LASTING = 1.5
YOUNG_S = 0.1 * HOUR
# Spare time kept for later launches, per second of work, and what a second of it is worth.
RESERVE = 0.2
SPARE_VALUE = 0.2


class Forecast(NamedTuple):
    """The mean recent spell of each kind, and the age of the present one."""

    stock_s: float
    away_s: float
    age_s: float
    in_stock: bool

    def lasts_s(self) -> float:
        """How long the present spell, of either kind, is likely to go on."""
        mean_s = self.stock_s if self.in_stock else self.away_s
        return LASTING * math.sqrt(mean_s * (self.age_s + YOUNG_S))

    def survival(self, run_s: float) -> tuple[float, float]:
        """The chance that stock lasts `run_s` more, and the mean time that a try is billed."""
        age_s = self.age_s + YOUNG_S
        hazard = 2 * (math.sqrt(age_s + run_s) - math.sqrt(age_s))
        hazard /= LASTING * math.sqrt(self.stock_s)
        return math.exp(-hazard), run_s * -math.expm1(-hazard) / hazard if hazard else run_s

    def reserve_s(self, work_s: float, launch_s: float) -> float:
        """Spare time not to spend on waiting, as later spells of spot each need some to launch.

        It is larger when the wait looks long against the spell that would follow.
        """
        away_s = (
            self._replace(age_s=0.0, in_stock=False).lasts_s() if self.in_stock else self.lasts_s()
        )
        odds = away_s / self.stock_s
        return launch_s + RESERVE * work_s * math.pow(odds * odds * launch_s / HOUR, 0.2)

    def pays(
        self, ratio: float, work_s: float, spare_s: float, launch_s: float, running: bool
    ) -> bool:
        """Whether spot at `ratio` times the on-demand price will likely repay its launch.

        A launch costs rent and spare time, which is dearer the less there is of it. A job that is
        `running` on-demand also pays to come back if the spot machine is lost.
        """
        lasts_s = self.lasts_s()
        saving = 1 - ratio
        spare_cost = saving * SPARE_VALUE * work_s / max(spare_s, 1.0)
        lost = 1.0 if lasts_s < work_s else work_s / lasts_s
        useful_s = min(lasts_s, work_s)
        if running:
            return saving * useful_s > launch_s * (ratio + lost * (1 + 2 * spare_cost))
        return saving * (useful_s + launch_s) > launch_s * lost * (ratio + spare_cost)


class Spells(NamedTuple):
    """Decayed totals as they stood at `since`, the start of this spell (None if unknown)."""

    stock_s: float
    away_s: float
    cycles: float
    since: float | None
    in_stock: bool

    def forecast(self, now: float) -> Forecast:
        stock_s, away_s, cycles, since, in_stock = self
        age_s = 0.0 if since is None or now < since else now - since
        fade = math.exp(-age_s / MEMORY_S)
        present_s = MEMORY_S * (1 - fade)
        count = cycles * fade + 1
        return Forecast(
            (stock_s * fade + present_s * in_stock + PRIOR_SPELL_S) / count,
            (away_s * fade + present_s * (not in_stock) + PRIOR_SPELL_S) / count,
            age_s,
            in_stock,
        )


def tally_spells(history: History, in_stock: bool) -> Spells:
    stock_s = away_s = cycles = 0.0
    since, state = None, None
    for time, price in history:
        if (price is not None) == state:
            continue
        if since is not None:
            fade = math.exp(min(since - time, 0) / MEMORY_S)
            spell_s = MEMORY_S * (1 - fade)
            stock_s = stock_s * fade + (spell_s if state else 0)
            away_s = away_s * fade + (0 if state else spell_s)
            cycles = cycles * fade + 0.5
        since, state = time, price is not None
    # A quote may be fresher than its history: the spell has then only just begun.
    return Spells(stock_s, away_s, cycles, since if state == in_stock else None, in_stock)
