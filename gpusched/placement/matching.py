"""Which waiting job gets which offer: a snapshot in, a plan out."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_DOWN, Decimal
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from gpusched.placement.backlog import Backlogs, Place
from gpusched.placement.budgets import DAILY, GROUP, OWN, Funding, fund
from gpusched.placement.offer import MICRO, Offer
from gpusched.placement.refusals import Refusals
from gpusched.spec import JobSpec

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate, Ranking

PRIORITIES = ("urgent", "high", "normal", "low")
USEFUL_RUN_S = 300


class Queued(Protocol):
    @property
    def seq(self) -> Any: ...


Job = TypeVar("Job", bound=Queued)


@dataclass(kw_only=True)
class Line(Generic[Job]):
    """Waiting jobs that placement cannot tell apart, oldest first."""

    key: str
    spec: JobSpec
    jobs: Iterator[Job]
    candidates: Ranking
    why_none: Callable[[], str]
    group_id: str | None = None
    spent_usd: Decimal = Decimal(0)  # by each of its jobs, on earlier orders
    all_scanned: bool = True  # False while some markets have yet to answer
    refusals: Refusals | None = None
    untried: Callable[[], Sequence[str]] = tuple  # providers that may yet take a refused job
    # For a job with a deadline: picks among the rentals that can be had, or says why to wait.
    # It is told the delay that other jobs allow, and whether it may wait at all.
    time_it: Callable[[Sequence[Candidate], float, bool], Candidate | str] | None = None
    is_too_slow: Callable[[Candidate], bool] = lambda _: False  # asked of a pool's slots
    holds_s: Callable[[Candidate], float] = lambda _: math.inf  # how long a job keeps its slot


@dataclass(kw_only=True)
class Capacity:
    """What is in use and what is left. Matching uses it up."""

    max_rentals: int
    rentals: int = 0
    claims: set[Place] = field(default_factory=set)
    busy_hosts: set[Place] = field(default_factory=set)
    offers_in_cooldown: set[str] = field(default_factory=set)
    hosts_in_cooldown: set[Place] = field(default_factory=set)
    paused: Mapping[str, str] = field(default_factory=dict)  # provider, and why
    daily_left: Decimal | None = None
    group_left: dict[str, Decimal] = field(default_factory=dict)
    group_slots: dict[str, int] = field(default_factory=dict)
    active_groups: set[str] = field(default_factory=set)
    reserve_ahead_s: float = 3600
    wind_down_s: float = 60

    def obstacle(self, offer: Offer, spec: JobSpec) -> str | None:
        if offer.provider in self.paused:
            return f"{offer.provider} is paused: {self.paused[offer.provider]}"
        for claim in offer.claims:
            if (offer.provider, claim) in self.claims:
                return "every offer that fits is in use" if offer.rental else "every slot is busy"
        host = (offer.provider, offer.host_id)
        if host in self.hosts_in_cooldown or offer.key in self.offers_in_cooldown:
            return "the offers that fit failed a moment ago"
        if offer.rental and spec.placement.distinct_hosts and host in self.busy_hosts:
            return "every host that fits already runs one of our jobs"
        return None


@dataclass(frozen=True)
class Assignment(Generic[Job]):
    job: Job
    candidate: Candidate
    funding: Funding

    @property
    def reserved_usd(self) -> Decimal:
        return (self.funding.usd + self.candidate.offer.creation_fee_usd).quantize(
            MICRO, ROUND_DOWN
        )


@dataclass
class Plan(Generic[Job]):
    assignments: list[Assignment[Job]] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # why each line still waits
    # The jobs that can never be paid for, and those that every offer has refused, with the reason.
    unaffordable: list[tuple[Job, str]] = field(default_factory=list)
    refused: list[tuple[Job, str]] = field(default_factory=list)


@dataclass(frozen=True)
class _Wait:
    reason: str
    for_ever: bool = False
    refused: bool = False


def match(
    lines: Iterable[Line[Job]],
    capacity: Capacity,
    most: int | None = None,
    backlogs: Backlogs | None = None,
) -> Plan[Job]:
    """Serve by priority, then age. Jobs with no usable offer do not block later ones.

    A job with a deadline is served out of turn if it would otherwise be late for want of a slot.
    """
    plan: Plan[Job] = Plan()
    cursors = {line.key: _Cursor(line, capacity, backlogs) for line in lines}
    heads: list[tuple[int, int, str]] = []

    def queue(cursor: _Cursor[Job]) -> None:
        if cursor.job is not None:
            priority = PRIORITIES.index(cursor.line.spec.priority)
            heapq.heappush(heads, (priority, cursor.job.seq, cursor.line.key))

    for cursor in cursors.values():
        queue(cursor)
    while heads and len(plan.assignments) != most:
        _, seq, key = heapq.heappop(heads)
        cursor = cursors[key]
        if cursor.job is None or cursor.job.seq != seq:
            continue  # it was served out of turn
        outcome = cursor.choose()
        if isinstance(outcome, Assignment) and (urgent := cursor.would_make_late(outcome)):
            queue(cursor)
            cursor = cursors[urgent]
            outcome = cursor.choose(may_wait=False)
            if backlogs and isinstance(outcome, _Wait):
                backlogs.drop(urgent)
                continue
        if isinstance(outcome, Assignment):
            plan.assignments.append(outcome)
            plan.reasons.pop(cursor.line.key, None)
            cursor.take(outcome)
            queue(cursor)
        elif outcome.for_ever:
            hopeless = plan.refused if outcome.refused else plan.unaffordable
            hopeless += [(job, outcome.reason) for job in cursor.give_up()]
        else:
            plan.reasons[key] = outcome.reason
    return plan


class _Cursor(Generic[Job]):
    """Walks one line's ranking once: within a match, what is passed over never comes back."""

    def __init__(self, line: Line[Job], capacity: Capacity, backlogs: Backlogs | None) -> None:
        self.line, self.capacity, self.backlogs = line, capacity, backlogs
        self.job = next(line.jobs, None)
        self.offers = line.candidates.offers()
        self.position = 0
        self.passed: dict[str, bool] = {}  # each reason, and whether it holds for ever
        self.refused_firmly: set[bool] = set()  # for the refusals that were passed over

    def choose(self, *, may_wait: bool = True) -> Assignment[Job] | _Wait:
        line, capacity = self.line, self.capacity
        if self.job is None:
            return _Wait("no job is left")
        if line.group_id and capacity.group_slots.get(line.group_id, 1) <= 0:
            return _Wait("its group already runs as many jobs as max_running allows")
        candidate = self._first_usable()
        if candidate is None:
            return self._why_waiting()
        if candidate.offer.rental:
            if capacity.rentals >= capacity.max_rentals:
                return _Wait(
                    f"{capacity.rentals} of {capacity.max_rentals} rentals are live "
                    "(GPUSCHED_MAX_CONCURRENT_JOBS)"
                )
            if line.time_it:
                rest = (line.candidates[i] for i in range(self.position, len(line.candidates)))
                spare_s = self.backlogs.spare_s(line.key) if self.backlogs else math.inf
                timed = line.time_it([c for c in rest if self._is_usable(c)], spare_s, may_wait)
                if isinstance(timed, str):
                    return _Wait(timed)
                candidate = timed
        return Assignment(self.job, candidate, self._funding(candidate))

    def would_make_late(self, assignment: Assignment[Job]) -> str | None:
        """The line with a deadline that needs this slot more."""
        line, candidate = self.line, assignment.candidate
        if self.backlogs is None:
            return None
        holds_s = line.holds_s(candidate)
        return self.backlogs.must_precede(line.key, line.group_id, candidate.offer, holds_s)

    def give_up(self) -> list[Job]:
        first, self.job = self.job, None
        return [] if first is None else [first, *self.line.jobs]

    def _first_usable(self) -> Candidate | None:
        refusals = self.line.refusals
        while self.position < len(self.offers):
            offer = self.offers[self.position]
            if refusals and (refusal := refusals.of(offer)):
                self.refused_firmly.add(refusal.firm)
            # Most are taken by other lines, which shows without pricing them.
            elif obstacle := self.capacity.obstacle(offer, self.line.spec):
                self.passed[obstacle] = False
            elif wait := self._lack_of_money(candidate := self.line.candidates[self.position]):
                self.passed[wait.reason] = wait.for_ever and self.passed.get(wait.reason, True)
            elif not offer.rental and self.line.is_too_slow(candidate):
                self.passed["the free slots are too slow for its deadline"] = False
            else:
                return candidate
            self.position += 1
        return None

    def _why_waiting(self) -> _Wait:
        line, reasons = self.line, list(self.passed)
        for_ever = line.all_scanned and all(self.passed.values())
        if not (line.refusals and self.refused_firmly):
            return _Wait("; ".join(reasons), for_ever) if reasons else _Wait(line.why_none())
        reasons.append(line.refusals.quoted())
        for_ever = for_ever and all(self.refused_firmly)
        if for_ever and (untried := line.untried()):
            reasons.append(f"waiting for an offer from {' or '.join(untried)}")
            for_ever = False
        return _Wait("; ".join(reasons), for_ever, refused=True)

    def _is_usable(self, candidate: Candidate) -> bool:
        if self.line.refusals and self.line.refusals.of(candidate.offer):
            return False
        obstacle = self.capacity.obstacle(candidate.offer, self.line.spec)
        return not obstacle and not self._lack_of_money(candidate)

    def _lack_of_money(self, candidate: Candidate) -> _Wait | None:
        line, capacity = self.line, self.capacity
        funding = self._funding(candidate)
        if funding.seconds is None:
            return None
        # A machine that only boots before the money ends is a waste, but a job's own small cap
        # still buys it one try.
        first_try = funding.tightest == OWN and not line.spent_usd
        useful_s = min(candidate.compute_s or USEFUL_RUN_S, USEFUL_RUN_S)
        overhead_s = candidate.launch_s + capacity.wind_down_s
        least_s = min(overhead_s + useful_s, capacity.reserve_ahead_s / 2)
        if funding.seconds > (0 if first_try else least_s):
            return None
        if funding.tightest == OWN:
            return _Wait(f"max_cost ${line.spec.max_cost} leaves too little to rent", True)
        if funding.tightest == GROUP:
            others_may_release = line.group_id in capacity.active_groups
            return _Wait("the group's budget is spent or reserved", not others_may_release)
        return _Wait("today's budget is spent or reserved (GPUSCHED_DAILY_BUDGET_USD)")

    def _funding(self, candidate: Candidate) -> Funding:
        line, capacity = self.line, self.capacity
        budgets = {
            OWN: None if line.spec.max_cost is None else line.spec.max_cost - line.spent_usd,
            GROUP: capacity.group_left.get(line.group_id or ""),
            DAILY: capacity.daily_left,
        }
        fee = candidate.offer.creation_fee_usd
        left = {name: usd - fee for name, usd in budgets.items() if usd is not None}
        return fund(candidate.usd_per_hour, left, capacity.reserve_ahead_s)

    def take(self, assignment: Assignment[Job]) -> None:
        capacity, group_id, offer = self.capacity, self.line.group_id, assignment.candidate.offer
        capacity.rentals += offer.rental
        capacity.claims.update((offer.provider, claim) for claim in offer.claims)
        if offer.host_id:
            capacity.busy_hosts.add((offer.provider, offer.host_id))
        if capacity.daily_left is not None:
            capacity.daily_left -= assignment.reserved_usd
        if group_id:
            capacity.active_groups.add(group_id)
            if group_id in capacity.group_left:
                capacity.group_left[group_id] -= assignment.reserved_usd
            if group_id in capacity.group_slots:
                capacity.group_slots[group_id] -= 1
        if self.backlogs:
            holds_s = self.line.holds_s(assignment.candidate)
            self.backlogs.take(self.line.key, group_id, offer, holds_s)
        self.job = next(self.line.jobs, None)
