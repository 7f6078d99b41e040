"""The geometry of the charts. templates/charts.html draws it as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

Step = tuple[float, Decimal | None]  # a time, and the price from then on; None is out of stock
DAY_S = 86400
WIDTH, HEIGHT, TOP, BOTTOM = 600, 220, 10, 196  # the width is stretched to fit the page
LABEL_HEIGHT = 14


class Tick(NamedTuple):
    at: float
    label: str


class Rule(NamedTuple):
    """A limit, drawn across the chart."""

    y: float
    label_y: float
    label: str
    style: str


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    provider: str
    usd: Decimal


@dataclass(frozen=True)
class Frame:
    """Maps times or steps, and dollars or values, to a place in the picture."""

    start: float
    end: float
    low: float
    high: float
    tick: float
    width = WIDTH
    height = HEIGHT
    bottom = BOTTOM

    @classmethod
    def around(cls, start: float, end: float, amounts: Sequence[Decimal]) -> "Frame":
        low, high = float(min(amounts)), float(max(amounts))
        spread = max(high - low, high / 5, 0.004)
        tick = _round_step(spread / 4)
        low = max(math.floor((low - spread / 10) / tick), 0) * tick
        high = math.ceil((high + spread / 10) / tick) * tick
        return cls(start, max(end, start + 1), low, high, tick)

    @classmethod
    def around_values(cls, start: float, end: float, low: float, high: float) -> "Frame":
        tick = _round_step(max(high - low, abs(high) / 1000, 1e-30) / 5 if low or high else 1)
        lowest = math.floor(low / tick)
        highest = max(math.ceil(high / tick), lowest + 1)
        end = end if end > start else start + max(abs(start), 1)
        return cls(start, end, lowest * tick, highest * tick, tick)

    def x(self, at: float) -> float:
        return round((at - self.start) / (self.end - self.start) * WIDTH, 1)

    def y(self, usd: Decimal | float) -> float:
        return round(BOTTOM - (float(usd) - self.low) / (self.high - self.low) * (BOTTOM - TOP), 1)

    def _levels(self) -> list[float]:
        count = round((self.high - self.low) / self.tick)
        return [(round(self.low / self.tick) + index) * self.tick for index in range(count + 1)]

    def usd_ticks(self) -> list[Tick]:
        digits = (2 + (self.tick < 0.01)) * (self.tick < 1)
        return [Tick(self.y(usd), f"${usd:,.{digits}f}") for usd in self._levels()]

    def value_ticks(self) -> list[Tick]:
        return [Tick(self.y(value), f"{value:.5g}") for value in self._levels()]

    def step_ticks(self) -> list[Tick]:
        gap = _round_step((self.end - self.start) / 5)
        steps = range(math.ceil(self.start / gap), math.floor(self.end / gap) + 1)
        return [Tick(self.x(index * gap), f"{index * gap:,.10g}") for index in steps]

    def line(self, points: Sequence[tuple[float, float | None]]) -> str:
        """It has gaps where there is no value. A value beyond the frame is drawn at its edge."""
        moves, drawing = [], False
        for step, value in points:
            if value is not None:
                place = f"{self.x(step)} {self.y(min(max(value, self.low), self.high))}"
                moves.append(f"L{place}" if drawing else f"M{place}h0")
            drawing = value is not None
        return "".join(moves)

    def time_ticks(self) -> list[Tick]:
        span_s = self.end - self.start
        pattern = "%b %d" if span_s > 4 * DAY_S else "%a %H:%M" if span_s > 600 else "%H:%M:%S"
        times = (self.start + span_s * eighth / 8 for eighth in (1, 3, 5, 7))
        return [Tick(self.x(at), _day_and_time(at, pattern)) for at in times]

    def path(self, steps: Sequence[Step], until: float) -> str:
        """A stepped line with gaps while out of stock, or not looked at."""
        moves, drawing = [], False
        for x, price in self._thinned(steps):
            if drawing:
                moves.append(f"H{x}")
            if price is not None:
                moves.append(f"V{self.y(price)}" if drawing else f"M{x} {self.y(price)}")
            drawing = price is not None
        return "".join(moves) + (f"H{self.x(max(until, steps[-1][0]))}" if drawing else "")

    def _thinned(self, steps: Sequence[Step]) -> list[tuple[int, Decimal | None]]:
        """Keep each pixel's lowest and last step, so that no price dip is lost."""
        kept: list[tuple[int, Decimal | None]] = []
        for x, column in groupby(steps, lambda step: round(self.x(step[0]))):
            prices = [price for _, price in column]
            lowest = min((price for price in prices if price is not None), default=None)
            kept += [(x, price) for price in dict.fromkeys([lowest, prices[-1]])]
        return kept

    def rules(self, limits: Sequence[tuple[Decimal, str, str]]) -> list[Rule]:
        """Each (amount, label, style), with labels moved apart where they would overlap."""
        rules: list[Rule] = []
        for usd, label, style in sorted(limits, reverse=True):
            y = self.y(usd)
            free_y = rules[-1].label_y + LABEL_HEIGHT if rules else 0
            rules.append(Rule(y, max(y - 4, free_y), label, style))
        return rules

    def bars(self, days: Mapping[float, Mapping[str, Decimal]]) -> list[Bar]:
        bars, slot = [], self.x(self.start + DAY_S)
        for midnight, sums in days.items():
            x, below = self.x(midnight) + slot * 0.15, Decimal(0)
            for provider, usd in sorted(sums.items()):
                top = self.y(below + usd)
                bars.append(Bar(x, top, slot * 0.7, self.y(below) - top, provider, usd))
                below += usd
        return bars

    def day_ticks(self, midnights: Sequence[float]) -> list[Tick]:
        return [Tick(self.x(at + DAY_S / 2), _day_and_time(at, "%b %d")) for at in midnights]


def _round_step(least: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(least))
    return next(magnitude * m for m in (1, 2, 5, 10, 20) if magnitude * m >= least)


def _day_and_time(at: float, pattern: str) -> str:
    return datetime.fromtimestamp(at, UTC).strftime(pattern)
