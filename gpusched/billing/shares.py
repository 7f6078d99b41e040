"""Each order's share of its instance's cost.

At any moment the open orders pay in proportion to their GPUs. The instance keeps a running cost per
GPU, so a share can be read without the other orders. The last order pays all that is left, which
makes the shares add up exactly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_FLOOR, Decimal
from typing import NamedTuple

from pydantic import TypeAdapter

from gpusched.billing import metering
from gpusched.billing.metering import Cost
from gpusched.placement.offer import MICRO
from gpusched.store.models import Instance, Json
from gpusched.store.orders import Order

_NOTHING = Cost()


@dataclass(frozen=True)
class Split:
    """Stored as `Instance.split`. It is brought up to date whenever an order comes or goes."""

    gpus: int  # of the open orders
    metered: Cost = _NOTHING  # the instance's cost at that time
    per_gpu: Cost = _NOTHING  # what one GPU has paid since the instance began
    booked: Cost = _NOTHING  # to the orders that have left

    def up_to(self, metered: Cost) -> "Split":
        added = (metered - self.metered) * (1 / Decimal(self.gpus)) if self.gpus else _NOTHING
        return replace(
            self, metered=metered if self.gpus else self.metered, per_gpu=self.per_gpu + added
        )


_SPLIT, _COST = TypeAdapter(Split), TypeAdapter(Cost)


def stored(split: Split) -> Json:
    return dict(_SPLIT.dump_python(split, mode="json"))


def weight(gpus: Sequence[int] | None) -> int:
    """An order that has its machine to itself counts as one GPU."""
    return len(gpus or [0])


def _split(order: Order) -> Split:
    split = order.instance.split
    return _SPLIT.validate_python(split) if split else Split(weight(order.allocation.gpus))


def fraction(order: Order) -> Decimal:
    """The part of its instance's rate that an open order pays now."""
    split = order.instance.split
    return Decimal(weight(order.allocation.gpus)) / (split["gpus"] or 1) if split else Decimal(1)


def cost(order: Order, now: float) -> Cost:
    """The booked charges of a closed order, or what an open one has cost so far."""
    if order.closed_at is not None:
        return metering.summed(order.attempt.charges)
    metered = metering.cost(order.instance, now)
    if order.instance.split is None:
        return metered
    split, gpus = _split(order), weight(order.allocation.gpus)
    if split.gpus == gpus:
        return metered - split.booked
    before = _COST.validate_python(order.allocation.joined or {})
    return ((split.up_to(metered).per_gpu - before) * gpus).rounded()


def booked_to_others(order: Order) -> Cost:
    return _split(order).booked


def spent(order: Order, now: float) -> Decimal:
    """The cost that budgets count: with any fee that may fall due, or the bill if higher."""
    instance = order.instance
    whole, share = metering.cost(instance, now), cost(order, now).total
    fee_to_come = Decimal(instance.offer.get("creation_fee_usd", 0)) - whole.fees
    billed = (instance.billed_usd or Decimal(0)) * (share / whole.total if whole.total else 1)
    return max(share + fee_to_come * fraction(order), billed).quantize(MICRO)


def billed_usd(order: Order) -> Decimal | None:
    """Its part of the provider's bill. A shared instance's is divided once it has closed."""
    return order.allocation.billed_usd if order.instance.split else order.instance.billed_usd


def join(instance: Instance, gpus: Sequence[int] | None, now: float) -> Json:
    """Count a new order in. Returns its `Allocation.joined`."""
    split = _SPLIT.validate_python(instance.split).up_to(metering.cost(instance, now))
    instance.split = stored(replace(split, gpus=split.gpus + weight(gpus)))
    return dict(_COST.dump_python(split.per_gpu, mode="json"))


def leave(order: Order, now: float, needed_until: float | None = None) -> Cost:
    """Count an order out, and return its cost.

    The others pay from `needed_until`, if that is later than the last change.
    """
    instance, split = order.instance, _split(order)
    is_steady = instance.rent_until is None and (instance.rent_from or now) <= (needed_until or 0)
    if (
        needed_until
        and is_steady
        and metering.cost(instance, needed_until).rent >= split.metered.rent
    ):
        now = min(now, needed_until)
    final, split = cost(order, now), split.up_to(metering.cost(instance, now))
    gpus = split.gpus - weight(order.allocation.gpus)
    instance.split = stored(replace(split, gpus=gpus, booked=split.booked + final))
    return final


def period(order: Order, now: float) -> tuple[float | None, float]:
    """From when until when the order paid for its machine."""
    instance, attempt, allocation = order
    until = min(instance.held_until or now, allocation.left_at or now)
    if instance.held_from is None or order.id == instance.id:
        return instance.held_from, until
    return min(max(instance.held_from, attempt.created_at), until), until


def divide(usd: Decimal, weights: Mapping[str, Decimal]) -> dict[str, Decimal]:
    """Whole micro-dollars that add up to `usd`. The heaviest takes what rounding leaves."""
    whole = sum(weights.values()) or 1
    parts = {k: (usd * each / whole).quantize(MICRO, ROUND_FLOOR) for k, each in weights.items()}
    parts[max(weights, key=weights.__getitem__)] += usd - sum(parts.values())
    return parts


class Phase(NamedTuple):
    seconds: float
    usd: Decimal


def phases(order: Order, now: float) -> dict[str, Phase]:
    """The order's time by what it was spent on, with its cost divided in proportion."""
    (began, until), allocation = period(order, now), order.allocation
    began = until if began is None else began
    ready_at = min(max(allocation.staging_at or allocation.started_at or until, began), until)
    started_at = min(max(allocation.started_at or until, ready_at), until)
    is_running = order.attempt.end_reason is None
    ran_s = min(until if is_running else started_at + allocation.elapsed_s, until) - started_at
    setup_s = min(allocation.setup_s or 0, ran_s)
    seconds = {
        "boot": ready_at - began,
        "setup": started_at - ready_at + setup_s,
        "compute": ran_s - setup_s,
        "idle": until - started_at - ran_s,
    }
    usd = divide(cost(order, now).total, {name: Decimal(each) for name, each in seconds.items()})
    return {name: Phase(each, usd[name]) for name, each in seconds.items()}
