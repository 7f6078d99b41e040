"""What one region sells: its instance types by zone, with their prices, image and subnets."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from pydantic import Field

from gpusched.placement import gpus
from gpusched.placement.offer import Kind, Offer
from gpusched.providers.aws import AwsConfig, prices
from gpusched.providers.aws.api import Api, Reply, filters
from gpusched.providers.base import InvalidRequest

FAMILIES = ["g*", "p*", "m6i.*"]  # the last is for jobs without a GPU
LEAST_CAPABILITY = 7.5  # that NVIDIA's open driver, and so the default image, supports
LARGEST_DISK_GB = 16384
GPU_NAMES = {"A100": "A100 SXM4", "H100": "H100 SXM", "RTX PRO Server 6000": "RTX PRO 6000 Server"}
_REGIONS = {
    "AE": "me-central-1",
    "AU": "ap-southeast-2 ap-southeast-4",
    "BH": "me-south-1",
    "BR": "sa-east-1",
    "CA": "ca-central-1 ca-west-1",
    "CH": "eu-central-2",
    "DE": "eu-central-1",
    "ES": "eu-south-2",
    "FR": "eu-west-3",
    "GB": "eu-west-2",
    "HK": "ap-east-1",
    "ID": "ap-southeast-3",
    "IE": "eu-west-1",
    "IL": "il-central-1",
    "IN": "ap-south-1 ap-south-2",
    "IT": "eu-south-1",
    "JP": "ap-northeast-1 ap-northeast-3",
    "KR": "ap-northeast-2",
    "MX": "mx-central-1",
    "MY": "ap-southeast-5",
    "NZ": "ap-southeast-6",
    "SE": "eu-north-1",
    "SG": "ap-southeast-1",
    "TH": "ap-southeast-7",
    "TW": "ap-east-2",
    "US": "us-east-1 us-east-2 us-west-1 us-west-2",
    "ZA": "af-south-1",
}
COUNTRIES = {region: code for code, regions in _REGIONS.items() for region in regions.split()}


class _Memory(Reply):
    mib: int = Field(gt=0, alias="SizeInMiB")


class _Gpu(Reply):
    name: str
    manufacturer: str
    count: int = 0  # 0 for a part of a card
    memory_info: _Memory


class _Gpus(Reply):
    gpus: list[_Gpu] = Field(min_length=1)


class _Cpus(Reply):
    default_v_cpus: int = Field(gt=0)


class _Processor(Reply):
    supported_architectures: list[str]


class _Placement(Reply):
    supported_strategies: list[str] = Field(default_factory=list)


class InstanceType(Reply):
    name: str = Field(alias="InstanceType")
    supported_usage_classes: list[str]
    processor_info: _Processor
    v_cpu_info: _Cpus
    memory_info: _Memory
    gpu_info: _Gpus | None = None
    placement_group_info: _Placement = Field(default_factory=_Placement)

    @property
    def gpu(self) -> _Gpu | None:
        return self.gpu_info.gpus[0] if self.gpu_info else None

    @property
    def can_cluster(self) -> bool:
        return "cluster" in self.placement_group_info.supported_strategies

    @property
    def is_usable(self) -> bool:
        if "x86_64" not in self.processor_info.supported_architectures:
            return False
        if (gpu := self.gpu) is None:
            return True
        capability = gpus.compute_capability(gpu.name) or LEAST_CAPABILITY
        return gpu.manufacturer == "NVIDIA" and gpu.count > 0 and capability >= LEAST_CAPABILITY


class _Volume(Reply):
    volume_size: int = 0


class _Device(Reply):
    device_name: str
    ebs: _Volume = Field(default_factory=_Volume)


class Image(Reply):
    image_id: str
    root_device_name: str
    block_device_mappings: list[_Device]

    @property
    def size_gb(self) -> int:
        roots = (d for d in self.block_device_mappings if d.device_name == self.root_device_name)
        return max((root.ebs.volume_size for root in roots), default=0)


class Subnet(Reply):
    subnet_id: str
    vpc_id: str
    availability_zone: str


class _Offering(Reply):
    instance_type: str
    location: str


class _Parameter(Reply):
    value: str


@dataclass(frozen=True)
class Catalogue:
    region: str
    image: Image
    subnets: dict[str, Subnet]  # by zone
    types: dict[str, InstanceType]
    sold: list[tuple[str, str]]  # each zone and instance type
    on_demand: dict[str, Decimal]
    disk_usd_per_gb_hour: Decimal | None
    notes: list[str]

    @classmethod
    def fetch(cls, region: str, config: AwsConfig, ec2: Api, ssm: Api, pricing: Api) -> Self:
        image, subnets = _image(region, config.image, ec2, ssm), _subnets(config.subnets, ec2)
        types, malformed = _types(ec2)
        sold = sorted((zone, name) for zone, name in _places(ec2, list(types)) if zone in subnets)
        on_demand = prices.on_demand(pricing, region, sorted(types))
        disk = prices.disk(pricing, region)
        problems = {
            f"skipped {malformed} malformed of the instance types": malformed,
            "there is no subnet to rent in; set GPUSCHED_AWS_SUBNETS": not subnets,
            "the price list has no on-demand prices": types and not on_demand,
            "the price list has no price for disks, so nothing is offered": disk is None,
        }
        notes = [f"{region}: {words}" for words, applies in problems.items() if applies]
        return cls(region, image, subnets, types, sold, on_demand, disk, notes)

    def offers(self, spot: prices.SpotPrices) -> Iterator[Offer]:
        """One with an unpriced part is left out."""
        if (disk := self.disk_usd_per_gb_hour) is None:
            return
        for zone, name in self.sold:
            rents: dict[Kind, Decimal | None] = {
                "on-demand": self.on_demand.get(name),
                "spot": spot.get((zone, name)),
            }
            for kind, rent in rents.items():
                if rent and kind in self.types[name].supported_usage_classes:
                    yield self._offer(zone, self.types[name], kind, rent, disk)

    def _offer(
        self, zone: str, machine: InstanceType, kind: Kind, rent: Decimal, disk: Decimal
    ) -> Offer:
        gpu = machine.gpu
        name = GPU_NAMES.get(gpu.name, gpu.name) if gpu else None
        return Offer(
            provider="aws",
            id=f"{zone}:{machine.name}",
            kind=kind,
            gpu=name,
            gpu_count=gpu.count if gpu else 0,
            rent_usd_per_hour=rent + prices.ADDRESS_USD_PER_HOUR,
            disk_usd_per_gb_hour=disk,
            min_disk_gb=self.image.size_gb,
            upload_usd_per_gb=prices.EGRESS_USD_PER_GB,
            stock_known=False,
            network=zone,
            vram_gb=gpus.nominal_vram_gb(name, gpu.memory_info.mib / 1024) if gpu else None,
            cpus=machine.v_cpu_info.default_v_cpus,
            memory_gb=machine.memory_info.mib / 1024,
            disk_gb=LARGEST_DISK_GB,
            country=COUNTRIES.get(self.region),
            verification="verified",
            cpu_arch="amd64",
            udp=True,
            takes_image_login=True,
            details={"region": self.region, "zone": zone, "instance_type": machine.name},
        )


def _image(region: str, name: str, ec2: Api, ssm: Api) -> Image:
    if not name.startswith("ami-"):
        name = ssm.read(_Parameter, ssm.call("GetParameter", Name=name).get("Parameter")).value
    for row in ec2.rows("DescribeImages", "Images", ImageIds=[name]):
        return ec2.read(Image, row)
    raise InvalidRequest(f"aws has no image {name} in {region}; check GPUSCHED_AWS_IMAGE")


def _subnets(ids: tuple[str, ...], ec2: Api) -> dict[str, Subnet]:
    """Every worker picks the same subnet in a zone, so that a job's nodes share one."""
    wanted = filters(subnet_id=list(ids)) if ids else filters(default_for_az=["true"])
    rows = ec2.rows("DescribeSubnets", "Subnets", Filters=wanted)
    subnets = sorted((ec2.read(Subnet, row) for row in rows), key=lambda each: each.subnet_id)
    return {subnet.availability_zone: subnet for subnet in subnets}


def _places(ec2: Api, types: list[str]) -> set[tuple[str, str]]:
    """Each zone and instance type that AWS sells. This says nothing about stock."""
    if not types:
        return set()
    query = {"LocationType": "availability-zone", "Filters": filters(instance_type=types)}
    rows = ec2.rows("DescribeInstanceTypeOfferings", "InstanceTypeOfferings", **query)
    offerings = (ec2.read(_Offering, row) for row in rows)
    return {(each.location, each.instance_type) for each in offerings}


def _types(ec2: Api) -> tuple[dict[str, InstanceType], int]:
    """The usable ones by name, and how many were malformed."""
    types, malformed = {}, 0
    wanted = filters(instance_type=FAMILIES)
    for row in ec2.rows("DescribeInstanceTypes", "InstanceTypes", Filters=wanted):
        try:
            machine = InstanceType.model_validate(row)
        except ValueError:
            malformed += 1
            continue
        if machine.is_usable:
            types[machine.name] = machine
    return types, malformed
