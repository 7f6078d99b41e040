"""One chart for each kind of machine, with the limits of waiting jobs and of alerts drawn in."""

from decimal import Decimal
from typing import Any

from gpusched.services.dashboard import Histories, Machine
from gpusched.web.charts import Frame
from gpusched.web.formats import hourly

WIDTH = 560
MOST_LIMITS = 5


def _plain(usd: Decimal) -> str:
    return hourly(usd).removesuffix("/h")


def chart(machine: Machine, histories: Histories, now: float) -> dict[str, Any]:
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
