"""Prices and dry runs. These ask the providers now, need no worker, and buy nothing."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import TypeVar

from gpusched.placement import gpus
from gpusched.placement.memory import Memory
from gpusched.placement.offer import Offer
from gpusched.placement.timing import History, limit_outlook
from gpusched.providers import registry
from gpusched.providers.base import ProviderError, Scan, Want
from gpusched.runtime import Runtime
from gpusched.scheduler import capacity, scan
from gpusched.scheduler.offer_cache import make_ranker
from gpusched.scheduler.offer_queries import current_wants, unfinished_specs, want_of
from gpusched.services.submit import with_upload_size
from gpusched.services.views import View, moment, usd
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec
from gpusched.store import Session, markets, prices
from gpusched.store.models import PriceSeries

Result = TypeVar("Result")
LATELY_S = 7 * 86400


def at_once(names: Sequence[str], ask: Callable[[str], Result]) -> list[Result]:
    with ThreadPoolExecutor(max(len(names), 1)) as threads:
        asked = [threads.submit(copy_context().run, ask, name) for name in names]
        return [each.result() for each in asked]


def _keyless_notes(runtime: Runtime, wanted: Sequence[str]) -> list[str]:
    return [
        f"{market}: skipped, since {registry.credential_name(market)} is not set"
        for market in MARKETS
        if market in wanted
        and runtime.settings.uses(market)
        and market not in runtime.markets_in_use()
    ]


def _steps(session: Session, series: PriceSeries, since: float) -> History:
    return [(at, usd(price)) for at, price in prices.history(session, series.id, since)]


def _title(series: PriceSeries) -> View:
    return {"provider": series.provider, "gpu": series.gpu, "gpu_count": series.gpu_count}


def price_list(runtime: Runtime, gpu: str | None) -> View:
    """Scans the markets whose stored prices are stale, or did not cover this GPU."""

    def of_this_gpu(session: Session) -> list[PriceSeries]:
        return [s for s in prices.series(session) if gpu is None or gpus.matches(gpu, s.gpu)]

    settings, now = runtime.settings, runtime.now()
    recent = now - 2 * max(settings.scan_interval, settings.poll_interval) - 5
    with runtime.db.read() as session:
        covered = {series.provider for series in of_this_gpu(session) if series.seen_at > recent}
        # Where searches are rationed, scans see only the cheapest offers that jobs could use.
        covered -= {state.name for state in markets.states(session) if state.searches}
        specs = unfinished_specs(session)
        wants = {
            market: current_wants(session, specs, market)
            for market in runtime.markets_in_use()
            if market not in covered
        }
    asked = Want(gpus=(gpu,) if gpu else ())
    at_once(list(wants), lambda market: scan.refresh(runtime, market, wants[market], asked))

    rows: dict[tuple[str, int, str], View] = {}
    with runtime.db.read() as session:
        for series in of_this_gpu(session):
            blank = {"spot_usd_per_hour": None, "on_demand_usd_per_hour": None}
            blank_stock = {"spot_stock": 0, "on_demand_stock": 0}
            key = (series.gpu, series.gpu_count, series.provider)
            row = rows.setdefault(key, _title(series) | blank | blank_stock)
            kind = series.kind.replace("-", "_")
            row[f"{kind}_usd_per_hour"], row[f"{kind}_stock"] = (
                usd(series.usd_per_hour),
                series.stock,
            )
            row["seen_at"] = max(row.get("seen_at") or "", moment(series.seen_at) or "")
        notes = [s.scan_note for s in markets.states(session) if s.scan_note and s.name in MARKETS]
    return {
        "prices": [rows[key] for key in sorted(rows)],
        "notes": notes + _keyless_notes(runtime, MARKETS),
    }


def price_history(runtime: Runtime, gpu: str | None, span_s: float) -> list[View]:
    with runtime.db.read() as session:
        return [
            _title(series)
            | {
                "kind": series.kind,
                "points": _steps(session, series, runtime.now() - span_s),
                "seen_until": series.seen_at,
            }
            for series in prices.series(session)
            if gpu is None or gpus.matches(gpu, series.gpu)
        ]


def dry_run(runtime: Runtime, spec: JobSpec, folder: Path) -> View:
    settings = runtime.settings
    if spec.inputs:
        spec = with_upload_size(spec, runtime.artifacts.measure(folder, spec.inputs, settings.home))
    local = ["local"] if settings.local_gpus and settings.uses("local") else []
    usable = [*local, *runtime.pools_in_use(), *runtime.markets_in_use()]
    names = [name for name in usable if name in (spec.providers or usable)]

    def ask(name: str) -> Scan:
        want = want_of(spec, name) or Want(gpus=spec.gpu, gpu_count=spec.gpu_count)
        try:
            found = runtime.provider(name).offers([want])
        except ProviderError as error:
            return Scan([], [str(error)])
        return Scan(found.offers, [f"{name}: {note}" for note in found.notes])

    scans = at_once(names, ask)
    offers = [offer for each in scans for offer in each.offers]
    notes = [note for each in scans for note in each.notes]
    notes += _keyless_notes(runtime, spec.providers or MARKETS)
    with runtime.db.read() as session:
        now = runtime.now()
        known = markets.observations(session)
        room = capacity.read(runtime, session, markets.states(session), [], now)
        outlook = _outlook(session, spec, now)
    ranker = make_ranker(settings, offers, Memory(known, now))
    if measured := scan.round_trips(ranker.rtt_targets(spec), now):
        ranker = make_ranker(settings, offers, Memory([*known, *measured], now))
    ranked, refused = ranker.explain(spec, room.busy_hosts)

    admitted, rejected = [], []
    for each in ranked:
        if obstacle := room.obstacle(each.offer, spec):
            rejected.append(_offer_view(each.offer) | {"reason": obstacle})
        else:
            terms = {"gpu_count": each.gpu_count, "usd_per_hour": usd(each.usd_per_hour)}
            admitted.append(_offer_view(each.offer) | terms | {"estimate": each.record()})
    rejected += [_offer_view(offer) | {"reason": reason} for offer, reason in refused]
    if not admitted:
        notes.insert(0, ranker.why_none(spec))
    return {"admitted": admitted, "rejected": rejected, "notes": notes, "outlook": outlook}


def _offer_view(offer: Offer) -> View:
    return {
        "provider": offer.provider,
        "offer_id": offer.id,
        "gpu": offer.gpu,
        "gpu_count": offer.gpu_count,
        "kind": offer.kind,
        "country": offer.country,
    }


def _outlook(session: Session, spec: JobSpec, now: float) -> list[View]:
    """How often each market's lowest rent was within the limit lately, and the likely wait."""
    found = []
    for series in prices.series(session) if spec.max_price is not None else ():
        fits = (
            series.gpu_count == spec.gpu_count
            and spec.kind in ("any", series.kind)
            and series.provider in (spec.providers or MARKETS)
            and any(gpus.matches(gpu, series.gpu) for gpu in spec.gpu or [series.gpu])
        )
        steps = _steps(session, series, now - LATELY_S) if fits else []
        if steps and (seen := limit_outlook(steps, float(spec.max_price or 0), series.seen_at)):
            found.append(_title(series) | {"kind": series.kind} | seen._asdict())
    return sorted(found, key=lambda row: -row["share_met"])
