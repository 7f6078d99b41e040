import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import requests

from gpusched.placement import images
from gpusched.placement.offer import Offer
from gpusched.providers.base import (
    Billing,
    CreateResult,
    InvalidRequest,
    Machine,
    OfferQuery,
    OfferUnavailable,
    Provider,
    ProviderError,
    Purchase,
    RateLimited,
    ScanResult,
    State,
    fingerprint,
)
from gpusched.providers.http import ApiClient, Model, read_offers
from gpusched.providers.rate_limits import RateLimiter
from gpusched.providers.runpod import replies, scripts
from gpusched.providers.runpod.countries import Countries
from gpusched.providers.runpod.logins import Logins
from gpusched.providers.runpod.quota import BUCKET, Quota
from gpusched.remote.access import Access, SshTarget

Page = TypeVar("Page", bound=replies.Page)

DISK_USD_PER_GB_HOUR = Decimal("0.10") / 730
VOLUME_PATH = "/workspace"
PAGE_SIZE = 1000
IN_STOCK = {"LOW", "MEDIUM", "HIGH"}
NO_STOCK = re.compile(
    r"no (longer any )?instances|not have the resources|(no|enough|of) (free GPUs|capacity|stock)",
    re.IGNORECASE,
)
STATES: dict[str, State] = {
    "RUNNING": "running",
    "EXITED": "stopped",
    "ERROR": "failed",
    "TERMINATED": "gone",
}


class Runpod(Provider):
    name = "runpod"

    def __init__(self, key: str, url: str, limiter: RateLimiter, timeout_s: float) -> None:
        self.account = fingerprint(key)
        self._api = ApiClient(
            self.name, url, {"Authorization": f"Bearer {key}"}, limiter, timeout_s
        )
        self._countries, self._quota = Countries(), Quota(limiter)
        self._logins = Logins(self._api, self._call, key)
        self.self_destruct = scripts.self_destruct(self._api.base_url)

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        offers: list[Offer] = []
        notes: list[str] = []
        need_countries = any(query.regions or query.blocked_countries for query in queries)
        for count in sorted({query.gpu_count for query in queries or [OfferQuery()]} - {0}):
            for cloud in ("SECURE", "COMMUNITY"):
                scan = self._scan(cloud, count)
                ask = partial(self._centres_in, cloud, count, need_countries)
                with suppress(InvalidRequest, RateLimited):  # then countries stay unknown for now
                    self._countries.learn(_centres(scan), ask, (cloud, count))
                floors = {w.min_cuda for w in queries if w.min_cuda and w.gpu_count == count}
                offers += [
                    replace(offer, country=self._countries.of(offer.details["centre"]))
                    for offer in self._with_own_cuda(scan.offers, cloud, count, sorted(floors))
                ]
                notes += scan.notes
        if names := {query.volume for query in queries if query.volume}:
            beside = self._beside_volumes(offers, sorted(names))
            offers += beside.offers
            notes += beside.notes
        return ScanResult(offers, list(dict.fromkeys(notes)))

    def _scan(self, cloud: str, count: int, **filters: str) -> ScanResult:
        rows = self._get(replies.Catalog, "/catalog/gpus", _stock_query(cloud, count) | filters)
        return read_offers(
            rows.gpus, lambda row: _offers(replies.GpuType.model_validate(row), cloud, count)
        )

    def _with_own_cuda(
        self, offers: list[Offer], cloud: str, count: int, floors: Sequence[float]
    ) -> list[Offer]:
        """A GPU type's CUDA versions are those of all its centres; only the filter tells whose."""
        known = {offer.id: float(offer.details["oldest_cuda"]) for offer in offers}
        for floor in floors:
            if unsure := {o.id for o in offers if known[o.id] < floor <= (o.cuda or 0)}:
                filtered = self._scan(cloud, count, minCudaVersion=str(float(floor))).offers
                too_old = unsure - {offer.id for offer in filtered}
                known |= dict.fromkeys(unsure - too_old, floor)
                offers = [replace(o, cuda=known[o.id]) if o.id in too_old else o for o in offers]
        return offers

    def _centres_in(
        self, cloud: str, count: int, needed: bool, countries: Sequence[str]
    ) -> set[str]:
        if not needed:
            self._quota.require_spare()
        return _centres(self._scan(cloud, count, countryCodes=",".join(countries)))

    def _beside_volumes(self, offers: Sequence[Offer], names: Sequence[str]) -> ScanResult:
        pages = self._pages(replies.Volumes, "/network-volumes")
        volumes = [volume for page in pages for volume in page.network_volumes]
        scan = ScanResult([])
        for name in names:
            found = [v for v in volumes if v.id == name] or [v for v in volumes if v.name == name]
            if len(found) != 1:
                scan.notes.append(f"{len(found)} network volumes are called {name!r}: give an id")
                continue
            scan.offers.extend(
                replace(
                    offer,
                    id=f"{offer.id}:{name}",
                    volume=name,
                    details={**offer.details, "volume_id": found[0].id},
                )
                for offer in offers
                if offer.details["cloud"] == "SECURE"
                and offer.details["centre"] == found[0].data_center
            )
        return scan

    def quote(self, offer: Offer) -> Offer:
        self._quota.begin_purchase()
        cloud, count = offer.details["cloud"], offer.gpu_count or 1
        path = f"/catalog/gpus/{quote(offer.gpu or '', safe='')}"
        response = self._call("GET", path, params=_stock_query(cloud, count))
        if not _not_found(response):
            for fresh in _offers(self._api.read(replies.GpuType, response), cloud, count):
                if fresh.details["centre"] == offer.details["centre"]:
                    return replace(offer, rent_usd_per_hour=fresh.rent_usd_per_hour)
        raise OfferUnavailable(f"runpod is out of {offer.id}")

    def create(self, purchase: Purchase) -> CreateResult:
        body, size = self._pod_request(purchase), _least_size(purchase)
        response = self._call("POST", "/pods", json=body | {"gpu": body["gpu"] | size})
        if response.status_code == 422 and size:
            # These fields are newer than Runpod's OpenAPI file. The probe checks the size anyway.
            response = self._call("POST", "/pods", json=body)
        # Any other 400 is a Refused, which also leads to the next offer. The words decide only
        # whether a job that every offer answers so waits for stock or fails.
        no_stock = response.status_code == 400 and NO_STOCK.search(response.text)
        if response.status_code == 403 or no_stock:
            raise OfferUnavailable(self._api.describe(response))
        pod = self._api.read(replies.Pod, response)
        centre = purchase.offer.details["centre"]
        astray = centre and pod.data_center_id not in (None, centre)
        unusable = f"runpod placed the pod outside {centre}" if astray else None
        return CreateResult(pod.id, _machine(pod), unusable)

    def _pod_request(self, purchase: Purchase) -> dict[str, Any]:
        offer, spec = purchase.offer, purchase.spec
        blocked = spec.placement.blocked_countries
        if (spec.regions or blocked) and offer.country is None:
            raise OfferUnavailable(f"runpod does not say which country {offer.id} is in")
        if any(port.endswith("/udp") for port in spec.ports):
            raise InvalidRequest("runpod opens no UDP ports")
        gpu: dict[str, Any] = {"id": offer.gpu, "count": offer.gpu_count}
        if min_cuda := images.needs(spec).min_cuda:
            gpu["minCudaVersion"] = str(float(min_cuda))
        body = {
            "name": purchase.label,
            "image": spec.image,
            "gpu": gpu,
            "cloud": offer.details["cloud"],
            "dataCenterIds": [offer.details["centre"]] if offer.details["centre"] else [],
            "disk": max(1, math.ceil(spec.disk_gb)),
            "ports": list(dict.fromkeys(["22/tcp", *spec.ports])),
            "env": {"PUBLIC_KEY": purchase.public_key.strip()},
            "startSsh": True,
            "args": scripts.start_command(
                self._api.base_url, purchase.label, purchase.start_within_s
            ),
        }
        if spec.volume:
            if offer.volume != spec.volume:
                raise OfferUnavailable(f"{offer.id} was not looked up for the volume {spec.volume}")
            mount = {"volumeId": offer.details["volume_id"], "path": VOLUME_PATH}
            body["mounts"] = {"network": [mount]}
        if purchase.image_login:
            body["registry"] = self._logins.stored_id(spec.image_login or "", *purchase.image_login)
        return body

    def machines(self) -> list[Machine]:
        pods = {pod.id: pod for page in self._pages(replies.Pods, "/pods") for pod in page.pods}
        return [_machine(pod) for pod in pods.values()]

    def machine(self, machine_id: str) -> Machine:
        response = self._call("GET", _pod_path(machine_id))
        if _not_found(response):
            return Machine(id=machine_id, state="gone", billing="none")
        pod = self._api.read(replies.Pod, response)
        machine = _machine(pod)
        if machine.state == "running" and machine.access is None and _lacks_public_ssh(pod):
            return replace(machine, lacks_ssh=True)
        return machine

    def terminate(self, machine_id: str) -> bool:
        response = self._call("DELETE", _pod_path(machine_id), urgent=True)
        if _not_found(response):
            return True
        self._api.check(response)
        return False

    def balance(self) -> Decimal | None:
        response = self._call("GET", "/billing/balance")
        if response.status_code in (403, 404):  # a key without that scope can still rent
            return None
        return self._api.read(replies.Balance, response).balance_amount

    def billed(self, machine_ids: Sequence[str], since: float) -> dict[str, Decimal]:
        """Charges lag by about an hour, so a sum can grow until then."""
        start = datetime.fromtimestamp(since, UTC).isoformat(timespec="seconds")
        charges = self._get(
            replies.Charges, "/billing/pods", {"startTime": start, "bucketSize": "day"}
        )
        totals: defaultdict[str, Decimal] = defaultdict(Decimal)
        for charge in charges.records:
            totals[charge.pod_id] += charge.total_amount
        return {pod_id: totals[pod_id] for pod_id in machine_ids if pod_id in totals}

    def _pages(self, model: type[Page], path: str) -> Iterator[Page]:
        params: dict[str, Any] = {"limit": PAGE_SIZE}
        cursors: set[str] = set()
        while True:
            page = self._get(model, path, params)
            yield page
            if not (page.pagination and page.pagination.has_next_page):
                return
            cursor = page.pagination.next_cursor
            if not cursor or cursor in cursors:
                raise ProviderError("runpod's pagination cursor is missing or repeated")
            cursors.add(cursor)
            params["cursor"] = cursor

    def _get(self, model: type[Model], path: str, params: dict[str, Any]) -> Model:
        return self._api.read(model, self._call("GET", path, params=params))

    def _call(
        self, method: str, path: str, *, urgent: bool = False, **options: Any
    ) -> requests.Response:
        self._quota.admit(urgent=urgent)
        response = self._api.call(method, f"/v2{path}", bucket=BUCKET, urgent=urgent, **options)
        self._quota.follow(response.headers)
        return response


def _stock_query(cloud: str, count: int) -> dict[str, Any]:
    return {"include": "AVAILABILITY", "product": "POD", "cloud": cloud, "count": count}


def _least_size(purchase: Purchase) -> dict[str, int]:
    needs = {"minRamPerGpu": purchase.spec.memory_gb, "minVcpuCountPerGpu": purchase.spec.cpus}
    gpu_count = purchase.offer.gpu_count or 1
    return {field: math.ceil(need / gpu_count) for field, need in needs.items() if need}


def _lacks_public_ssh(pod: replies.Pod) -> bool:
    """Once any port is mapped, no other is to come."""
    ports = pod.runtime.ports if pod.runtime and pod.runtime.ports else []
    return bool(ports) and not any(port.private == 22 and port.type == "tcp" for port in ports)


def _pod_path(pod_id: str) -> str:
    return f"/pods/{quote(pod_id, safe='')}"


def _centres(scan: ScanResult) -> set[str]:
    return {offer.details["centre"] for offer in scan.offers} - {""}


def _not_found(response: requests.Response) -> bool:
    """Runpod's own 404, as opposed to that of a proxy on the way."""
    return response.status_code == 404 and "json" in response.headers.get("Content-Type", "")


def _offers(row: replies.GpuType, cloud: str, count: int) -> Iterator[Offer]:
    secure = cloud == "SECURE"
    per_gpu = row.price.get(cloud.lower())
    sold = row.secure if secure else row.community
    if not sold or row.availability not in IN_STOCK or count > row.max_count.get(cloud.lower(), 0):
        return
    if per_gpu is None or per_gpu <= 0:  # what an unsold type shows; never a free GPU
        return
    centres = [centre.id for centre in row.data_centers if centre.availability in IN_STOCK]
    cudas = [cuda.version for cuda in row.cuda_versions if cuda.available]
    for centre in centres if row.data_centers else [""]:  # community hosts may be in none
        yield Offer(
            provider=Runpod.name,
            id=f"{count}x{row.id}:{cloud.lower()}:{centre or 'anywhere'}",
            gpu=row.id,
            gpu_count=count,
            rent_usd_per_hour=per_gpu * count,
            disk_usd_per_gb_hour=DISK_USD_PER_GB_HOUR,
            min_disk_gb=1,
            vram_gb=row.memory,
            cuda=max(cudas, default=None),
            verification="verified" if secure else "unverified",
            udp=False,
            pulls_image=True,
            takes_image_login=True,
            details={"cloud": cloud, "centre": centre, "oldest_cuda": str(min(cudas, default=0))},
        )


def _machine(pod: replies.Pod) -> Machine:
    state = STATES.get(pod.status, "booting")
    billing: Billing = "full"
    if state in ("stopped", "gone"):  # the container disk is erased; only a persistent one bills
        keeps_disk = state == "stopped" and (pod.mounts or {}).get("persistent")
        billing = "disk" if keeps_disk else "none"
    access = None
    if state == "running" and pod.ssh and (ssh := pod.ssh.direct):  # the proxy carries no files
        target = SshTarget(host=ssh.host, port=ssh.port, user=ssh.username)
        access = Access(ssh=target, in_image=True)
    ports = pod.runtime.ports if pod.runtime and pod.runtime.ports else []
    created_at = pod.created_at.timestamp() if pod.created_at else None
    return Machine(
        id=pod.id,
        state=state,
        billing=billing,
        label=pod.name,
        access=access,
        # Runpod does not say whether `cost` includes the disk, so assume the dearer reading.
        usd_per_hour=pod.cost + (pod.disk or 0) * DISK_USD_PER_GB_HOUR if pod.cost else None,
        ports={
            f"{port.private}/tcp": f"{port.ip}:{port.public}"
            for port in ports
            if port.type == "tcp" and port.ip and port.public and port.private != 22
        },
        detail=pod.status if pod.status.isidentifier() else "",
        created_at=created_at,
        billed_from=created_at,
    )
