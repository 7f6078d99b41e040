"""The stored offers, decoded and ranked once for each scan that changed them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from gpusched.placement.memory import Memory
from gpusched.placement.offer import Offer
from gpusched.settings import MARKETS, Settings
from gpusched.spec import JobSpec
from gpusched.store import Session, markets
from gpusched.store.database import Database
from gpusched.store.models import ProviderState

if TYPE_CHECKING:
    from gpusched.placement.ranking import Ranker, Ranking

OFFER = TypeAdapter(Offer)
OFFERS = TypeAdapter(list[Offer])


def make_ranker(settings: Settings, offers: Sequence[Offer], memory: Memory) -> Ranker:
    from gpusched.placement.ranking import Ranker  # loads NumPy, which most commands do without

    order = settings.providers or ("local", *settings.pools, *MARKETS)
    return Ranker(offers, memory, order, settings.bid_margin)


def is_fresh(state: ProviderState, settings: Settings, now: float) -> bool:
    shelf_life_s = 2 * max(settings.scan_interval, settings.poll_interval) + 5
    return state.scanned_at is not None and now - state.scanned_at <= shelf_life_s


@dataclass
class OfferSnapshot:
    """One view of what can be had, with the rankings made on it so far."""

    ranker: Ranker
    memory: Memory
    private_rankers: dict[str, Ranker] = field(default_factory=dict)
    rankings: dict[tuple[str, float | None], Ranking] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    def rank(self, ranker: Ranker, key: str, spec: JobSpec, remaining_s: float | None) -> Ranking:
        if (key, remaining_s) not in self.rankings:
            self.rankings[key, remaining_s] = ranker.rank(spec, remaining_s)
        return self.rankings[key, remaining_s]

    def why_none(self, ranker: Ranker, key: str, spec: JobSpec) -> str:
        if key not in self.refusals:
            self.refusals[key] = ranker.why_none(spec)
        return self.refusals[key]


class OfferCache:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._lock = threading.Lock()
        self._decoded: dict[str, tuple[str, list[Offer]]] = {}
        self._stock: tuple[object, OfferSnapshot] | None = None

    def snapshot(self, session: Session, states: Sequence[ProviderState]) -> OfferSnapshot:
        now = self._database.now()
        fresh = [state for state in states if is_fresh(state, self._settings, now)]
        # Memory of hosts is read again at least once a scan.
        version = (
            [(state.name, state.offers_digest) for state in fresh],
            now // self._settings.scan_interval,
        )
        with self._lock:
            if self._stock is None or self._stock[0] != version:
                offers = [offer for state in fresh for offer in self._offers(state)]
                memory = Memory(markets.observations(session), now)
                self._stock = (
                    version,
                    OfferSnapshot(make_ranker(self._settings, offers, memory), memory),
                )
            return self._stock[1]

    def _offers(self, state: ProviderState) -> list[Offer]:
        if self._decoded.get(state.name, (None,))[0] != state.offers_digest:
            self._decoded[state.name] = state.offers_digest, OFFERS.validate_json(state.offers)
        return self._decoded[state.name][1]

    def forget(self) -> None:
        self._stock = None
