"""Runpod's REST v2.

Runpod has one price per GPU type and cloud, so only the cheapest free hosts of a type are shown.
Of those, a pod gets the smallest that meets what its request asks for.

A host's `extra` may give its "centre" (None: in no data centre), its "cloud", "public_ip" (False:
its pods get no public port) and "refuses" (it stays listed, and a create gets a 400 in these
words). An account's `extra` holds "volumes", as the API lists them, and "registries". An image
under `private/` needs a stored login.

Quirks: "cost-includes-disk", "no-public-ip", "ports-not-mapped-yet", "no-balance", "short-pages",
"ignores-centre", "no-size-filters", "no-registry-scope", "pod-key-cannot-destroy",
"pod-key-cannot-stop".
"""

import base64
import re
import secrets
import shlex
import time
from collections import defaultdict
from decimal import Decimal
from typing import Any

from flask import request

from gpusched.sandbox.market import EmptyBalance
from gpusched.sandbox.records import Host, Rental, Rules
from gpusched.sandbox.times import rfc3339
from gpusched.sandbox.wire import Caller, Reply, Route, Wire

PAGE_SIZE = 1000
DAY_S = 86400
CREATE_FIELDS = {"name", "image", "gpu", "cloud", "dataCenterIds", "disk", "ports", "env"}
CREATE_FIELDS |= {"startSsh", "args", "mounts", "registry"}
GPU_FIELDS = {"id", "count", "minCudaVersion"}
SIZE_FILTERS = {"minRamPerGpu", "minVcpuCountPerGpu"}
NO_STOCK = (
    "There are no longer any instances available with these specs",
    "This machine does not have the resources to deploy your pod",
    "There are no instances currently available",
)
WEB_TERMINAL = {"private": 19123, "public": 60123, "type": "http", "ip": "127.0.0.1"}
STATUSES = {
    "booting": "STARTING",
    "running": "RUNNING",
    "offline": "RUNNING",  # a dead host need not show
    "stopped": "EXITED",
    "failed": "ERROR",
}
# The sandbox is the SSH server, so a start command must not set one up on this computer.
STAND_INS = 'sshd() { :; }\nmkdir() { [ "$*" = "-p /run/sshd" ] || command mkdir "$@"; }\n'


class RunpodWire(Wire):
    rules = Rules(disk_price=Decimal("0.10") / 730, stopped_disk_factor=0)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v2/catalog/gpus", "search", self.catalog),
            Route("GET", "/v2/catalog/gpus/<gpu>", "search", self.catalog),
            Route("GET", "/v2/network-volumes", "search", self.volumes),
            Route("POST", "/v2/pods", "create", self.create),
            Route("GET", "/v2/pods", "list", self.pods),
            Route("GET", "/v2/pods/<pod_id>", "get", self.pod),
            Route("DELETE", "/v2/pods/<pod_id>", "delete", self.destroy, rental_key=True),
            Route("POST", "/v2/pods/<pod_id>/action", "delete", self.stop, rental_key=True),
            Route("POST", "/graphql", "delete", self.graphql, rental_key=True),
            Route("GET", "/v2/registries", "registry", self.registries),
            Route("POST", "/v2/registries", "registry", self.store_registry),
            Route("DELETE", "/v2/registries/<registry_id>", "registry", self.delete_registry),
            Route("GET", "/v2/billing/balance", "balance", self.balance),
            Route("GET", "/v2/billing/pods", "billed", self.charges),
        ]

    def error(self, status: int, message: str) -> Reply:
        body = {"title": "Error", "status": status, "detail": message}
        return body, status, {"Content-Type": "application/problem+json"}

    def adapt(self, host: Host) -> None:
        if not host.gpu.startswith("NVIDIA"):
            consumer = re.match(r"RTX [2-5]0[5-9]0", host.gpu)
            host.gpu = f"NVIDIA {'GeForce ' if consumer else ''}{host.gpu}"
        host.extra = {"centre": f"SBX-{host.id}", "cloud": "SECURE"} | host.extra

    def catalog(self, caller: Caller, gpu: str | None = None) -> Reply:
        if (request.args.get("include"), request.args.get("product")) != ("AVAILABILITY", "POD"):
            return self.error(400, "include=AVAILABILITY and product go together")
        types: defaultdict[str, list[Host]] = defaultdict(list)
        for host in self.market.hosts.values():
            if host.price is not None and host.gpu_count:
                types[host.gpu].append(host)
        if gpu is not None:
            return self._gpu_type(types[gpu]) if gpu in types else self.error(404, "no such GPU")
        rows = [self._gpu_type(hosts) for hosts in types.values()]
        return {"gpus": [{"id": "broken", "price": None}] * self.market.malformed_offers + rows}

    def _free(self, hosts: list[Host], cloud: str, count: int) -> list[Host]:
        """Cheapest first, then smallest."""
        free = [
            host
            for host in hosts
            if (host.extra["cloud"], host.gpu_count) == (cloud, count)
            and self.market.available(host, "on-demand")
        ]
        return sorted(free, key=lambda host: (_per_gpu(host), host.memory_gb, host.cpus))

    def _gpu_type(self, hosts: list[Host]) -> dict[str, Any]:
        cloud = request.args.get("cloud", "SECURE")
        new_enough = [h for h in hosts if h.cuda >= float(request.args.get("minCudaVersion", 0))]
        free = self._free(new_enough, cloud, int(request.args.get("count", 1)))
        sold = {
            name: [host for host in hosts if host.extra["cloud"] == name.upper()]
            for name in ("secure", "community")
        }
        price = {name: min(map(_per_gpu, some), default=0) for name, some in sold.items()}
        if free:
            price[cloud.lower()] = _per_gpu(free[0])
        shown = [host for host in free if _per_gpu(host) == price[cloud.lower()]]
        if countries := request.args.get("countryCodes"):
            shown = [host for host in shown if host.country in countries.split(",")]
        row = {
            "id": hosts[0].gpu,
            "name": hosts[0].gpu.removeprefix("NVIDIA ").removeprefix("GeForce "),
            "pool": None,
            "manufacturer": "NVIDIA",
            "memory": round(hosts[0].vram_gb),
            **{name: bool(some) for name, some in sold.items()},
            "price": price,
            "maxCount": {
                name: max((host.gpu_count for host in some), default=0)
                for name, some in sold.items()
            },
            "availability": "HIGH" if shown else "NONE",
            "cudaVersions": [
                {"version": str(float(cuda)), "available": True} for cuda in {h.cuda for h in shown}
            ],
        }
        if centres := sorted({host.extra["centre"] for host in shown} - {None}):
            row["dataCenters"] = [{"id": c, "name": c, "availability": "HIGH"} for c in centres]
        return row

    def volumes(self, caller: Caller) -> Reply:
        return {"networkVolumes": caller.account.extra.get("volumes", [])}

    def create(self, caller: Caller) -> Reply:
        body, gpu = caller.body, caller.body["gpu"]
        gpu_fields = GPU_FIELDS | (
            set() if "no-size-filters" in self.market.quirks else SIZE_FILTERS
        )
        is_whole = all(isinstance(gpu.get(field, 1), int) for field in SIZE_FILTERS)
        if set(body) - CREATE_FIELDS or set(gpu) - gpu_fields or not is_whole or not body["image"]:
            return self.error(422, "invalid body")
        has_login = body.get("registry") in _logins(caller)
        if body["image"].endswith(":missing") or ("private/" in body["image"] and not has_login):
            return self.error(422, "image not found")
        if any(not re.fullmatch(r"\d+/(tcp|http)", port) for port in body.get("ports", [])):
            return self.error(400, "ports must be tcp or http")
        centres = [] if "ignores-centre" in self.market.quirks else body.get("dataCenterIds")
        for mount in body.get("mounts", {}).get("network", []):
            volumes = {volume["id"]: volume for volume in caller.account.extra.get("volumes", [])}
            centres = [volumes[mount["volumeId"]]["dataCenter"]]
        hosts = [
            host
            for host in self.market.hosts.values()
            if host.gpu == gpu["id"]
            and host.cuda >= float(gpu.get("minCudaVersion", 0))
            and host.memory_gb >= gpu.get("minRamPerGpu", 0) * host.gpu_count
            and host.cpus >= gpu.get("minVcpuCountPerGpu", 0) * host.gpu_count
            and (not centres or host.extra["centre"] in centres)
        ]
        free = self._free(hosts, body.get("cloud", "SECURE"), gpu.get("count", 1))
        if not free:
            return self.error(400, NO_STOCK[len(self.market.ledger.all_calls) % len(NO_STOCK)])
        if words := free[0].extra.get("refuses"):
            return self.error(400, words)
        try:
            rental = self._rent(caller, free[0])
        except EmptyBalance:
            return self.error(402, "your balance is too low to rent a pod")
        return self._pod(rental), 201

    def _rent(self, caller: Caller, host: Host) -> Rental:
        body = caller.body
        env, args = body.get("env", {}), body.get("args", "")
        command = shlex.split(args)
        rental = self.market.rent(
            caller.account,
            host,
            id=secrets.token_hex(7),
            label=body["name"],
            image=body["image"],
            disk_gb=body.get("disk", 20),
            ssh_keys=env.get("PUBLIC_KEY", "").splitlines(),
            sshd=_starts_sshd(args) if args else body["image"].startswith("runpod/"),
            ports=body.get("ports", []),
            onstart=STAND_INS + command[2] if command[:2] == ["sh", "-c"] else "",
            extra={
                "args": args,
                "env": env,
                "mounts": body.get("mounts", {}),
                "registry": body.get("registry"),
            },
        )
        rental.onstart_env = env | {"RUNPOD_POD_ID": rental.id, "RUNPOD_API_KEY": rental.key}
        return rental

    def registries(self, caller: Caller) -> Reply:
        if "no-registry-scope" in self.market.quirks:
            return self.error(403, "this key may not read registries")
        return {"registries": [{"id": id, "name": r["name"]} for id, r in _logins(caller).items()]}

    def store_registry(self, caller: Caller) -> Reply:
        body, logins = caller.body, _logins(caller)
        if set(body) != {"name", "username", "password"} or not all(body.values()):
            return self.error(422, f"invalid body: {body}")
        if any(each["name"] == body["name"] for each in logins.values()):
            return self.error(400, f"the name is taken: {body}")
        logins[registry_id := secrets.token_hex(4)] = body
        return {"id": registry_id, "name": body["name"]}, 201

    def delete_registry(self, caller: Caller, registry_id: str) -> Reply:
        if any(each.extra.get("registry") == registry_id for each in caller.account.live.values()):
            return self.error(400, "a pod uses this login")
        if _logins(caller).pop(registry_id, None) is None:
            return self.error(404, "registry not found")
        return "", 204

    def pods(self, caller: Caller) -> Reply:
        limit = min(int(request.args.get("limit", PAGE_SIZE)), PAGE_SIZE)
        if "short-pages" in self.market.quirks:
            limit = 2
        page = self.market.listed(caller.account, int(request.args.get("cursor", 0)), limit)
        more = len(page) == limit
        paging = {"hasNextPage": more, "nextCursor": str(page[-1].number) if more else None}
        return {"pods": [self._pod(rental, in_list=True) for rental in page], "pagination": paging}

    def _visible(self, caller: Caller, pod_id: str) -> Rental | None:
        rental = self.market.find(caller.account, pod_id)
        return (
            rental if rental and not rental.ended_at and caller.rental in (None, rental) else None
        )

    def pod(self, caller: Caller, pod_id: str) -> Reply:
        rental = self._visible(caller, pod_id)
        return self._pod(rental) if rental else self.error(404, "pod not found")

    def destroy(self, caller: Caller, pod_id: str) -> Reply:
        if caller.rental and "pod-key-cannot-destroy" in self.market.quirks:
            return self.error(403, "this key may not destroy pods")
        if not (rental := self._visible(caller, pod_id)):
            return self.error(404, "pod not found")
        self.market.end(rental, "self" if caller.rental else "deleted")
        return "", 204

    def stop(self, caller: Caller, pod_id: str) -> Reply:
        if caller.rental and "pod-key-cannot-stop" in self.market.quirks:
            return self.error(403, "this key may not stop pods")
        if not (rental := self._visible(caller, pod_id)):
            return self.error(404, "pod not found")
        if caller.body["action"] != "stop":
            return self.error(409, "the sandbox only stops pods")
        self.market.change(rental, "stopped", "self" if caller.rental else "stopped")
        return self._pod(rental)

    def graphql(self, caller: Caller) -> Reply:
        call = re.search(r'podTerminate\(\s*input:\s*\{\s*podId:\s*"(\w+)"', caller.body["query"])
        if not call or not (rental := self._visible(caller, call[1])):
            return {"errors": [{"message": "pod not found"}]}
        self.market.end(rental, "self" if caller.rental else "deleted")
        return {"data": {"podTerminate": None}}

    def balance(self, caller: Caller) -> Reply:
        if "no-balance" in self.market.quirks:
            return self.error(404, "not found")
        return {"balanceAmount": float(caller.account.balance), "billingMode": "PREPAID"}

    def charges(self, caller: Caller) -> Reply:
        today = time.time() // DAY_S * DAY_S
        window = {"startTime": rfc3339(today), "endTime": rfc3339(today + DAY_S)}
        amounts = {}
        for rental in self.market.billable(caller.account):
            bill = rental.bill()
            amounts[rental.id] = {
                "totalAmount": float(bill.total),
                "gpuAmount": float(bill.rent),
                "cpuAmount": 0,
                "diskAmount": float(bill.disk),
            }
        parts = ("totalAmount", "gpuAmount", "cpuAmount", "diskAmount")
        return {
            "records": [{"podId": pod, **window, **each} for pod, each in amounts.items()],
            "metadata": {
                "query": {**window, "bucketSize": "day"},
                "recordCount": len(amounts),
                "uniquePodCount": len(amounts),
                "totals": {part: sum(each[part] for each in amounts.values()) for part in parts},
            },
        }

    def _pod(self, rental: Rental, in_list: bool = False) -> dict[str, Any]:
        quirks, status = self.market.quirks, STATUSES[rental.state]
        mapped = status == "RUNNING" and "ports-not-mapped-yet" not in quirks
        public = (
            mapped and "no-public-ip" not in quirks and rental.host.extra.get("public_ip", True)
        )
        direct = None
        if public and not in_list and "22/tcp" in rental.ports:
            direct = _endpoint("127.0.0.1", rental.ssh_port, rental.user)
        ports = [
            {"private": number, "public": number, "type": "tcp", "ip": "127.0.0.1"}
            for number in (int(port.partition("/")[0]) for port in rental.ports if public)
        ]
        ports += [WEB_TERMINAL] if mapped else []
        cost = rental.usd_per_hour if "cost-includes-disk" in quirks else rental.rent
        proxy = _endpoint("127.0.0.1", self.market.machines.dead_port, rental.id)
        return {
            "id": rental.id,
            "name": rental.label or "",
            "status": status,
            "actions": ["terminate"],
            "image": rental.image,
            "args": rental.extra.get("args", ""),
            "env": rental.extra.get("env", {}),
            "mounts": rental.extra.get("mounts", {}),
            "disk": round(rental.disk_gb),
            "ports": rental.ports,
            "registry": rental.extra.get("registry"),
            "template": None,
            "gpu": {"id": rental.host.gpu, "count": rental.host.gpu_count},
            "cloud": rental.host.extra["cloud"],
            "dataCenterId": rental.host.extra["centre"],
            "cudaVersion": str(rental.host.cuda),
            "ssh": {"direct": direct, "proxy": proxy},
            "cost": 0.0 if status == "EXITED" else float(cost),
            "locked": False,
            "globalNetworking": {"enabled": False},
            "runtime": {"ports": ports} if status == "RUNNING" else None,
            "createdAt": rfc3339(rental.created_at),
            "startedAt": rfc3339(rental.running_at),
        }


def _logins(caller: Caller) -> dict[str, dict[str, str]]:
    logins: dict[str, dict[str, str]] = caller.account.extra.setdefault("registries", {})
    return logins


def _per_gpu(host: Host) -> float:
    return float((host.price or 0) / host.gpu_count)


def _endpoint(host: str, port: int | None, user: str) -> dict[str, Any]:
    return {"host": host, "port": port, "username": user, "command": f"ssh {user}@{host} -p {port}"}


def _starts_sshd(args: str) -> bool:
    encoded = re.findall(r"echo (\S+) \| base64 -d", args)
    return "sshd" in args or any(b"sshd" in base64.b64decode(text) for text in encoded)


WIRE = RunpodWire
