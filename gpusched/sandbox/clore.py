"""Clore.ai's wire format.

Quirks, for `market.quirks`: "early_address" (an order shows its SSH address while it boots),
"no_history" (ended orders are never listed), "small_steps" (a bid rises by at most $1 a day).
"""

import re
import time
from decimal import Decimal
from typing import Any

from flask import request

from gpusched.placement.offer import ZERO, Kind
from gpusched.sandbox.market import EmptyBalance, SoldOut, usd
from gpusched.sandbox.records import Host, Rental, Rules
from gpusched.sandbox.wire import Caller, Reply, Route, Wire

USD = "USD-Blockchain"
CLORE = "CLORE-Blockchain"
USD_PER_CLORE = Decimal("0.002")
KINDS: dict[str, Kind] = {"on_demand": "on-demand", "spot": "spot"}
LEAST_RAISE = Decimal("1.01")
SMALL_STEP = 1


class CloreWire(Wire):
    rules = Rules(
        fee={"on-demand": Decimal("0.05"), "spot": Decimal("0.0125")},
        creation_fee={"on-demand": Decimal("0.1"), "spot": Decimal("0.005")},
        creation_fee_after_s=600,
        bids=True,
        on_preemption="stopped",
    )

    def routes(self) -> list[Route]:
        gaps = {"all": 1.0}
        return [
            Route("GET", "/v1/marketplace", "search", self.marketplace, gaps, public=True),
            Route("GET", "/v1/renter_fees", "fees", self.fees, gaps),
            Route("GET", "/v1/spot_marketplace", "auction", self.auction, gaps),
            Route("POST", "/v1/create_order", "create", self.create, gaps | {"create": 5}),
            Route("GET", "/v1/my_orders", "list", self.orders, gaps),
            Route("POST", "/v1/set_spot_price", "bid", self.bid, gaps),
            Route("POST", "/v1/cancel_order", "delete", self.cancel, gaps),
            Route("GET", "/v1/wallets", "balance", self.wallets, gaps),
        ]

    def key(self) -> str:
        return request.headers.get("auth", "")

    def error(self, status: int, message: str) -> Reply:
        return {"code": {400: 2, 401: 3, 429: 5}.get(status, 1)}, status

    def marketplace(self, caller: Caller) -> Reply:
        malformed = [{"id": 1, "rented": False, "price": "ask me"}] * self.market.malformed_offers
        return {
            "code": 0,
            "servers": malformed + list(map(self._server, self.market.hosts.values())),
        }

    def fees(self, caller: Caller) -> Reply:
        return {
            "code": 0,
            "renter_fees": {
                name: {"base": {USD: float(self.rules.fee[kind] * 100)}, "extra": {USD: 0}}
                for name, kind in KINDS.items()
            },
            "creation_fees": {
                name: {USD: float(self.rules.creation_fee[kind])} for name, kind in KINDS.items()
            },
        }

    def auction(self, caller: Caller) -> Reply:
        host = self.market.hosts.get(request.args["market"])
        if not host or host.spot_price is None:
            return {"code": 0, "exists": False}
        bids = [
            {
                "offer_id": rental.number,
                "bid": float(rental.rent * 24),
                "currency": USD,
                "active": rental.state != "stopped",
                "my": rental.account is caller.account,
            }
            for rental in host.live
            if rental.kind == "spot" and not self.market.oversell
        ]
        if host.rival_bid:
            in_clore = float(host.rival_bid * 24 / USD_PER_CLORE)
            active = not any(bid["active"] for bid in bids)
            bids.append({"bid": in_clore, "currency": CLORE, "active": active, "my": False})
        market = {
            "server": {"min_pricing": _prices(host.spot_price), "online": True},
            "currency_rates_in_usd": {USD: 1, CLORE: float(USD_PER_CLORE)},
            "offers": bids,
        }
        return {"code": 0, "exists": True, "market": market}

    def create(self, caller: Caller) -> Reply:
        order = caller.body
        kind: Kind = order["type"]
        if kind not in KINDS.values():
            return self.error(400, "bad type")
        key = order.get("ssh_key", "")
        if not re.fullmatch(r"[A-Za-z0-9\s=.@+/-]{0,3072}", key) or not order["image"]:
            return self.error(400, "bad key or image")
        if any(name.startswith("NVIDIA_") for name in order.get("env", {})):
            return self.error(500, "bad env")
        if order["currency"] != USD:
            return _refusal("currency-not-allowed")
        host = self.market.hosts.get(str(order["renting_server"]))
        if not host or not self.market.available(host, kind):
            return _refusal("server-already-rented")
        bid = usd(order["spotprice"]) / 24 if kind == "spot" else None
        listed = host.price_of(kind) or ZERO
        offered = usd(order.get("required_price", listed * 24)) / 24 if bid is None else bid
        if round(offered, 9) < round(listed, 9):
            return _refusal("too_low_price", min_price=float(listed * 24))
        if bid is not None and bid < host.rival_bid * LEAST_RAISE:
            return _refusal("below_min_raise_step")
        ports = dict(order.get("ports", {}))
        try:
            rental = self.market.rent(
                caller.account,
                host,
                kind,
                bid=bid and max(bid, listed),
                disk_gb=host.disk_gb,
                image=order["image"],
                ssh_keys=[key],
                sshd=order.get("autossh_entrypoint") is True and ports.get("22") == "tcp",
                ports=[f"{port}/tcp" for port in ports if port != "22"],
            )
        except SoldOut:
            return _refusal("server-already-rented")
        except EmptyBalance:
            return _refusal("not_enough_balance")
        rental.onstart_env = {"SSH_KEY": key, "SSH_PASSWORD": rental.key}
        hours = order.get("rental_hours") if kind == "on-demand" else None
        self.market.set_timer(
            rental, time.time() + (hours * 3600 if hours else host.max_duration_s)
        )
        if "early_address" in self.market.quirks:
            self.market.machines.reserve(rental)
        return {"code": 0}

    def orders(self, caller: Caller) -> Reply:
        rentals = self.market.listed(caller.account)
        if (
            request.args.get("return_completed") == "true"
            and "no_history" not in self.market.quirks
        ):
            rentals += [each for each in self.market.billable(caller.account) if each.ended_at]
        return {"code": 0, "limit": 10_000, "orders": [_order(rental) for rental in rentals]}

    def bid(self, caller: Caller) -> Reply:
        rental = caller.account.live.get(caller.body["order_id"])
        if not rental or rental.kind != "spot":
            return _refusal("order_not_active")
        bid = usd(caller.body["desired_price"]) / 24
        if "small_steps" in self.market.quirks and round((bid - rental.rent) * 24, 9) > SMALL_STEP:
            return _refusal("exceeded_max_step", max_step=SMALL_STEP)
        if bid < rental.host.rival_bid * LEAST_RAISE:
            return _refusal("below_min_raise_step")
        self.market.set_bid(rental, bid)
        return {"code": 0}

    def cancel(self, caller: Caller) -> Reply:
        if not (rental := caller.account.live.get(caller.body["id"])):
            return _refusal("order_not_active")
        self.market.end(rental)
        return {"code": 0}

    def wallets(self, caller: Caller) -> Reply:
        balances = {"bitcoin": None, CLORE: 5000, USD: float(caller.account.balance)}
        return {"code": 0, "wallets": [{"name": n, "balance": b} for n, b in balances.items()]}

    def _server(self, host: Host) -> dict[str, Any]:
        on_demand = sum(rental.kind == "on-demand" for rental in host.live)
        return {
            "id": int(host.id),
            "rented": on_demand >= host.stock and not self.market.oversell,
            "mrl": host.max_duration_s / 3600,
            "price": {name: _prices(host.price_of(kind)) for name, kind in KINDS.items()}
            | {"usd": {"spot": 0}},
            "allowed_coins": [CLORE, USD],
            "gpu_array": [host.gpu] * host.gpu_count,
            "specs": {
                "gpu": f"{host.gpu_count}x NVIDIA {host.gpu}",
                "gpuram": host.vram_gb,
                "ram": host.memory_gb,
                "cpus": f"{host.cpus // 2}/{host.cpus}",
                "disk": f"Sandbox SSD 2TB {host.disk_gb:.4f}GB",
                "net": {"cc": host.country, "down": host.download_mbps, "up": host.upload_mbps},
            },
            "partial_gpu_rental": False,
            "reliability": host.reliability,
            "cuda_version": str(host.cuda),
        }


def _prices(usd_per_hour: Decimal | None) -> dict[str, float]:
    if usd_per_hour is None:
        return {}
    return {USD: float(usd_per_hour * 24), CLORE: float(usd_per_hour * 24 / USD_PER_CLORE)}


def _order(rental: Rental) -> dict[str, Any]:
    bill = rental.bill()
    flags = {
        "spot": rental.kind == "spot",
        "paused": rental.state == "stopped",
        "expired": rental.state == "ended",
    }
    order = {name: True for name, raised in flags.items() if raised} | {
        "id": rental.number,
        "si": int(rental.host.id),
        "ct": int(rental.created_at),
        "price": float(rental.rent * 24),
        "currency": USD,
        "spend": float(bill.rent),
        "creation_fee": float(rental.rules.creation_fee[rental.kind]),
        "mrl": rental.host.max_duration_s,
        "image": rental.image,
        "online": rental.state not in ("offline", "failed"),
        "ssh_password": rental.key,
    }
    if rental.ssh_port:
        numbers = [port.removesuffix("/tcp") for port in rental.ports]
        order["pub_cluster"] = ["127.0.0.1"]
        order["tcp_ports"] = [f"22:{rental.ssh_port}", *(f"{n}:{n}" for n in numbers)]
    return order


def _refusal(error: str, **more: float) -> Reply:
    return {"code": 6, "error": error, **more}


WIRE = CloreWire
