"""Which searches to make on a market that allows only so many rows of results a day.

Scans earn credit at the rate that makes the quota last until it renews. A *check* asks for the
cheapest few offers of one kind that fit a want, which is enough to see a price drop. When all of
those are affordable, a *deep* search gives placement a choice. With nothing wanted, a rare
*survey* feeds the price history. Between searches the offers last found remain usable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import TYPE_CHECKING

from pydantic import BaseModel

from gpusched.placement.offer import Kind, Offer
from gpusched.providers.base import (
    InvalidRequest,
    OfferQuery,
    ProviderError,
    QuotaExceeded,
    QuotaLimited,
    SearchPage,
)
from gpusched.providers.rate_limits import time_of_day
from gpusched.scheduler.offer_queries import Demand, want_key
from gpusched.spec import JobSpec

if TYPE_CHECKING:
    from gpusched.placement.ranking import Ranker

MOST_CREDIT = 0.1  # of a day's rows
CHECKS_SHARE, DEEP_SHARE = 0.75, 0.25  # of the rate
CHECK_ROWS, MOST_CHECK_ROWS, DEEP_ROWS, ALL_ROWS = 2, 10, 64, 512
MOST_CHECKS = 30  # in one scan, which should end before the next begins
# The least times between searches for what no job waits for.
WATCH_GAP_S, RUNNING_GAP_S, ASKED_GAP_S, IDLE_GAP_S = 240, 900, 600, 3 * 3600
OLD_S = 600  # a waiting job is told when its prices are older


class Search(BaseModel):
    """One want and kind. Offers are named by their keys."""

    at: float = 0
    cost: int = CHECK_ROWS
    rows: int = CHECK_ROWS
    found: list[str] = []
    sold_out: bool = True
    deep_at: float = 0
    deep_cost: int = 0
    deep_found: list[str] = []
    deep_usable: int = 0


class Record(BaseModel):
    """What one scan hands to the next, whichever worker makes it."""

    at: float | None = None
    credit: float = 0
    searches: dict[str, Search] = {}
    surveys: dict[str, Search] = {}
    notes: list[str] = []


@dataclass
class Round:
    """One scan. `scale` multiplies every wait; at 0 only the reserve limits searching."""

    provider: QuotaLimited
    record: Record
    offers: dict[str, Offer]
    ranker_of: Callable[[Sequence[Offer]], Ranker]
    now: float
    scale: float
    pages: list[tuple[OfferQuery, Kind, SearchPage]] = field(default_factory=list)  # as they came

    def run(self, demands: Sequence[Demand], asked: OfferQuery | None = None) -> list[str]:
        """Make the searches that are due, and return notes. Raises if the first one fails."""
        self._earn()
        known = self.record.searches
        self.record.searches = {
            key: known.get(key) or Search() for each in demands for key in _keys(each)
        }
        if demands:  # or a survey's cheap offers would seem to be on sale still
            self.offers = {offer.key: offer for offer in self.retained()}
        problems = []
        try:
            for demand, kind in self._due(demands):
                if self.record.credit > 0:
                    problems += self._serve(demand, kind)
            if asked or not demands:
                self._survey(asked or OfferQuery(), ASKED_GAP_S if asked else IDLE_GAP_S)
        except QuotaExceeded as error:
            problems.append(str(error).removeprefix(f"{self.provider.name}: "))
        except ProviderError as error:
            if not self.pages:
                raise
            problems.append(str(error))
        if self.pages:
            self.record.notes = [note for *_, page in self.pages for note in page.notes]
        return list(dict.fromkeys([*self.record.notes, *problems, *self._delays(demands)]))

    def retained(self) -> list[Offer]:
        """A survey is too old to buy from, once there are jobs to search for."""
        held = (self.record.searches or self.record.surveys).values()
        keys = {key for search in held for key in (*search.found, *search.deep_found)}
        return [offer for key, offer in self.offers.items() if key in keys]

    def searched(self, demands: Sequence[Demand]) -> list[OfferQuery]:
        searches = self.record.searches
        return [each.want for each in demands if all(searches[key].at for key in _keys(each))]

    def _earn(self) -> None:
        record, allowance = self.record, self.provider.allowance()
        spare = max(allowance.remaining - allowance.reserve, 0)
        self._full = min(allowance.rows * MOST_CREDIT, spare / 4 if self.scale else spare)
        if record.at is None or not self.scale:
            record.credit = self._full
        left_s = max(allowance.resets_at - self.now, 1)
        self._rate = max(spare - max(min(record.credit, self._full), 0), 1) / left_s
        waited_s = max(self.now - (record.at or self.now), 0)
        record.credit = min(record.credit + self._rate * waited_s / (self.scale or 1), self._full)
        record.at = self.now

    def _is_over(self, gap_s: float, since: float) -> bool:
        return not 0 <= self.now - since < gap_s * self.scale

    def _due(self, demands: Sequence[Demand]) -> list[tuple[Demand, Kind]]:
        """Those of waiting jobs first, and the longest unchecked of them."""
        every = [(each, kind) for each in demands for kind in each.want.kinds]
        rows = sum(max(self._search(each, kind).cost, 1) for each, kind in every if each.waiting)
        turn_s = rows / (self._rate * CHECKS_SHARE)

        def is_due(demand: Demand, kind: Kind) -> bool:
            least_s = 0 if demand.waiting else WATCH_GAP_S if demand.watched else RUNNING_GAP_S
            return self._is_over(max(turn_s, least_s), self._search(demand, kind).at)

        due = [pair for pair in every if is_due(*pair)]
        due.sort(key=lambda pair: (not pair[0].waiting, self._search(*pair).at))
        return due[:MOST_CHECKS]

    def _search(self, demand: Demand, kind: Kind) -> Search:
        return self.record.searches[_key(demand.want, kind)]

    def _serve(self, demand: Demand, kind: Kind) -> list[str]:
        search = self._search(demand, kind)
        try:
            page = self._check(demand, kind, search)
            if demand.waiting and page.reach <= (demand.max_price or 0):
                self._deepen(demand, kind, search)
            else:
                search.deep_found, search.deep_usable, search.deep_cost = [], 0, 0
        except InvalidRequest as error:  # this search alone is at fault, so the others go on
            search.at = self.now
            return [str(error)]
        return []

    def _ask(
        self, want: OfferQuery, kind: Kind, rows: int, limit: Decimal | None, capped: bool = False
    ) -> SearchPage:
        page = self.provider.search(want, kind, rows, limit, capped=capped)
        self.record.credit -= page.cost
        self.offers |= {offer.key: offer for offer in page.offers}
        self.pages.append((want, kind, page))
        return page

    def _check(self, demand: Demand, kind: Kind, search: Search) -> SearchPage:
        want = demand.want
        page = self._ask(want, kind, search.rows, demand.max_price)
        # Whatever should have been on the page, and is not, is taken or dearer now.
        fitting = self._usable(demand.waiting, list(self.offers.values()), any_price=True)
        for offer in [*fitting, *self._held([*search.found, *search.deep_found])]:
            if offer.kind == kind and want.rate(offer) < page.reach and offer not in page.offers:
                self.offers.pop(offer.key, None)
        search.at, search.cost, search.sold_out = self.now, page.cost, not page.offers
        search.found = [offer.key for offer in page.offers]
        if not demand.waiting:
            return page
        if kind == want.kinds[0] and all(self._search(demand, k).sold_out for k in want.kinds):
            # The nearest misses tell the job why it waits.
            misses = self._ask(want.loosened(), "on-demand", CHECK_ROWS, None)
            search.found, search.cost = [o.key for o in misses.offers], page.cost + misses.cost
        # Cheap offers that the jobs cannot use must not fill the next page.
        hidden = sum(offer.kind == kind and offer not in fitting for offer in page.offers)
        search.rows = min(CHECK_ROWS + hidden, MOST_CHECK_ROWS)
        return page

    def _deepen(self, demand: Demand, kind: Kind, search: Search) -> None:
        def usable() -> int:
            held = self._held(dict.fromkeys([*search.found, *search.deep_found]))
            return sum(offer.kind == kind for offer in self._usable(demand.waiting, held))

        is_paid = self._is_over(search.deep_cost / (self._rate * DEEP_SHARE), search.deep_at)
        if not is_paid and usable() * 2 >= search.deep_usable:
            return
        # Each GPU by itself, since a job takes its first choice before a cheaper second.
        wants = [replace(demand.want, gpus=(gpu,)) for gpu in demand.want.gpus] or [demand.want]
        whole = any(map(_needs_the_whole_market, demand.waiting))
        cost = 0
        for most in [ALL_ROWS] if whole else [DEEP_ROWS, ALL_ROWS]:
            # A quarter of the credit is kept for checks, and a row of bids can cost two.
            rows = min(most, int((self.record.credit - self._full / 4) / (2 * len(wants))))
            if rows <= search.rows:
                return
            pages = [self._ask(w, kind, rows, demand.max_price, not whole) for w in wants]
            cost += sum(page.cost for page in pages)
            search.deep_at, search.deep_cost = self.now, cost
            search.deep_found = [offer.key for page in pages for offer in page.offers]
            search.deep_usable = usable()
            if search.deep_usable or all(page.reach >= (demand.max_price or 0) for page in pages):
                return

    def _survey(self, want: OfferQuery, gap_s: float) -> None:
        surveys = self.record.surveys
        for key in [key for key, each in surveys.items() if self._is_over(IDLE_GAP_S, each.at)]:
            del surveys[key]
        rows = min(ALL_ROWS, int((self.record.credit - self._full / 2) / 2))
        for kind in want.kinds:
            last = surveys.get(_key(want, kind), Search())
            if rows >= CHECK_ROWS and self._is_over(gap_s, last.at):
                found = [offer.key for offer in self._ask(want, kind, rows, None).offers]
                surveys[_key(want, kind)] = Search(at=self.now, found=found)

    def _held(self, keys: Iterable[str]) -> list[Offer]:
        return [self.offers[key] for key in keys if key in self.offers]

    def _usable(
        self, specs: Sequence[JobSpec], offers: Sequence[Offer], any_price: bool = False
    ) -> list[Offer]:
        """By the job that can use the fewest."""
        if not specs or not offers:
            return []
        ranker = self.ranker_of(offers)
        limit = max(spec.price_limit or 0 for spec in specs)
        terms = {"max_price": Decimal(10**6) if any_price else limit, "max_price_per_gpu": None}
        return min((ranker.rank(spec.model_copy(update=terms)).offers() for spec in specs), key=len)

    def _delays(self, demands: Sequence[Demand]) -> list[str]:
        searches = self.record.searches
        times = [searches[key].at for each in demands if each.waiting for key in _keys(each)]
        if not times or self.now - min(times) < OLD_S:
            return []
        oldest = min(times)
        when = f"last checked at {time_of_day(oldest)}" if oldest else "not checked yet"
        return [f"some waiting jobs' prices were {when}; {self.provider.allowance().in_words()}"]


def _needs_the_whole_market(spec: JobSpec) -> bool:
    return bool(spec.placement.drop_cheapest_fraction or spec.placement.by_latency)


def _key(want: OfferQuery, kind: Kind) -> str:
    return f"{want_key(want)} {kind}"


def _keys(demand: Demand) -> list[str]:
    return [_key(demand.want, kind) for kind in demand.want.kinds]
