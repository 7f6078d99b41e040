"""Spending by job, group, provider or day."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from decimal import Decimal

from gpusched.billing import metering
from gpusched.billing.budgets import DAY_S
from gpusched.errors import InputError
from gpusched.runtime import Runtime
from gpusched.services.views import View
from gpusched.store import spending
from gpusched.store.models import Order
from gpusched.text import plain

GROUPINGS = ("job", "group", "provider", "day")
AMOUNTS = ("rent_usd", "disk_usd", "traffic_usd", "fees_usd", "cost_usd", "billed_usd")


def _days(order: Order, since: float, now: float) -> Iterator[tuple[str, float, float]]:
    first, last = max(order.held_from or now, since), order.held_until or now
    for day in range(int(first // DAY_S), int(last // DAY_S) + 1):
        name = datetime.fromtimestamp(day * DAY_S, UTC).date().isoformat()
        yield name, max(day * DAY_S, since), (day + 1) * DAY_S


def report(runtime: Runtime, by: str, since: float) -> View:
    """`billed_usd` sums the orders that the provider has billed; `unbilled` counts the rest."""
    if by not in GROUPINGS:
        raise InputError(f"by: choose from {', '.join(GROUPINGS)}, not {by!r}")
    rows: dict[str, View] = {}
    now = runtime.now()
    with runtime.db.read() as session:
        for order, job_name, group_name in spending.ledger(session, since):
            key, name = {
                "job": (order.job_id, job_name),
                "group": (order.group_id or "", group_name or "(no group)"),
            }.get(by, (order.provider, order.provider))
            periods = _days(order, since, now) if by == "day" else [(key, since, float("inf"))]
            for key, start, end in periods:
                if share := metering.share_between(order, start, end, now):
                    blank = {"id": key, "name": key if by == "day" else plain(name), "orders": 0}
                    blank |= dict.fromkeys(AMOUNTS, Decimal(0)) | {"billed_usd": None}
                    _add(rows.setdefault(key, blank | {"unbilled": 0}), order, share, now)
    total = sum(row["cost_usd"] for row in rows.values())
    for row in rows.values():
        row |= {k: round(float(row[k]), 6) for k in AMOUNTS if row[k] is not None}
    return {"by": by, "rows": list(rows.values()), "total_usd": round(float(total), 6)}


def _add(row: View, order: Order, share: Decimal, now: float) -> None:
    cost = metering.cost(order, now)
    for part, amount in (asdict(cost) | {"cost": cost.total}).items():
        row[f"{part}_usd"] += amount * share
    row["orders"] += 1
    if order.billed_usd is not None:
        row["billed_usd"] = (row["billed_usd"] or 0) + order.billed_usd * share
    elif order.rental:
        row["unbilled"] += 1
