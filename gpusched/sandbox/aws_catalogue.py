"""How the sandbox's hosts appear as EC2's instance types and in AWS's price list."""

from decimal import Decimal
from typing import NamedTuple

from gpusched.sandbox.aws_protocol import Json
from gpusched.sandbox.records import Host

REGIONS = {"us-east-1": "US", "eu-central-1": "DE"}
ZONES = [region + letter for region in REGIONS for letter in "abc"]
ADDRESS_USD = Decimal("0.005")
DISK_USD_PER_GB_MONTH = Decimal("0.08")
IMAGE_GB = 75
ROOT_DEVICE = "/dev/sda1"


class Family(NamedTuple):
    name: str
    gpu: str = ""  # as EC2 says
    smi_name: str = ""  # as nvidia-smi says
    mib: int = 0


G6 = Family("g6", "L4", "NVIDIA L4", 22888)
FAMILIES = (
    Family("g4dn", "T4", "Tesla T4", 16384),
    Family("g5", "A10G", "NVIDIA A10G", 22888),
    Family("g6e", "L40S", "NVIDIA L40S", 45776),
    Family("p4d", "A100", "NVIDIA A100-SXM4-40GB", 40960),
    Family("p5", "H100", "NVIDIA H100 80GB HBM3", 81920),
    Family("p5e", "H200", "NVIDIA H200", 144384),
    Family("p6-b200", "B200", "NVIDIA B200", 183359),
)


def family_of(host: Host) -> Family:
    """A card that AWS does not sell becomes an L4."""
    if not host.gpu_count:
        return Family("m6i")
    return next((family for family in FAMILIES if family.gpu in host.gpu), G6)


def type_of(host: Host) -> str:
    """A type has one on-demand price in a region, so each host is a size of its own."""
    return f"{family_of(host).name}.{host.id}xlarge"


def image_of(region: str) -> str:
    return f"ami-{list(REGIONS).index(region):017x}"


def instance_type(host: Host) -> Json:
    family = family_of(host)
    gpu = {"name": family.gpu, "manufacturer": "NVIDIA", "count": host.gpu_count}
    gpu["memoryInfo"] = {"sizeInMiB": family.mib}
    return {
        "instanceType": type_of(host),
        "supportedUsageClasses": ["on-demand", "spot"],
        "processorInfo": {"supportedArchitectures": ["x86_64"]},
        "vCpuInfo": {"defaultVCpus": host.cpus},
        "memoryInfo": {"sizeInMiB": round(host.memory_gb * 1024)},
        "gpuInfo": {"gpus": [gpu]} if host.gpu_count else None,
        "placementGroupInfo": {"supportedStrategies": ["cluster", "spread"]},
    }


def products(hosts: list[Host]) -> list[Json]:
    """Beside each plain price are those that a loose filter would take for it."""
    plain = {
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
        "marketoption": "OnDemand",
    }
    variants = ({"operatingSystem": "Windows"}, {"tenancy": "Dedicated"}, {"preInstalledSw": "SQL"})
    rows = []
    for region in REGIONS:
        for volume, usd in (("gp3", DISK_USD_PER_GB_MONTH), ("io2", Decimal("0.125"))):
            about = {"regionCode": region, "productFamily": "Storage", "volumeApiName": volume}
            rows.append(_product(about, "GB-Mo", usd))
    for host in hosts:
        if host.price is not None:
            about = plain | {"regionCode": host.extra["zone"][:-1], "instanceType": type_of(host)}
            rows.append(_product(about, "Hrs", host.price - ADDRESS_USD))
            rows += [_product(about | variant, "Hrs", 2 * host.price) for variant in variants]
    return rows


def _product(attributes: dict[str, str], unit: str, usd: Decimal) -> Json:
    dimension = {"unit": unit, "pricePerUnit": {"USD": f"{usd:.10f}"}}
    return {
        "product": {"attributes": attributes},
        "terms": {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": dimension}}}},
    }
