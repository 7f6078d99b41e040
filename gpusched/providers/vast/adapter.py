"""Vast.ai, on demand and by bid."""

import contextlib
import json
import re
import time
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, TypeVar

import requests

from gpusched.placement import images
from gpusched.placement.offer import ZERO, Kind, Offer
from gpusched.providers.base import (
    CreateResult,
    Declined,
    InvalidRequest,
    Machine,
    OfferQuery,
    ProviderError,
    Purchase,
    QuotaLimited,
    ScanResult,
    SearchPage,
    fingerprint,
)
from gpusched.providers.rate_limits import DAY_S, RateLimiter, SearchQuota
from gpusched.providers.vast import PLUGIN, replies, scripts
from gpusched.providers.vast.api import VastApi
from gpusched.providers.vast.search import Searches

Listing = TypeVar("Listing", replies.InstancePage, replies.ChargePage)
FITTING_ROWS, MISSING_ROWS = 64, 16  # of each kind, for a user who looks at the market
HIGHEST_RAISED_BID = Decimal(32)
NOT_FOR_TEAMS = "team_ssh_keys_not_supported"
_PASSWORD_OPTION = re.compile(r"(\s(?:-p|--password)[\s=]+)\S+")


class Vast(QuotaLimited):
    name = "vast"
    capabilities = PLUGIN.capabilities

    def __init__(self, key: str, url: str, limiter: RateLimiter, timeout_s: float) -> None:
        self._api = VastApi(self.name, url, {"Authorization": f"Bearer {key}"}, limiter, timeout_s)
        self.account = fingerprint(key)
        self.self_destruct = scripts.self_destruct(self._api.base_url)
        self.park = scripts.park(self._api.base_url)
        self._searches = Searches(self._api, self.account)

    def allowance(self) -> SearchQuota:
        return self._searches.allowance()

    def search(
        self,
        query: OfferQuery,
        kind: Kind,
        rows: int,
        max_price: Decimal | None,
        *,
        capped: bool = False,
    ) -> SearchPage:
        keep = self.allowance().reserve
        return self._searches.cheapest(query, kind, rows, max_price, capped, keep)

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        """The cheapest that fit, and a few that may not, so that a dry run can say why."""
        allowance = self.allowance()
        # However often users look, scans keep half of their usual rows for the rest of the day.
        keep = allowance.reserve + allowance.rows * (allowance.resets_at - time.time()) / DAY_S / 2
        asking = {query.loosened(): MISSING_ROWS for query in queries}
        asking |= dict.fromkeys(queries or [OfferQuery()], FITTING_ROWS)
        pages = [
            self._searches.cheapest(query, kind, rows, None, False, int(keep))
            for query, rows in asking.items()
            for kind in OfferQuery.kinds
        ]
        found = {offer.key: offer for page in pages for offer in page.offers}
        notes = [note for page in pages for note in page.notes]
        return ScanResult(list(found.values()), list(dict.fromkeys(notes)))

    def quote(self, offer: Offer) -> Offer:
        if self.allowance().remaining:
            # Orders that wait for their turn to create would otherwise quote again and again.
            self._api.limiter.take("vast:create", 0)
        return self._searches.quote(offer)

    def create(self, purchase: Purchase) -> CreateResult:
        spec, login = purchase.spec, _image_login(purchase)
        secrets = purchase.image_login[1:] if purchase.image_login else ()
        is_registered = self._register(purchase.public_key)
        order = {
            "client_id": "me",
            "image": spec.image,
            "disk": spec.disk_gb,
            "label": purchase.label,
            "runtype": "ssh_direc ssh_proxy",
            "onstart": scripts.onstart(self._api.base_url, purchase.label, purchase.start_within_s),
            "env": {_port_option(port): "1" for port in spec.ports if port != "22/tcp"},
            "cancel_unavail": True,
            "price": float(purchase.rent_usd_per_hour) if purchase.offer.kind == "spot" else None,
            **({"image_login": login} if login else {}),
        }
        path = f"/api/v0/asks/{purchase.offer.id}/"
        response = self._api.send("create", "PUT", path, json=order, secrets=secrets)
        outcome = self._api.outcome(response)
        if outcome.new_contract is None:
            raise self._api.failure(response, outcome, secrets)
        machine_id = str(outcome.new_contract)
        if not response.ok or outcome.success is False:
            words = self._api.clean(outcome.msg or "the bid is too low", secrets)
            return CreateResult(machine_id, unusable=f"vast did not start it: {words}")
        if not is_registered:
            with contextlib.suppress(ProviderError):  # it is tried again when SSH fails
                self.authorize(machine_id, purchase.public_key)
        return CreateResult(machine_id)

    def authorize(self, machine_id: str, public_key: str) -> None:
        path = f"/api/v0/instances/{machine_id}/ssh/"
        response = self._api.send("keys", "POST", path, json={"ssh_key": public_key})
        if "already" not in (self._api.outcome(response).msg or ""):
            self._api.read(replies.Outcome, response)

    def check(self) -> list[str]:
        is_team = self._account_keys() is None or self._user().is_team
        kinds = {
            True: "a team's key, so our SSH key is attached to each instance",
            False: "a personal key",
            None: "a personal or a team's key (Vast does not say which; both can rent)",
        }
        return [kinds[is_team], self.allowance().in_words()]

    def machines(self) -> list[Machine]:
        params = {"limit": 25, "order_by": json.dumps([{"col": "id", "dir": "asc"}])}
        pages = self._pages(replies.InstancePage, "list", "/api/v1/instances/", params)
        instances = {instance.id: instance for page in pages for instance in page.instances}
        return self._describe(list(instances.values()))

    def machine(self, machine_id: str) -> Machine | None:
        if instance := self._instance(machine_id):
            return self._describe([instance])[0]
        return Machine(id=machine_id, state="gone", billing="none")

    def terminate(self, machine_id: str) -> bool:
        response = self._api.send(
            "delete", "DELETE", f"/api/v0/instances/{machine_id}/", urgent=True
        )
        outcome = self._api.outcome(response)
        if outcome.error in ("not_found", "no_such_instance"):
            return True
        if not (response.ok and outcome.success):
            raise self._api.failure(response, outcome)
        return False

    def start(self, machine_id: str) -> None:
        path = f"/api/v0/instances/{machine_id}/"
        self._api.read(
            replies.Outcome, self._api.send("start", "PUT", path, json={"state": "running"})
        )

    def balance(self) -> Decimal:
        return self._user().credit

    def billed(self, machine_ids: Sequence[str], since: float) -> dict[str, Decimal]:
        days = {"gte": int(since - since % DAY_S), "lte": int(time.time()) + DAY_S}
        params = {"limit": 500, "select_filters": json.dumps({"day": days})}
        ids = {f"instance-{machine_id}": machine_id for machine_id in machine_ids}
        totals: dict[str, Decimal] = {}
        for page in self._pages(replies.ChargePage, "billed", "/api/v0/charges/", params):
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
            raise InvalidRequest(f"vast raises no bid beyond ${HIGHEST_RAISED_BID}/h")
        bid = {"client_id": "me", "price": float(rent_usd_per_hour)}
        response = self._api.send(
            "bid", "PUT", f"/api/v0/instances/bid_price/{machine_id}/", json=bid
        )
        outcome = self._api.outcome(response)
        if not (response.ok and outcome.success):
            raise self._api.failure(response, outcome)
        return rent_usd_per_hour

    def _user(self) -> replies.User:
        response = self._api.send("balance", "GET", "/api/v0/users/current/")
        return self._api.read(replies.User, response)

    def _register(self, public_key: str) -> bool:
        """Whether the account now has the key. A team's account can have none."""
        try:
            keys = self._account_keys()
            if keys is None or public_key.split()[:2] in keys:
                return keys is not None
            response = self._api.send("keys", "POST", "/api/v0/ssh/", json={"ssh_key": public_key})
            if _is_refused_to_a_team(response):
                return False
            self._api.read(replies.Outcome, response)
        except Declined:
            raise
        except ProviderError as error:
            raise Declined(f"the SSH key could not be registered: {error}") from None
        return True

    def _account_keys(self) -> list[list[str]] | None:
        response = self._api.send("keys", "GET", "/api/v0/ssh/")
        if _is_refused_to_a_team(response):
            return None
        if response.status_code == 404:  # no keys; or a bad API key, which adding one will show
            return []
        if not response.ok:
            raise self._api.failure(response, self._api.outcome(response))
        keys = self._api.parse(replies.Keys, {"keys": self._api.json(response)}).keys
        return [(key.public_key or key.key or "").split()[:2] for key in keys if not key.deleted_at]

    def _instance(self, machine_id: str) -> replies.Instance | None:
        path = f"/api/v0/instances/{machine_id}/"
        response = self._api.send("get", "GET", path, params={"owner": "me"})
        return self._api.read(replies.OneInstance, response).instances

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
                return self._api.clean(_PASSWORD_OPTION.sub(r"\1***", ": ".join(words)))
            return "empty balance" if broke else "outbid" if instance.is_bid else "stopped"

        return [instance.machine(detail(instance)) for instance in instances]

    def _pages(
        self, model: type[Listing], bucket: str, path: str, params: dict[str, Any]
    ) -> Iterator[Listing]:
        tokens = set()
        while True:
            page = self._api.read(model, self._api.send(bucket, "GET", path, params=params))
            yield page
            if not page.next_token:
                return
            if page.next_token in tokens:
                raise ProviderError("vast sent the same page twice")
            tokens.add(page.next_token)
            params = params | {"after_token": page.next_token}


def _port_option(port: str) -> str:
    number, protocol = port.split("/")
    return f"-p {number}:{number}" + ("/udp" if protocol == "udp" else "")


def _is_refused_to_a_team(response: requests.Response) -> bool:
    return response.status_code == 400 and NOT_FOR_TEAMS in response.text


def _image_login(purchase: Purchase) -> str | None:
    """Vast takes the arguments of `docker login` as one string, and documents no quoting."""
    if purchase.image_login is None:
        return None
    if any(re.search(r"\s", part) for part in purchase.image_login):
        raise InvalidRequest(
            "vast cannot take an image_login with white space in it; use an access token"
        )
    user, password = purchase.image_login
    return f"-u {user} -p {password} {images.parse(purchase.spec.image).registry or 'docker.io'}"
