"""Decides, on a snapshot of the database, which waiting job gets which offer. It writes nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING

from gpusched.billing import budgets
from gpusched.placement.matching import Line, Plan, match
from gpusched.placement.timing.terms import LEAST_SHARE_LEFT
from gpusched.providers import registry
from gpusched.runtime import Runtime
from gpusched.scheduler import backlogs, capacity, deadlines, offer_cache, refusals, scan_barrier
from gpusched.scheduler.offer_cache import OfferSnapshot, is_fresh, make_ranker
from gpusched.scheduler.queue import base_shape
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec
from gpusched.store import Session, jobs, markets
from gpusched.store.budgets import Scope
from gpusched.store.models import Job, ProviderState

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate, Ranker

MOST_PER_ROUND = 250  # keeps the queue's lock short


@dataclass
class Round:
    """The result of planning, with what it was based on."""

    plan: Plan[Job] = field(default_factory=Plan)
    lines: dict[str, Line[Job]] = field(default_factory=dict)  # by shape
    states: Sequence[ProviderState] = ()
    late: dict[str, str] = field(default_factory=dict)  # why each job's deadline is at risk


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
    due = backlogs.read(review, snapshot, lines, heads, groups, room)
    plan = match(lines, room, MOST_PER_ROUND, due)
    return Round(plan, {line.key: line for line in lines}, states, review.late)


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
            spent_usd=spent.get(head.id, Decimal(0)),
            holds_s=partial(_holds_s, runtime, head, spec),
        )
        if held := refused.get(head.id):
            line.refusals = held
            if ranker is snapshot.ranker:
                line.untried = partial(refusals.untried, runtime, states, ranker, spec, held)
        if scan_barrier.must_wait(runtime, states, head, spec):
            line.all_scanned, line.time_it = False, lambda *_: scan_barrier.ASKING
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
    if spec.max_price is None:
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
    reason = "; ".join(reasons)
    return deadlines.why_none(review, job, spec, reason) if spec.deadline else reason
