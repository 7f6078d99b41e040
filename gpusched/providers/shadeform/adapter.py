"""Shadeform: other clouds' machines, spot and on demand, from one prepaid wallet."""

import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from urllib.parse import quote

import pycountry
import requests
from pydantic import AwareDatetime, BaseModel, Field

from gpusched.placement.offer import Offer
from gpusched.providers.base import (
    Billing,
    CreateResult,
    Declined,
    InsufficientFunds,
    Machine,
    OfferQuery,
    OfferUnavailable,
    Provider,
    ProviderError,
    Purchase,
    ScanResult,
    State,
    StopCause,
    fingerprint,
)
from gpusched.providers.http import ApiClient, read_offers
from gpusched.providers.rate_limits import RateLimiter
from gpusched.providers.shadeform import PLUGIN
from gpusched.remote.access import Access, SshTarget

LABEL_TAG = "gpusched="
PORT_TAG = "port="
DEFAULT_LIFE_S = 24 * 3600
STATES: dict[str, State] = {
    "active": "running",
    "error": "failed",
    "deleting": "stopped",
    "deleted": "gone",
}
# A refused create comes in the words of whichever cloud refused it. The first match counts.
REFUSALS = (
    ("out.of.stock", OfferUnavailable),
    (r"balance\b|funds|wallet|credit|payment|top.?up", InsufficientFunds),
    ("stock|capacity|quota|sold.out|(un|no.|not.|no.longer.)availab", OfferUnavailable),
)


class _Configuration(BaseModel):
    gpu_type: str
    num_gpus: int = Field(ge=0)
    vram_per_gpu_in_gb: float | None = None
    memory_in_gb: float | None = None
    storage_in_gb: float | None = None
    vcpus: float | None = None
    interconnect: str | None = None
    os_options: list[str] | None = None


class _Availability(BaseModel):
    region: str
    available: bool
    display_name: str = ""
    rental_type: str = "on_demand"
    usd_per_hour: Decimal | None = Field(None, alias="hourly_price")


class _BootTime(BaseModel):
    min_boot_in_sec: float
    max_boot_in_sec: float


class _Type(BaseModel):
    cloud: str
    shade_instance_type: str
    cents_per_hour: int = Field(alias="hourly_price")
    deployment_type: str = "vm"
    configuration: _Configuration
    availability: list[_Availability]
    boot_time: _BootTime | None = None


class _Types(BaseModel):
    instance_types: list[Any]


class _Terms(BaseModel):
    usd_per_hour: Decimal | None = Field(None, alias="hourly_price")


class _Instance(BaseModel):
    id: str = Field(min_length=1)
    name: str | None = None
    tags: list[str] | None = None
    status: str
    status_details: str | None = None
    ip: str | None = None
    ssh_user: str | None = None
    ssh_port: int | None = None
    cents_per_hour: int | None = Field(None, alias="hourly_price")
    rental_terms: _Terms | None = None
    cost_estimate: Decimal | None = None
    created_at: AwareDatetime | None = None
    active_at: AwareDatetime | None = None
    deleted_at: AwareDatetime | None = None


class _Instances(BaseModel):
    instances: list[_Instance]


class _Id(BaseModel):
    id: str | None = None


class _Key(BaseModel):
    id: str
    public_key: str | None = None


class _Keys(BaseModel):
    ssh_keys: list[_Key]


class _Account(BaseModel):
    balance: Decimal | None = None


class Shadeform(Provider):
    name = "shadeform"
    capabilities = PLUGIN.capabilities  # no self_destruct: every key is an admin key

    def __init__(self, key: str, url: str, limiter: RateLimiter, timeout_s: float) -> None:
        self.account = fingerprint(key)
        self._api = ApiClient(self.name, url, {"X-API-KEY": key}, limiter, timeout_s)

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        # Unfiltered: a GPU name that Shadeform spells otherwise would give an empty list.
        return self._scan({})

    def quote(self, offer: Offer) -> Offer:
        params = {name: offer.details[name] for name in ("cloud", "shade_instance_type")}
        for fresh in self._scan(params).offers:
            if fresh.key == offer.key:
                return fresh
        raise OfferUnavailable(f"shadeform is out of {offer.id} ({offer.kind})")

    def _scan(self, params: dict[str, str]) -> ScanResult:
        types = self._api.read(_Types, self._call("GET", "/instances/types", params=params))
        return read_offers(types.instance_types, lambda row: _offers(_Type.model_validate(row)))

    def create(self, purchase: Purchase) -> CreateResult:
        body = {
            **purchase.offer.details,
            "shade_cloud": True,
            "name": purchase.label,
            "tags": [LABEL_TAG + purchase.label, *(PORT_TAG + p for p in purchase.spec.ports)],
            "ssh_key_id": self._key_id(purchase.public_key),
            "auto_delete": _auto_delete(purchase.end_within_s or DEFAULT_LIFE_S),
        }
        response = self._call("POST", "/instances/create", json=body)
        if response.status_code in (400, 403, 409, 422):
            words = self._api.describe(response)  # which leaves out a gateway's web page
            for sign, refusal in REFUSALS:
                if re.search(sign, words, re.IGNORECASE):
                    raise refusal(words)
        return CreateResult(self._api.read(_Id, response).id or None)

    def _key_id(self, public_key: str) -> str:
        """Our key's id, registering it if need be. The account's default key may not be ours."""
        words = public_key.split()[:2]  # without the comment
        try:
            return self._find_key(words) or self._add_key(words)
        except ProviderError as error:
            if isinstance(error, Declined):
                raise
            raise Declined(f"our SSH key could not be registered: {error}") from None

    def _find_key(self, words: list[str]) -> str | None:
        keys = self._api.read(_Keys, self._call("GET", "/sshkeys")).ssh_keys
        return next((key.id for key in keys if (key.public_key or "").split()[:2] == words), None)

    def _add_key(self, words: list[str]) -> str:
        public_key = " ".join(words)
        body = {"name": f"gpusched-{fingerprint(public_key)}", "public_key": public_key}
        try:
            if key_id := self._api.read(_Id, self._call("POST", "/sshkeys/add", json=body)).id:
                return key_id
            raise ProviderError("shadeform gave the key no id")
        except ProviderError:
            if key_id := self._find_key(words):  # another worker won, or the reply was lost
                return key_id
            raise

    def machines(self) -> list[Machine]:
        listing = self._api.read(_Instances, self._call("GET", "/instances"))
        return [self._machine(instance) for instance in listing.instances]

    def machine(self, machine_id: str) -> Machine:
        response = self._call("GET", _path(machine_id, "info"))
        if response.status_code != 404 or response.text.lstrip().startswith("<"):
            return self._machine(self._api.read(_Instance, response))
        # A moved route answers 404 in plain text too, so the listing must agree.
        listed = (machine for machine in self.machines() if machine.id == machine_id)
        return next(listed, Machine(id=machine_id, state="gone", billing="none"))

    def terminate(self, machine_id: str) -> bool:
        response = self._call("POST", _path(machine_id, "delete"), urgent=True)
        if response.status_code in (400, 404, 409):  # what a second delete answers is undocumented
            state = self.machine(machine_id).state
            if state in ("stopped", "gone"):
                return state == "gone"
        self._api.check(response)
        return False

    def extend(self, machine_id: str, end_within_s: float) -> None:
        body = {"auto_delete": _auto_delete(end_within_s)}
        self._api.check(self._call("POST", _path(machine_id, "update"), json=body))

    def balance(self) -> Decimal | None:
        response = self._call("GET", "/account")
        if response.status_code == 404:  # the call is undocumented
            return None
        return self._api.read(_Account, response).balance

    def billed(self, machine_ids: Sequence[str], since: float) -> dict[str, Decimal]:
        """There is no billing history, only an ended instance's total while it still answers."""
        return {
            machine.id: machine.billed_usd
            for machine in map(self.machine, machine_ids)
            if machine.state in ("stopped", "gone") and machine.billed_usd is not None
        }

    def _machine(self, instance: _Instance) -> Machine:
        state = STATES.get(instance.status, "booting")
        free_boot = state == "booting" and instance.cost_estimate == 0
        billing: Billing = "none" if free_boot or state in ("stopped", "gone") else "full"
        rate = instance.rental_terms.usd_per_hour if instance.rental_terms else None
        if rate is None and instance.cents_per_hour:
            rate = Decimal(instance.cents_per_hour) / 100
        access, ports = None, {}
        if state == "running" and instance.ip:
            user = instance.ssh_user or "shadeform"
            access = Access(
                ssh=SshTarget(host=instance.ip, port=instance.ssh_port or 22, user=user)
            )
            ports = {
                port: f"{instance.ip}:{port.partition('/')[0]}"
                for port in _tagged(instance, PORT_TAG)
            }
        is_preempted = "preempted" in (instance.status_details or instance.status).lower()
        return Machine(
            id=instance.id,
            state=state,
            billing=billing,
            label=next(_tagged(instance, LABEL_TAG), instance.name),
            access=access,
            usd_per_hour=rate,
            ports=ports,
            detail=self._api.clean(instance.status_details or instance.status),
            stop_cause=StopCause.PREEMPTED if is_preempted else None,
            created_at=_seconds(instance.created_at),
            billed_from=_seconds(instance.active_at),
            billed_until=_seconds(instance.deleted_at),
            billed_usd=instance.cost_estimate,
        )

    def _call(self, method: str, path: str, **options: Any) -> requests.Response:
        return self._api.call(method, f"/v1{path}", bucket="api", **options)


def _path(instance_id: str, action: str) -> str:
    return f"/instances/{quote(instance_id, safe='')}/{action}"


def _auto_delete(within_s: float) -> dict[str, str]:
    moment = datetime.fromtimestamp(time.time() + within_s, UTC)
    return {"date_threshold": moment.strftime("%Y-%m-%dT%H:%M:%SZ")}


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _tagged(instance: _Instance, prefix: str) -> Iterator[str]:
    return (tag.removeprefix(prefix) for tag in instance.tags or () if tag.startswith(prefix))


def _country(display_name: str) -> str | None:
    """From the likes of "US, Dallas, TX"."""
    code = display_name.partition(",")[0].strip()
    country = pycountry.countries.get(alpha_2="GB" if code == "UK" else code)
    return country.alpha_2 if country else None


def _newest_cuda_image(options: Sequence[str]) -> tuple[float | None, str | None]:
    images = [
        ((int(match[1]), int(match[2])), option)
        for option in options
        if (match := re.search(r"_cuda(\d+)\.(\d+)", option))
    ]
    if not images:
        return None, None
    (major, minor), image = max(images)
    return float(f"{major}.{minor}"), image


def _gpu_name(machine: _Configuration) -> str:
    """With its form, for the cards that are sold in several under one `gpu_type`."""
    form = re.match("sxm|pcie", machine.interconnect or "", re.IGNORECASE)
    if form and re.fullmatch(r"[AHV]100(_\d+G)?", machine.gpu_type):
        return f"{machine.gpu_type} {form[0].upper()}"
    return machine.gpu_type


def _offers(row: _Type) -> Iterator[Offer]:
    machine, boot = row.configuration, row.boot_time
    cuda, image = _newest_cuda_image(machine.os_options or [])
    is_whole_machine = row.deployment_type != "container"
    for entry in row.availability:
        if not entry.available or entry.rental_type not in ("spot", "on_demand"):
            continue
        spot = entry.rental_type == "spot"
        rent = entry.usd_per_hour if spot else Decimal(row.cents_per_hour) / 100
        if rent is None or rent <= 0:
            raise ValueError("an offer without a price")
        yield Offer(
            provider=Shadeform.name,
            id=f"{row.cloud}:{row.shade_instance_type}:{entry.region}",
            kind="spot" if spot else "on-demand",
            gpu=_gpu_name(machine) if machine.num_gpus else None,
            gpu_count=machine.num_gpus,
            rent_usd_per_hour=rent,
            vram_gb=machine.vram_per_gpu_in_gb or None,
            cpus=machine.vcpus,
            memory_gb=machine.memory_in_gb,
            disk_gb=machine.storage_in_gb,
            country=_country(entry.display_name),
            cuda=cuda,
            verification="verified",
            udp=is_whole_machine,
            runs_images=is_whole_machine,
            takes_image_login=is_whole_machine,
            boot_s=(boot.min_boot_in_sec + boot.max_boot_in_sec) / 2 if boot else None,
            details={
                "cloud": row.cloud,
                "shade_instance_type": row.shade_instance_type,
                "region": entry.region,
                "rental_type": entry.rental_type,
                **({"os": image} if image else {}),
            },
        )
