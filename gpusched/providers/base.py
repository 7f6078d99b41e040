"""The interface that every provider implements, with its errors and records."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Literal

from gpusched.discovery.plugins import Capabilities
from gpusched.placement.offer import Kind, Offer
from gpusched.providers.rate_limits import RateLimiter, SearchQuota
from gpusched.remote.access import Access
from gpusched.spec import JobSpec


class ProviderError(Exception):
    """A call failed. Unless it is a `Declined`, it may still have taken effect."""


class Declined(ProviderError):
    """The call certainly changed nothing."""


class RateLimited(Declined):
    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class AuthError(Declined):
    """The credentials are missing or wrong, or the provider cannot be used on this host."""


class QuotaExceeded(RateLimited):
    """The provider will refuse this call for a long time, so jobs should use another provider."""


class InsufficientFunds(Declined):
    """The account's balance is too low."""


class OfferUnavailable(Declined):
    """Taken, out of stock, out of quota or repriced: another offer may do."""


class InvalidRequest(Declined):
    """The request itself is wrong, so sending it again is useless."""


@dataclass(frozen=True)
class OfferQuery:
    """What a waiting job or a price alert needs. A provider may use it to narrow its search."""

    gpus: tuple[str, ...] = ()  # as the user wrote them; empty is any
    gpu_count: int = 1
    regions: tuple[str, ...] = ()
    blocked_countries: tuple[str, ...] = ()
    volume: str | None = None
    cpus: float | None = None
    memory_gb: float | None = None
    min_vram_gb: float | None = None
    min_cuda: float | None = None
    min_compute_capability: float | None = None
    max_compute_capability: float | None = None
    cpu_arch: str | None = None
    kinds: tuple[Kind, ...] = ("on-demand", "spot")
    disk_gb: float = 0
    min_download_mbps: float | None = None
    min_upload_mbps: float | None = None
    min_dlperf: float | None = None
    min_reliability: float | None = None
    verified: bool = False

    def rate(self, offer: Offer) -> Decimal:
        """The least that the offer would cost an hour, with the disk."""
        return offer.rent_usd_per_hour + offer.disk_usd_per_hour(self.disk_gb)

    def loosened(self) -> "OfferQuery":
        """A query for the same GPUs alone, to find the offers that fail some other requirement."""
        return OfferQuery(gpus=self.gpus, gpu_count=self.gpu_count)


@dataclass(frozen=True)
class ScanResult:
    offers: list[Offer]
    notes: list[str] = field(default_factory=list)  # such as "skipped 1 malformed offer"


EVERYTHING = Decimal("Infinity")


@dataclass(frozen=True)
class SearchPage:
    """The answer to one search of a `QuotaLimited` market."""

    offers: list[Offer]
    notes: list[str]
    reach: Decimal  # no offer that fits and has a lower `OfferQuery.rate` is left out
    cost: int  # in rows of the quota


PART = "+"  # the id `ID+NAME` is that of one node of the machine that is listed as ID


@dataclass(frozen=True, kw_only=True)
class Gang:
    """The machines of one job with several nodes. Each is a purchase of its own, rank 0 first."""

    rank: int  # of this purchase
    labels: Sequence[str]  # of every node, by rank
    first_machine_id: str | None  # of rank 0; None while that is being bought


@dataclass(frozen=True, kw_only=True)
class Purchase:
    label: str  # unique to installation and order; [a-z][a-z0-9-]*, at most 40 characters
    offer: Offer
    spec: JobSpec
    rent_usd_per_hour: Decimal  # as in Offer; the bid when the offer is biddable
    public_key: str
    start_within_s: float  # a machine on which no job has started by then must end itself
    end_within_s: float | None  # for the provider's own timer; None on a pool with no limit
    image_login: tuple[str, str] | None = field(default=None, repr=False)  # user and password
    gang: Gang | None = None  # only for an offer that has a `network`


State = Literal[
    "booting",
    "queued",  # waiting in a pool's queue, with no time limit; `detail` says why
    "running",
    "stopped",  # outbid, preempted, out of credit or being deleted; it may still bill
    "failed",  # the provider says that the machine is broken
    "gone",
]
Billing = Literal["full", "disk", "none"]


class StopCause(StrEnum):
    PREEMPTED = "preempted"  # the provider took the machine back; the job runs again
    JOB_FAULT = "job_fault"  # such as a missing image or a cluster's time limit; the job fails


@dataclass(frozen=True, kw_only=True)
class Machine:
    id: str
    state: State
    billing: Billing = "full"
    label: str | None = None
    access: Access | None = None
    private_address: str | None = None  # where the other machines of its `network` reach it
    usd_per_hour: Decimal | None = None  # all-in rate when running, as the provider states it
    ports: Mapping[str, str] = field(default_factory=dict)  # "8080/udp" to "host:port"
    detail: str = ""  # the provider's description of the state, for messages only
    stop_cause: StopCause | None = None  # why it is no longer running, if the provider says
    lacks_ssh: bool = False  # it runs, and seems to be getting no address for SSH
    created_at: float | None = None
    billed_from: float | None = None  # when full billing began, if the provider says
    billed_until: float | None = None  # when it ended, if the provider says
    billed_usd: Decimal | None = None  # the provider's running total
    offer_id: str | None = None  # with `image`, identifies a machine where there are no labels
    image: str | None = None


@dataclass(frozen=True)
class CreateResult:
    machine_id: str | None  # None: accepted, and to be found in the listing
    machine: Machine | None = None  # when the reply already describes it
    unusable: str | None = None  # the machine exists but must be ended at once, and why


@dataclass(frozen=True, kw_only=True)
class ProviderContext:
    """What an adapter is given besides its config."""

    name: str  # the market's or the pool's, for `Offer.provider`
    limiter: RateLimiter
    timeout_s: float  # for each call
    scan_interval_s: float
    home: Path  # gpusched's folder on this host


def fingerprint(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:12]


class Provider(ABC):
    """Every call has a timeout, is sent once, and raises only ProviderError."""

    name: str
    account: str = ""  # changes when the key or project does; never the key itself
    capabilities: Capabilities = Capabilities()
    self_destruct: str = ""  # POSIX sh that ends the rental from inside, with no account key
    park: str = ""  # likewise, but it stops the machine and keeps its disk

    @abstractmethod
    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        """The offers available now. With no queries, a broad sample for the price history."""

    def quote(self, offer: Offer) -> Offer:
        """The offer at its price of this moment, or OfferUnavailable."""
        return offer

    @abstractmethod
    def create(self, purchase: Purchase) -> CreateResult: ...

    @abstractmethod
    def machines(self) -> list[Machine]:
        """Every machine of the account, ours or not: the whole listing or an error."""

    @abstractmethod
    def machine(self, machine_id: str) -> Machine | None:
        """State "gone" if the provider confirms that it ended; None if it is only not listed."""

    @abstractmethod
    def terminate(self, machine_id: str) -> bool:
        """Safe to repeat. True only if this call itself proves that nothing is left."""

    def start(self, machine_id: str) -> None:
        """Start a stopped machine, if `capabilities.parks`. Safe to repeat.

        Raises OfferUnavailable while its GPU is taken.
        """
        raise InvalidRequest(f"{self.name} cannot start a stopped machine")

    def authorize(self, machine_id: str, public_key: str) -> None:  # noqa: B027
        """Give a machine our SSH key, where create may not have done so. Safe to repeat."""

    def balance(self) -> Decimal | None:
        """The funds left in the account, in USD, if the provider states them."""
        return None

    def billed(self, machine_ids: Sequence[str], since: float) -> dict[str, Decimal]:
        """What was charged for ended machines, leaving out those not billed yet."""
        return {}

    def extend(self, machine_id: str, end_within_s: float) -> None:  # noqa: B027
        """Move the provider's own timer, if `capabilities.extends_timer`."""

    def rival_bid(self, offer: Offer, machine_id: str) -> Decimal | None:
        """The rent that a bid must now beat, in the unit of `Offer.rent_usd_per_hour`."""
        return None

    def raise_bid(self, machine_id: str, rent_usd_per_hour: Decimal) -> Decimal:
        """Bid up to this rent within the market's rules, and return the rent now bid."""
        raise InvalidRequest(f"{self.name} takes no bids")

    def check(self) -> list[str]:
        """For `doctor`: read-only findings beyond offers and listings, or ProviderError."""
        return []


class QuotaLimited(Provider):
    """A market that allows only so many rows of search results a day. Scans use `search`."""

    @abstractmethod
    def allowance(self) -> SearchQuota:
        """The quota as last reported to any worker. It makes no API call."""

    @abstractmethod
    def search(
        self,
        query: OfferQuery,
        kind: Kind,
        rows: int,
        max_price: Decimal | None,
        *,
        capped: bool = False,
    ) -> SearchPage:
        """The cheapest offers, at most `rows`; if `capped`, the dearer ones may be left out.

        Bids within `max_price` come with the same machines' on-demand offers. Raises QuotaExceeded
        rather than touch the reserve.
        """
