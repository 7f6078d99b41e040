"""scan_market: store a provider's offers and prices, fire alerts, and match."""

import hashlib
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

from gpusched.placement import gpus
from gpusched.placement.memory import Memory, Observation
from gpusched.placement.offer import MICRO, Offer
from gpusched.providers import registry
from gpusched.providers.base import EVERYTHING, OfferQuery, ProviderError, QuotaLimited, ScanResult
from gpusched.remote.probes import measure_rtt_ms
from gpusched.runtime import Runtime
from gpusched.scheduler import moves, offer_cache, price_alerts
from gpusched.scheduler.match import match_jobs
from gpusched.scheduler.offer_cache import OFFERS, make_ranker, price_life_s
from gpusched.scheduler.offer_queries import (
    admits_card,
    current_demands,
    current_wants,
    shows_the_market,
    unfinished_specs,
    want_key,
)
from gpusched.scheduler.search_quota import Record, Round
from gpusched.spec import JobSpec
from gpusched.store import coordination, markets, orders, prices
from gpusched.store.models import Json
from gpusched.text import one_line

log = logging.getLogger(__name__)

EARLY_SCAN_GAP_S = 3
BEAT_DUTY = "scan all"


def scan_all(runtime: Runtime) -> None:
    """One task per market, so that a slow one delays no other. Pools first: they are free."""
    with runtime.db.write() as session:  # only beat repeats this task, so its age tells of beat
        coordination.begin_duty(session, BEAT_DUTY, runtime.now(), 0, 0)
    for pool in runtime.pools_in_use():
        scan_market(runtime, pool)
    for market in runtime.markets_in_use():
        runtime.send("scan_market", provider=market)


def scan_market(runtime: Runtime, name: str, *, early: bool = False) -> None:
    """`early` is for a new job that the last scan did not cover."""
    gap_s = runtime.settings.scan_interval * 0.75
    with runtime.duty(f"scan {name}", min(gap_s, EARLY_SCAN_GAP_S) if early else gap_s) as mine:
        if not mine:
            return
        with runtime.db.read() as session:
            specs = unfinished_specs(session)
            wants = current_wants(session, specs, name)
        if refresh(runtime, name, wants) is not None:
            measure_round_trips(runtime, specs)
    match_jobs(runtime)
    if name in runtime.markets_in_use():
        moves.review(runtime)


@dataclass
class Findings:
    scan: ScanResult  # all the offers that are stored
    wants: Sequence[OfferQuery]  # what has been looked for
    lowest: dict[prices.SeriesKey, tuple[Decimal, int]]  # of the prices seen just now
    complete: Sequence[OfferQuery]  # what was looked for just now, with no offer left out
    unchecked: Collection[prices.SeriesKey] = ()  # in stock earlier, and not looked at now
    searches: Json | None = None


def refresh(
    runtime: Runtime, name: str, wants: Sequence[OfferQuery], asked: OfferQuery | None = None
) -> ScanResult | None:
    """Ask one provider and store the answer. A failure is kept as a note for `status`.

    `asked` is what a user wants to see prices of, beside the wants of jobs and alerts.
    """
    began = runtime.now()
    key = f"local@{runtime.host}" if name == "local" else name
    wants = [*wants, asked] if asked else wants
    try:
        provider = runtime.provider(name)
        if isinstance(provider, QuotaLimited):
            found = _search_within_quota(runtime, provider, asked, began)
        else:
            # The prices that are stored must be the market's, whatever the jobs ask for.
            broad = [want.loosened() for want in wants if provider.capabilities.rents]
            scan = provider.offers(list(dict.fromkeys([*wants, *broad])))
            found = Findings(scan, wants, _lowest(scan.offers), broad or [OfferQuery()])
    except ProviderError as error:
        log.warning("scanning %s failed: %s", name, error)
        with runtime.db.write() as session:
            state = markets.state(session, key)
            state.scan_note, state.errors = registry.explained(name, error), state.errors + 1
            state.wants = [want_key(want) for want in wants]
        return None
    scan = found.scan
    encoded = OFFERS.dump_json(scan.offers, exclude_defaults=True)
    digest = hashlib.sha256(encoded).hexdigest()

    def looked_for(gpu: str, count: int, kind: str) -> bool:
        return (gpu, count, kind) not in found.unchecked and any(
            count == want.gpu_count
            and kind in want.kinds
            and admits_card(want, gpu)
            and any(gpus.matches(each, gpu) for each in want.gpus or [gpu])
            for want in found.complete
        )

    with runtime.db.write() as session:
        state = markets.state(session, key)
        if (state.scanned_at or 0) > began:
            return scan  # a newer one has overtaken it
        if state.offers_digest != digest:
            state.offers, state.offers_digest = encoded.decode(), digest
        # A round of many searches must not be stale by the time that it ends.
        state.scanned_at = runtime.now() if found.searches else began
        state.offer_count = len(scan.offers)
        state.wants, state.searches = [want_key(want) for want in found.wants], found.searches
        state.scan_note = one_line(f"{name}: {'; '.join(scan.notes)}") if scan.notes else None
        if provider.capabilities.rents:
            prices.record(
                session,
                name,
                found.lowest,
                looked_for,
                runtime.now(),
                price_life_s(runtime.settings),
            )
    if provider.capabilities.rents:
        price_alerts.check(runtime)
    return scan


def _search_within_quota(
    runtime: Runtime, provider: QuotaLimited, asked: OfferQuery | None, now: float
) -> Findings:
    with runtime.db.read() as session:
        demands = current_demands(session, provider.name)
        state = markets.find_state(session, provider.name)
        record = Record.model_validate((state and state.searches) or {})
        offers = {each.key: each for each in OFFERS.validate_json(state.offers if state else "[]")}
        # An offer that failed an order, or was repriced, returns only when a search shows it.
        for ending in orders.recent_endings(session, record.at or now):
            if ending.provider == provider.name:
                offers.pop(f"{ending.provider}/{ending.offer_id}/{ending.kind}", None)
        memory = offer_cache.snapshot(runtime, session).memory if demands else None
    ranker_of = partial(make_ranker, runtime, memory=memory or Memory([], now))
    round = Round(provider, record, offers, ranker_of, now, runtime.settings.rate_limit_scale)
    notes = round.run(demands, asked)

    retained = round.retained()
    broad = [(want, kind, page) for want, kind, page in round.pages if shows_the_market(want)]
    seen = [o for _, kind, page in broad for o in page.offers if o.kind == kind]
    complete = [
        replace(want, kinds=(kind,)) for want, kind, page in broad if page.reach == EVERYTHING
    ]
    # What another want found still counts, so that one narrow search records no false rise.
    standing = _lowest(list({each.key: each for each in [*retained, *seen]}.values()))
    lowest = {key: standing[key] for key in _lowest(seen)}
    unsure = standing.keys() - lowest.keys()
    # With no wants at all, the stored offers would seem to hold the whole market.
    wants = round.searched(demands) or [OfferQuery()]
    return Findings(
        ScanResult(retained, notes), wants, lowest, complete, unsure, record.model_dump()
    )


def _lowest(offers: Sequence[Offer]) -> dict[prices.SeriesKey, tuple[Decimal, int]]:
    lowest: dict[prices.SeriesKey, tuple[Decimal, int]] = {}
    for offer in offers:
        if offer.rental and offer.gpu and offer.gpu_count and offer.verification != "deverified":
            key = (gpus.canonical(offer.gpu, offer.vram_gb), offer.gpu_count, offer.kind)
            rent = offer.rent_usd_per_hour.quantize(MICRO)
            price, stock = lowest.get(key, (rent, 0))
            lowest[key] = min(price, rent), stock + 1
    return lowest


def measure_round_trips(runtime: Runtime, specs: Sequence[JobSpec]) -> None:
    placements = [(spec, spec.placement) for spec in specs]
    near = [spec for spec, p in placements if p.by_latency or p.probe_rtt or p.max_rtt_ms]
    if not near:
        return
    with runtime.db.read() as session:
        ranker = offer_cache.snapshot(runtime, session).ranker
    offers = {offer.key: offer for spec in near for offer in ranker.rtt_targets(spec)}.values()
    if measured := round_trips(list(offers), runtime.now()):
        with runtime.db.write() as session:
            markets.remember(session, measured)
        offer_cache.forget(runtime)


def round_trips(offers: Sequence[Offer], now: float) -> list[Observation]:
    measured = measure_rtt_ms([offer.address for offer in offers if offer.address])
    return [
        Observation(o.provider, o.host_id, o.country, "rtt_ms", measured[o.address], now, "here")
        for o in offers
        if o.address and o.address in measured
    ]
