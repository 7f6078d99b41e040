"""What an order has cost, from the times at which its machine changed state."""

from dataclasses import dataclass
from decimal import Decimal

from gpusched.placement.offer import MICRO
from gpusched.providers.base import Machine, Provider
from gpusched.remote.channel import Traffic
from gpusched.store.models import Order

RATE_TOLERANCE = Decimal("0.00001")  # providers compute rates in floats
CLOCK_SKEW_S = 600  # between a provider's time for an event and ours


@dataclass(frozen=True)
class Cost:
    rent: Decimal
    disk: Decimal
    traffic: Decimal
    fees: Decimal

    @property
    def total(self) -> Decimal:
        return self.rent + self.disk + self.traffic + self.fees


def _hours(start: float | None, end: float | None, now: float) -> Decimal:
    return Decimal(0 if start is None else max((end or now) - start, 0)) / 3600


def cost(order: Order, now: float) -> Cost:
    """Booked, for a closed order; so far, for an open one."""
    if order.closed_at is not None:
        return Cost(order.rent_usd, order.disk_usd, order.traffic_usd, order.fees_usd)

    def price(name: str) -> Decimal:
        return Decimal(order.offer.get(name, 0))

    held_h = _hours(order.held_from, order.held_until, now)
    rented_h = _hours(order.rent_from, order.rent_until or order.held_until, now)
    fee_is_due = order.held_from is not None and held_h * 3600 >= price("creation_fee_after_s")
    return Cost(
        rent=(order.earlier_rent_usd + order.rent_usd_per_hour * rented_h).quantize(MICRO),
        disk=(order.disk_usd_per_hour * held_h).quantize(MICRO),
        traffic=_traffic_usd(order),
        fees=price("creation_fee_usd") if fee_is_due else Decimal(0),
    )


def _traffic_usd(order: Order) -> Decimal:
    usd = order.bytes_in * Decimal(order.offer.get("download_usd_per_gb", 0))
    usd += order.bytes_out * Decimal(order.offer.get("upload_usd_per_gb", 0))
    return (usd / 10**9).quantize(MICRO)


def add_traffic(order: Order, moved: Traffic) -> None:
    order.bytes_in += moved.sent
    order.bytes_out += moved.received
    if order.closed_at is not None:
        order.traffic_usd = _traffic_usd(order)


def share_between(order: Order, start: float, end: float, now: float) -> Decimal:
    """The part of the order's cost that falls in a period, by the time that it was held."""
    if order.held_from is None:
        return Decimal(0)
    held_until = order.held_until or now
    if held_until <= order.held_from:
        return Decimal(start <= order.held_from < end)
    overlap = min(held_until, end) - max(order.held_from, start)
    return Decimal(max(overlap, 0) / (held_until - order.held_from))


def moment_of_change(last_seen: float, now: float, poll_s: float) -> float:
    """Midway between two looks. After a long gap, the time that makes the cost highest."""
    return (last_seen + now) / 2 if now - last_seen <= 6 * poll_s + 10 else now


def start(order: Order, provider: Provider, at: float) -> None:
    order.held_from, order.held_until = at, None
    order.rent_from, order.rent_until = at if provider.bills_while_booting else None, None


def start_unseen(order: Order, at: float) -> None:
    """For a machine that nobody saw boot, which is taken to have billed in full from the start."""
    order.held_from = order.rent_from = at
    order.held_until = order.rent_until = None


def backdate(order: Order, made_at: float) -> None:
    """The reply to a create can reach us long after the machine was made."""
    if order.held_from is not None and made_at < order.held_from:
        if order.rent_from == order.held_from:
            order.rent_from = made_at
        order.held_from = made_at


def _if_plausible(moment: float | None, earliest: float | None, latest: float) -> float | None:
    """A provider's time is of no use while its clock and ours are far apart."""
    if moment is None or (earliest or 0) - CLOCK_SKEW_S <= moment <= latest + CLOCK_SKEW_S:
        return moment
    return None


def follow(order: Order, machine: Machine, changed_at: float) -> None:
    """Bring the order's billing up to date with what the provider says of its machine."""
    billing = "none" if machine.state in ("gone", "queued") else machine.billing
    billed_from = _if_plausible(
        machine.billed_from, order.create_sent_at, order.started_at or changed_at
    )
    if billed_from is not None and not order.earlier_rent_usd:
        order.rent_from = billed_from
    elif billing == "full" and order.rent_from is None and order.rent_until is None:
        order.rent_from = changed_at
    if billing != "full" and machine.state not in ("booting", "queued"):
        last_up_at = order.rent_until or order.seen_at
        billed_until = _if_plausible(machine.billed_until, last_up_at, changed_at)
        ended_at = billed_until or order.terminate_sent_at or changed_at
        order.rent_until = order.rent_until or ended_at
        if machine.state == "gone":
            order.held_until = order.held_until or ended_at
    if machine.usd_per_hour and machine.usd_per_hour > order.usd_per_hour + RATE_TOLERANCE:
        rent = machine.usd_per_hour.quantize(MICRO) - order.disk_usd_per_hour
        if order.started_at is None:
            order.rent_usd_per_hour = rent  # never what was quoted
        elif order.rent_until is None:
            change_rent(order, rent, changed_at)
    if machine.billed_usd is not None:
        order.billed_usd = machine.billed_usd


def change_rent(order: Order, rent_usd_per_hour: Decimal, now: float) -> None:
    order.earlier_rent_usd = cost(order, now).rent
    order.rent_from, order.rent_usd_per_hour = now, rent_usd_per_hour.quantize(MICRO)


def spent(order: Order, now: float) -> Decimal:
    """For budgets: with a fee that may yet fall due, and the provider's figure if it is higher."""
    so_far, fee = cost(order, now), Decimal(order.offer.get("creation_fee_usd", 0))
    return max(so_far.total - so_far.fees + fee, order.billed_usd or Decimal(0))


def book(order: Order, now: float) -> None:
    if order.held_from is not None:
        order.held_until = order.held_until or now
    final = cost(order, now)
    order.rent_usd, order.disk_usd = final.rent, final.disk
    order.traffic_usd, order.fees_usd = final.traffic, final.fees
    order.closed_at = now
