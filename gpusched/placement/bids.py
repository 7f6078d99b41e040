"""What to bid. Rents are as in `Offer.rent_usd_per_hour`: with fees, without disk."""

from decimal import ROUND_FLOOR, Decimal

from gpusched.placement.offer import MICRO, Offer
from gpusched.spec import JobSpec

UNDER_ON_DEMAND = Decimal("0.001")
LEAST_RAISE = Decimal("1.01")  # Clore refuses a bid that beats the top one by under 1%


def _round_down(rent: Decimal) -> Decimal:
    return rent.quantize(MICRO, ROUND_FLOOR)


def _over(rent: Decimal, margin: float) -> Decimal:
    return _round_down(rent * (1 + Decimal(str(margin))))


def rent_ceiling(offer: Offer, spec: JobSpec, like_on_demand_rent: Decimal | None) -> Decimal:
    """The most to pay: the limit less the disk, and less than the same without preemption."""
    ceiling = (spec.price_limit or 0) - offer.disk_usd_per_hour(spec.disk_gb)
    if offer.biddable and like_on_demand_rent is not None:
        ceiling = min(ceiling, like_on_demand_rent - UNDER_ON_DEMAND)
    return ceiling


def opening_rent(
    offer: Offer, spec: JobSpec, margin: float, like_on_demand_rent: Decimal | None = None
) -> Decimal:
    """The floor plus the margin, as far as the ceiling allows.

    Never under the floor, which would buy a stopped machine: a caller with a fresh quote must
    still compare the result with the job's limit.
    """
    floor = offer.rent_usd_per_hour
    if not offer.biddable:
        return floor
    ceiling = _round_down(rent_ceiling(offer, spec, like_on_demand_rent))
    return max(floor, min(_over(floor, margin), ceiling))


def raised_rent(
    current_rent: Decimal, rival_rent: Decimal, ceiling_rent: Decimal, margin: float
) -> Decimal | None:
    """A new bid once a rival is within half the margin; None if needless or hopeless."""
    # A market may report our own bid as the one to beat, and we must not chase ourselves.
    if _round_down(rival_rent) == _round_down(current_rent):
        return None
    if rival_rent < current_rent and _over(rival_rent, margin / 2) <= current_rent:
        return None
    least = max(current_rent, rival_rent) * LEAST_RAISE
    raised = min(max(_over(rival_rent, margin), least), _round_down(ceiling_rent))
    return raised if raised >= least else None
