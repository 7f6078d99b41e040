import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import requests
from pydantic import AwareDatetime, Field

from gpusched.placement.offer import Offer
from gpusched.providers.base import (
    CreateResult,
    Declined,
    InvalidRequest,
    Machine,
    OfferQuery,
    OfferUnavailable,
    Provider,
    ProviderError,
    Purchase,
    ScanResult,
    StopCause,
    fingerprint,
)
from gpusched.providers.gcp import PLUGIN, instances
from gpusched.providers.gcp.catalogue import Zone
from gpusched.providers.gcp.instances import Instance
from gpusched.providers.gcp.prices import Prices
from gpusched.providers.gcp.service import Credentials, Page, Reply, Service, refusal_in
from gpusched.providers.http import read_offers
from gpusched.providers.rate_limits import RateLimiter

CATALOGUE_LIFE_S = 3 * 3600  # the Billing catalog is tens of megabytes, and changes daily at most
PREEMPTED = "compute.instances.preempted"


class _Problem(Reply):
    code: str = ""
    message: str = ""


class _Problems(Reply):
    errors: list[_Problem] = Field(default_factory=list)


class _Operation(Reply):
    name: str
    status: str
    operation_type: str = ""
    target_link: str = ""
    insert_time: AwareDatetime | None = None
    error: _Problems | None = None

    @property
    def failure(self) -> str | None:
        """DONE includes failure."""
        if self.status != "DONE" or self.error is None:
            return None
        return "; ".join(f"{e.code}: {e.message}" for e in self.error.errors) or "unknown error"


# Google leaves out an empty list, so only `kind` tells an empty listing from some other reply.
class _Operations(Page):
    kind: Literal["compute#operationList"]
    items: list[_Operation] = Field(default_factory=list)


class _Scope(Reply):
    instances: list[Instance] = Field(default_factory=list)
    warning: _Problem = Field(default_factory=_Problem)


class _AllInstances(Page):
    kind: Literal["compute#instanceAggregatedList"]
    items: dict[str, _Scope] = Field(default_factory=dict)
    unreachables: list[str] = Field(default_factory=list)


class _MachineTypes(Page):
    kind: Literal["compute#machineTypeList"]
    items: list[Any] = Field(default_factory=list)


class _AcceleratorType(Reply):
    name: str
    maximum_cards_per_instance: int = 0


class _AcceleratorTypes(Page):
    kind: Literal["compute#acceleratorTypeList"]
    items: list[_AcceleratorType] = Field(default_factory=list)


class _Image(Reply):
    disk_size_gb: int


class Gcp(Provider):
    """A machine's id is "zone/name", and its name is the order's label."""

    name = "gcp"
    capabilities = PLUGIN.capabilities
    self_destruct = park = instances.SELF_DESTRUCT

    def __init__(
        self,
        project: str,
        zones: Sequence[str],
        image: str,
        url: str,
        billing_url: str,
        access_token: str | None,
        limiter: RateLimiter,
        timeout_s: float,
        catalogue_life_s: float = CATALOGUE_LIFE_S,
    ) -> None:
        self.account = fingerprint(project)
        credentials = Credentials(access_token, timeout_s)
        self._compute = Service("compute", url, credentials, limiter, timeout_s)
        self._billing = Service("billing", billing_url, credentials, limiter, timeout_s)
        self._project = f"/compute/v1/projects/{project}"
        self._zones = tuple(dict.fromkeys(zones))
        self._image = image
        self._catalogue_life_s = catalogue_life_s
        self._lock = threading.Lock()
        self._cached = ScanResult([])
        self._cached_at = 0.0

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        """Of the many sizes that hold the same GPUs, the cheapest that is big enough."""
        catalogue = self._catalogue()
        sizes: defaultdict[tuple[object, ...], list[Offer]] = defaultdict(list)
        for offer in sorted(catalogue.offers, key=lambda offer: offer.rent_usd_per_hour):
            sizes[offer.details["zone"], offer.kind, offer.gpu, offer.gpu_count].append(offer)
        chosen = {}
        for query in set(queries or [OfferQuery()]):
            for group in sizes.values():
                if cheapest := next((offer for offer in group if _suits(offer, query)), None):
                    chosen[cheapest.key] = cheapest
        return ScanResult([chosen[key] for key in sorted(chosen)], list(catalogue.notes))

    def quote(self, offer: Offer) -> Offer:
        for fresh in self._catalogue().offers:
            if fresh.key == offer.key:
                return fresh
        raise OfferUnavailable(f"gcp no longer sells {offer.id} ({offer.kind})")

    def _catalogue(self) -> ScanResult:
        with self._lock:
            if time.time() - self._cached_at >= self._catalogue_life_s:
                self._cached = self._fetch_catalogue()
                self._cached_at = time.time()
            return self._cached

    def _fetch_catalogue(self) -> ScanResult:
        compute = self._compute
        image = compute.read(_Image, compute.call("GET", f"/compute/v1/{self._image}"))
        prices = Prices.fetch(self._billing)
        whole = ScanResult([])
        if prices.malformed:
            whole.notes.append(f"skipped {prices.malformed} malformed of the catalog's prices")
        for name in self._zones:
            path = f"{self._project}/zones/{name}"
            attachable = {
                accelerator.name: accelerator.maximum_cards_per_instance
                for page in compute.pages(_AcceleratorTypes, f"{path}/acceleratorTypes")
                for accelerator in page.items
            }
            pages = compute.pages(_MachineTypes, f"{path}/machineTypes")
            rows = [row for page in pages for row in page.items]
            scan = read_offers(rows, Zone(name, attachable, prices, image.disk_size_gb).offers)
            whole.offers.extend(scan.offers)
            whole.notes.extend(f"{name}: {note}" for note in scan.notes)
        return whole

    def create(self, purchase: Purchase) -> CreateResult:
        try:
            self._open_ports(purchase)
            return self._insert(purchase)
        except Declined:
            if purchase.spec.ports:
                with suppress(ProviderError):  # a rule that targets no VM opens nothing
                    self._close_ports(purchase.label)
            raise

    def _open_ports(self, purchase: Purchase) -> None:
        """Before the VM, so that it has its ports even if the reply to its insert is lost."""
        if not purchase.spec.ports:
            return
        try:
            body = instances.firewall_request(purchase)
            response = self._compute.call("POST", f"{self._project}/global/firewalls", json=body)
            if response.status_code != 409:
                self._await("global", response)
        except Declined:
            raise
        except ProviderError as error:
            raise Declined(f"the ports could not be opened: {error}") from None

    def _insert(self, purchase: Purchase) -> CreateResult:
        zone = purchase.offer.details["zone"]
        machine_id = f"{zone}/{purchase.label}"
        response = self._compute.call(
            "POST",
            f"{self._project}/zones/{zone}/instances",
            params={"requestId": str(uuid.uuid5(uuid.NAMESPACE_URL, f"gpusched:{machine_id}"))},
            json=instances.instance_request(purchase, self._image),
        )
        if response.status_code != 409:
            self._await(f"zones/{zone}", response)
            return CreateResult(machine_id)
        try:
            machine = self.machine(machine_id)
        except Declined as error:  # the VM may well be ours
            raise ProviderError(str(error)) from None
        if machine is None or machine.label != purchase.label:
            raise OfferUnavailable(f"gcp has another VM called {purchase.label} in {zone}")
        return CreateResult(machine_id, machine)

    def _await(self, scope: str, response: requests.Response) -> None:
        """Raise if the operation is refused or soon fails. `machine` reports a later failure."""
        operation = self._compute.read(_Operation, response)
        if operation.status != "DONE":
            path = f"{self._project}/{scope}/operations/{operation.name}/wait"
            with suppress(ProviderError):
                operation = self._compute.read(_Operation, self._compute.call("POST", path))
        if failure := operation.failure:
            message = f"gcp: {self._compute.api.clean(failure)}"
            if "INTERNAL_ERROR" in failure:  # it may have got halfway
                raise ProviderError(message)
            raise (refusal_in(failure) or InvalidRequest)(message)

    def machines(self) -> list[Machine]:
        """In every zone, since a VM may outlive its zone's place in the settings."""
        machines: list[Machine] = []
        for page in self._compute.pages(_AllInstances, f"{self._project}/aggregated/instances"):
            scopes = page.items.values()
            if page.unreachables or any(scope.warning.code == "UNREACHABLE" for scope in scopes):
                raise ProviderError("gcp could not list the VMs of every zone")
            machines += (instance.machine() for scope in scopes for instance in scope.instances)
        return machines

    def machine(self, machine_id: str) -> Machine | None:
        return self._find(machine_id) or self._fate(machine_id)

    def _find(self, machine_id: str) -> Machine | None:
        response = self._compute.call("GET", self._path(machine_id))
        if response.status_code == 404:
            return None
        return self._compute.read(Instance, response).machine()

    def _fate(self, machine_id: str) -> Machine:
        """Why a VM is not there: its insert is under way or failed, or it was deleted."""
        zone, _, name = machine_id.partition("/")
        pages = self._compute.pages(
            _Operations,
            f"{self._project}/zones/{zone}/operations",
            {"filter": f"targetLink eq .*/instances/{name}"},
        )
        operations = {
            operation.operation_type: operation
            for page in pages
            for operation in page.items
            if operation.target_link.endswith(f"/instances/{name}")
        }
        insert = operations.get("insert")
        if insert and insert.status != "DONE":
            return Machine(id=machine_id, state="booting", billing="none", label=name)
        if insert and insert.failure:
            detail = self._compute.api.clean(insert.failure)
            return Machine(id=machine_id, state="failed", billing="none", label=name, detail=detail)
        if late := self._find(machine_id):  # the insert finished between our two looks
            return late
        ending = operations.get(PREEMPTED) or operations.get("delete")
        return Machine(
            id=machine_id,
            state="gone",
            billing="none",
            detail="preempted" if PREEMPTED in operations else "",
            stop_cause=StopCause.PREEMPTED if PREEMPTED in operations else None,
            billed_until=ending.insert_time.timestamp() if ending and ending.insert_time else None,
        )

    def terminate(self, machine_id: str) -> bool:
        response = self._compute.call("DELETE", self._path(machine_id), urgent=True)
        if response.status_code != 404:
            self._compute.read(_Operation, response)
        try:
            self._close_ports(machine_id.partition("/")[2])
        except ProviderError as error:  # never Declined: the VM's delete has gone out
            raise ProviderError(f"the firewall rule could not be removed: {error}") from None
        if response.status_code != 404:
            return False
        fate = self._fate(machine_id)
        return fate.state in ("gone", "failed") and fate.billing == "none"

    def start(self, machine_id: str) -> None:
        response = self._compute.call("POST", f"{self._path(machine_id)}/start")
        self._await(f"zones/{machine_id.partition('/')[0]}", response)

    def _close_ports(self, name: str) -> None:
        path = f"{self._project}/global/firewalls/{name}"
        response = self._compute.call("DELETE", path, urgent=True)
        if response.status_code not in (403, 404):  # 403: we could not have made one either
            self._compute.read(_Operation, response)

    def _path(self, machine_id: str) -> str:
        zone, _, name = machine_id.partition("/")
        return f"{self._project}/zones/{zone}/instances/{name}"


def _suits(offer: Offer, query: OfferQuery) -> bool:
    return (
        bool(offer.gpu_count) == bool(query.gpu_count)
        and (offer.cpus or 0) >= (query.cpus or 0)
        and (offer.memory_gb or 0) >= (query.memory_gb or 0)
    )
