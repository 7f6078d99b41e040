"""The offers that a job may take, best first, and why the others were refused."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np

from gpusched.placement import bids, gpus
from gpusched.placement.admission import NO_LIMIT, Admission, lowest_rate, over_limit
from gpusched.placement.estimates import Compute, Estimate, at
from gpusched.placement.memory import Host, Memory
from gpusched.placement.nearness import RoundTrips, distance_km
from gpusched.placement.offer import Offer
from gpusched.placement.table import Card, Floats, Mask, OfferTable, Rows
from gpusched.spec import JobSpec

MAX_RTT_TARGETS = 48


class Rejection(NamedTuple):
    offer: Offer
    reason: str


@dataclass(frozen=True, slots=True)
class Candidate:
    offer: Offer
    rent_usd_per_hour: Decimal  # the bid, where the offer is biddable
    usd_per_hour: Decimal  # all-in
    gpu_count: int
    _ranking: "Ranking" = field(repr=False, compare=False)
    _row: int = field(repr=False, compare=False)

    @property
    def launch_s(self) -> float:
        """Boot, image pull, setup and upload."""
        return float(self._ranking.launch_s[self._row])

    @property
    def compute_s(self) -> float | None:
        """None if neither given nor remembered."""
        return _known(self._ranking.compute.known_s, self._row)

    @property
    def score_usd(self) -> float:
        return self._ranking.score_usd(self._row)

    @property
    def jobs(self) -> int:
        """How many jobs would share the machine."""
        return self._ranking.spec.jobs

    @property
    def merit(self) -> tuple[int, float]:
        """Compares the candidates of different rankings for one job; lower is better."""
        return self._ranking.merit(self._row)

    def record(self) -> dict[str, Any]:
        """Why it ranks where it does, as JSON. Parts that come to nothing are left out."""
        return self._ranking.record(self._row)


def _known(figures: Floats, row: int) -> float | None:
    return None if np.isnan(figures[row]) else float(figures[row])


class Ranking(Sequence[Candidate]):
    """One job's admitted offers. Candidates are built as they are read."""

    def __init__(
        self,
        table: OfferTable,
        spec: JobSpec,
        bid_margin: float,
        remaining_s: float | None = None,
        busy_hosts: Collection[Host] = (),
        restore_gb: float = 0,
        guess_s: float | None = None,
    ) -> None:
        self._restore_gb = restore_gb
        self._table, self.spec, self._bid_margin = table, spec, bid_margin
        self.compute = Compute(table, spec, remaining_s, guess_s)
        admission = Admission(table, spec, self.compute.known_s, busy_hosts=busy_hosts)
        rental = table.flags("rental")
        slots = self._order_slots(np.flatnonzero(admission.admitted & ~rental))
        rentals = self._order_rentals(np.flatnonzero(admission.admitted & rental))
        self._rows: Rows = np.concatenate([slots, rentals])

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> list[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | list[Candidate]:
        if isinstance(index, slice):
            return [self._candidate(row) for row in self._rows[index].tolist()]
        return self._candidate(int(self._rows[index]))

    def __iter__(self) -> Iterator[Candidate]:
        return map(self._candidate, self._rows.tolist())

    def offers(self) -> list[Offer]:
        """In the same order, at a small part of the cost of their candidates."""
        return [self._table.offers[row] for row in self._rows.tolist()]

    def _candidate(self, row: int) -> Candidate:
        spec, offer = self.spec, self._table.offers[row]
        rent = bids.opening_rent(offer, spec, self._bid_margin, self._table.on_demand_rent(offer))
        gpu_count = spec.gpu_count if offer.gpu_count is None else offer.gpu_count
        all_in = rent + offer.disk_usd_per_hour(spec.disk_gb)
        return Candidate(offer, rent, all_in, gpu_count, self, row)

    def _estimate(self) -> Estimate:
        return Estimate(self._table, self.spec, self.compute, self._bid_margin, self._restore_gb)

    # The whole estimate is dozens of columns, so only a ranking that is asked for it keeps it.
    _kept_estimate = cached_property(_estimate)

    @cached_property
    def launch_s(self) -> Floats:
        return self._kept_estimate.launch_s

    @cached_property
    def _round_trips(self) -> RoundTrips:
        return RoundTrips(self._table, self.spec.placement)

    @cached_property
    def _distance_km(self) -> Floats:
        return distance_km(self._table, self.spec.placement)

    def _sorted(self, rows: Rows, *keys: Floats | Mask) -> Rows:
        """By GPU preference, known stock, then `keys`. NaN is last; ties keep the table's order."""
        keys = (self._table.cards.map(self._preference), ~self._table.flags("stock_known"), *keys)
        return rows[np.lexsort([key[rows] for key in reversed(keys)])]

    def _preference(self, card: Card) -> int:
        wanted = self.spec.gpu
        return next((place for place, gpu in enumerate(wanted) if card.is_a(gpu)), len(wanted))

    def merit(self, row: int) -> tuple[int, float]:
        """The job's preference for the GPU, and its own part of the score."""
        cards, waiting_usd = self._table.cards, at(self._kept_estimate.waiting_usd, row)
        score_usd = (self.score_usd(row) - waiting_usd) / self.spec.jobs + waiting_usd
        return self._preference(cards.distinct[cards.codes[row]]), score_usd

    def _nearness(self) -> list[Floats | Mask]:
        placement = self.spec.placement
        keys: list[Floats | Mask] = [self._round_trips.ms] if placement.by_latency else []
        if preferred := placement.preferred_countries:
            places = {country: place for place, country in enumerate(preferred)}
            keys.append(self._table.labels("country").map(places.get))
        return keys if placement.near_latitude is None else [*keys, self._distance_km]

    def _order_slots(self, rows: Rows) -> Rows:
        if len(rows) < 2:
            return rows
        table = self._table
        return self._sorted(
            rows,
            np.fmax(table.figures("gpu_count"), self.spec.gpu_count),
            table.figures("rent_usd_per_hour"),
            table.cards.map(lambda card: card.vram_gb),
        )

    def _order_rentals(self, rows: Rows) -> Rows:
        if len(rows) < 2:
            return rows
        estimate = self._estimate()
        self.launch_s = estimate.launch_s
        if self.spec.placement.by_latency:
            return self._sorted(rows, *self._nearness(), estimate.score_usd)
        return self._sorted(rows, estimate.score_usd, *self._nearness())

    def score_usd(self, row: int) -> float:
        return round(at(self._kept_estimate.score_usd, row), 6)

    def record(self, row: int) -> dict[str, Any]:
        estimate, placement = self._kept_estimate, self.spec.placement
        record: dict[str, Any] = {
            "score_usd": self.score_usd(row),
            "parts": [
                {
                    "name": part.name,
                    "seconds": round(at(part.seconds, row), 1),
                    "usd": round(at(part.usd, row), 6),
                    "source": part.source(row),
                }
                for part in estimate.parts
                if at(part.seconds, row) or at(part.usd, row)
            ],
        }
        if placement.by_latency or placement.max_rtt_ms is not None:
            record["rtt_ms"] = _known(self._round_trips.ms, row)
            record["rtt_source"] = self._round_trips.source(row)
        if placement.near_latitude is not None:
            record["distance_km"] = _known(self._distance_km, row)
        return record


class Ranker:
    """One moment's offers, shared by all the jobs that are matched against them."""

    def __init__(
        self,
        offers: Iterable[Offer],
        memory: Memory,
        provider_order: Sequence[str],
        bid_margin: float,
        has_bucket: bool = False,
        is_warm: bool = False,
    ) -> None:
        places = {provider: place for place, provider in enumerate(provider_order)}
        in_order = sorted(offers, key=lambda offer: places.get(offer.provider, len(places)))
        self._table = OfferTable(in_order, memory, has_bucket, is_warm)
        self._bid_margin = bid_margin

    def rank(
        self,
        spec: JobSpec,
        remaining_s: float | None = None,
        restore_gb: float = 0,
        guess_s: float | None = None,
    ) -> Ranking:
        return Ranking(self._table, spec, self._bid_margin, remaining_s, (), restore_gb, guess_s)

    def pack_sizes(self, spec: JobSpec, waiting: int) -> list[int]:
        """How many such jobs each size of offer could take, if that is from two to `waiting`."""
        counts = self._table.labels("gpu_count").distinct if spec.shares_machines else []
        return sorted({min((count or 0) // spec.gpu_count, waiting) for count in counts} - {0, 1})

    def _admission(
        self, spec: JobSpec, busy_hosts: Collection[Host] = (), check_rtt: bool = True
    ) -> Admission:
        known_s = Compute(self._table, spec, None).known_s
        return Admission(self._table, spec, known_s, busy_hosts=busy_hosts, check_rtt=check_rtt)

    def _cheapest_first(self, spec: JobSpec, among: Mask) -> Iterator[Offer]:
        table, rows = self._table, np.flatnonzero(among)
        by_rate = np.argsort(table.lowest_rates(spec.disk_gb)[rows], kind="stable")
        return (table.offers[row] for row in rows[by_rate].tolist())

    def explain(
        self, spec: JobSpec, busy_hosts: Collection[Host] = frozenset()
    ) -> tuple[Sequence[Candidate], list[Rejection]]:
        """The ranking, and the refused offers with the nearest misses first."""
        refusals = list(self._admission(spec, busy_hosts).first_refusals())
        return (
            Ranking(self._table, spec, self._bid_margin, busy_hosts=busy_hosts),
            [Rejection(self._table.offers[row], rule.reason(row)) for row, rule in refusals[::-1]],
        )

    def why_none(self, spec: JobSpec) -> str:
        """One line for a job that waits."""
        admission, offers = self._admission(spec), self._table.offers
        if admission.admitted.any():
            return "every offer that fits is in use"
        cheapest = next(self._cheapest_first(spec, admission.fits_but_for_price), None)
        if (
            cheapest
            and spec.price_limit is not None
            and lowest_rate(cheapest, spec) > spec.price_limit
        ):
            name = gpus.canonical(cheapest.gpu, cheapest.vram_gb) if cheapest.gpu else "machine"
            return f"cheapest {name} is {over_limit(lowest_rate(cheapest, spec), spec.price_limit)}"
        refusals = list(admission.first_refusals())
        if spec.price_limit is None:
            misses = [
                f" ({offers[row].provider}: {rule.reason(row)})"
                for row, rule in refusals[-1:]
                if not offers[row].rental
            ]
            return f"no free pool slot fits{''.join(misses)}, and {NO_LIMIT}"
        if not refusals:
            return "no provider has anything on offer"
        row, rule = refusals[-1]
        wanted = " or ".join(spec.gpu) or "machine"
        nearest = f"{offers[row].provider} {offers[row].id}"
        return f"no {wanted} on offer fits; the nearest is {nearest}: {rule.reason(row)}"

    def providers_that_fit(self, spec: JobSpec) -> set[str]:
        """Those with an offer that suits the job, whatever its price."""
        rows = np.flatnonzero(self._admission(spec).fits_but_for_price).tolist()
        return {self._table.offers[row].provider for row in rows}

    def rtt_targets(self, spec: JobSpec) -> list[Offer]:
        """Of the cheapest hosts that the job could take, those to measure now; one offer each."""
        placement, table = spec.placement, self._table
        needed = placement.by_latency or placement.max_rtt_ms is not None
        wanted = needed if placement.probe_rtt is None else placement.probe_rtt
        if not wanted or placement.latency_target != "here":
            return []
        fresh_rows = np.flatnonzero(RoundTrips(table, placement).fresh).tolist()
        fresh = {table.offers[row].key for row in fresh_rows}
        hosts: dict[Host, Offer] = {}
        for offer in self._cheapest_first(spec, self._admission(spec, check_rtt=False).admitted):
            if len(hosts) == MAX_RTT_TARGETS:
                break
            if offer.address:
                hosts.setdefault((offer.provider, offer.host_id or offer.id), offer)
        return [offer for offer in hosts.values() if offer.key not in fresh]

    def rent_ceiling(self, spec: JobSpec, offer: Offer) -> Decimal:
        """The most that a bid may be raised to.

        Where the machine itself is not sold on demand, the cheapest like one that the job could
        take stands in, though never below the opening bid.
        """
        like_rent = self._table.on_demand_rent(offer)
        if offer.biddable and like_rent is None:
            model = gpus.model_name(offer.gpu or "")
            like = (
                self._admission(spec).admitted
                & self._table.flags("rental")
                & self._table.labels("kind").among(["on-demand"])
                & self._table.models.among([model])
                & (self._table.figures("gpu_count") == offer.gpu_count)
            )
            if other := next(self._cheapest_first(spec, like), None):
                opening = bids.opening_rent(offer, spec, self._bid_margin)
                like_rent = max(other.rent_usd_per_hour, opening + bids.UNDER_ON_DEMAND)
        return bids.rent_ceiling(offer, spec, like_rent)
