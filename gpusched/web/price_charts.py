"""One chart for each kind of machine, with the limits of waiting jobs and of alerts drawn in."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from gpusched.services.dashboard import Histories, Machine
from gpusched.web.charts import Frame
from gpusched.web.formats import hourly

MOST_LIMITS = 5


def _plain(usd: Decimal) -> str:
    return hourly(usd).removesuffix("/h")


def chart(machine: Machine, histories: Histories, now: float, life_s: float) -> dict[str, Any]:
    amounts = [price for _, steps in histories for _, price in steps if price is not None]
    if not amounts:
        return {"machine": machine, "frame": None}
    last = min((s.usd_per_hour for s, _ in histories if s.usd_per_hour), default=amounts[-1])

    def nearest(limits: Iterable[Decimal]) -> list[Decimal]:
        return sorted(limits, key=lambda usd: abs(usd - last))[:MOST_LIMITS]

    limits = [
        (usd, f"{machine.waiting[usd]:,} waiting, {_plain(usd)}", "limit")
        for usd in nearest(machine.waiting)
    ] + [(usd, f"alert, {_plain(usd)}", "alert") for usd in nearest(machine.alerts)]
    # A limit far above every price would flatten the lines, so it is only named.
    ceiling = 3 * max(amounts)
    drawn = [limit for limit in limits if limit[0] <= ceiling]
    start = min(steps[0][0] for _, steps in histories if steps)
    frame = Frame.around(start, now, [*amounts, *(usd for usd, _, _ in drawn)])
    return {
        "machine": machine,
        "frame": frame,
        "lines": [(series, frame.path(steps, series.seen_at)) for series, steps in histories],
        "current_since": now - life_s,
        "rules": frame.rules(drawn),
        "above": [label for usd, label, _ in limits if usd > ceiling],
    }
