"""Shadeform's API. Each host is an instance type in one region; on-demand prices are whole cents.

Quirks: "deleted-is-404", "slow-delete" (ended instances stay `deleting`), "second-delete-fails",
"create-without-id", "null-ssh-port", "no-rental-type".
"""

import itertools
import uuid
from datetime import datetime
from decimal import ROUND_CEILING, Decimal
from typing import Any

from flask import request

from gpusched.placement.offer import Kind
from gpusched.sandbox.market import EmptyBalance, Market, SoldOut
from gpusched.sandbox.records import Host, Rental, Rules
from gpusched.sandbox.times import rfc3339
from gpusched.sandbox.wire import Caller, Reply, Route, Wire

CLOUD = "sandbox"
RENTAL_TYPES: dict[str, Kind] = {"on_demand": "on-demand", "spot": "spot"}
STATUSES = {
    "booting": "pending",
    "running": "active",
    "offline": "active",
    "stopped": "error",  # nothing can be stopped here
    "failed": "error",
    "ended": "deleted",
}
MANAGED_KEY = {
    "id": str(uuid.UUID(int=1)),
    "name": "Shadeform Managed Key",
    "public_key": "ssh-ed25519 AAAAmanaged",
    "private_key": "the private half of the managed key",
    "is_default": True,
}

# Shadeform documents no refusal and passes on those of its clouds, so these take turns.
SOLD_OUT: tuple[Reply, ...] = (
    ({"error_code": "OUT_OF_STOCK", "error": "Out of stock"}, 409),
    ("The instance type is not available in the selected region", 400),
    ({"error_code": "PROVIDER_ERROR", "error": "Not enough capacity to fulfill the request"}, 409),
    ({"message": "GPU quota exceeded at the cloud provider"}, 403),
)
NO_FUNDS: tuple[Reply, ...] = (
    ("Insufficient wallet balance", 400),
    ({"message": "Launching is not available until you top up your account"}, 403),
    ({"error_code": "INSUFFICIENT_FUNDS", "error": "Payment required"}, 409),
)


class ShadeformWire(Wire):
    rules = Rules(rent_while_booting=False)

    def __init__(self, market: Market, url: str) -> None:
        super().__init__(market, url)
        self._sold_out, self._no_funds = itertools.cycle(SOLD_OUT), itertools.cycle(NO_FUNDS)

    def routes(self) -> list[Route]:
        instance = "/v1/instances/<instance_id>"
        return [
            Route("GET", "/v1/instances/types", "search", self.types, public=True),
            Route("POST", "/v1/instances/create", "create", self.create),
            Route("GET", "/v1/instances", "list", self.instances),
            Route("GET", f"{instance}/info", "get", self.info),
            Route("POST", f"{instance}/update", "update", self.update),
            Route("POST", f"{instance}/delete", "delete", self.delete),
            Route("GET", "/v1/sshkeys", "keys", self.keys),
            Route("POST", "/v1/sshkeys/add", "keys", self.add_key),
            Route("GET", "/v1/account", "balance", self.account),
        ]

    def error(self, status: int, message: str) -> Reply:
        return message, status, {"Content-Type": "text/plain"}

    def key(self) -> str:
        return request.headers.get("X-API-KEY", "")

    def adapt(self, host: Host) -> None:
        if host.price is not None:
            host.price = host.price.quantize(Decimal("0.01"), ROUND_CEILING)

    def types(self, caller: Caller) -> Reply:
        rows = [self._type(host) for host in self.market.hosts.values()]
        for name in ("cloud", "shade_instance_type", "gpu_type"):
            if wanted := request.args.get(name):
                rows = [row for row in rows if row[name] == wanted]
        broken = [{"cloud": CLOUD, "hourly_price": "dear"}] * self.market.malformed_offers
        return {"instance_types": broken + rows}

    def _type(self, host: Host) -> dict[str, Any]:
        place = {"region": _region(host), "display_name": f"{host.country}, Loopback"}
        on_demand = {**place, "available": self.market.available(host, "on-demand")}
        if "no-rental-type" not in self.market.quirks:
            on_demand["rental_type"] = "on_demand"
        availability = [on_demand]
        if host.spot_price is not None:
            spot = {"rental_type": "spot", "hourly_price": f"{host.spot_price:f}"}
            availability.append({**place, **spot, "available": self.market.available(host, "spot")})
        configuration = _configuration(host)
        return {
            "cloud": CLOUD,
            "shade_instance_type": _type_name(host),
            "gpu_type": configuration["gpu_type"],
            "hourly_price": _cents(host),
            "deployment_type": "vm",
            "configuration": configuration,
            "availability": availability,
            "boot_time": {"min_boot_in_sec": host.boot_s, "max_boot_in_sec": host.boot_s},
        }

    def create(self, caller: Caller) -> Reply:
        body = caller.body
        host = self.market.hosts.get(body["shade_instance_type"].rpartition("_")[2])
        if body["shade_cloud"] is not True or body["cloud"] != CLOUD:
            return self.error(400, "no such cloud account")
        if host and (body["region"] != _region(host) or body.get("os") not in [None, *_oses(host)]):
            return self.error(400, "no such region or os")
        key = self._keys(caller)[body.get("ssh_key_id", MANAGED_KEY["id"])]
        ends_at = _threshold(body)
        try:
            if host is None:
                raise SoldOut
            rental = self.market.rent(
                caller.account,
                host,
                RENTAL_TYPES[body.get("rental_type", "on_demand")],
                id=str(uuid.uuid4()),
                label=body["name"],
                disk_gb=host.disk_gb,
                user="shadeform",
                ssh_keys=[key["public_key"]],
                extra={"tags": body.get("tags", [])},
            )
        except SoldOut:
            return next(self._sold_out)
        except EmptyBalance:
            return next(self._no_funds)
        self.market.set_timer(rental, ends_at)
        return {} if "create-without-id" in self.market.quirks else {"id": rental.id}

    def instances(self, caller: Caller) -> Reply:
        rentals = self.market.listed(caller.account)
        if "slow-delete" in self.market.quirks:
            ended = (rental for rental in self.market.rentals.values() if rental.ended_at)
            rentals += (rental for rental in ended if rental.account is caller.account)
        return {"instances": [self._instance(rental) for rental in rentals]}

    def _find(self, caller: Caller, instance_id: str) -> Rental | Reply:
        rental = self.market.rentals.get(instance_id)
        if rental is None:
            uuid.UUID(instance_id)  # a 400 for anything else
        elif rental.account is not caller.account:
            return self.error(403, "Forbidden")
        elif not (self._status(rental) == "deleted" and "deleted-is-404" in self.market.quirks):
            return rental
        return self.error(404, "Instance not found")

    def info(self, caller: Caller, instance_id: str) -> Reply:
        found = self._find(caller, instance_id)
        return self._instance(found) if isinstance(found, Rental) else found

    def update(self, caller: Caller, instance_id: str) -> Reply:
        found = self._find(caller, instance_id)
        if not isinstance(found, Rental):
            return found
        if "auto_delete" in caller.body:
            self.market.set_timer(found, _threshold(caller.body))
        return ""

    def delete(self, caller: Caller, instance_id: str) -> Reply:
        found = self._find(caller, instance_id)
        if not isinstance(found, Rental):
            return found
        if found.ended_at and "second-delete-fails" in self.market.quirks:
            return self.error(400, "Instance is already being deleted")
        self.market.end(found)
        return ""

    def _keys(self, caller: Caller) -> dict[str, dict[str, Any]]:
        extra = caller.account.extra
        keys: dict[str, dict[str, Any]] = extra.setdefault("keys", {MANAGED_KEY["id"]: MANAGED_KEY})
        return keys

    def keys(self, caller: Caller) -> Reply:
        return {"ssh_keys": list(self._keys(caller).values())}

    def add_key(self, caller: Caller) -> Reply:
        keys, key_id = self._keys(caller), str(uuid.uuid4())
        name, public_key = caller.body["name"], caller.body["public_key"]
        if any(key["name"] == name for key in keys.values()):
            return self.error(400, "An SSH key of that name exists")
        keys[key_id] = {"id": key_id, "name": name, "public_key": public_key, "is_default": False}
        return {"id": key_id}

    def account(self, caller: Caller) -> Reply:
        return {"balance": f"{caller.account.balance:.6f}", "email": "user@example.invalid"}

    def _status(self, rental: Rental) -> str:
        lingers = rental.ended_at and "slow-delete" in self.market.quirks
        return "deleting" if lingers else STATUSES[rental.state]

    def _instance(self, rental: Rental) -> dict[str, Any]:
        status = self._status(rental)
        return {
            "id": rental.id,
            "name": rental.label,
            "tags": rental.extra.get("tags"),
            "cloud": CLOUD,
            "region": _region(rental.host),
            "status": status,
            "status_details": "preempted" if rental.reason == "preempted" else None,
            "ip": "127.0.0.1" if rental.running_at else None,
            "ssh_user": rental.user,
            "ssh_port": None if "null-ssh-port" in self.market.quirks else rental.ssh_port,
            "hourly_price": _cents(rental.host),
            "rental_terms": {
                "rental_type": rental.kind.replace("-", "_"),
                "hourly_price": f"{rental.rent:f}",
                "ending_at": None,
            },
            "cost_estimate": f"{rental.bill().total:.12f}",
            "created_at": rfc3339(rental.created_at),
            "active_at": rfc3339(rental.running_at),
            "deleted_at": rfc3339(rental.ended_at if status == "deleted" else None),
        }


def _threshold(body: dict[str, Any]) -> float | None:
    moment = (body.get("auto_delete") or {}).get("date_threshold")
    return datetime.fromisoformat(moment).timestamp() if moment else None


def _cents(host: Host) -> int:
    return round((host.price or 0) * 100)


def _region(host: Host) -> str:
    return f"loopback-{host.country.lower()}-1"


def _gpu_type(host: Host) -> str:
    return host.gpu.replace("RTX ", "RTX").replace(" ", "_") if host.gpu_count else "CPU"


def _type_name(host: Host) -> str:
    return f"{_gpu_type(host)}x{host.gpu_count}_{host.id}"


def _oses(host: Host) -> list[str]:
    return ["ubuntu22.04", f"ubuntu22.04_cuda{float(host.cuda)}_shade_os"]


def _configuration(host: Host) -> dict[str, Any]:
    return {
        "gpu_type": _gpu_type(host),
        "num_gpus": host.gpu_count,
        "vram_per_gpu_in_gb": host.vram_gb if host.gpu_count else 0,
        "memory_in_gb": host.memory_gb,
        "storage_in_gb": host.disk_gb,
        "vcpus": host.cpus,
        "os_options": _oses(host),
    }


WIRE = ShadeformWire
