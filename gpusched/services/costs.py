"""Spending by job, group, provider, user or day."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

from gpusched.billing import metering, shares
from gpusched.billing.budgets import DAY_S
from gpusched.errors import InputError
from gpusched.results import CostRow, Costs
from gpusched.runtime import Runtime
from gpusched.spec.units import named_duration
from gpusched.store import spending
from gpusched.store.orders import Order
from gpusched.text import plain

GROUPINGS = ("job", "group", "provider", "user", "day")


def _days(first: float, last: float, since: float) -> Iterator[tuple[str, float, float]]:
    first = max(first, since)
    for day in range(int(first // DAY_S), int(last // DAY_S) + 1):
        name = datetime.fromtimestamp(day * DAY_S, UTC).date().isoformat()
        yield name, max(day * DAY_S, since), (day + 1) * DAY_S


def report(runtime: Runtime, by: str, since: object) -> Costs:
    """`since` is a duration back from now, or None for all time."""
    now = runtime.now()
    first = 0 if since is None else now - named_duration("since", since)
    if by not in GROUPINGS:
        raise InputError(f"by: choose from {', '.join(GROUPINGS)}, not {by!r}")
    totals: dict[str, _Total] = {}
    with runtime.db.snapshot() as session:
        for order, job_name, group_name in spending.ledger(session, first, runtime.actor.scope):
            (instance, attempt, _), (began, until) = order, shares.period(order, now)
            key, name = {
                "job": (attempt.job_id, job_name),
                "user": (attempt.owner, attempt.owner),
                "group": (attempt.group_id or "", group_name or "(no group)"),
            }.get(by, (instance.provider, instance.provider))
            periods = (
                _days(began or now, until, first) if by == "day" else [(key, first, float("inf"))]
            )
            for key, start, end in periods:
                if share := metering.share_between(began, until, start, end):
                    blank = _Total(key, key if by == "day" else plain(name))
                    totals.setdefault(key, blank).add(order, share, now)
    total = sum((each.usd["total"] for each in totals.values()), Decimal(0))
    return {"by": by, "rows": [each.row() for each in totals.values()], "total_usd": _usd(total)}


def _usd(amount: Decimal) -> float:
    return round(float(amount), 6)


@dataclass
class _Total:
    id: str
    name: str
    orders: int = 0
    unbilled: int = 0
    usd: dict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))

    def add(self, order: Order, share: Decimal, now: float) -> None:
        cost = shares.cost(order, now)
        for part in ("rent", "disk", "traffic", "fees", "total"):
            self.usd[part] += getattr(cost, part) * share
        self.orders += 1
        for name, phase in shares.phases(order, now).items():
            self.usd[name] += phase.usd * share
        if (billed_usd := shares.billed_usd(order)) is not None:
            self.usd["billed"] += billed_usd * share
        elif order.instance.rental:
            self.unbilled += 1

    def row(self) -> CostRow:
        return {
            "id": self.id,
            "name": self.name,
            "orders": self.orders,
            "rent_usd": _usd(self.usd["rent"]),
            "disk_usd": _usd(self.usd["disk"]),
            "traffic_usd": _usd(self.usd["traffic"]),
            "fees_usd": _usd(self.usd["fees"]),
            "cost_usd": _usd(self.usd["total"]),
            "billed_usd": _usd(self.usd["billed"]) if "billed" in self.usd else None,
            "boot_usd": _usd(self.usd["boot"]),
            "setup_usd": _usd(self.usd["setup"]),
            "compute_usd": _usd(self.usd["compute"]),
            "idle_usd": _usd(self.usd["idle"]),
            "unbilled": self.unbilled,
        }
