"""What matching is given, and what it returns."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_DOWN, Decimal
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from gpusched.actor import DEFAULT_OWNER
from gpusched.placement.backlog import Place
from gpusched.placement.budgets import Funding
from gpusched.placement.gangs import KEPT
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
    owner: str = DEFAULT_OWNER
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
class Owner:
    """What one owner of jobs holds, and may still take."""

    machines: int = 0  # rentals and slots
    ending_machines: int = 0
    max_machines: int | None = None
    served_at: float = 0  # when a job of theirs last got a machine
    budgets_left: dict[str, Decimal] = field(default_factory=dict)
    pools: Collection[str] | None = None  # those that are open to them; None means all
    is_kept: bool = False  # what is left of their cap, for a job with several nodes

    @property
    def is_at_cap(self) -> bool:
        return self.max_machines is not None and self.machines >= self.max_machines

    def is_barred_from(self, offer: Offer) -> bool:
        return not (offer.rental or self.pools is None or offer.provider in self.pools)

    def is_owed_a_machine_by(self, other: Owner) -> bool:
        """A lead of one is no reason, or the odd machine would pass back and forth."""
        return other.machines > self.machines + bool(self.machines)


@dataclass(kw_only=True)
class Capacity:
    """What is in use and what is left. Matching uses it up."""

    max_rentals: int
    rentals: int = 0
    ending_rentals: int = 0
    warm: list[WarmMachine] = field(default_factory=list)
    claims: set[Place] = field(default_factory=set)
    # What is free, and kept for a job that waits for more. Later jobs would otherwise starve it.
    kept_claims: set[Place] = field(default_factory=set)
    rentals_are_kept: bool = False
    busy_hosts: set[Place] = field(default_factory=set)
    offers_in_cooldown: set[str] = field(default_factory=set)
    hosts_in_cooldown: set[Place] = field(default_factory=set)
    paused: Mapping[str, str] = field(default_factory=dict)  # provider, and why
    daily_left: Decimal | None = None
    group_left: dict[str, Decimal] = field(default_factory=dict)
    group_slots: dict[str, int] = field(default_factory=dict)
    active_groups: set[str] = field(default_factory=set)
    owners: defaultdict[str, Owner] = field(default_factory=lambda: defaultdict(Owner))
    reserve_ahead_s: float = 3600
    wind_down_s: float = 60

    def obstacle(self, offer: Offer, spec: JobSpec) -> str | None:
        if offer.provider in self.paused:
            return f"{offer.provider} is paused: {self.paused[offer.provider]}"
        for claim in offer.claims:
            if (offer.provider, claim) in self.claims:
                return "every offer that fits is in use" if offer.rental else "every slot is busy"
            if (offer.provider, claim) in self.kept_claims:
                return f"a free slot {KEPT}"
        host = (offer.provider, offer.host_id)
        if host in self.hosts_in_cooldown or offer.key in self.offers_in_cooldown:
            return "the offers that fit failed a moment ago"
        if offer.rental and spec.placement.distinct_hosts and host in self.busy_hosts:
            return "every host that fits already runs one of our jobs"
        return None

    def make_room(self, name: str, evicted: list[WarmMachine]) -> bool:
        """For a job that waits for the cap on rentals. Returns whether a rental will come free.

        It may take the owner's own idle machine, or one from an owner who has more.
        """
        owner = self.owners[name]
        if self.ending_rentals:
            self.ending_rentals -= 1
            owner.machines += 1
            return True
        if self.evict(name, evicted):
            return True
        theirs = [each for each in self.warm if owner.is_owed_a_machine_by(self.owners[each.owner])]
        if not theirs:
            return False
        # A packed machine that is still in use gets no more jobs, and so becomes idle.
        machine = min(theirs, key=lambda each: (not each.is_idle, len(each.gpus_in_use), each.id))
        self.warm.remove(machine)
        evicted += [machine] * machine.is_idle
        self.owners[machine.owner].machines -= 1
        owner.machines += 1
        return True

    def evict(self, name: str | None, evicted: list[WarmMachine]) -> bool:
        """Give up an idle machine of this owner, or with None of anyone, if there is one."""
        idle = next((m for m in self.warm if m.is_idle and name in (None, m.owner)), None)
        if idle:
            self.warm.remove(idle)
            evicted.append(idle)
        return idle is not None


@dataclass(frozen=True)
class Assignment(Generic[Job]):
    job: Job
    candidate: Candidate
    funding: Funding
    warm: WarmMachine | None = None  # the machine, unless it is to be bought
    gpus: tuple[int, ...] | None = None  # its own, if the machine may run other jobs too
    lead: Job | None = None  # the job whose purchase it shares
    rank: int | None = None  # if the job has several nodes, each of which has an assignment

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
