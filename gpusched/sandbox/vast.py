"""Vast.ai's wire format.

Quirks, for `market.quirks`:

    search_quota         the quota is spent for today; `search_quota(account)` is the quota itself
    quota_counts_limit   a search costs the rows that it asks for, not those that it gets
    no_price_filter      filters on prices are ignored
    team                 the key is a team's, so the account has no SSH keys
    team_lists_keys      with "team": only adding a key is refused
    no_gpu_names         that route is missing
    no_such_instance     the other word for a second delete
    proxy_only           no direct SSH

Fields for `Host.extra`: "machine_id", "cpu_arch", "start_error" (the container stays `created`
with this message) and "refusal" (the status, error and message with which a create is refused).
`Account.extra["private_images"]` maps an image to the `image_login` without which its pull fails.
"""

import itertools
import json
import operator
import re
import time
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from flask import request

from gpusched.placement.offer import Kind
from gpusched.sandbox.faults import RowQuota
from gpusched.sandbox.market import EmptyBalance, Market, SoldOut, usd
from gpusched.sandbox.records import Account, Host, Rental, Rules
from gpusched.sandbox.wire import Caller, Reply, Route, Wire

HOURS_PER_MONTH = 720
MOST_ROWS = 512
PRICES = ("dph_total", "dph_base", "min_bid")
OCI_ERROR = (
    "Error response from daemon: failed to create task for container: failed to create shim task: "
    "OCI runtime create failed: could not apply required modification to OCI specification"
)
PULL_ERROR = "Error response from daemon: pull access denied, repository may require 'docker login'"
TAKEN = (
    (400, "invalid_args", "error 400/3467: GPU conflict: the GPU is in use by another instance"),
    (410, "no_such_ask", "the offer is no longer available"),
    (404, "invalid_args", "error 404/3603: no_such_ask Instance type is not available."),
)
OLD_CARDS = {"K80": 3.7, "P100": 6.0, "P4": 6.1, "P40": 6.1, "1070": 6.1, "1080": 6.1, "V100": 7.0}
OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, among: value in among,
    "notin": lambda value, among: value not in among,
}
STATUSES = {
    "booting": "loading",
    "running": "running",
    "stopped": "exited",
    "offline": "offline",
    "failed": "exited",
}


def search_quota(account: Account) -> RowQuota:
    """The account's quota, up to date, for a test to read or change."""
    quota: RowQuota = account.extra.setdefault("search_quota", RowQuota())
    quota.left(time.time())
    return quota


class VastWire(Wire):
    rules = Rules(
        rent_while_booting=False,
        bids=True,
        on_preemption="stopped",
        on_empty_balance="stopped",
        disk_price=Decimal("0.0002"),
        traffic_price=Decimal("0.004"),
    )

    def __init__(self, market: Market, url: str) -> None:
        super().__init__(market, url)
        self._taken = itertools.cycle(TAKEN)

    def adapt(self, host: Host) -> None:
        words = host.gpu.upper().split()
        for card in OLD_CARDS.keys() & words:
            host.compute_capability = OLD_CARDS[card]
        host.extra.setdefault("cpu_arch", "arm64" if "GH200" in words else "amd64")
        host.never_boots |= "start_error" in host.extra

    def routes(self) -> list[Route]:
        instance = "/api/v0/instances/<int:number>/"
        bid = "/api/v0/instances/bid_price/<int:number>/"
        return [
            Route("POST", "/api/v0/bundles/", "search", self.search),
            Route("GET", "/api/v0/gpu_names/unique/", "names", self.gpu_names, public=True),
            Route("PUT", "/api/v0/asks/<int:number>/", "create", self.create, {"create": 4.5}),
            Route("GET", "/api/v1/instances/", "list", self.instances, {"list": 1}),
            Route("GET", "/api/v0/instances/", "old list", self.old_instances),
            Route("GET", instance, "get", self.instance, {"get": 2}),
            Route("DELETE", instance, "delete", self.destroy, {"delete": 3}, rental_key=True),
            Route("PUT", instance, "manage", self.manage, {"manage": 1}, rental_key=True),
            Route("PUT", bid, "bid", self.bid, {"bid": 5.5}),
            Route("GET", "/api/v0/ssh/", "keys", self.ssh_keys),
            Route("POST", "/api/v0/ssh/", "keys", self.add_ssh_key),
            Route("POST", f"{instance}ssh/", "attach", self.attach_ssh_key),
            Route("GET", "/api/v0/users/current/", "balance", self.user),
            Route("GET", "/api/v0/charges/", "billed", self.charges),
        ]

    def error(self, status: int, message: str) -> Reply:
        if status == 429:
            return "API requests too frequent", 429
        if status == 401:
            return _refusal(404, "auth_error", message)
        return _refusal(status, "invalid_args" if status == 400 else "server_error", message)

    def search(self, caller: Caller) -> Reply:
        quirks, quota = self.market.quirks, search_quota(caller.account)
        if "search_quota" in quirks:
            quota.used = quota.rows
        query = dict(caller.body)
        kind: Kind = "spot" if query.get("type") == "bid" else "on-demand"
        disk_gb = usd(query.get("allocated_storage", 8))
        filters = {name: test for name, test in query.items() if isinstance(test, dict)}
        if "no_price_filter" in quirks:
            filters = {name: test for name, test in filters.items() if name not in PRICES}
        limit = max(min(int(query.get("limit", 64)), MOST_ROWS), 0)
        rows = []
        for host in self.market.hosts.values():
            if _may_pass(host, filters) and self.market.available(host, kind):
                row = self._ask(host, kind, disk_gb)
                verified = host.verification == "verified"
                hidden = {"id": None, "geolocation": host.country, "verified": verified}
                if _passes(row | hidden, filters):
                    rows.append(row)
        for name, direction in reversed(query.get("order", [])):
            rows.sort(key=lambda row: row.get(name, 0), reverse=direction == "desc")
        rows, now = rows[:limit], time.time()
        if not quota.spend(limit if "quota_counts_limit" in quirks else len(rows), now):
            return {"error": "search_quota_exceeded"}, 429, quota.headers(now)
        malformed = [{"id": 1, "gpu_name": "RTX 4090", "dph_base": "ask me"}]
        return {"offers": malformed * self.market.malformed_offers + rows}, 200, quota.headers(now)

    def gpu_names(self, caller: Caller) -> Reply:
        if "no_gpu_names" in self.market.quirks:
            return _refusal(404, "not_found", "no such route")
        return {"gpu_names": sorted({host.gpu for host in self.market.hosts.values()})}

    def create(self, caller: Caller, number: int) -> Reply:
        order = caller.body
        bid = None if order.get("price") is None else usd(order["price"])
        if bid is not None and not Decimal("0.001") <= bid <= 128:
            return _refusal(400, "invalid_price", "price must be from 0.001 to 128")
        if not (host := self.market.hosts.get(str(number))):
            return _refusal(404, "invalid_args", "error 404/3603: no_such_ask")
        if refusal := host.extra.get("refusal"):
            return _refusal(*refusal)
        env = dict(order.get("env") or {})
        ports = [re.fullmatch(r"-p (\d+):\d+(?:/(tcp|udp))?", name) for name in env]
        disk_gb = float(order.get("disk", 10))
        if not order["image"] or not 0 < disk_gb <= host.disk_gb or sum(map(bool, ports)) > 64:
            return self.error(400, "invalid image, disk or ports")
        try:
            rental = self.market.rent(
                caller.account,
                host,
                "on-demand" if bid is None else "spot",
                bid=bid,
                disk_gb=disk_gb,
                label=order.get("label"),
                image=order["image"],
                ssh_keys=list(caller.account.ssh_keys),
                sshd="ssh" in order.get("runtype", "ssh"),
                ports=[f"{port[1]}/{port[2] or 'tcp'}" for port in ports if port],
                onstart=str(order.get("onstart") or ""),
                extra={"env": env, "start_error": host.extra.get("start_error")},
            )
        except SoldOut:
            return _refusal(*next(self._taken))
        except EmptyBalance:
            return _refusal(400, "insufficient_credit", "the account lacks credit")
        login = caller.account.extra.get("private_images", {}).get(rental.image)
        if login not in (None, order.get("image_login")):
            rental.extra["start_error"] = PULL_ERROR
            self.market.change(rental, "failed")
        rental.onstart_env = {"CONTAINER_ID": rental.id, "CONTAINER_API_KEY": rental.key}
        return {
            "success": rental.state != "stopped",
            "new_contract": rental.number,
            "instance_api_key": rental.key,
        }

    def instances(self, caller: Caller) -> Reply:
        limit = max(1, min(25, int(request.args.get("limit", 25))))
        filters = json.loads(request.args.get("select_filters", "{}"))
        after = int(request.args.get("after_token", 0))
        page = self.market.listed(caller.account, after, limit)
        more = len(page) == limit and page[-1].number != next(reversed(caller.account.live))
        return {
            "success": True,
            "instances": [row for row in map(self._instance, page) if _passes(row, filters)],
            "next_token": str(page[-1].number) if more else None,
            "total_instances": len(caller.account.live),
        }

    def old_instances(self, caller: Caller) -> Reply:
        return _refusal(410, "deprecated_endpoint", "use /api/v1/instances/")

    def instance(self, caller: Caller, number: int) -> Reply:
        rental = caller.account.live.get(number)
        return {"instances": rental and self._instance(rental)}

    def destroy(self, caller: Caller, number: int) -> Reply:
        rental = caller.account.live.get(number)
        if caller.rental and caller.rental is not rental:
            return _refusal(403, "auth_error", "this key is for another instance")
        if not rental:
            word = "no_such_instance" if "no_such_instance" in self.market.quirks else "not_found"
            return _refusal(404, word, "instance not found")
        self.market.end(rental, "self" if caller.rental else "deleted")
        return {"success": True}

    def manage(self, caller: Caller, number: int) -> Reply:
        rental, state = caller.account.live.get(number), caller.body.get("state")
        if caller.rental and caller.rental is not rental:
            return _refusal(403, "auth_error", "this key is for another instance")
        if not rental:
            return _refusal(404, "not_found", "instance not found")
        if state not in ("stopped", "running"):
            return self.error(400, "state must be stopped or running")
        try:
            if state == "running":
                self.market.start(rental)
            else:
                self.market.change(rental, "stopped", "parked")
        except SoldOut:
            rental.wants_to_start = True
            words = "Required resources are currently unavailable, state change queued."
            return _refusal(200, "resources_unavailable", words)
        except EmptyBalance:
            return _refusal(400, "insufficient_credit", "the account lacks credit")
        return {"success": True}

    def bid(self, caller: Caller, number: int) -> Reply:
        rental, price = caller.account.live.get(number), usd(caller.body["price"])
        if not rental:
            return _refusal(404, "not_found", "instance not found")
        if rental.kind != "spot" or not Decimal("0.001") <= price <= 32:
            return self.error(400, "not a bid instance, or a price beyond 0.001 to 32")
        self.market.set_bid(rental, price)
        return {"success": True}

    def ssh_keys(self, caller: Caller) -> Reply:
        if "team" in self.market.quirks and "team_lists_keys" not in self.market.quirks:
            return _not_for_teams()
        keys = [
            {"id": index, "public_key": key, "private_key": None, "deleted_at": None}
            for index, key in enumerate(caller.account.ssh_keys, 1)
        ]
        return keys or _refusal(404, "not_found", "no SSH keys")

    def add_ssh_key(self, caller: Caller) -> Reply:
        if "team" in self.market.quirks:
            return _not_for_teams()
        key = str(caller.body["ssh_key"])
        caller.account.ssh_keys.append(key)
        for rental in caller.account.live.values():
            rental.ssh_keys.append(key)
        return {"success": True}

    def attach_ssh_key(self, caller: Caller, number: int) -> Reply:
        rental, key = caller.account.live.get(number), str(caller.body["ssh_key"])
        if not rental:
            return _refusal(404, "not_found", "instance not found")
        if key in rental.ssh_keys:
            return {"success": False, "msg": "SSH key already associated with instance."}
        rental.ssh_keys.append(key)
        return {"success": True}

    def user(self, caller: Caller) -> Reply:
        account = caller.account
        funds = {"balance": 0, "credit": float(account.balance)}
        return {"id": 1, "api_key": account.key, "is_team": "team" in self.market.quirks, **funds}

    def charges(self, caller: Caller) -> Reply:
        days = json.loads(request.args["select_filters"])["day"]
        limit = max(1, min(500, int(request.args.get("limit", 100))))
        after = int(request.args.get("after_token", 0))
        rentals = [
            rental
            for rental in self.market.billable(caller.account)
            if rental.number > after
            and rental.created_at <= days["lte"]
            and (rental.ended_at or time.time()) >= days["gte"]
        ]
        return {
            "results": [_charge(rental) for rental in rentals[:limit]],
            "next_token": str(rentals[limit - 1].number) if len(rentals) > limit else None,
        }

    def _ask(self, host: Host, kind: Kind, disk_gb: Decimal) -> dict[str, Any]:
        rent = host.lowest_bid if kind == "spot" else host.price or Decimal(0)
        return _machine(host) | {
            "id": int(host.id),
            "ask_contract_id": int(host.id),
            "dph_base": float(rent),
            "dph_total": float(rent + host.disk_price * disk_gb),
            "disk_space": host.disk_gb,
            "duration": host.max_duration_s,
            "rentable": True,
            "rented": False,
            "external": False,
            # Whoever measures a round trip to this host reaches the sandbox itself.
            "direct_port_start": int(self.url.rpartition(":")[2]),
        }

    def _instance(self, rental: Rental) -> dict[str, Any]:
        goal = "stopped" if rental.state == "stopped" else "running"
        proxy_only = "proxy_only" in self.market.quirks
        row = _machine(rental.host) | {
            "id": rental.number,
            "label": rental.label,
            "actual_status": STATUSES[rental.state],
            "cur_state": goal,
            "intended_status": "running" if rental.wants_to_start else goal,
            "next_state": goal,
            "status_msg": f"success, running {rental.image}/ssh" if rental.running_at else None,
            "is_bid": rental.kind == "spot",
            "dph_base": float(rental.rent),
            "dph_total": float(rental.usd_per_hour),
            "disk_space": rental.disk_gb,
            "start_date": rental.created_at,
            "image_uuid": rental.image,
            "extra_env": list(rental.extra.get("env", {}).items()),
            "ssh_host": "127.0.0.1",
            "ssh_port": rental.ssh_port if proxy_only else self.market.machines.dead_port,
        }
        if error := rental.extra.get("start_error"):
            row |= {
                "actual_status": "loading" if "pull" in error else "created",
                "status_msg": error,
            }
        if rental.state == "running" and not proxy_only:
            outside = {port: port.partition("/")[0] for port in rental.ports}
            outside["22/tcp"] = str(rental.ssh_port)
            row["ports"] = {name: [{"HostPort": port}] for name, port in outside.items()}
        return row


def _machine(host: Host) -> dict[str, Any]:
    return {
        "machine_id": int(host.extra.get("machine_id", host.id)),
        "gpu_name": host.gpu,
        "num_gpus": host.gpu_count,
        "gpu_ram": round(host.vram_gb * 1024),
        "cpu_cores_effective": host.cpus,
        "cpu_ram": round(host.memory_gb * 1000),
        "min_bid": float(host.lowest_bid),
        "storage_cost": float(host.disk_price * HOURS_PER_MONTH),
        "inet_down_cost": float(host.download_price),
        "inet_up_cost": float(host.upload_price),
        "inet_down": host.download_mbps,
        "inet_up": host.upload_mbps,
        "geolocation": f"Sandbox, {host.country}",
        "cuda_max_good": host.cuda,
        "compute_cap": round(host.compute_capability * 100),
        "cpu_arch": host.extra["cpu_arch"],
        "dlperf": host.dlperf,
        "reliability": host.reliability,
        "reliability2": host.reliability,
        "verification": host.verification,
        "direct_port_count": 64,
        "public_ipaddr": "127.0.0.1\n",
    }


def _charge(rental: Rental) -> dict[str, Any]:
    bill = rental.bill()
    items = {"gpu": bill.rent, "disk": bill.disk, "bwd": bill.download, "bwu": bill.upload}
    return {
        "source": f"instance-{rental.id}",
        "amount": float(bill.total),
        "metadata": {"label": rental.label},
        "items": [{"type": name, "amount": float(amount)} for name, amount in items.items()],
    }


def _may_pass(host: Host, filters: Mapping[str, Mapping[str, Any]]) -> bool:
    """A quick first look, since building a whole row for each host of a large market is slow."""
    row = {"gpu_name": host.gpu, "ask_contract_id": int(host.id)}
    return _passes(row, {name: filters[name] for name in row if name in filters})


def _passes(row: Mapping[str, Any], filters: Mapping[str, Mapping[str, Any]]) -> bool:
    return all(
        row.get(name) is not None and OPERATORS[word](row[name], _like(row[name], operand))
        for name, tests in filters.items()
        for word, operand in tests.items()
    )


def _like(value: object, operand: object) -> object:
    """The official client sends numbers as text."""
    numeric = isinstance(value, int | float) and not isinstance(value, bool)
    return float(operand) if numeric and isinstance(operand, str) else operand


def _refusal(status: int, error: str, message: str) -> Reply:
    return {"success": False, "error": error, "msg": message}, status


def _not_for_teams() -> Reply:
    return _refusal(400, "team_ssh_keys_not_supported", "SSH keys belong to personal accounts")


WIRE = VastWire
