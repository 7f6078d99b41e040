"""The stored offers, decoded and ranked once for each scan that changed them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter

from gpusched.placement.memory import Memory
from gpusched.placement.offer import Offer
from gpusched.runtime import Runtime
from gpusched.settings import MARKETS, Settings
from gpusched.spec import JobSpec
from gpusched.store import Session, markets
from gpusched.store.models import Job, ProviderState

if TYPE_CHECKING:
    from gpusched.placement.ranking import Ranker, Ranking

OFFER = TypeAdapter(Offer)
OFFERS = TypeAdapter(list[Offer])


def make_ranker(
    runtime: Runtime, offers: Sequence[Offer], memory: Memory, *, is_warm: bool = False
) -> Ranker:
    from gpusched.placement.ranking import Ranker  # loads NumPy, which most commands do without

    settings = runtime.settings
    order = settings.providers or ("local", *settings.pools, *MARKETS)
    has_bucket = runtime.artifacts.bucket.may_sign
    return Ranker(offers, memory, order, settings.bid_margin, has_bucket, is_warm)


def checkpoint_gb(job: Job) -> float:
    stored = (job.checkpoint and job.checkpoint_details) or {}
    return float(round(stored.get("total_bytes", 0) / 1e9, 1))


def is_fresh(state: ProviderState, settings: Settings, now: float) -> bool:
    max_age_s = 2 * max(settings.scan_interval, settings.poll_interval) + 5
    return state.scanned_at is not None and now - state.scanned_at <= max_age_s


def price_life_s(settings: Settings) -> float:
    """A price that has not been seen for longer is no longer shown as current."""
    return 5 * max(settings.scan_interval, settings.poll_interval)


@dataclass
class OfferSnapshot:
    """One view of what can be had, with the rankings made on it so far."""

    ranker: Ranker
    memory: Memory
    private_rankers: dict[str, Ranker] = field(default_factory=dict)
    rankings: dict[tuple[str, float | None, float], Ranking] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    def rank(
        self, ranker: Ranker, key: str, spec: JobSpec, remaining_s: float | None, job: Job
    ) -> Ranking:
        restore_gb = checkpoint_gb(job)
        if (key, remaining_s, restore_gb) not in self.rankings:
            self.rankings[key, remaining_s, restore_gb] = ranker.rank(spec, remaining_s, restore_gb)
        return self.rankings[key, remaining_s, restore_gb]

    def why_none(self, ranker: Ranker, key: str, spec: JobSpec) -> str:
        if key not in self.refusals:
            self.refusals[key] = ranker.why_none(spec)
        return self.refusals[key]


@dataclass
class _Cache:
    lock: threading.Lock = field(default_factory=threading.Lock)
    decoded: dict[str, tuple[str, list[Offer]]] = field(default_factory=dict)  # with their digest
    latest: tuple[object, OfferSnapshot] | None = None

    def offers(self, state: ProviderState) -> list[Offer]:
        if self.decoded.get(state.name, (None,))[0] != state.offers_digest:
            self.decoded[state.name] = state.offers_digest, OFFERS.validate_json(state.offers)
        return self.decoded[state.name][1]


_caches: WeakKeyDictionary[Runtime, _Cache] = WeakKeyDictionary()


def snapshot(
    runtime: Runtime, session: Session, states: Sequence[ProviderState] | None = None
) -> OfferSnapshot:
    """The offers of every provider whose last scan is fresh."""
    settings, now, cache = runtime.settings, runtime.now(), _caches.setdefault(runtime, _Cache())
    fresh = [s for s in states or markets.states(session) if is_fresh(s, settings, now)]
    # The history of hosts is read again at least once a scan.
    version = [(s.name, s.offers_digest) for s in fresh], now // settings.scan_interval
    with cache.lock:
        if cache.latest is None or cache.latest[0] != version:
            offers = [offer for state in fresh for offer in cache.offers(state)]
            memory = Memory(markets.observations(session), now)
            cache.latest = version, OfferSnapshot(make_ranker(runtime, offers, memory), memory)
        return cache.latest[1]


def forget(runtime: Runtime) -> None:
    _caches.pop(runtime, None)
