"""What matching is given, and what it returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_DOWN, Decimal
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from gpusched.placement.backlog import Place
from gpusched.placement.budgets import Funding
from gpusched.placement.offer import MICRO, Offer
from gpusched.placement.refusals import Refusals
from gpusched.placement.reuse import WarmMachine
from gpusched.spec import JobSpec

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate, Ranking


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
    length: int = 1
    kin: str | None = None  # lines that differ only in what their jobs have done so far
    stage: str | None = None  # its key in `Capacity.group_slots`, if its stage has a cap
    # The rankings of machines that several of its jobs would share, given how many are waiting.
    packs: Callable[[int], Sequence[Ranking]] = lambda _: ()
    # A warm machine's candidate, if it suits the job when shared by that many.
    on_warm: Callable[[WarmMachine, int], Candidate | None] = lambda *_: None
    # Why it should wait for its group's machines instead of renting the candidate. It is told how
    # many machines this match has given it so far.
    has_enough: Callable[[Candidate, int], str | None] = lambda *_: None


@dataclass(kw_only=True)
class Capacity:
    """What is in use and what is left. Matching uses it up."""

    max_rentals: int
    rentals: int = 0
    ending_rentals: int = 0
    warm: list[WarmMachine] = field(default_factory=list)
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

    def make_room(self) -> WarmMachine | None:
        """For a job that waits for the cap on rentals: the idle machine to end, if one must."""
        if self.ending_rentals:
            self.ending_rentals -= 1
            return None
        if idle := next((each for each in self.warm if each.is_idle), None):
            self.warm.remove(idle)
        return idle


@dataclass(frozen=True)
class Assignment(Generic[Job]):
    job: Job
    candidate: Candidate
    funding: Funding
    warm: WarmMachine | None = None  # the machine, unless it is to be bought
    gpus: tuple[int, ...] | None = None  # its own, if the machine may run other jobs too
    lead: Job | None = None  # the job whose purchase it shares

    @property
    def reserved_usd(self) -> Decimal:
        fee = self.candidate.offer.creation_fee_usd / self.candidate.jobs
        return (self.funding.usd + fee).quantize(MICRO, ROUND_DOWN)


@dataclass
class Plan(Generic[Job]):
    assignments: list[Assignment[Job]] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # why each line still waits
    # The jobs that can never be paid for, and those that every offer has refused, with the reason.
    unaffordable: list[tuple[Job, str]] = field(default_factory=list)
    refused: list[tuple[Job, str]] = field(default_factory=list)
    evicted: list[WarmMachine] = field(default_factory=list)  # idle, and in the way of a purchase
