"""AWS's prices in one region, in USD per hour."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from pydantic import AwareDatetime, BaseModel, Field

from gpusched.providers.aws.api import Api, Reply
from gpusched.providers.checked import Price

PRICING_REGION = "us-east-1"  # it answers for all the others
ADDRESS_USD_PER_HOUR = Decimal("0.005")
EGRESS_USD_PER_GB = Decimal("0.09")
HOURS_PER_MONTH = 730
TYPES_PER_CALL = 40  # a filter's value holds 1,024 characters
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}

SpotPrices = dict[tuple[str, str], Decimal]  # by zone and instance type


class _Dimension(BaseModel):
    unit: str
    price: dict[str, Price] = Field(alias="pricePerUnit")


class _Term(BaseModel):
    dimensions: dict[str, _Dimension] = Field(alias="priceDimensions")


class _Terms(BaseModel):
    on_demand: dict[str, _Term] = Field(alias="OnDemand")


class _Product(BaseModel):
    attributes: dict[str, str]


class _Listing(BaseModel):
    product: _Product
    terms: _Terms


class _SpotPrice(Reply):
    availability_zone: str
    instance_type: str
    spot_price: Price
    timestamp: AwareDatetime


def on_demand(pricing: Api, region: str, types: Sequence[str]) -> dict[str, Decimal]:
    """By instance type. Of several prices for one type, the highest counts."""
    prices: dict[str, Decimal] = {}
    for start in range(0, len(types), TYPES_PER_CALL):
        names = ",".join(types[start : start + TYPES_PER_CALL])
        any_of = {"Type": "ANY_OF", "Field": "instanceType", "Value": names}
        for attributes, usd in _listed(pricing, "Hrs", any_of, regionCode=region, **_PLAIN_LINUX):
            name = attributes.get("instanceType", "")
            prices[name] = max(usd, prices.get(name, usd))
    return prices


def disk(pricing: Api, region: str) -> Decimal | None:
    """For each GB of a gp3 volume."""
    listed = _listed(
        pricing, "GB-Mo", regionCode=region, productFamily="Storage", volumeApiName="gp3"
    )
    return max((usd / HOURS_PER_MONTH for _, usd in listed), default=None)


def _listed(
    pricing: Api, unit: str, *filters: dict[str, str], **terms: str
) -> Iterator[tuple[dict[str, str], Decimal]]:
    """Each product's attributes and price. One in another unit or currency is left out."""
    matches = [{"Type": "TERM_MATCH", "Field": name, "Value": each} for name, each in terms.items()]
    query: dict[str, Any] = {"ServiceCode": "AmazonEC2", "Filters": [*filters, *matches]}
    for row in pricing.rows("GetProducts", "PriceList", **query):
        with suppress(ValueError):
            listing = _Listing.model_validate(row)
            for term in listing.terms.on_demand.values():
                for each in term.dimensions.values():
                    if each.unit == unit and "USD" in each.price:
                        yield listing.product.attributes, each.price["USD"]


def spot(ec2: Api, types: Sequence[str]) -> SpotPrices:
    """The prices in force now."""
    if not types:  # AWS would answer for every type
        return {}
    history = []
    for row in ec2.rows(
        "DescribeSpotPriceHistory",
        "SpotPriceHistory",
        InstanceTypes=list(types),
        ProductDescriptions=["Linux/UNIX"],
        StartTime=datetime.now(UTC),
    ):
        with suppress(ValueError):
            history.append(_SpotPrice.model_validate(row))
    history.sort(key=lambda each: each.timestamp)
    return {(each.availability_zone, each.instance_type): each.spot_price for each in history}
