"""What an instance has cost, from the times at which its machine changed state."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from gpusched.placement.offer import MICRO
from gpusched.providers.base import Machine, Provider
from gpusched.remote.channel import Traffic
from gpusched.store.models import Charge, Instance
from gpusched.store.states import InstanceState

RATE_TOLERANCE = Decimal("0.00001")  # providers compute rates in floats
CLOCK_SKEW_S = 600  # between a provider's time for an event and ours


@dataclass(frozen=True)
class Cost:
    rent: Decimal = Decimal(0)
    disk: Decimal = Decimal(0)
    traffic: Decimal = Decimal(0)
    fees: Decimal = Decimal(0)

    @property
    def total(self) -> Decimal:
        return self.rent + self.disk + self.traffic + self.fees

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{kind: usd + getattr(other, kind) for kind, usd in vars(self).items()})

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1

    def __mul__(self, factor: Decimal | int) -> "Cost":
        return Cost(**{kind: usd * factor for kind, usd in vars(self).items()})

    def rounded(self) -> "Cost":
        return Cost(**{kind: usd.quantize(MICRO) for kind, usd in vars(self).items()})


def summed(charges: Iterable[Charge]) -> Cost:
    by_kind: dict[str, Decimal] = defaultdict(Decimal)
    for charge in charges:
        by_kind[charge.kind] += charge.usd
    return Cost(**by_kind)


def _hours(start: float | None, end: float | None, now: float) -> Decimal:
    return Decimal(0 if start is None else max((end or now) - start, 0)) / 3600


def cost(instance: Instance, now: float) -> Cost:
    """The booked charges of a closed instance, or what an open one has cost so far."""
    if instance.closed_at is not None:
        return summed(instance.charges)

    def price(name: str) -> Decimal:
        return Decimal(instance.offer.get(name, 0))

    held_h = _hours(instance.held_from, instance.held_until, now)
    rented_h = _hours(instance.rent_from, instance.rent_until or instance.held_until, now)
    fee_is_due = instance.held_from is not None and held_h * 3600 >= price("creation_fee_after_s")
    return Cost(
        rent=(instance.earlier_rent_usd + instance.rent_usd_per_hour * rented_h).quantize(MICRO),
        disk=(instance.disk_usd_per_hour * held_h).quantize(MICRO),
        traffic=traffic_usd(instance),
        fees=price("creation_fee_usd") if fee_is_due else Decimal(0),
    )


def traffic_usd(instance: Instance) -> Decimal:
    usd = instance.bytes_in * Decimal(instance.offer.get("download_usd_per_gb", 0))
    usd += instance.bytes_out * Decimal(instance.offer.get("upload_usd_per_gb", 0))
    return (usd / 10**9).quantize(MICRO)


def add_traffic(instance: Instance, moved: Traffic) -> None:
    instance.bytes_in += moved.sent
    instance.bytes_out += moved.received


def share_between(held_from: float | None, held_until: float, start: float, end: float) -> Decimal:
    """The part of a cost that falls in a period, by the time for which the machine was held."""
    if held_from is None:
        return Decimal(0)
    if held_until <= held_from:
        return Decimal(start <= held_from < end)
    overlap = min(held_until, end) - max(held_from, start)
    return Decimal(max(overlap, 0) / (held_until - held_from))


def moment_of_change(last_seen: float, now: float, poll_s: float) -> float:
    """Midway between two polls. After a long gap, the time that makes the cost highest."""
    return (last_seen + now) / 2 if now - last_seen <= 6 * poll_s + 10 else now


def start(instance: Instance, provider: Provider, at: float) -> None:
    instance.held_from, instance.held_until = at, None
    instance.rent_from, instance.rent_until = (
        at if provider.capabilities.bills_while_booting else None,
        None,
    )


def start_unseen(instance: Instance, at: float) -> None:
    """For a machine that nobody saw boot, which is taken to have billed in full from the start."""
    instance.held_from = instance.rent_from = at
    instance.held_until = instance.rent_until = None


def backdate(instance: Instance, made_at: float) -> None:
    """The reply to a create can reach us long after the machine was made."""
    if instance.held_from is not None and made_at < instance.held_from:
        if instance.rent_from == instance.held_from:
            instance.rent_from = made_at
        instance.held_from = made_at


def _if_plausible(moment: float | None, earliest: float | None, latest: float) -> float | None:
    """A provider's time is of no use while its clock and ours are far apart."""
    if moment is None or (earliest or 0) - CLOCK_SKEW_S <= moment <= latest + CLOCK_SKEW_S:
        return moment
    return None


def follow(
    instance: Instance, machine: Machine, changed_at: float, started_at: float | None
) -> None:
    """Update the instance's billing from its provider's report. `started_at` is the command's."""
    billing = "none" if machine.state in ("gone", "queued") else machine.billing
    billed_from = _if_plausible(
        machine.billed_from, instance.create_sent_at, started_at or changed_at
    )
    is_restarted = instance.state == InstanceState.PARKED and machine.state == "running"
    if is_restarted and instance.rent_until is not None:
        at = _if_plausible(machine.billed_from, instance.rent_until, changed_at) or changed_at
        change_rent(instance, instance.rent_usd_per_hour, max(at, instance.rent_until))
        instance.rent_until = None
    elif billed_from is not None and not instance.earlier_rent_usd:
        instance.rent_from = billed_from
    elif billing == "full" and instance.rent_from is None and instance.rent_until is None:
        instance.rent_from = changed_at
    if billing != "full" and machine.state not in ("booting", "queued"):
        last_up_at = instance.rent_until or instance.seen_at
        billed_until = _if_plausible(machine.billed_until, last_up_at, changed_at)
        ended_at = billed_until or instance.terminate_sent_at or changed_at
        instance.rent_until = instance.rent_until or ended_at
        if machine.state == "gone":
            instance.held_until = instance.held_until or ended_at
    if machine.usd_per_hour and machine.usd_per_hour > instance.usd_per_hour + RATE_TOLERANCE:
        rent = machine.usd_per_hour.quantize(MICRO) - instance.disk_usd_per_hour
        if started_at is None:
            instance.rent_usd_per_hour = rent  # never what was quoted
        elif instance.rent_until is None:
            change_rent(instance, rent, changed_at)
    if machine.billed_usd is not None:
        instance.billed_usd = machine.billed_usd


def correct_stop(instance: Instance, at: float) -> None:
    """Replace the guess of when the rent ended with this earlier time, which there is proof of."""
    guess, instance.estimated_stop_at = instance.estimated_stop_at, None
    if guess is None or at >= guess:
        return
    if instance.rent_until != guess:  # it has been started again since
        overcharge = instance.rent_usd_per_hour * _hours(at, guess, guess)
        instance.earlier_rent_usd = max(
            instance.earlier_rent_usd - overcharge.quantize(MICRO), MICRO
        )
        return
    instance.rent_until = at
    if instance.held_until == guess:
        instance.held_until = at


def change_rent(instance: Instance, rent_usd_per_hour: Decimal, now: float) -> None:
    instance.earlier_rent_usd = cost(instance, now).rent
    instance.rent_from, instance.rent_usd_per_hour = now, rent_usd_per_hour.quantize(MICRO)
