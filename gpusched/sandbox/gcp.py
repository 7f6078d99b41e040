"""Compute Engine's REST API and the Cloud Billing catalog.

A host is a machine type in one zone, and its price includes the public address. A rental's id is
"zone/name". An account's `extra` holds its "firewalls", by name.

Quirks: "slow-operations" (inserts stay RUNNING, with no VM, until the quirk is removed),
"no-quota", "unreachable-zone", "short-pages", "no-firewall-permission", "rate-limit-as-403",
"internal-error" (an insert fails, and leaves its VM), "zone-forbidden" (by a policy).
"""

import itertools
import re
import secrets
import shlex
import sys
import time
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from flask import request

from gpusched.placement.offer import Kind
from gpusched.sandbox import gcp_catalogue as catalogue
from gpusched.sandbox.market import EmptyBalance, Market, SoldOut
from gpusched.sandbox.records import Account, Host, Rental, Rules
from gpusched.sandbox.times import rfc3339
from gpusched.sandbox.wire import Caller, Reply, Route, Wire

Json = dict[str, Any]
PROJECT = "/compute/v1/projects/sandbox"
IMAGE_GB = 50
STATUSES = {
    "booting": "STAGING",
    "running": "RUNNING",
    "offline": "REPAIRING",
    "failed": "REPAIRING",
    "stopped": "TERMINATED",
}
REASONS = {401: "authError", 404: "notFound", 409: "alreadyExists", 429: "rateLimitExceeded"}
# A failed operation's code and message. Those of one cause take turns.
Problem = tuple[str, str]
SOLD_OUT = (
    ("ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", "The zone does not have enough resources"),
    ("ZONE_RESOURCE_POOL_EXHAUSTED", "Try a different zone, or try again later"),
    ("UNSUPPORTED_OPERATION", "A VM instance of this type is currently unavailable in the zone"),
    ("IP_SPACE_EXHAUSTED", "IP space of the subnetwork is exhausted"),
)
NO_FUNDS = (
    ("BILLING_DISABLED", "The project is suspended"),
    ("PERMISSIONS_ERROR", "This API method requires billing to be enabled"),
)
POST = "import os,sys,urllib.request as u;u.build_opener(u.ProxyHandler({})).open(u.Request("
POST += "sys.argv[1],b'',{'Authorization':'Bearer '+os.environ['VM_KEY']}))"


class GcpWire(Wire):
    rules = Rules(rent_while_booting=False, disk_price=Decimal("0.10") / 730)

    def __init__(self, market: Market, url: str) -> None:
        super().__init__(market, url)
        self._sold_out, self._no_funds = itertools.cycle(SOLD_OUT), itertools.cycle(NO_FUNDS)

    def routes(self) -> list[Route]:
        zone, firewalls = f"{PROJECT}/zones/<zone>", f"{PROJECT}/global/firewalls"
        return [
            Route("GET", "/v1/services/6F81-5844-456A/skus", "search", self.skus),
            Route(
                "GET", "/compute/v1/projects/<_>/global/images/<path:name>", "search", self.image
            ),
            Route("GET", f"{zone}/machineTypes", "search", self.machine_types),
            Route("GET", f"{zone}/acceleratorTypes", "search", self.accelerator_types),
            Route("POST", f"{zone}/instances", "create", self.insert),
            Route("POST", f"{zone}/operations/<name>/wait", "wait", self.wait),
            Route("GET", f"{zone}/operations", "get", self.operations),
            Route("GET", f"{PROJECT}/aggregated/instances", "list", self.instances),
            Route("GET", f"{zone}/instances/<name>", "get", self.instance),
            Route("DELETE", f"{zone}/instances/<name>", "delete", self.delete),
            Route("POST", f"{zone}/instances/<name>/start", "start", self.start),
            Route("POST", firewalls, "firewall", self.add_firewall),
            Route("DELETE", f"{firewalls}/<name>", "firewall", self.delete_firewall),
            Route("POST", "/gcp-guest/poweroff", "poweroff", self.power_off, rental_key=True),
        ]

    def error(self, status: int, message: str) -> Reply:
        errors = [{"reason": REASONS.get(status, "invalid"), "message": message}]
        if status == 429 and "rate-limit-as-403" in self.market.quirks:
            status = 403
        return {"error": {"code": status, "message": message, "errors": errors}}, status

    def env(self) -> dict[str, str]:
        return {
            "GPUSCHED_GCP_URL": self.url,
            "GPUSCHED_GCP_BILLING_URL": self.url,
            "GPUSCHED_GCP_PROJECT": "sandbox",
            "GPUSCHED_GCP_ZONES": ",".join(catalogue.ZONES),
            "GPUSCHED_GCP_ACCESS_TOKEN": self.market.account.key,
        }

    def adapt(self, host: Host) -> None:
        series = catalogue.series_of(host)
        host.gpu, host.vram_gb = series.gpu, series.vram_gb
        host.upload_price = Decimal("0.12")
        zones = [zone for zone, country in catalogue.ZONES.items() if country == host.country]
        taken = [h.extra["zone"] for h in self.market.hosts.values() if h.gpu == host.gpu]
        host.extra.setdefault("zone", min(zones or catalogue.ZONES, key=taken.count))
        host.country = catalogue.ZONES[host.extra["zone"]]

    def skus(self, caller: Caller) -> Reply:
        rows = [sku for host in self.market.hosts.values() for sku in catalogue.skus(host)]
        return self._page(rows, "skus")

    def image(self, caller: Caller, _: str, name: str) -> Reply:
        return {"name": name, "diskSizeGb": str(IMAGE_GB)}

    def _hosts(self, zone: str) -> list[Host]:
        return [host for host in self.market.hosts.values() if host.extra["zone"] == zone]

    def machine_types(self, caller: Caller, zone: str) -> Reply:
        rows = {row["name"]: row for row in map(catalogue.machine_type, self._hosts(zone))}
        broken = [{"name": "g2-standard-0"}] * (self.market.malformed_offers if rows else 0)
        return {"kind": "compute#machineTypeList", **self._page([*broken, *rows.values()])}

    def accelerator_types(self, caller: Caller, zone: str) -> Reply:
        rows = [
            {"name": catalogue.series_of(host).accelerator, "maximumCardsPerInstance": count}
            for host in self._hosts(zone)
            if (count := host.gpu_count)
        ]
        return {"kind": "compute#acceleratorTypeList", **self._page(rows)}

    def _page_size(self) -> int:
        return 2 if "short-pages" in self.market.quirks else 500

    def _page(self, rows: list[Json], field: str = "items") -> Json:
        start = int(request.args.get("pageToken", 0))
        end = start + self._page_size()
        page: Json = {field: rows[start:end]} if rows else {}  # Google leaves out an empty list
        return page | ({"nextPageToken": str(end)} if end < len(rows) else {})

    def insert(self, caller: Caller, zone: str) -> Reply:
        body, request_id = caller.body, request.args.get("requestId")
        name, scheduling = body["name"], body["scheduling"]
        history = self._history(caller.account, zone, name)
        for operation in history:
            if request_id and operation["clientOperationId"] == request_id:
                return operation
        if self._live(caller.account, zone, name):
            return self.error(409, f"The resource '{name}' already exists")
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name):
            return self.error(400, "Invalid value for field 'resource.name'")
        if not 30 <= int(scheduling.get("maxRunDuration", {}).get("seconds", 30)) <= 120 * 86400:
            return self.error(400, "Invalid value for field 'resource.scheduling.maxRunDuration'")
        if int(body["disks"][0]["initializeParams"]["diskSizeGb"]) < IMAGE_GB:
            return self.error(400, "Requested disk size cannot be smaller than the image size")
        if "zone-forbidden" in self.market.quirks:
            return self.error(403, f"{zone} violates constraint constraints/gcp.resourceLocations")
        operation = _operation("insert", f"zones/{zone}/instances/{name}", time.time())
        operation |= {"status": "RUNNING", "clientOperationId": request_id}
        history.append(operation)
        accepted = dict(operation)

        def finish() -> None:
            operation["status"] = "DONE"
            if problem := self._provision(caller.account, zone, body):
                operation["error"] = {"errors": [{"code": problem[0], "message": problem[1]}]}

        caller.account.extra.setdefault("pending", []).append(finish)
        self._advance(caller.account)
        return accepted

    def _advance(self, account: Account) -> None:
        pending: list[Callable[[], None]] = account.extra.get("pending", [])
        while pending and "slow-operations" not in self.market.quirks:
            pending.pop(0)()

    def _provision(self, account: Account, zone: str, body: Json) -> Problem | None:
        if "no-quota" in self.market.quirks:
            return "QUOTA_EXCEEDED", "Quota 'GPUS_ALL_REGIONS' exceeded. Limit: 0.0 globally."
        kind: Kind = "spot" if body["scheduling"]["provisioningModel"] == "SPOT" else "on-demand"
        attached = sum(each["acceleratorCount"] for each in body.get("guestAccelerators", []))
        hosts = [
            host
            for host in self._hosts(zone)
            if body["machineType"].endswith(f"/{catalogue.machine_type(host)['name']}")
            and attached == (host.gpu_count if catalogue.series_of(host) is catalogue.N1 else 0)
            and self.market.available(host, kind)
        ]
        metadata = {item["key"]: item["value"] for item in body["metadata"]["items"]}
        user, _, key = metadata.get("ssh-keys", "").partition(":")
        try:
            if not hosts:
                raise SoldOut
            rental = self.market.rent(
                account,
                hosts[0],
                kind,
                id=f"{zone}/{body['name']}",
                label=body.get("labels", {}).get("gpusched"),
                disk_gb=int(body["disks"][0]["initializeParams"]["diskSizeGb"]),
                user=user,
                ssh_keys=[key],
                onstart=self._confined(metadata.get("startup-script", ""), user),
                extra={"metadata": body["metadata"]["items"]},
            )
        except SoldOut:
            return next(self._sold_out)
        except EmptyBalance:
            return next(self._no_funds)
        rental.onstart_env = {"VM_KEY": rental.key}
        if limit := body["scheduling"].get("maxRunDuration"):
            rental.extra["run_s"] = int(limit["seconds"])
            self.market.set_timer(rental, time.time() + rental.extra["run_s"])
        return ("INTERNAL_ERROR", "Try again") if "internal-error" in self.market.quirks else None

    def _confined(self, script: str, user: str) -> str:
        """A startup script that finds only `sleep` and `rm`, and powers off only its own VM."""
        call = shlex.join([sys.executable, "-Ic", POST, f"{self.url}/gcp-guest/poweroff"])
        stand_ins = f"poweroff() {{ {call}; }}\nPATH=/dev/null\n"
        stand_ins += 'sleep() { /bin/sleep "$1"; }\nrm() { /bin/rm "$@"; }\n'
        return stand_ins + script.replace(f"/home/{user}/", '"$HOME"/') if script else ""

    def power_off(self, caller: Caller) -> Reply:
        if caller.rental:
            self.market.change(caller.rental, "stopped", "self")
            if caller.rental.state == "stopped":  # its time limit counts from each start
                self.market.set_timer(caller.rental, None)
        return {}

    def start(self, caller: Caller, zone: str, name: str) -> Reply:
        if not (rental := self._live(caller.account, zone, name)):
            return self.error(404, f"'{name}' was not found")
        operation = _operation("start", f"zones/{zone}/instances/{name}", time.time())
        try:
            self.market.start(rental)
        except (SoldOut, EmptyBalance) as error:
            code, message = next(self._sold_out if isinstance(error, SoldOut) else self._no_funds)
            return operation | {"error": {"errors": [{"code": code, "message": message}]}}
        if run_s := rental.extra.get("run_s"):
            self.market.set_timer(rental, time.time() + run_s)
        return operation

    def _history(self, account: Account, zone: str, name: str) -> list[Json]:
        self._advance(account)
        history: list[Json] = account.extra.setdefault("inserts", {}).setdefault((zone, name), [])
        return history

    def wait(self, caller: Caller, zone: str, name: str) -> Reply:
        history = self._history(caller.account, zone, name.partition("--")[2])
        found = (operation for operation in history if operation["name"] == name)
        return next(found, None) or self.error(404, "no such operation")

    def operations(self, caller: Caller, zone: str) -> Reply:
        name = request.args["filter"].removeprefix("targetLink eq .*/instances/")
        rows = list(self._history(caller.account, zone, name))
        rental = self.market.find(caller.account, f"{zone}/{name}")
        if rental and rental.ended_at:
            what = "compute.instances.preempted" if rental.reason == "preempted" else "delete"
            rows.append(_operation(what, f"zones/{zone}/instances/{name}", rental.ended_at))
        return {"kind": "compute#operationList", **self._page(rows)}

    def instances(self, caller: Caller) -> Reply:
        self._advance(caller.account)
        after, size = int(request.args.get("pageToken", 0)), self._page_size()
        page = self.market.listed(caller.account, after, size)
        scopes: Json = {}
        for rental in page:
            scope = scopes.setdefault(f"zones/{rental.host.extra['zone']}", {"instances": []})
            scope["instances"].append(_instance(rental))
        for zone in catalogue.ZONES:
            scopes.setdefault(f"zones/{zone}", {"warning": {"code": "NO_RESULTS_ON_PAGE"}})
        if "unreachable-zone" in self.market.quirks:
            scopes["zones/us-central1-a"] = {"warning": {"code": "UNREACHABLE"}}
        more = {"nextPageToken": str(page[-1].number)} if len(page) == size else {}
        return {"kind": "compute#instanceAggregatedList", "items": scopes, **more}

    def _live(self, account: Account, zone: str, name: str) -> Rental | None:
        self._advance(account)
        for rental_id in (f"{zone}/{name}", name.removeprefix("vm-")):
            if (rental := self.market.find(account, rental_id)) and not rental.ended_at:
                return rental
        return None

    def instance(self, caller: Caller, zone: str, name: str) -> Reply:
        rental = self._live(caller.account, zone, name)
        return _instance(rental) if rental else self.error(404, f"'{name}' was not found")

    def delete(self, caller: Caller, zone: str, name: str) -> Reply:
        if not (rental := self._live(caller.account, zone, name)):
            return self.error(404, f"'{name}' was not found")
        self.market.end(rental)
        return _operation("delete", f"zones/{zone}/instances/{name}", time.time())

    def add_firewall(self, caller: Caller) -> Reply:
        if "no-firewall-permission" in self.market.quirks:
            return self.error(403, "Required 'compute.firewalls.create' permission")
        rules, name = caller.account.extra.setdefault("firewalls", {}), caller.body["name"]
        if name in rules:
            return self.error(409, f"The resource '{name}' already exists")
        rules[name] = caller.body
        return _operation("insert", f"global/firewalls/{name}", time.time())

    def delete_firewall(self, caller: Caller, name: str) -> Reply:
        if "no-firewall-permission" in self.market.quirks:
            return self.error(403, "Required 'compute.firewalls.delete' permission")
        if not caller.account.extra.get("firewalls", {}).pop(name, None):
            return self.error(404, f"'{name}' was not found")
        return _operation("delete", f"global/firewalls/{name}", time.time())


def _operation(kind: str, target: str, at: float) -> Json:
    return {
        "name": f"operation-{secrets.token_hex(6)}--{target.rpartition('/')[2]}",
        "operationType": kind,
        "targetLink": f"{PROJECT}/{target}",
        "status": "DONE",
        "insertTime": rfc3339(at),
    }


def _instance(rental: Rental) -> Json:
    _, _, name = rental.id.partition("/")
    ssh_port = {"key": "gpusched-ssh-port", "value": str(rental.ssh_port or "")}
    address = {"natIP": "127.0.0.1"} if rental.state == "running" else {}
    times = {
        "creationTimestamp": rental.created_at,
        "lastStartTimestamp": rental.restarted_at or rental.running_at,
        "lastStopTimestamp": rental.stopped_at,
    }
    return {
        "name": name or f"vm-{rental.id}",
        "zone": f"{PROJECT}/zones/{rental.host.extra['zone']}",
        "status": STATUSES[rental.state],
        "labels": {"gpusched": rental.label} if rental.label else {},
        "metadata": {"items": [*rental.extra.get("metadata", []), ssh_port]},
        "networkInterfaces": [{"networkIP": "127.0.0.1", "accessConfigs": [address]}],
        **{field: rfc3339(at) for field, at in times.items() if at},
    }


WIRE = GcpWire
