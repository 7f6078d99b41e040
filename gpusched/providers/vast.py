"""Vast.ai, on demand and by bid."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, TypeVar

import requests

from gpusched.market import gpus
from gpusched.market.offer import ZERO, Kind, Offer
from gpusched.providers import vast_replies as replies
from gpusched.providers import vast_scripts
from gpusched.providers.base import (
    BadKey,
    Created,
    Declined,
    Machine,
    NoFunds,
    OfferGone,
    Provider,
    ProviderError,
    Purchase,
    Refused,
    Scan,
    Want,
)
from gpusched.providers.http import Api, Model, fingerprint, read_offers
from gpusched.providers.pacing import Pacer

Page = TypeVar("Page", replies.InstancePage, replies.ChargePage)
SEARCH_TYPES: dict[Kind, str] = {"on-demand": "on-demand", "spot": "bid"}
# Vast's examples, with room for uneven travel times.
GAPS_S = {"create": 4.7, "bid": 5.7, "delete": 3.2, "get": 2.2, "list": 1.1}
SEARCH_LIMIT = 500
SEARCHES_PER_KIND = 3
HIGHEST_RAISED_BID = Decimal(32)
DAY_S = 86400


class _Api(Api):
    def retry_after(self, response: requests.Response) -> float:
        if "search_quota_exceeded" not in response.text:
            return super().retry_after(response)
        now = time.time()
        reset = response.headers.get("X-RateLimit-Reset", "")
        if reset.isdecimal() and 0 < int(reset) - now <= DAY_S:
            return int(reset) - now
        return DAY_S - now % DAY_S


class Vast(Provider):
    name = "vast"
    bills_while_booting = False

    def __init__(self, key: str, url: str, pacer: Pacer, timeout_s: float) -> None:
        self._api = _Api(self.name, url, {"Authorization": f"Bearer {key}"}, pacer, timeout_s)
        self.account = fingerprint(key)
        self.self_destruct = vast_scripts.self_destruct(self._api.base_url)
        self._turns = itertools.count()

    def offers(self, wants: Sequence[Want]) -> Scan:
        names = self._gpu_names() if any(want.gpus for want in wants) else []
        found: dict[str, Offer] = {}
        notes: list[str] = []
        turn = next(self._turns)
        for kind in SEARCH_TYPES:
            for scan in self._searches(kind, list(dict.fromkeys(wants)), names, turn):
                found |= {offer.key: offer for offer in scan.offers}
                notes += scan.notes
        return Scan(list(found.values()), list(dict.fromkeys(notes)))

    def _searches(
        self, kind: Kind, unserved: list[Want], names: list[str], turn: int
    ) -> Iterator[Scan]:
        """There is no paging, so cheap hosts can crowd out all that some job could use."""
        asking = unserved
        for _ in range(SEARCHES_PER_KIND):
            rows = self._search(kind, _filters(asking, names))
            scan = self._read_offers(rows, kind)
            yield scan
            answered = set(asking if len(rows) < SEARCH_LIMIT or len(asking) == 1 else ())
            left = [
                want
                for want in unserved
                if want not in answered and not any(_serves(offer, want) for offer in scan.offers)
            ]
            if not left:
                return
            # Asking for the same wants again would give the same rows, so they take turns.
            asking = left if len(left) < len(unserved) else [left[turn % len(left)]]
            unserved = left

    def quote(self, offer: Offer) -> Offer:
        rows = self._search(offer.kind, {"ask_contract_id": {"eq": int(offer.id)}})
        for current in self._read_offers(rows, offer.kind).offers:
            if current.id == offer.id:
                return current
        raise OfferGone(f"vast offer {offer.id} is no longer for rent")

    def create(self, purchase: Purchase) -> Created:
        self._register(purchase.public_key)
        spec = purchase.spec
        order = {
            "client_id": "me",
            "image": spec.image,
            "disk": spec.disk_gb,
            "label": purchase.label,
            "runtype": "ssh_direc ssh_proxy",
            "onstart": vast_scripts.onstart(
                self._api.base_url, purchase.label, purchase.start_within_s
            ),
            "env": {_port_option(port): "1" for port in spec.ports if port != "22/tcp"},
            "cancel_unavail": True,
            "price": float(purchase.rent_usd_per_hour) if purchase.offer.kind == "spot" else None,
        }
        response = self._call("create", "PUT", f"/api/v0/asks/{purchase.offer.id}/", json=order)
        outcome = self._outcome(response)
        if outcome.new_contract is None:
            raise self._failure(response, outcome)
        if response.ok and outcome.success is not False:
            return Created(str(outcome.new_contract))
        words = self._api.clean(outcome.msg or "the bid is too low")
        return Created(str(outcome.new_contract), spoiled=f"vast did not start it: {words}")

    def machines(self) -> list[Machine]:
        query = {"limit": 25, "order_by": json.dumps([{"col": "id", "dir": "asc"}])}
        pages = self._pages(replies.InstancePage, "list", "/api/v1/instances/", query)
        instances = {instance.id: instance for page in pages for instance in page.instances}
        return self._describe(list(instances.values()))

    def machine(self, machine_id: str) -> Machine | None:
        if instance := self._instance(machine_id):
            return self._describe([instance])[0]
        return Machine(id=machine_id, state="gone", billing="none")

    def terminate(self, machine_id: str) -> bool:
        response = self._call("delete", "DELETE", f"/api/v0/instances/{machine_id}/", urgent=True)
        outcome = self._outcome(response)
        if outcome.error in ("not_found", "no_such_instance"):
            return True
        if not (response.ok and outcome.success):
            raise self._failure(response, outcome)
        return False

    def balance(self) -> Decimal:
        return self._read(
            replies.User, self._call("balance", "GET", "/api/v0/users/current/")
        ).credit

    def billed(self, machine_ids: Sequence[str], since: float) -> dict[str, Decimal]:
        days = {"gte": int(since - since % DAY_S), "lte": int(time.time()) + DAY_S}
        query = {"limit": 500, "select_filters": json.dumps({"day": days})}
        ids = {f"instance-{machine_id}": machine_id for machine_id in machine_ids}
        totals: dict[str, Decimal] = {}
        for page in self._pages(replies.ChargePage, "billed", "/api/v0/charges/", query):
            for charge in page.results:
                if machine_id := ids.get(charge.source):
                    totals[machine_id] = totals.get(machine_id, ZERO) + charge.amount
        return totals

    def rival_bid(self, offer: Offer, machine_id: str) -> Decimal | None:
        instance = self._instance(machine_id)
        # `min_bid` may only echo our own bid, which is no reason to raise it.
        if instance is None or not instance.is_bid or instance.min_bid == instance.dph_base:
            return None
        return instance.min_bid

    def raise_bid(self, machine_id: str, rent_usd_per_hour: Decimal) -> Decimal:
        if rent_usd_per_hour > HIGHEST_RAISED_BID:
            raise Refused(f"vast raises no bid beyond ${HIGHEST_RAISED_BID}/h")
        bid = {"client_id": "me", "price": float(rent_usd_per_hour)}
        response = self._call("bid", "PUT", f"/api/v0/instances/bid_price/{machine_id}/", json=bid)
        outcome = self._outcome(response)
        if not (response.ok and outcome.success):
            raise self._failure(response, outcome)
        return rent_usd_per_hour

    def _gpu_names(self) -> list[str]:
        """Vast's own spellings. Without them a search is merely wider."""
        try:
            response = self._call("names", "GET", "/api/v0/gpu_names/unique/")
            return [name for name in self._read(replies.GpuNames, response).gpu_names if name]
        except ProviderError:
            return []

    def _search(self, kind: Kind, filters: dict[str, Any]) -> list[Any]:
        query = filters | {
            "type": SEARCH_TYPES[kind],
            "rentable": {"eq": True},
            "rented": {"eq": False},
            "direct_port_count": {"gte": 1},
            "order": [["dph_total", "asc"]],
            "limit": SEARCH_LIMIT,
        }
        response = self._call("search", "POST", "/api/v0/bundles/", json=query)
        return self._read(replies.Search, response).offers

    def _read_offers(self, rows: list[Any], kind: Kind) -> Scan:
        return read_offers(rows, lambda row: [replies.Ask.model_validate(row).offer(kind)])

    def _register(self, public_key: str) -> None:
        try:
            if public_key.split()[:2] not in self._account_keys():
                response = self._call("keys", "POST", "/api/v0/ssh/", json={"ssh_key": public_key})
                self._read(replies.Outcome, response)
        except Declined:
            raise
        except ProviderError as error:
            raise Declined(f"the SSH key could not be registered: {error}") from None

    def _account_keys(self) -> list[list[str]]:
        response = self._call("keys", "GET", "/api/v0/ssh/")
        if response.status_code == 404:  # no keys; or a bad API key, which adding one will show
            return []
        if not response.ok:
            raise self._failure(response, self._outcome(response))
        keys = self._api.parse(replies.Keys, {"keys": self._api.json(response)}).keys
        return [(key.public_key or key.key or "").split()[:2] for key in keys if not key.deleted_at]

    def _instance(self, machine_id: str) -> replies.Instance | None:
        path = f"/api/v0/instances/{machine_id}/"
        response = self._call("get", "GET", path, params={"owner": "me"})
        return self._read(replies.OneInstance, response).instances

    def _describe(self, instances: list[replies.Instance]) -> list[Machine]:
        """A stopped instance keeps its last status message, and never says why it stopped."""
        stopped = {each.id for each in instances if each.condition()[0] == "stopped"}
        broke = False
        if stopped:
            with contextlib.suppress(ProviderError):
                broke = self.balance() <= 0

        def detail(instance: replies.Instance) -> str:
            if instance.id not in stopped:
                words = filter(None, (instance.actual_status, instance.status_msg))
                return self._api.clean(": ".join(words))
            return "empty balance" if broke else "outbid" if instance.is_bid else "stopped"

        return [instance.machine(detail(instance)) for instance in instances]

    def _pages(
        self, model: type[Page], bucket: str, path: str, query: dict[str, Any]
    ) -> Iterator[Page]:
        tokens = set()
        while True:
            page = self._read(model, self._call(bucket, "GET", path, params=query))
            yield page
            if not page.next_token:
                return
            if page.next_token in tokens:
                raise ProviderError("vast sent the same page twice")
            tokens.add(page.next_token)
            query = query | {"after_token": page.next_token}

    def _call(self, bucket: str, method: str, path: str, **options: Any) -> requests.Response:
        return self._api.call(method, path, bucket=bucket, gap_s=GAPS_S.get(bucket, 0), **options)

    def _outcome(self, response: requests.Response) -> replies.Outcome:
        return self._api.parse(replies.Outcome, self._api.json(response))

    def _read(self, model: type[Model], response: requests.Response) -> Model:
        data = self._api.json(response)
        outcome = self._api.parse(replies.Outcome, data)
        if not response.ok or outcome.success is False or outcome.error:
            raise self._failure(response, outcome)
        return self._api.parse(model, data)

    def _failure(self, response: requests.Response, outcome: replies.Outcome) -> ProviderError:
        """Quotes only `error` and `msg`: other fields may hold secrets."""
        words = self._api.clean(": ".join(filter(None, (outcome.error, outcome.msg))))
        message = f"vast answered HTTP {response.status_code}: {words or 'no reason given'}"
        if outcome.error == "auth_error" or response.status_code in (401, 403):
            return BadKey(f"vast refused the key; check VAST_API_KEY ({words})")
        if "no_such_ask" in words or "GPU conflict" in words or outcome.error == "invalid_price":
            return OfferGone(message)
        if outcome.error == "insufficient_credit" or response.status_code == 402:
            return NoFunds(message)
        return Refused(message) if outcome.error == "invalid_args" else ProviderError(message)


def _port_option(port: str) -> str:
    number, protocol = port.split("/")
    return f"-p {number}:{number}" + ("/udp" if protocol == "udp" else "")


def _filters(wants: Sequence[Want], names: list[str]) -> dict[str, Any]:
    """The narrowest search that leaves out nothing that any of the wants could use."""
    if not wants:
        return {}
    filters: dict[str, Any] = {"num_gpus": {"gte": min(want.gpu_count for want in wants)}}
    if names and all(want.gpus for want in wants):
        wanted = {gpu for want in wants for gpu in want.gpus}
        spellings = {
            name
            for gpu in wanted
            for name in names
            if gpus.matches(gpu, name, gpus.nominal_vram_gb(gpu))
        }
        filters["gpu_name"] = {"in": sorted(spellings or wanted)}
    if all(want.regions for want in wants):
        filters["geolocation"] = {"in": sorted({code for want in wants for code in want.regions})}
    elif blocked := set.intersection(*(set(want.blocked_countries) for want in wants)):
        filters["geolocation"] = {"notin": sorted(blocked)}
    if least_cpus := min(want.cpus or 0 for want in wants):
        filters["cpu_cores_effective"] = {"gte": least_cpus}
    if least_gb := min(want.memory_gb or 0 for want in wants):
        filters["cpu_ram"] = {"gte": int(least_gb * 1000)}
    if least_gb := min(want.min_vram_gb or 0 for want in wants):
        filters["gpu_ram"] = {"gte": int(least_gb * 870)}  # ECC can hide an eighth
    return filters


def _serves(offer: Offer, want: Want) -> bool:
    named = any(gpus.matches(gpu, offer.gpu or "", offer.vram_gb) for gpu in want.gpus)
    return (
        (named or not want.gpus)
        and (offer.gpu_count or 0) >= want.gpu_count
        and (offer.country in want.regions or not want.regions)
        and offer.country not in want.blocked_countries
        and (offer.cpus or 0) >= (want.cpus or 0)
        and (offer.memory_gb or 0) >= (want.memory_gb or 0)
        and (gpus.nominal_vram_gb(offer.gpu, offer.vram_gb) or 0) >= (want.min_vram_gb or 0)
    )
