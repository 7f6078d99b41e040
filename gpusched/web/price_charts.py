"""One chart for each kind of machine, with the limits of waiting jobs and of alerts drawn in."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from gpusched.placement import gpus
from gpusched.store import Session, prices
from gpusched.store.models import Job, PriceSeries
from gpusched.web.charts import Frame
from gpusched.web.formats import hourly

WIDTH = 560
MOST_LIMITS = 5


@dataclass(frozen=True)
class Machine:
    """A GPU and count: its price series, and how many jobs and alerts wait at each limit."""

    gpu: str
    gpu_count: int
    series: list[PriceSeries]
    waiting: Counter[Decimal]
    alerts: set[Decimal]


def machines(session: Session, lines: Sequence[tuple[Job, int]]) -> list[Machine]:
    """Those that most jobs wait for come first, then those with alerts."""
    series = defaultdict(list)
    for each in prices.series(session):
        series[each.gpu, each.gpu_count].append(each)
    alerts = prices.alerts(session)
    renting = [(job.spec, length) for job, length in lines if job.spec.get("max_price")]
    found = []
    for (gpu, count), its_series in series.items():
        waiting: Counter[Decimal] = Counter()
        for spec, length in renting:
            names = spec.get("gpu") or [gpu]
            if spec.get("gpu_count", 1) == count and any(gpus.matches(n, gpu) for n in names):
                waiting[Decimal(str(spec["max_price"]))] += length
        alerted = {a.max_price for a in alerts if a.gpu_count == count and gpus.matches(a.gpu, gpu)}
        its_series.sort(key=lambda each: (each.provider, each.kind))
        found.append(Machine(gpu, count, its_series, waiting, alerted))
    return sorted(found, key=lambda each: (-each.waiting.total(), not each.alerts, each.gpu_count))


def _plain(usd: Decimal) -> str:
    return hourly(usd).removesuffix("/h")


def chart(session: Session, machine: Machine, since: float, now: float) -> dict[str, Any]:
    histories = [
        (series, prices.history(session, series.id, since))
        for series in machine.series
        if series.seen_at > since
    ]
    amounts = [price for _, steps in histories for _, price in steps if price is not None]
    if not amounts:
        return {"machine": machine, "frame": None}
    limits = [
        (usd, f"{count:,} waiting, {_plain(usd)}", "limit")
        for usd, count in machine.waiting.most_common(MOST_LIMITS)
    ] + [(usd, f"alert, {_plain(usd)}", "alert") for usd in sorted(machine.alerts)[:MOST_LIMITS]]
    # A limit far above every price would flatten the lines, so it is only named.
    ceiling = 3 * max(amounts)
    drawn = [limit for limit in limits if limit[0] <= ceiling]
    start = min(steps[0][0] for _, steps in histories if steps)
    frame = Frame.around(WIDTH, start, now, [*amounts, *(usd for usd, _, _ in drawn)])
    return {
        "machine": machine,
        "frame": frame,
        "lines": [(series, frame.path(steps, series.seen_at)) for series, steps in histories],
        "rules": frame.rules(drawn),
        "above": [label for usd, label, _ in limits if usd > ceiling],
    }
