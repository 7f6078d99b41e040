"""Which waiting job gets which offer: a snapshot in, a plan out."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Generic

from gpusched.placement import gangs
from gpusched.placement.backlog import Backlogs
from gpusched.placement.budgets import DAILY, DAILY_BUDGET_SPENT, GROUP, OWN, Funding, fund
from gpusched.placement.gangs import KEPT
from gpusched.placement.plan import Assignment, Capacity, Job, Line, Plan
from gpusched.placement.reuse import WarmMachine

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate

PRIORITIES = ("urgent", "high", "normal", "low")
USEFUL_RUN_S = 300
ASKING = "asking the markets first"
_RENTALS_KEPT = f"what GPUSCHED_MAX_CONCURRENT_JOBS leaves {KEPT}"


@dataclass(frozen=True)
class _Wait:
    reason: str
    for_ever: bool = False
    refused: bool = False
    needs_room: bool = False  # under the cap on rentals
    needs_own_room: bool = False  # under its owner's cap


def closed_pool(name: str, owner: str) -> str:
    return f"the pool {name} is closed to {owner}; an admin can open it with `gpusched users set`"


def match(
    lines: Iterable[Line[Job]],
    capacity: Capacity,
    most: int | None = None,
    backlogs: Backlogs | None = None,
) -> Plan[Job]:
    """Serve the owner with the fewest machines first, and their jobs by priority, then age.

    Jobs with no usable offer do not block later ones.
    A job with a deadline is served out of turn if it would otherwise be late for want of a slot.
    """
    plan: Plan[Job] = Plan()
    kin: dict[str, list[_Cursor[Job]]] = defaultdict(list)
    cursors = {
        line.key: _Cursor(line, capacity, backlogs, kin[line.kin or line.key]) for line in lines
    }
    heads: dict[str, list[tuple[int, int, str]]] = defaultdict(list)  # a heap for each owner
    without_room = 0

    def queue(cursor: _Cursor[Job]) -> None:
        if cursor.job is not None:
            priority = PRIORITIES.index(cursor.line.spec.priority)
            heapq.heappush(heads[cursor.line.owner], (priority, cursor.job.seq, cursor.line.key))

    def make_room(wait: _Wait, name: str) -> None:
        nonlocal without_room
        if wait.needs_room:
            without_room += not capacity.make_room(name, plan.evicted)
        elif wait.needs_own_room and capacity.owners[name].ending_machines:
            capacity.owners[name].ending_machines -= 1
        elif wait.needs_own_room:
            capacity.evict(name, plan.evicted)

    def turn(name: str) -> tuple[int, float, tuple[int, int, str]]:
        return capacity.owners[name].machines, capacity.owners[name].served_at, heads[name][0]

    for cursor in cursors.values():
        queue(cursor)
    while any(heads.values()) and len(plan.assignments) < (most or math.inf):
        owner = min(filter(heads.get, heads), key=turn)
        _, seq, key = heapq.heappop(heads[owner])
        cursor = cursors[key]
        if cursor.job is None or cursor.job.seq != seq:
            continue  # it was served out of turn
        outcome = cursor.choose()
        if isinstance(outcome, list):
            plan.assignments += outcome
            cursor.take(*outcome)
            queue(cursor)
            continue
        urgent = cursor.would_make_late(outcome) if isinstance(outcome, Assignment) else None
        if urgent and cursors[urgent].line.owner == owner:  # or a deadline would jump any queue
            queue(cursor)
            cursor = cursors[urgent]
            outcome = cursor.choose(may_wait=False)
            if backlogs and isinstance(outcome, _Wait):
                backlogs.drop(urgent)
                make_room(outcome, owner)
                continue
        assert not isinstance(outcome, list)  # a job with a deadline has one node
        if isinstance(outcome, Assignment):
            for each, assignment in cursor.place(outcome):
                plan.assignments.append(assignment)
                plan.reasons.pop(each.line.key, None)
                each.take(assignment)
                queue(each)
        elif outcome.for_ever:
            hopeless = plan.refused if outcome.refused else plan.unaffordable
            hopeless += [(job, outcome.reason) for job in cursor.give_up()]
        else:
            plan.reasons[key] = outcome.reason
            make_room(outcome, owner)
    for _ in range(0 if any(heads.values()) else without_room):
        capacity.evict(None, plan.evicted)  # its owner's jobs have had their turn at it
    return plan


class _Cursor(Generic[Job]):
    """Walks one line's ranking once: within a match, what is passed over never comes back."""

    def __init__(
        self,
        line: Line[Job],
        capacity: Capacity,
        backlogs: Backlogs | None,
        kin: list[_Cursor[Job]],
    ) -> None:
        kin.append(self)
        self.kin, self.left, self.machines_taken = kin, line.length, 0
        self.line, self.capacity, self.backlogs = line, capacity, backlogs
        self.owner, self.closed_pools = capacity.owners[line.owner], set[str]()
        self.job = next(line.jobs, None)
        self.offers = line.candidates.offers()
        self.position = 0
        self.passed: dict[str, bool] = {}  # each reason, and whether it holds for ever
        self.refused_firmly: set[bool] = set()  # for the refusals that were passed over

    def choose(self, *, may_wait: bool = True) -> Assignment[Job] | list[Assignment[Job]] | _Wait:
        """A list has one assignment for each of the job's several nodes."""
        line, capacity = self.line, self.capacity
        if self.job is None:
            return _Wait("no job is left")
        if line.group_id and capacity.group_slots.get(line.group_id, 1) <= 0:
            return _Wait("its group already runs as many jobs as max_running allows")
        if line.stage and capacity.group_slots[line.stage] <= 0:
            return _Wait("its stage already runs as many jobs as max_running allows")
        if self.owner.is_kept:
            return _Wait(f"what max_machines leaves {KEPT}")
        candidate = self._first_usable()
        if line.spec.nodes > 1:
            return self._choose_gang() if candidate else self._why_waiting()
        if candidate and not candidate.offer.rental and not self.owner.is_at_cap:
            return Assignment(self.job, candidate, self._funding(candidate))
        if capacity.rentals_are_kept and line.spec.price_limit is not None:
            return _Wait(_RENTALS_KEPT)
        warm = self._best_warm()
        is_capped = self.owner.is_at_cap
        fresh = None if is_capped else self._best_fresh(candidate, may_wait, warm is not None)
        if warm and self._is_better(warm[1], fresh):
            if not warm[0].is_clean:
                return _Wait(f"a machine on {warm[0].offer.provider} is being cleaned for it")
            return self.assign(warm[1], warm[0])
        if is_capped and (candidate or self._best_pack(None)):
            in_use = f"{line.owner} has {self.owner.machines} of {self.owner.max_machines} machines"
            return _Wait(f"{in_use} (max_machines)", needs_own_room=True)
        if fresh is None:
            return self._why_waiting()
        if capacity.rentals >= capacity.max_rentals:
            in_use = f"{capacity.rentals} of {capacity.max_rentals} rentals are live"
            return _Wait(f"{in_use} (GPUSCHED_MAX_CONCURRENT_JOBS)", needs_room=True)
        if isinstance(fresh, str):
            return _Wait(fresh)
        has_time = may_wait and self._spare_s() >= line.holds_s(fresh)
        if has_time and (reason := line.has_enough(fresh, self.machines_taken)):
            return _Wait(reason)
        return self.assign(fresh, None)

    def _choose_gang(self) -> list[Assignment[Job]] | _Wait:
        line, nodes = self.line, self.line.spec.nodes
        rows, most = gangs.choose(self.offers, nodes, self._is_usable_row)
        chosen = [line.candidates[row] for row in rows]
        if most < nodes:
            return _Wait(f"it needs {nodes} alike machines in one network, and there are {most}")
        if wait := self._lack_of_room(chosen):
            return wait
        if len(chosen) < nodes:
            offers = (each.offer for each in chosen)
            self.capacity.kept_claims.update((o.provider, c) for o in offers for c in o.claims)
            return _Wait(f"{len(chosen)} of its {nodes} nodes are free")
        if chosen[0].offer.rental and not line.all_scanned:
            return _Wait(ASKING)
        return [replace(self.assign(each, None), rank=rank) for rank, each in enumerate(chosen)]

    def _lack_of_room(self, chosen: list[Candidate]) -> _Wait | None:
        """Under the caps on machines. What is free under them is then kept for this job."""
        capacity, owner, nodes = self.capacity, self.owner, self.line.spec.nodes
        if owner.max_machines is not None and owner.machines + nodes > owner.max_machines:
            owner.is_kept = nodes <= owner.max_machines
            in_use = f"{self.line.owner} has {owner.machines} of {owner.max_machines} machines"
            why = f"it needs {nodes} nodes, and {in_use} (max_machines)"
            return _Wait(why, needs_own_room=owner.is_kept)
        if not chosen or not chosen[0].offer.rental:
            return None
        if capacity.rentals_are_kept:
            return _Wait(_RENTALS_KEPT)
        if capacity.rentals + nodes > capacity.max_rentals:
            capacity.rentals_are_kept = nodes <= capacity.max_rentals
            in_use = f"{capacity.rentals} of {capacity.max_rentals} rentals are live"
            why = f"it needs {nodes} nodes, and {in_use} (GPUSCHED_MAX_CONCURRENT_JOBS)"
            return _Wait(why, needs_room=capacity.rentals_are_kept)
        return None

    def _is_usable_row(self, row: int) -> bool:
        is_taken = self.capacity.obstacle(self.offers[row], self.line.spec)  # needs no pricing
        return not is_taken and self._is_usable(self.line.candidates[row])

    def _spare_s(self) -> float:
        return self.backlogs.spare_s(self.line.key) if self.backlogs else math.inf

    def _best_fresh(
        self, single: Candidate | None, may_wait: bool, is_rival: bool
    ) -> Candidate | str | None:
        """The machine to buy, or why to wait for another."""
        line, capacity = self.line, self.capacity
        if single is None or line.time_it is None:
            best = self._best_pack(single) or single
            return ASKING if best and not line.all_scanned and not is_rival else best
        is_needless = not line.all_scanned if is_rival else capacity.rentals >= capacity.max_rentals
        if is_needless:
            return single
        rest = (line.candidates[i] for i in range(self.position, len(line.candidates)))
        return line.time_it([c for c in rest if self._is_usable(c)], self._spare_s(), may_wait)

    def _is_better(self, warm: Candidate, fresh: Candidate | str | None) -> bool:
        if fresh is None or isinstance(fresh, str):
            return fresh is None
        if self.line.spec.deadline is not None:  # the timing policy has vouched only for `fresh`
            is_as_safe = warm.offer.kind in ("on-demand", fresh.offer.kind)
            warm_s, fresh_s = (c.launch_s + (c.compute_s or math.inf) for c in (warm, fresh))
            if not is_as_safe or warm_s > fresh_s:
                return False
        return warm.merit <= fresh.merit

    def _waiting(self, kin: Iterable[_Cursor[Job]]) -> int:
        """How many jobs of these lines could start now."""
        slots = self.capacity.group_slots
        caps = (slots[key] for key in (self.line.group_id, self.line.stage) if key in slots)
        return min([sum(each.left for each in kin if each.job is not None), *caps])

    def _able_to_pay(self, pack: Candidate) -> list[_Cursor[Job]]:
        others = (each for each in self.kin if each is not self and not each.lack_of_money(pack))
        return [self, *others]

    def _best_pack(self, single: Candidate | None) -> Candidate | None:
        """A machine for several jobs, if that is cheaper per GPU in use than one for each."""
        if not self.line.spec.shares_machines:
            return None
        packs = []
        for ranking in self.line.packs(self._waiting(self.kin)):
            pack = next(filter(self._is_usable, ranking), None)
            if pack is None or self._waiting(self._able_to_pay(pack)) < pack.jobs:
                continue
            is_cheaper = single is None or pack.usd_per_hour / pack.jobs < single.usd_per_hour
            if is_cheaper and (single is None or pack.merit < single.merit):
                packs.append(pack)
        return min(packs, key=lambda each: each.merit, default=None)

    def _best_warm(self) -> tuple[WarmMachine, Candidate] | None:
        line, found = self.line, []
        for machine in self.capacity.warm:
            jobs = 1
            if line.spec.shares_machines:
                needed = line.spec.gpu_count
                if len(machine.free_gpus) < needed:
                    continue
                joining = min(len(machine.free_gpus) // needed, self._waiting(self.kin))
                jobs = len(machine.gpus_in_use) // needed + joining
            # Its disk may have been bought for fewer jobs than it has GPUs for.
            fewest = len(machine.gpus_in_use) // max(line.spec.gpu_count, 1) + 1
            suited = (line.on_warm(machine, count) for count in range(jobs, fewest - 1, -1))
            if (candidate := next(filter(None, suited), None)) and not self.lack_of_money(
                candidate
            ):
                found.append((machine, candidate))
        return min(found, key=lambda each: (not each[0].is_clean, each[1].merit), default=None)

    def assign(
        self, candidate: Candidate, warm: WarmMachine | None, number: int = 0
    ) -> Assignment[Job]:
        """`number` counts the jobs that share one purchase."""
        assert self.job is not None
        spec, gpus = self.line.spec, None
        if spec.shares_machines:
            free = warm.free_gpus if warm else range(candidate.gpu_count)
            gpus = tuple(free[number * spec.gpu_count :][: spec.gpu_count])
        return Assignment(self.job, candidate, self._funding(candidate, number), warm, gpus)

    def place(self, first: Assignment[Job]) -> Iterator[tuple[_Cursor[Job], Assignment[Job]]]:
        """The assignment, and those that share its purchase. Take each before asking for more."""
        pack = first.candidate
        payers = [] if first.warm or pack.jobs == 1 else self._able_to_pay(pack)
        yield self, first
        for number in range(1, pack.jobs if payers else 1):
            cursor = next(each for each in payers if each.job is not None)
            yield cursor, replace(cursor.assign(pack, None, number), lead=first.job)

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
            if self.owner.is_barred_from(offer):
                self.closed_pools.add(offer.provider)
            elif refusals and (refusal := refusals.of(offer)):
                self.refused_firmly.add(refusal.firm)
            # Most are taken by other lines, which shows without pricing them.
            elif obstacle := self.capacity.obstacle(offer, self.line.spec):
                self.passed[obstacle] = False
            elif wait := self.lack_of_money(candidate := self.line.candidates[self.position]):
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
            closed = [closed_pool(name, line.owner) for name in sorted(self.closed_pools)]
            if reasons:
                return _Wait("; ".join(reasons), for_ever)
            may_rent = line.spec.price_limit is not None
            return _Wait("; ".join([line.why_none()] * (may_rent or not closed) + closed))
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
        is_barred = self.owner.is_barred_from(candidate.offer)
        return not (obstacle or is_barred or self.lack_of_money(candidate))

    def lack_of_money(self, candidate: Candidate) -> _Wait | None:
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
        if funding.tightest != DAILY:
            return _Wait(f"its {funding.tightest} is spent or reserved")
        return _Wait(DAILY_BUDGET_SPENT)

    def _funding(self, candidate: Candidate, already_funded: int = 0) -> Funding:
        line, capacity = self.line, self.capacity
        budgets = {
            OWN: None if line.spec.max_cost is None else line.spec.max_cost - line.spent_usd,
            GROUP: capacity.group_left.get(line.group_id or ""),
            DAILY: capacity.daily_left,
            **self.owner.budgets_left,
        }
        fee, unfunded = (
            candidate.offer.creation_fee_usd / candidate.jobs,
            candidate.jobs - already_funded,
        )
        left = {
            name: usd / line.spec.nodes / (1 if name == OWN else unfunded) - fee
            for name, usd in budgets.items()
            if usd is not None
        }
        share = 1 / Decimal(candidate.jobs)
        return fund(candidate.usd_per_hour, left, capacity.reserve_ahead_s, share)

    def take(self, *nodes: Assignment[Job]) -> None:
        """Use up what the line's first job gets, and go on to the next job."""
        capacity, group_id = self.capacity, self.line.group_id
        for assignment in nodes:
            self._use_up(assignment)
        self.left -= 1
        self.owner.served_at = max(each.served_at for each in capacity.owners.values()) + 1
        if group_id:
            capacity.active_groups.add(group_id)
            for key in {group_id, self.line.stage} & capacity.group_slots.keys():
                capacity.group_slots[str(key)] -= 1
        self.job = next(self.line.jobs, None)

    def _use_up(self, assignment: Assignment[Job]) -> None:
        capacity, group_id, offer = self.capacity, self.line.group_id, assignment.candidate.offer
        if warm := assignment.warm:
            warm.gpus_in_use.update(assignment.gpus or ())
            warm.is_idle = False
            if assignment.gpus is None:
                capacity.warm.remove(warm)
        is_purchase = offer.rental and not warm and assignment.lead is None
        capacity.rentals += is_purchase
        self.machines_taken += offer.rental and assignment.lead is None
        self.owner.machines += not warm and assignment.lead is None
        for name in self.owner.budgets_left:
            self.owner.budgets_left[name] -= assignment.reserved_usd
        capacity.claims.update((offer.provider, claim) for claim in offer.claims)
        if offer.host_id:
            capacity.busy_hosts.add((offer.provider, offer.host_id))
        if capacity.daily_left is not None:
            capacity.daily_left -= assignment.reserved_usd
        if group_id in capacity.group_left:
            capacity.group_left[group_id] -= assignment.reserved_usd
        if self.backlogs:
            holds_s = self.line.holds_s(assignment.candidate)
            self.backlogs.take(self.line.key, group_id, offer, holds_s)
