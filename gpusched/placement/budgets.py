"""How long a job may run, how long money lasts, and when to stop so that a cap holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from gpusched.spec import JobSpec

OWN, GROUP, DAILY = "max_cost", "group budget", "daily budget"
USER_DAILY, USER_MONTHLY = "owner's daily budget", "owner's monthly budget"
DAILY_BUDGET_SPENT = "today's budget is spent or reserved (GPUSCHED_DAILY_BUDGET_USD)"
DEFAULT_RENTAL_RUNTIME_S = 24 * 3600


def max_runtime_s(spec: JobSpec, created_at: float, *, rental: bool) -> float | None:
    if spec.max_runtime is not None or not rental:
        return spec.max_runtime
    return max(DEFAULT_RENTAL_RUNTIME_S, (spec.deadline or 0) - created_at)


@dataclass(frozen=True)
class Funding:
    seconds: float | None  # None: no budget applies
    usd: Decimal  # what those seconds cost
    tightest: str | None


def fund(
    usd_per_hour: Decimal, left: Mapping[str, Decimal], ahead_s: float, share: Decimal = Decimal(1)
) -> Funding:
    """Set money aside for a machine, given what is left of each budget that applies.

    A shared budget is reserved only `ahead_s` ahead, so that other jobs get their turn. Nobody
    competes for a job's own, so it is granted whole and outlasts an outage of the workers.
    On a shared machine the job pays `share` of the rate, but in an outage it may pay all of it.
    """
    if not left or usd_per_hour <= 0:
        return Funding(None, Decimal(0), None)
    ahead_usd = usd_per_hour * share * Decimal(ahead_s) / 3600
    grants = {name: usd if name == OWN else min(usd, ahead_usd) for name, usd in left.items()}
    hours = {
        name: usd / usd_per_hour / (1 if name == OWN else share) for name, usd in grants.items()
    }
    tightest = min(grants, key=lambda name: (hours[name], left[name]))
    return Funding(
        max(float(hours[tightest] * 3600), 0), max(min(grants.values()), Decimal(0)), tightest
    )


def stop_at(created_at: float, funded_until: float, wind_down_s: float) -> float:
    """Early enough to save a checkpoint and end the rental within its funding."""
    return funded_until - min(wind_down_s, (funded_until - created_at) / 4)
