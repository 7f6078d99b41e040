"""What a zone sells, priced as the sum of its parts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic import Field

from gpusched.placement.offer import Kind, Offer
from gpusched.providers.gcp.prices import Prices
from gpusched.providers.gcp.service import Reply

# List prices that do not vary by machine.
ADDRESS_USD_PER_HOUR: dict[Kind, Decimal] = {
    "on-demand": Decimal("0.005"),
    "spot": Decimal("0.0025"),
}
EGRESS_USD_PER_GB = Decimal("0.12")
LOCAL_SSD = "SSD backed Local Storage"
HYPERDISK = "hyperdisk-balanced"
DISK_PARTS = {"pd-balanced": "Balanced PD Capacity", HYPERDISK: "Hyperdisk Balanced Capacity"}
LONGEST_RUN_S = 120 * 86400


@dataclass(frozen=True)
class Gpu:
    name: str
    vram_gb: float
    parts: tuple[str, ...]  # its names in the Billing catalog
    n1_counts: tuple[int, ...] = ()  # how many can be attached to an N1 machine
    n1_cpus: int = 0  # the most cores for each of those


GPUS = {
    "nvidia-tesla-t4": Gpu("T4", 16, ("Nvidia Tesla T4 GPU",), (1, 2, 4), 24),
    "nvidia-tesla-p4": Gpu("P4", 8, ("Nvidia Tesla P4 GPU",), (1, 2, 4), 24),
    "nvidia-tesla-p100": Gpu("P100", 16, ("Nvidia Tesla P100 GPU",), (1, 2, 4), 16),
    "nvidia-tesla-v100": Gpu("V100", 16, ("Nvidia Tesla V100 GPU",), (1, 2, 4, 8), 12),
    "nvidia-l4": Gpu("L4", 24, ("Nvidia L4 GPU",)),
    "nvidia-tesla-a100": Gpu("A100 SXM4 40GB", 40, ("Nvidia Tesla A100 GPU",)),
    "nvidia-a100-80gb": Gpu("A100 SXM4 80GB", 80, ("Nvidia Tesla A100 80GB GPU",)),
    "nvidia-h100-80gb": Gpu("H100 SXM", 80, ("Nvidia H100 80GB GPU",)),
    "nvidia-h100-mega-80gb": Gpu(
        "H100 SXM", 80, ("Nvidia H100 80GB Mega GPU", "Nvidia H100 80GB Plus GPU")
    ),
    "nvidia-h200-141gb": Gpu("H200", 141, ("H200 141GB GPU",)),
    "nvidia-b200": Gpu("B200", 180, ("A4 Nvidia B200 (1 gpu slice)",)),
    "nvidia-rtx-pro-6000": Gpu("RTX PRO 6000", 96, ("RTX 6000 96GB",)),
}


@dataclass(frozen=True)
class Family:
    machine_types: str  # a regular expression
    part: str | None  # before "Instance Core"; None where the GPU's price covers the machine
    ssd_gb_per_gpu: int = 0  # local SSD that comes unasked, and is billed
    disk_type: str = "pd-balanced"
    kinds: tuple[Kind, ...] = ("on-demand", "spot")


N1 = Family(r"n1-(standard|highmem)-(?!1$|2$)\d+", "N1 Predefined")
FAMILIES = (
    N1,
    Family(r"e2-(standard|highmem)-\d+", "E2"),
    Family(r"g2-standard-\d+", "G2"),
    Family(r"g4-standard-(48|96|192|384)", "G4", 0, HYPERDISK),  # smaller ones share a GPU
    Family(r"a2-(high|mega)gpu-\d+g", "A2"),
    Family(r"a2-ultragpu-\d+g", "A2", 375),
    Family(r"a3-highgpu-[124]g", "A3", 750, kinds=("spot",)),
    Family(r"a3-highgpu-8g", "A3", 750),
    Family(r"a3-megagpu-8g", "A3Plus", 750),
    Family(r"a3-ultragpu-8g", "A3Ultra", 1500, HYPERDISK, ("spot",)),
    Family(r"a4-highgpu-8g", None, 1500, HYPERDISK, ("spot",)),
)

_REGIONS = {
    "AU": "australia-southeast1 australia-southeast2",
    "BE": "europe-west1",
    "BR": "southamerica-east1",
    "CA": "northamerica-northeast1 northamerica-northeast2",
    "CH": "europe-west6",
    "CL": "southamerica-west1",
    "DE": "europe-west3 europe-west10",
    "ES": "europe-southwest1",
    "FI": "europe-north1",
    "FR": "europe-west9",
    "GB": "europe-west2",
    "HK": "asia-east2",
    "ID": "asia-southeast2",
    "IL": "me-west1",
    "IN": "asia-south1 asia-south2",
    "IT": "europe-west8 europe-west12",
    "JP": "asia-northeast1 asia-northeast2",
    "KR": "asia-northeast3",
    "MX": "northamerica-south1",
    "NL": "europe-west4",
    "PL": "europe-central2",
    "QA": "me-central1",
    "SA": "me-central2",
    "SE": "europe-north2",
    "SG": "asia-southeast1",
    "TW": "asia-east1",
    "US": "us-central1 us-east1 us-east4 us-east5 us-south1 us-west1 us-west2 us-west3 us-west4",
    "ZA": "africa-south1",
}
COUNTRIES = {region: code for code, regions in _REGIONS.items() for region in regions.split()}


class _Accelerator(Reply):
    guest_accelerator_type: str
    guest_accelerator_count: int = Field(gt=0)


class _MachineType(Reply):
    name: str
    guest_cpus: int = Field(gt=0)
    memory_mb: int = Field(gt=0)
    accelerators: list[_Accelerator] = Field(default_factory=list)
    deprecated: dict[str, Any] | None = None


@dataclass(frozen=True)
class Zone:
    name: str
    attachable: Mapping[str, int]  # accelerator type to the most cards on one VM
    prices: Prices
    min_disk_gb: int

    @property
    def region(self) -> str:
        return self.name.rpartition("-")[0]

    def offers(self, row: Any) -> Iterator[Offer]:
        """The offers of one machine type. One with an unpriced part is left out."""
        machine = _MachineType.model_validate(row)
        family = next((f for f in FAMILIES if re.fullmatch(f.machine_types, machine.name)), None)
        if family is None or machine.deprecated:
            return
        disk = self.prices.usd_per_hour(DISK_PARTS[family.disk_type], self.region, "on-demand")
        for accelerator, count in self._fittings(machine, family):
            gpu = GPUS.get(accelerator)
            attached = accelerator if family is N1 else ""
            for kind in family.kinds:
                rent = self._rent(machine, family, gpu, count, kind)
                if rent is None or disk is None:
                    continue
                yield Offer(
                    provider="gcp",
                    id=f"{self.name}:{machine.name}" + (f":{count}x{attached}" if attached else ""),
                    kind=kind,
                    gpu=gpu.name if gpu else None,
                    gpu_count=count,
                    rent_usd_per_hour=rent,
                    disk_usd_per_gb_hour=disk,
                    min_disk_gb=self.min_disk_gb,
                    upload_usd_per_gb=EGRESS_USD_PER_GB,
                    stock_known=False,
                    network=self.name,
                    vram_gb=gpu.vram_gb if gpu else None,
                    cpus=machine.guest_cpus,
                    memory_gb=machine.memory_mb / 1024,
                    country=COUNTRIES.get(self.region),
                    verification="verified",
                    cpu_arch="amd64",
                    udp=True,
                    takes_image_login=True,
                    max_duration_s=LONGEST_RUN_S,
                    details={
                        "zone": self.name,
                        "machine_type": machine.name,
                        "attached": attached,
                        "disk_type": family.disk_type,
                    },
                )

    def _fittings(self, machine: _MachineType, family: Family) -> Iterator[tuple[str, int]]:
        """Each accelerator type and count that the machine can have."""
        if family is N1:
            for name, gpu in GPUS.items():
                for count in gpu.n1_counts:
                    fits = machine.guest_cpus <= gpu.n1_cpus * count
                    if fits and count <= self.attachable.get(name, 0):
                        yield name, count
        elif not machine.accelerators:
            yield "", 0
        elif (built_in := machine.accelerators[0]).guest_accelerator_type in GPUS:
            yield built_in.guest_accelerator_type, built_in.guest_accelerator_count

    def _rent(
        self, machine: _MachineType, family: Family, gpu: Gpu | None, count: int, kind: Kind
    ) -> Decimal | None:
        amounts: dict[tuple[str, ...], Decimal | int] = {}
        if family.part:
            amounts[(f"{family.part} Instance Core",)] = machine.guest_cpus
            amounts[(f"{family.part} Instance Ram",)] = Decimal(machine.memory_mb) / 1024
        if gpu:
            amounts[gpu.parts] = count
        if family.ssd_gb_per_gpu:
            amounts[(LOCAL_SSD,)] = family.ssd_gb_per_gpu * count
        rent = ADDRESS_USD_PER_HOUR[kind]
        for names, amount in amounts.items():
            prices = (self.prices.usd_per_hour(name, self.region, kind) for name in names)
            if (price := max(filter(None, prices), default=None)) is None:
                return None
            rent += price * amount
        return rent
