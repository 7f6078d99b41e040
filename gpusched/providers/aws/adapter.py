from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import Field

from gpusched.placement.offer import Offer
from gpusched.providers.aws import PLUGIN, AwsConfig, groups, guest, instances
from gpusched.providers.aws.api import Json, Reply, filters
from gpusched.providers.aws.credentials import Credentials
from gpusched.providers.aws.errors import NotFound
from gpusched.providers.aws.instances import Instance
from gpusched.providers.aws.prices import SpotPrices
from gpusched.providers.aws.region import Region
from gpusched.providers.base import (
    CreateResult,
    Declined,
    Machine,
    OfferQuery,
    OfferUnavailable,
    Provider,
    ProviderContext,
    ProviderError,
    Purchase,
    ScanResult,
)

NOT_ENDED = [name for name, (state, _) in instances.STATES.items() if state != "gone"]


class _Reservation(Reply):
    instances: list[Instance]


class _Launched(Reply):
    instance_id: str


class _Launch(Reply):
    instances: list[_Launched] = Field(min_length=1)


class Aws(Provider):
    """A machine's id is "region/instance id"."""

    name = "aws"
    capabilities = PLUGIN.capabilities
    self_destruct = park = guest.SELF_DESTRUCT

    def __init__(self, config: AwsConfig, context: ProviderContext) -> None:
        self._config, self._context = config, context
        self._credentials = Credentials(config, context.timeout_s)
        self._regions: dict[str, Region] = {}
        self.account = self._credentials.identity()

    def _region(self, name: str) -> Region:
        """Any region, since a machine may outlive its region's place in the settings."""
        if name not in self._regions:
            self._regions[name] = Region(name, self._config, self._credentials, self._context)
        return self._regions[name]

    def _locate(self, machine_id: str) -> tuple[Region, str]:
        region, _, instance_id = machine_id.partition("/")
        return self._region(region), instance_id

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        """In each zone, of the sizes that hold the same GPUs, the cheapest that is big enough."""
        sizes: defaultdict[tuple[object, ...], list[Offer]] = defaultdict(list)
        notes = []
        for region in map(self._region, self._config.regions):
            catalogue = region.catalogue()
            notes += catalogue.notes
            for each in catalogue.offers(region.spot_prices(catalogue.types)):
                sizes[each.network, each.kind, each.gpu, each.vram_gb, each.gpu_count].append(each)
        chosen = {}
        for query in set(queries or [OfferQuery()]):
            for group in sizes.values():
                if suitable := [offer for offer in group if _suits(offer, query)]:
                    cheapest = min(suitable, key=lambda offer: offer.rent_usd_per_hour)
                    chosen[cheapest.key] = cheapest
        return ScanResult([chosen[key] for key in sorted(chosen)], notes)

    def quote(self, offer: Offer) -> Offer:
        region = self._region(offer.details["region"])
        types = [offer.details["instance_type"]] if offer.kind == "spot" else []
        for fresh in region.catalogue().offers(region.spot_prices(types)):
            if fresh.key == offer.key:
                return fresh
        raise OfferUnavailable(f"aws no longer sells {offer.id} ({offer.kind})")

    def create(self, purchase: Purchase) -> CreateResult:
        region = self._region(purchase.offer.details["region"])
        try:
            request = _prepare_launch(region, purchase)
        except Declined:
            raise
        except ProviderError as error:  # no machine has been asked for
            raise Declined(str(error)) from None
        launch = region.ec2.read(_Launch, region.ec2.call("RunInstances", **request))
        return CreateResult(f"{region.name}/{launch.instances[0].instance_id}")

    def machines(self) -> list[Machine]:
        query = {"Filters": filters(instance_state_name=NOT_ENDED), "MaxResults": 1000}
        regions = map(self._region, self._config.regions)
        return [machine for region in regions for machine in _describe(region, **query)]

    def machine(self, machine_id: str) -> Machine | None:
        """AWS does not know an id for a while after the launch, nor an hour after the end."""
        region, instance_id = self._locate(machine_id)
        try:
            found = _describe(region, InstanceIds=[instance_id])
        except NotFound:
            return None
        return next((machine for machine in found if machine.id == machine_id), None)

    def terminate(self, machine_id: str) -> bool:
        region, instance_id = self._locate(machine_id)
        with suppress(NotFound):  # which proves nothing, as in `machine`
            region.ec2.call("TerminateInstances", InstanceIds=[instance_id])
        return False

    def start(self, machine_id: str) -> None:
        region, instance_id = self._locate(machine_id)
        region.ec2.call("StartInstances", InstanceIds=[instance_id])


def _suits(offer: Offer, query: OfferQuery) -> bool:
    return (
        bool(offer.gpu_count) == bool(query.gpu_count)
        and (offer.cpus or 0) >= (query.cpus or 0)
        and (offer.memory_gb or 0) >= (query.memory_gb or 0)
    )


def _prepare_launch(region: Region, purchase: Purchase) -> Json:
    """Make the groups that the machine needs, and return the parameters of RunInstances."""
    catalogue, details = region.catalogue(), purchase.offer.details
    zone, name = details["zone"], details["instance_type"]
    if (zone, name) not in catalogue.sold:
        raise OfferUnavailable(f"aws no longer sells {purchase.offer.id}")
    subnet = catalogue.subnets[zone]
    group = groups.security_group(region.ec2, subnet.vpc_id, purchase)
    request = instances.launch_request(purchase, catalogue.image, subnet.subnet_id, group)
    if purchase.gang and catalogue.types[name].can_cluster:
        request["Placement"] = {"GroupName": groups.placement_group(region.ec2, zone, name)}
    return request


def _describe(region: Region, **query: Any) -> list[Machine]:
    rows = region.ec2.rows("DescribeInstances", "Reservations", **query)
    found = [each for row in rows for each in region.ec2.read(_Reservation, row).instances]
    spot: SpotPrices = {}
    with suppress(ProviderError):  # a machine's state matters more than its rate
        spot = region.recent_spot_prices({i.instance_type for i in found if i.has_moving_price})
    return [instance.machine(region.name, spot) for instance in found]
