"""How the sandbox's hosts appear as Compute Engine's machine types and billing SKUs."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from gpusched.placement.offer import Kind
from gpusched.sandbox.records import Host

# A region has one price for each part, so hosts with the same GPU are spread over regions.
ZONES = {
    "us-central1-a": "US",
    "us-east1-b": "US",
    "us-east4-a": "US",
    "us-west1-a": "US",
    "europe-west3-b": "DE",
    "europe-west4-a": "NL",
    "asia-northeast1-a": "JP",
}
CORE_USD, RAM_USD = Decimal("0.0001"), Decimal("0.00001")
ADDRESS_USD: dict[Kind, Decimal] = {"on-demand": Decimal("0.005"), "spot": Decimal("0.0025")}


@dataclass(frozen=True)
class Series:
    machine_type: str
    sku: str
    accelerator: str = ""
    gpu_sku: str = ""
    gpu: str = ""  # as nvidia-smi says
    vram_gb: float = 0


E2 = Series("e2-standard-{cpus}", "E2")
G2 = Series("g2-standard-{cpus}", "G2", "nvidia-l4", "Nvidia L4", "NVIDIA L4", 24)
N1 = Series(
    "n1-standard-{cpus}", "N1 Predefined", "nvidia-tesla-t4", "Nvidia Tesla T4", "Tesla T4", 16
)
A2 = Series(
    "a2-highgpu-{gpus}g",
    "A2",
    "nvidia-tesla-a100",
    "Nvidia Tesla A100",
    "NVIDIA A100-SXM4-40GB",
    40,
)


def series_of(host: Host) -> Series:
    """A card that Google does not sell becomes an L4."""
    if not host.gpu_count:
        return E2
    return N1 if "T4" in host.gpu else A2 if "A100" in host.gpu else G2


def machine_type(host: Host) -> dict[str, Any]:
    series = series_of(host)
    row: dict[str, Any] = {
        "name": series.machine_type.format(cpus=host.cpus, gpus=host.gpu_count),
        "guestCpus": host.cpus,
        "memoryMb": round(host.memory_gb * 1024),
    }
    if series in (G2, A2):
        row["accelerators"] = [
            {"guestAcceleratorType": series.accelerator, "guestAcceleratorCount": host.gpu_count}
        ]
    return row


def skus(host: Host) -> Iterator[dict[str, Any]]:
    """Prices that add up to the host's own, with decoys that must not be counted."""
    series, region = series_of(host), host.extra["zone"].rpartition("-")[0]
    yield sku("Balanced PD Capacity", region, host.disk_price * 730, unit="GiBy.mo")
    yield sku(f"{series.sku} Custom Instance Core running in Loopback", region, Decimal(9))
    yield sku(f"{series.sku} Instance Core running in Loopback", region, Decimal(9), "Commit1Yr")
    for kind, address in ADDRESS_USD.items():
        if (price := host.price_of(kind)) is None:
            continue
        usage = "Preemptible" if kind == "spot" else "OnDemand"
        rest = price - address - RAM_USD * Decimal(str(host.memory_gb))
        core = CORE_USD if host.gpu_count else rest / host.cpus
        name = f"{'Spot Preemptible ' if kind == 'spot' else ''}{series.sku} Instance"
        yield sku(f"{name} Core running in Loopback", region, core, usage)
        yield sku(f"{name} Ram running in Loopback", region, RAM_USD, usage, "GiBy.h")
        if host.gpu_count:
            attached = " attached to Spot Preemptible VMs" if kind == "spot" else ""
            per_gpu = (rest - core * host.cpus) / host.gpu_count
            yield sku(f"{series.gpu_sku} GPU{attached} running in Loopback", region, per_gpu, usage)


def sku(
    description: str, region: str, usd: Decimal, usage: str = "OnDemand", unit: str = "h"
) -> dict[str, Any]:
    units, nanos = divmod(round(usd * 10**9), 10**9)
    rate = {"unitPrice": {"currencyCode": "USD", "units": str(units), "nanos": nanos}}
    return {
        "description": description,
        "category": {"usageType": usage},
        "serviceRegions": [region],
        "pricingInfo": [{"pricingExpression": {"usageUnit": unit, "tieredRates": [rate]}}],
    }
