"""What the sandbox remembers. Prices are USD per hour for the whole machine, before fees."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from gpusched.placement.offer import ZERO, Kind

State = Literal["booting", "running", "stopped", "offline", "failed", "ended"]
BYTES_PER_GB = 10**9


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How one market bills and behaves."""

    rent_while_booting: bool = True
    stopped_disk_factor: int = 1  # times the running disk rate
    fee: Mapping[Kind, Decimal] = field(default_factory=dict)  # 0.05 adds 5% to the rent
    creation_fee: Mapping[Kind, Decimal] = field(default_factory=dict)
    creation_fee_after_s: float = 0
    bids: bool = False  # spot rentals pay their own bid, and run only while it wins
    on_preemption: Literal["stopped", "ended"] = "ended"
    on_empty_balance: Literal["stopped", "ended"] = "ended"
    disk_price: Decimal = ZERO  # per GB and hour, for hosts that name none
    traffic_price: Decimal = ZERO  # per GB each way, for hosts that name none


@dataclass(kw_only=True, eq=False)
class Host:
    """One thing for sale: a machine, or a machine type when `stock` is above one."""

    id: str
    price: Decimal | None  # None: not sold on demand
    spot_price: Decimal | None  # None: not sold as spot; the lowest bid where there are bids
    disk_price: Decimal  # per GB and hour
    download_price: Decimal  # per GB into the machine
    upload_price: Decimal
    rival_bid: Decimal = ZERO
    stock: int = 1
    gpu: str = "RTX 4090"
    gpu_count: int = 1
    vram_gb: float = 24
    cpus: int = 16
    memory_gb: float = 64
    disk_gb: float = 500
    country: str = "US"
    download_mbps: float = 900
    upload_mbps: float = 900
    cuda: float = 12.8
    compute_capability: float = 8.9
    dlperf: float = 100
    reliability: float = 0.99
    verification: str = "verified"
    max_duration_s: float = 30 * 86400
    boot_s: float = 0
    extra: dict[str, Any] = field(default_factory=dict)  # a wire format's own fields

    # Ways in which the machine differs from its advertisement.
    never_boots: bool = False
    cuda_broken: bool = False
    kernels_fail: bool = False  # a CUDA context opens, and the first operation fails
    image_env_lost: bool = False  # its containers start without their image's variables
    gpu_busy: bool = False
    real_gpu: str | None = None
    real_gpu_count: int | None = None
    real_disk_gb: float | None = None
    real_mbps: float | None = None
    markup: Decimal = Decimal(1)  # the rent really charged, over the one asked for

    live: list["Rental"] = field(default_factory=list, repr=False)

    @property
    def lowest_bid(self) -> Decimal:
        return max(self.spot_price or ZERO, self.rival_bid)

    def price_of(self, kind: Kind) -> Decimal | None:
        return self.spot_price if kind == "spot" else self.price


class Meter:
    """A sum that grows by the second."""

    def __init__(self) -> None:
        self.usd_per_hour = ZERO
        self._total = ZERO
        self._since = time.time()

    def read(self, now: float) -> Decimal:
        return self._total + self.usd_per_hour * Decimal(now - self._since) / 3600

    def set_rate(self, usd_per_hour: Decimal, now: float) -> None:
        self._total, self._since, self.usd_per_hour = self.read(now), now, usd_per_hour


@dataclass(eq=False)
class Account:
    key: str = field(repr=False)
    deposited: Decimal
    ssh_keys: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # a wire format's own state
    live: dict[int, "Rental"] = field(default_factory=dict, repr=False)  # by number, oldest first
    spending: Meter = field(default_factory=Meter, repr=False)

    @property
    def balance(self) -> Decimal:
        return self.deposited - self.spending.read(time.time())


@dataclass(frozen=True)
class Bill:
    rent: Decimal  # with the market's percentage fee
    disk: Decimal
    download: Decimal
    upload: Decimal
    creation_fee: Decimal

    @property
    def total(self) -> Decimal:
        return self.rent + self.disk + self.download + self.upload + self.creation_fee


@dataclass(kw_only=True, eq=False)
class Rental:
    id: str  # as the market's API spells it
    number: int  # grows with every rental of the sandbox
    market: str
    rules: Rules = field(repr=False)
    account: Account = field(repr=False)
    host: Host = field(repr=False)
    kind: Kind
    rent: Decimal  # the price or bid really charged
    disk_gb: float
    label: str | None = None
    image: str = ""
    user: str = "root"
    ssh_keys: list[str] = field(default_factory=list, repr=False)  # the only ones accepted
    sshd: bool = True  # False: the machine runs, and nothing answers on its SSH port
    ports: list[str] = field(default_factory=list)  # "8080/udp"; the same number outside
    onstart: str = field(default="", repr=False)  # sh, run at every start of the container
    onstart_env: dict[str, str] = field(default_factory=dict, repr=False)  # not seen over SSH
    login_env: dict[str, str] = field(default_factory=dict, repr=False)  # seen by both
    key: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)  # for itself only
    extra: dict[str, Any] = field(default_factory=dict, repr=False)  # a wire format's own fields

    state: State = "booting"
    reason: str = ""  # why it stopped or ended: deleted, self, timer, preempted, vanished, ...
    ssh_port: int | None = None  # on 127.0.0.1, from the first boot on
    reachable: bool = True
    created_at: float = field(default_factory=time.time)
    running_at: float | None = None
    restarted_at: float | None = None  # when it last began to run after a stop
    gpu_is_taken: bool = False  # by someone else, so it cannot start again
    wants_to_start: bool = False  # and will once its GPU is free
    stopped_at: float | None = None
    ended_at: float | None = None
    ends_at: float | None = None  # the provider's own timer
    listings_to_miss: int = 0
    peak_usd_per_hour: Decimal = ZERO
    bytes_in: int = 0
    bytes_out: int = 0
    rent_meter: Meter = field(default_factory=Meter, repr=False)
    disk_meter: Meter = field(default_factory=Meter, repr=False)

    @property
    def rent_with_fee(self) -> Decimal:
        return self.rent * (1 + self.rules.fee.get(self.kind, ZERO))

    @property
    def disk_usd_per_hour(self) -> Decimal:
        return self.host.disk_price * Decimal(str(self.disk_gb))

    @property
    def usd_per_hour(self) -> Decimal:
        """The all-in rate when running."""
        return self.rent_with_fee + self.disk_usd_per_hour

    def bill(self) -> Bill:
        now = self.ended_at or time.time()
        waived = now - self.created_at < self.rules.creation_fee_after_s
        return Bill(
            rent=self.rent_meter.read(now),
            disk=self.disk_meter.read(now),
            download=self.host.download_price * self.bytes_in / BYTES_PER_GB,
            upload=self.host.upload_price * self.bytes_out / BYTES_PER_GB,
            creation_fee=ZERO if waived else self.rules.creation_fee.get(self.kind, ZERO),
        )


@dataclass(eq=False)
class Call:
    """One HTTP request, recorded when it arrives."""

    market: str
    operation: str
    at: float
    method: str
    path: str
    query: dict[str, str]
    body: Any = field(repr=False)  # parsed JSON, or None
    status: int | None = None  # None: not answered, or not yet
    too_fast: bool = False  # refused by the market's rate limit
    fault: str | None = None


class Ledger:
    """The truth about every rental and call, whatever the markets' APIs have said."""

    def __init__(self) -> None:
        self.all_rentals: list[Rental] = []
        self.all_calls: list[Call] = []

    def rentals(self, market: str | None = None) -> list[Rental]:
        return [each for each in self.all_rentals if market in (None, each.market)]

    def live(self, market: str | None = None) -> list[Rental]:
        """Rentals that nobody has ended: they bill, or may again."""
        return [each for each in self.rentals(market) if each.state != "ended"]

    def billed(self, market: str | None = None) -> Decimal:
        return sum((each.bill().total for each in self.rentals(market)), ZERO)

    def calls(self, market: str | None = None, operation: str | None = None) -> list[Call]:
        return [
            call
            for call in self.all_calls
            if market in (None, call.market) and operation in (None, call.operation)
        ]
