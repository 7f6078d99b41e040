"""Vast.ai's searches, each of which spends rows of a daily quota."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from gpusched.placement import gpus
from gpusched.placement.offer import ZERO, Kind, Offer
from gpusched.providers.base import (
    EVERYTHING,
    OfferQuery,
    OfferUnavailable,
    ProviderError,
    QuotaExceeded,
    SearchPage,
)
from gpusched.providers.http import read_offers
from gpusched.providers.rate_limits import DAY_S, SearchQuota
from gpusched.providers.vast import replies
from gpusched.providers.vast.api import QUOTA_SPENT, VastApi

TYPES: dict[Kind, str] = {"on-demand": "on-demand", "spot": "bid"}
MOST_ROWS = 512
USUAL_ALLOWANCE = 20_000  # until a reply states it
NAMES_LIFE_S = 5  # the searches of one scan share them
CLOCK_SKEW_S = 3600
FORMS = ("{}", "Tesla {}", "{} PCIE", "{} SXM", "{} SXM4", "{} NVL", "{} WS", "{} S")


class Searches:
    def __init__(self, api: VastApi, account: str) -> None:
        self._api, self._quota = api, f"vast:{account}"
        self._names: list[str] = []
        self._names_at = 0.0

    def allowance(self) -> SearchQuota:
        now, known = time.time(), self._api.limiter.allowance(self._quota)
        if known and now < known.resets_at:
            return known
        rows = known.rows if known else USUAL_ALLOWANCE
        return SearchQuota(rows, rows, _midnight(now))

    def cheapest(
        self,
        query: OfferQuery,
        kind: Kind,
        rows: int,
        max_price: Decimal | None,
        capped: bool,
        keep: int,
    ) -> SearchPage:
        """As `QuotaLimited.search`. `keep` rows of the quota are left untouched."""
        filters, rows = _filters(query, self._spellings(query.gpus)), min(rows, MOST_ROWS)
        reach = EVERYTHING
        if capped and max_price is not None:
            # Vast may ignore this. The order and the limit bound the cost all the same.
            field = "min_bid" if kind == "spot" else "dph_total"
            filters[field], reach = {"lte": float(max_price) + 1e-6}, max_price
        page = self._search(kind, filters, rows, keep)
        rates = {int(offer.id): query.rate(offer) for offer in page.offers}
        if page.reach < EVERYTHING:
            reach = max(rates.values(), default=ZERO)
        page = replace(page, reach=reach)
        ids = [id for id, rate in rates.items() if max_price is not None and rate <= max_price]
        if kind == "on-demand" or not ids:
            return page
        # A bid is worth making only below the same machine's on-demand price.
        twins = self._search("on-demand", {"ask_contract_id": {"in": ids}}, len(ids), keep)
        return replace(page, offers=page.offers + twins.offers, cost=page.cost + twins.cost)

    def quote(self, offer: Offer) -> Offer:
        page = self._search(offer.kind, {"ask_contract_id": {"eq": int(offer.id)}}, 1, keep=0)
        for current in page.offers:
            if current.id == offer.id:
                return current
        raise OfferUnavailable(f"vast offer {offer.id} is no longer for rent")

    def _search(self, kind: Kind, filters: dict[str, Any], rows: int, keep: int) -> SearchPage:
        """The page's reach tells only whether it is full."""
        before = self.allowance()
        if before.remaining - rows < keep:
            raise _spent(before)
        body = filters | {
            "type": TYPES[kind],
            "rentable": {"eq": True},
            "rented": {"eq": False},
            "direct_port_count": {"gte": 1},
            "order": [["dph_total", "asc"]],
            "limit": rows,
        }
        response = self._api.send("search", "POST", "/api/v0/bundles/", json=body)
        after = _stated(response.headers, replace(before, remaining=before.remaining - rows))
        if response.status_code == 429 and QUOTA_SPENT in response.text:
            # Too few rows for this search may still be enough for quotes.
            is_stated = "X-RateLimit-Remaining" in response.headers and after.remaining < rows
            after = after if is_stated else replace(after, remaining=0)
            self._api.limiter.report(self._quota, after)
            raise _spent(after)
        found = self._api.read(replies.Search, response).offers
        self._api.limiter.report(self._quota, after)
        scan = read_offers(found, lambda row: [replies.Ask.model_validate(row).offer(kind)])
        cost = before.remaining - after.remaining
        reach = ZERO if len(found) >= rows else EVERYTHING
        return SearchPage(scan.offers, scan.notes, reach, cost if 0 <= cost <= rows else rows)

    def _spellings(self, wanted: tuple[str, ...]) -> list[str]:
        """Vast's own names for these GPUs, or the likely ones if it gives none. Empty is any."""
        if wanted and not 0 <= time.time() - self._names_at < NAMES_LIFE_S:
            self._names_at = time.time()
            with suppress(ProviderError):
                response = self._api.send("names", "GET", "/api/v0/gpu_names/unique/")
                listed = self._api.read(replies.GpuNames, response).gpu_names
                self._names = [name for name in listed if name]
        if not self._names and not all(map(gpus.is_known, wanted)):
            return []
        found = set()
        for gpu in wanted:
            likely = [form.format(gpus.model_name(gpu)) for form in FORMS]
            vram_gb = gpus.nominal_vram_gb(gpu)
            found |= {name for name in self._names + likely if gpus.matches(gpu, name, vram_gb)}
        return sorted(found or wanted)


def _midnight(now: float) -> float:
    return now - now % DAY_S + DAY_S


def _stated(headers: Mapping[str, str], assumed: SearchQuota) -> SearchQuota:
    def number(name: str, otherwise: float) -> int:
        text = headers.get(f"X-RateLimit-{name}", "")
        return int(text) if text.isdecimal() and len(text) <= 10 else int(otherwise)

    now, resets_at = time.time(), number("Reset", 0)
    if not -CLOCK_SKEW_S < resets_at - now < DAY_S + CLOCK_SKEW_S:
        resets_at = int(_midnight(now))
    rows = min(number("Limit", assumed.rows), 10**9) or assumed.rows
    remaining = min(number("Remaining", assumed.remaining), rows)
    # Where our clock is ahead of Vast's, its day has not ended yet.
    return SearchQuota(rows, remaining, resets_at if resets_at > now else now + 60)


def _spent(allowance: SearchQuota) -> QuotaExceeded:
    words = f"vast: {allowance.in_words()}"
    if allowance.remaining:
        words += ", which are kept for purchases and waiting jobs"
    return QuotaExceeded(words, allowance.resets_at - time.time())


def _filters(query: OfferQuery, spellings: list[str]) -> dict[str, Any]:
    """Every need that Vast can filter on, since each row that a job cannot use is wasted."""
    named_gb = min((gpus.nominal_vram_gb(gpu) or 0 for gpu in query.gpus), default=0)
    floors = {
        "num_gpus": query.gpu_count,
        "gpu_ram": int(max(query.min_vram_gb or 0, named_gb) * 870),  # ECC can hide an eighth
        "cpu_cores_effective": query.cpus,
        "cpu_ram": int((query.memory_gb or 0) * 1000),
        "disk_space": query.disk_gb,
        "cuda_max_good": query.min_cuda,
        "compute_cap": round((query.min_compute_capability or 0) * 100),
        "inet_down": query.min_download_mbps,
        "inet_up": query.min_upload_mbps,
        "dlperf": query.min_dlperf,
        "reliability": query.min_reliability,
    }
    filters: dict[str, Any] = {name: {"gte": floor} for name, floor in floors.items() if floor}
    filters["allocated_storage"] = query.disk_gb
    filters["verification"] = {"in": ["verified"] + ([] if query.verified else ["unverified"])}
    if query.max_compute_capability:
        filters.setdefault("compute_cap", {})["lte"] = round(query.max_compute_capability * 100)
    if query.cpu_arch:
        filters["cpu_arch"] = {"eq": query.cpu_arch}
    if spellings:
        filters["gpu_name"] = {"in": spellings}
    if query.regions:
        filters["geolocation"] = {"in": sorted(set(query.regions) - set(query.blocked_countries))}
    elif query.blocked_countries:
        filters["geolocation"] = {"notin": sorted(query.blocked_countries)}
    return filters
