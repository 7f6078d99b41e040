"""One thing that a provider would give now, in common units."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

Kind = Literal["spot", "on-demand"]
ZERO = Decimal(0)
MICRO = Decimal("0.000001")  # money is stored in whole micro-dollars


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """Prices are USD for the whole machine. What is not advertised stays None."""

    provider: str
    id: str
    kind: Kind = "on-demand"
    rental: bool = True  # False for a pool's slot
    gpu: str | None  # in the provider's spelling; None without GPUs or when a pool does not say
    gpu_count: int | None  # None where the job gets as many as it asks for (clusters)

    rent_usd_per_hour: Decimal = ZERO  # with fees, without disk; the floor when `biddable`
    biddable: bool = False
    disk_usd_per_gb_hour: Decimal = ZERO
    min_disk_gb: float = 0  # the smallest disk that is sold, and so billed
    creation_fee_usd: Decimal = ZERO
    creation_fee_after_s: float = 0  # a shorter rental is not charged the fee
    download_usd_per_gb: Decimal = ZERO  # into the machine
    upload_usd_per_gb: Decimal = ZERO  # out of the machine

    # What taking this offer uses up, unique within the provider. Two live orders never share a
    # claim. Empty for a machine type that can be bought many times.
    claims: tuple[str, ...] = ()
    stock_known: bool = True
    host_id: str | None = None  # the physical machine, where the provider names it
    # Machines of this provider with the same value reach each other on every port, so a job with
    # several nodes can use them together. None where they do not.
    network: str | None = None
    worker_host: str | None = None  # set when only workers on that host can serve the order

    vram_gb: float | None = None  # per GPU
    cpus: float | None = None
    memory_gb: float | None = None
    disk_gb: float | None = None  # the most that can be had
    country: str | None = None  # ISO 3166-1 alpha-2
    latitude: float | None = None
    longitude: float | None = None
    address: str | None = None  # "host:port" that answers TCP before renting, for a round trip
    download_mbps: float | None = None
    upload_mbps: float | None = None
    cuda: float | None = None
    compute_capability: float | None = None  # 8.9, not 890
    cpu_arch: Literal["amd64", "arm64"] | None = None
    dlperf: float | None = None
    reliability: float | None = None
    verification: Literal["verified", "unverified", "deverified"] | None = None
    udp: bool | None = None
    max_duration_s: float | None = None
    boot_s: float | None = None
    pulls_image: bool = False  # the provider itself starts the job's image
    runs_images: bool = True  # False on a machine that can run nothing but its own system
    takes_image_login: bool = False  # can pull from a private registry
    volume: str | None = None  # the network volume that this offer was looked up for

    details: Mapping[str, str] = field(default_factory=dict)  # the adapter's own, for create

    @property
    def key(self) -> str:
        return f"{self.provider}/{self.id}/{self.kind}"

    @property
    def is_disposable(self) -> bool:
        """Whether the machine is made for its order, and takes its files with it when it ends."""
        return self.rental or self.pulls_image

    def disk_usd_per_hour(self, disk_gb: float) -> Decimal:
        return self.disk_usd_per_gb_hour * Decimal(str(max(disk_gb, self.min_disk_gb)))
