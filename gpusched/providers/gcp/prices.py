"""Hourly prices of the parts of a VM, from the Cloud Billing catalog."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from pydantic import Field, ValidationError

from gpusched.placement.offer import Kind
from gpusched.providers.gcp.service import Page, Reply, Service

SKUS_PATH = "/v1/services/6F81-5844-456A/skus"
HOURS_PER_MONTH = 730
# A description is the part's name, with spot marked before or after it, and then a place.
DESCRIPTION = re.compile(
    r"(?P<before>Spot Preemptible )?(?P<part>.+?)"
    r"(?P<after> attached to Spot Preemptible VMs)?(?: (?:running )?in .+)?"
)


class _Money(Reply):
    units: int = 0
    nanos: int = 0


class _Tier(Reply):
    unit_price: _Money


class _Expression(Reply):
    usage_unit: str
    tiered_rates: list[_Tier] = Field(min_length=1)


class _Pricing(Reply):
    pricing_expression: _Expression


class _Category(Reply):
    usage_type: str


class _Sku(Reply):
    description: str
    category: _Category
    service_regions: list[str]
    pricing_info: list[_Pricing] = Field(min_length=1)


class _Skus(Page):
    skus: list[Any]


class Prices:
    def __init__(self, rows: Iterable[Any]) -> None:
        self._usd: dict[tuple[str, str, Kind], Decimal] = {}
        self.malformed = 0
        for row in rows:
            try:
                self._add(_Sku.model_validate(row))
            except ValidationError:
                self.malformed += 1

    @classmethod
    def fetch(cls, billing: Service) -> "Prices":
        pages = billing.pages(_Skus, SKUS_PATH, {"currencyCode": "USD", "pageSize": 5000})
        return cls(row for page in pages for row in page.skus)

    def usd_per_hour(self, part: str, region: str, kind: Kind) -> Decimal | None:
        """For one core, GPU or GiB."""
        return self._usd.get((part, region, kind))

    def _add(self, sku: _Sku) -> None:
        words = DESCRIPTION.fullmatch(sku.description)
        if not words or sku.category.usage_type not in ("OnDemand", "Preemptible"):
            return
        # Google files some spot prices as OnDemand, so the words count too.
        spot = words["before"] or words["after"] or sku.category.usage_type == "Preemptible"
        expression = sku.pricing_info[0].pricing_expression
        prices = [tier.unit_price for tier in expression.tiered_rates]
        usd = max(price.units + Decimal(price.nanos).scaleb(-9) for price in prices)
        if expression.usage_unit.endswith(".mo"):
            usd /= HOURS_PER_MONTH
        kind: Kind = "spot" if spot else "on-demand"
        for region in sku.service_regions:
            key = (words["part"], region, kind)
            if usd > self._usd.get(key, 0):  # of two prices for one part, assume the dearer
                self._usd[key] = usd
