"""Clore.ai, on demand and spot, paid from the USD wallet."""

import dataclasses
import math
import re
import time
from collections.abc import Sequence
from decimal import ROUND_UP, Decimal
from typing import Any

from gpusched.placement.bids import LEAST_RAISE
from gpusched.placement.offer import MICRO, ZERO, Offer
from gpusched.providers.base import (
    AuthError,
    CreateResult,
    InsufficientFunds,
    InvalidRequest,
    Machine,
    OfferQuery,
    OfferUnavailable,
    Provider,
    ProviderError,
    Purchase,
    RateLimited,
    ScanResult,
    fingerprint,
)
from gpusched.providers.clore import PLUGIN, replies
from gpusched.providers.clore.replies import USD, per_day, per_hour
from gpusched.providers.http import DEFAULT_RETRY_AFTER_S, ApiClient, Model, read_offers
from gpusched.providers.rate_limits import RateLimiter

# Clore's 1 s and 5 s, with room for uneven travel times.
CALL_GAP_S = 1.1
CREATE_GAP_S = 5.5
FEES_FRESH_S = 3600
RIVALS_KEPT_SCANS = 20
OFFER_GONE = (
    "server-already-rented",
    "currency-not-allowed",
    "too_low_price",
    "below_min_raise_step",
)


class Clore(Provider):
    name = "clore"
    capabilities = PLUGIN.capabilities

    def __init__(self, key: str, url: str, limiter: RateLimiter, timeout_s: float) -> None:
        self._api = ApiClient(self.name, url, {"auth": key}, limiter, timeout_s)
        self.account = fingerprint(key)
        self._known_fees: replies.Fees | None = None
        self._fees_stale_at = 0.0
        self._scans = 0
        self._floors: dict[str, tuple[Decimal, int]] = {}  # by offer: the rent, and its last scan

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        """With the floors that quotes found, or a contested server would stay the best buy."""
        scan = self._marketplace()
        self._scans += 1

        def contested(offer: Offer) -> Offer:
            floor, last_scan = self._floors.get(offer.key, (ZERO, 0))
            return _at_least(offer, floor) if self._scans <= last_scan else offer

        return ScanResult(list(map(contested, scan.offers)), scan.notes)

    def _marketplace(self) -> ScanResult:
        fees = self._fees()
        servers = self._get(replies.Marketplace, "marketplace").servers
        return read_offers(servers, lambda row: replies.Server.model_validate(row).offers(fees))

    def quote(self, offer: Offer) -> Offer:
        current = next((each for each in self._marketplace().offers if each.key == offer.key), None)
        if current is None:
            raise OfferUnavailable(f"clore server {offer.id} is no longer for rent")
        if offer.kind != "spot":
            return current
        # The marketplace shows the host's minimum, even while a higher bid runs there.
        auction = self._auction(offer)
        if auction is None or auction.server.online is False:
            raise OfferUnavailable(f"clore server {offer.id} takes no bids now")
        if any(bid.my for bid in auction.offers):
            raise OfferUnavailable(f"this account already bids on clore server {offer.id}")
        if (floor := self._price_to_win(auction, current)) is None:
            raise OfferUnavailable(f"clore server {offer.id} has a bid in a currency with no rate")
        self._floors[offer.key] = floor, self._scans + RIVALS_KEPT_SCANS
        return _at_least(current, floor)

    def create(self, purchase: Purchase) -> CreateResult:
        offer, spec = purchase.offer, purchase.spec
        key = " ".join(purchase.public_key.split()[:2])  # a comment could break Clore's alphabet
        if not re.fullmatch(r"[A-Za-z0-9 =.@+/-]{1,3072}", key):
            raise InvalidRequest("clore does not accept this kind of SSH key")
        if any(port.endswith("/udp") for port in spec.ports):
            raise InvalidRequest("clore opens no UDP ports")
        order: dict[str, Any] = {
            "renting_server": int(offer.id),
            "image": spec.image,
            "currency": USD,
            "type": offer.kind,
            "ports": {port.removesuffix("/tcp"): "tcp" for port in ("22", *spec.ports)},
            "ssh_key": key,
            "autossh_entrypoint": True,
        }
        if offer.kind == "spot":
            rent = purchase.rent_usd_per_hour
            if 0 < offer.rent_usd_per_hour - rent < MICRO:  # the floor, rounded when it was stored
                rent = offer.rent_usd_per_hour
            order["spotprice"] = float(per_day(rent, Decimal(offer.details["fee_percent"])))
        else:
            order["required_price"] = float(offer.details["day_price"])
            if purchase.end_within_s is not None:
                within_s = min(purchase.end_within_s, offer.max_duration_s or math.inf)
                order |= {"rental_hours": math.ceil(within_s / 3600), "auto_renew": False}
        self._api.limiter.take("clore:create", CREATE_GAP_S)
        self._check(self._post("create_order", order))
        return CreateResult(None)

    def machines(self) -> list[Machine]:
        fees = self._fees()
        orders = self._get(replies.Orders, "my_orders").orders
        return [order.machine(fees) for order in orders if not order.expired]

    def machine(self, machine_id: str) -> Machine | None:
        fees = self._fees()
        order = self._all_orders().get(machine_id)
        return order.machine(fees) if order else None

    def terminate(self, machine_id: str) -> bool:
        outcome = self._post("cancel_order", {"id": int(machine_id)}, urgent=True)
        if outcome.error == "order_not_active":
            return True
        self._check(outcome)
        return False

    def balance(self) -> Decimal:
        wallets = self._get(replies.Wallets, "wallets").wallets
        return sum((wallet.balance or ZERO for wallet in wallets if wallet.name == USD), ZERO)

    def billed(self, machine_ids: Sequence[str], since: float) -> dict[str, Decimal]:
        fees, orders = self._fees(), self._all_orders()
        return {
            machine_id: charged
            for machine_id in machine_ids
            if (order := orders.get(machine_id))
            and order.expired
            and (charged := order.charged(fees)) is not None
        }

    def rival_bid(self, offer: Offer, machine_id: str) -> Decimal | None:
        auction = self._auction(offer)
        return self._price_to_win(auction, offer) if auction and auction.top_rival() else None

    def raise_bid(self, machine_id: str, rent_usd_per_hour: Decimal) -> Decimal:
        fee_percent = self._fees().percent("spot")
        order = self._all_orders().get(machine_id)
        if not order or order.expired or not order.spot or order.currency != USD or not order.price:
            raise InvalidRequest(f"clore order {machine_id} is not a live bid in USD")
        price = per_day(rent_usd_per_hour, fee_percent)
        while price > order.price:
            bid = {"order_id": order.id, "desired_price": float(price)}
            outcome = self._post("set_spot_price", bid)
            if outcome.error == "below_min_raise_step":
                break
            if outcome.max_step is None or order.price + outcome.max_step >= price:
                self._check(outcome)
                return per_hour(price, fee_percent)
            price = order.price + outcome.max_step
        return per_hour(order.price, fee_percent)

    def _fees(self) -> replies.Fees:
        """Once they are known, a failure to renew them never holds up a listing."""
        if self._known_fees is None or time.monotonic() > self._fees_stale_at:
            try:
                self._known_fees = self._get(replies.Fees, "renter_fees")
            except ProviderError:
                if self._known_fees is None:
                    raise
            self._fees_stale_at = time.monotonic() + FEES_FRESH_S
        return self._known_fees

    def _auction(self, offer: Offer) -> replies.Auction | None:
        return self._get(replies.SpotMarket, "spot_marketplace", market=offer.id).market

    def _price_to_win(self, auction: replies.Auction, offer: Offer) -> Decimal | None:
        if (rival := auction.top_rival()) is None:
            return None
        beating = (rival * LEAST_RAISE).quantize(Decimal("1e-4"), ROUND_UP)
        day_price = max(beating, auction.server.min_pricing.get(USD) or ZERO)
        return per_hour(day_price, Decimal(offer.details["fee_percent"]))

    def _all_orders(self) -> dict[str, replies.Order]:
        orders = self._get(replies.Orders, "my_orders", return_completed="true").orders
        return {str(order.id): order for order in orders}

    def _get(self, model: type[Model], name: str, **params: str) -> Model:
        data = self._call("GET", name, params=params)
        self._check(self._api.parse(replies.Outcome, data))
        return self._api.parse(model, data)

    def _post(self, name: str, body: dict[str, Any], urgent: bool = False) -> replies.Outcome:
        return self._api.parse(replies.Outcome, self._call("POST", name, json=body, urgent=urgent))

    def _call(self, method: str, name: str, **options: Any) -> Any:
        response = self._api.call(method, f"/v1/{name}", bucket="all", gap_s=CALL_GAP_S, **options)
        return self._api.json(response)

    def _check(self, outcome: replies.Outcome) -> None:
        """Quotes only `code` and `error`: other fields may hold passwords."""
        if outcome.code == 0:
            return
        words = self._api.clean(outcome.error or "no reason given")
        message = f"clore answered code {outcome.code}: {words}"
        if outcome.code == 3:
            raise AuthError("clore refused the key; check CLORE_API_KEY")
        if outcome.code == 5:
            self._api.limiter.hold("clore:all", DEFAULT_RETRY_AFTER_S)
            raise RateLimited(message, DEFAULT_RETRY_AFTER_S)
        if outcome.code in (2, 4):
            raise InvalidRequest(message)
        if outcome.error == "not_enough_balance":
            raise InsufficientFunds(message)
        # After a database error, or one that we do not know, an order may exist.
        raise OfferUnavailable(message) if outcome.error in OFFER_GONE else ProviderError(message)


def _at_least(offer: Offer, rent: Decimal) -> Offer:
    return dataclasses.replace(offer, rent_usd_per_hour=max(rent, offer.rent_usd_per_hour))
