"""Decides, on a snapshot of the database, which waiting job gets which offer. It writes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache, partial
from typing import TYPE_CHECKING

from gpusched.billing import budgets
from gpusched.placement import sizing
from gpusched.placement.matching import ASKING, match
from gpusched.placement.plan import Capacity, Line, Plan
from gpusched.placement.timing.terms import LEAST_SHARE_LEFT
from gpusched.providers import registry
from gpusched.runtime import Runtime
from gpusched.scheduler import (
    backlogs,
    capacity,
    deadlines,
    offer_cache,
    refusals,
    scan_barrier,
    warm,
)
from gpusched.scheduler.offer_cache import OfferSnapshot, is_fresh, make_ranker
from gpusched.scheduler.queue import base_shape
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec
from gpusched.store import Session, jobs, markets
from gpusched.store.budgets import Scope
from gpusched.store.models import Job, ProviderState

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate, Ranker, Ranking

MOST_PER_ROUND = 250  # keeps the queue's lock short


@dataclass
class Round:
    """The result of planning, with what it was based on."""

    plan: Plan[Job] = field(default_factory=Plan)
    lines: dict[str, Line[Job]] = field(default_factory=dict)  # by shape
    states: Sequence[ProviderState] = ()
    late: dict[str, str] = field(default_factory=dict)  # why each job's deadline is at risk
    passed_over: Sequence[str] = ()  # the idle instances that no waiting job wants


def plan_round(runtime: Runtime, session: Session) -> Round:
    heads = jobs.heads_of_lines(session)
    if not heads:
        return Round()
    states = markets.states(session)
    snapshot = offer_cache.snapshot(runtime, session, states)
    review = deadlines.Review(runtime, session)
    lines = _lines(review, states, snapshot, heads)
    groups = jobs.groups(session, {line.group_id for line in lines if line.group_id})
    room = capacity.read(runtime, session, states, groups, review.now)
    room.owners |= capacity.owners(session, {line.owner for line in lines}, review.now)
    _add_reuse(review, snapshot, room, lines, [head for head, _ in heads])
    due = backlogs.read(review, snapshot, lines, heads, groups, room)
    plan = match(lines, room, MOST_PER_ROUND, due)
    is_whole = len(plan.assignments) < MOST_PER_ROUND
    idle = [each.id for each in room.warm if each.is_idle and is_whole]
    return Round(plan, {line.key: line for line in lines}, states, review.late, idle)


def _add_reuse(
    review: deadlines.Review,
    snapshot: OfferSnapshot,
    room: Capacity,
    lines: Sequence[Line[Job]],
    heads: Sequence[Job],
) -> None:
    """Tell the lines about warm machines, shared purchases and the machines of their groups."""
    runtime, session = review.runtime, review.session
    running = cache(partial(jobs.running_by_stage, session))
    if any(line.spec.price_limit is not None for line in lines):
        room.warm = warm.read(runtime, session, review.now)
    offers = warm.WarmOffers(runtime, room.warm, snapshot.memory)
    for line, head in zip(lines, heads, strict=True):
        spec, remaining_s = line.spec, _remaining_s(line.spec, head)
        line.on_warm = partial(
            offers.candidate, head, spec, remaining_s, line.candidates.compute.guess_s
        )
        line.packs = partial(_packs, snapshot, head, spec, remaining_s)
        if head.group_id:
            its_own = partial(_running, running, head)
            line.has_enough = partial(_has_enough, review.now, line, its_own)
            if spec.max_running:
                line.stage = f"{head.group_id}/{head.origin['stage']}"
                room.group_slots[line.stage] = spec.max_running - its_own()[0]


def _running(
    by_stage: Callable[[str], Mapping[str | None, tuple[int, int]]], job: Job
) -> tuple[int, int]:
    return by_stage(job.group_id or "").get(job.origin.get("stage"), (0, 0))


def _packs(
    snapshot: OfferSnapshot, job: Job, spec: JobSpec, remaining_s: float | None, waiting: int
) -> list[Ranking]:
    ranker = snapshot.ranker
    return [
        snapshot.rank(ranker, f"{base_shape(job)} x{count}", spec.packed(count), remaining_s, job)
        for count in ranker.pack_sizes(spec, waiting)
    ]


def _has_enough(
    now: float,
    line: Line[Job],
    running: Callable[[], tuple[int, int]],
    on: Candidate,
    new_machines: int,
) -> str | None:
    if line.key != line.kin:  # it has lost a machine, and should not go to the back of the line
        return None
    running_jobs, machines = running()
    rounds = math.ceil((running_jobs + line.length) / on.jobs)
    size = sizing.machines_for(line.spec, rounds, on.launch_s, on.compute_s, now)
    if size.machines >= rounds or machines + new_machines < size.machines:
        return None
    return f"waiting for one of its group's machines, of which {size.machines} suffice: {size.why}"


def _lines(
    review: deadlines.Review,
    states: Sequence[ProviderState],
    snapshot: OfferSnapshot,
    heads: Sequence[tuple[Job, int]],
) -> list[Line[Job]]:
    runtime, session = review.runtime, review.session
    requeued = [head.id for head, _ in heads if head.shape != base_shape(head)]
    spent = budgets.committed(session, Scope.JOB, requeued)
    refused = refusals.read(runtime, session, [head for head, _ in heads])
    lines = []
    for head, length in heads:
        spec, key = JobSpec.model_validate(head.spec), base_shape(head)
        ranker = _ranker(runtime, snapshot, key, head)
        from_ranker = partial(snapshot.why_none, ranker, key)
        line = Line(
            key=head.shape,
            spec=spec,
            jobs=jobs.line(session, head, length),
            candidates=snapshot.rank(ranker, key, spec, _remaining_s(spec, head), head),
            why_none=partial(_why_none, review, states, head, spec, from_ranker),
            group_id=head.group_id,
            owner=head.owner,
            length=length,
            kin=key,
            spent_usd=spent.get(head.id, Decimal(0)),
            holds_s=partial(_holds_s, runtime, head, spec),
        )
        if held := refused.get(head.id):
            line.refusals = held
            if ranker is snapshot.ranker:
                line.untried = partial(refusals.untried, runtime, states, ranker, spec, held)
        if scan_barrier.must_wait(runtime, states, head, spec):
            line.all_scanned, line.time_it = False, lambda *_: ASKING
        elif spec.deadline is not None:
            timing = deadlines.Timing(review, head, spec, line.spent_usd)
            line.time_it = partial(deadlines.choose, timing)
            line.is_too_slow = partial(deadlines.is_too_slow, timing, line.candidates)
        lines.append(line)
    return lines


def _holds_s(runtime: Runtime, job: Job, spec: JobSpec, on: Candidate) -> float:
    running_s = backlogs.holds_s(runtime, spec, job.created_at, on.offer.rental, on.compute_s)
    return on.launch_s + running_s


def _remaining_s(spec: JobSpec, job: Job) -> float | None:
    """The timing policy is told the whole work, and subtracts for itself."""
    work_s = spec.placement.compute_s
    if work_s is None or not job.saved_work_s or spec.deadline is not None:
        return None
    return max(work_s - job.saved_work_s, work_s * LEAST_SHARE_LEFT)


def _ranker(runtime: Runtime, snapshot: OfferSnapshot, key: str, job: Job) -> Ranker:
    """A job that came with its own slots or pool runs there and nowhere else."""
    origin = SubmitContext.model_validate(job.origin)
    if not origin.slots and not origin.pool:
        return snapshot.ranker
    if key not in snapshot.private_rankers:
        offers = (
            [
                replace(offer, worker_host=origin.host)
                for offer in runtime.provider(origin.pool).offers([]).offers
            ]
            if origin.pool
            else origin.slot_offers()
        )
        snapshot.private_rankers[key] = make_ranker(runtime, offers, snapshot.memory)
    return snapshot.private_rankers[key]


def _why_none(
    review: deadlines.Review,
    states: Sequence[ProviderState],
    job: Job,
    spec: JobSpec,
    from_ranker: Callable[[JobSpec], str],
) -> str:
    reasons, runtime, now = [from_ranker(spec)], review.runtime, review.now
    if spec.price_limit is None:
        if not any(state.offer_count for state in states if state.name not in MARKETS):
            reasons.append("to run on this machine, set GPUSCHED_LOCAL_GPUS")
    elif allowed := [name for name in MARKETS if name in (spec.providers or MARKETS)]:
        scanned = {state.name for state in states if state.scanned_at or state.scan_note}
        if not set(allowed) & set(runtime.markets_in_use()):
            reasons.append(f"set {' or '.join(map(registry.credential_name, allowed))}")
        elif not set(allowed) & scanned:
            reasons = ["no market has been scanned yet"]
        reasons += [
            state.scan_note
            for state in states
            if state.name in allowed
            and state.scan_note
            and (state.searches is not None or not is_fresh(state, runtime.settings, now))
        ]
    if spec.shares_machines:
        reasons.append("a larger machine is rented once enough jobs wait to fill it")
    reason = "; ".join(reasons)
    return deadlines.why_none(review, job, spec, reason) if spec.deadline else reason
