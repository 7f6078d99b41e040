"""Turns waiting jobs into orders, with their money reserved in the same transaction."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

from gpusched.lifecycle import endings
from gpusched.lifecycle.engine import LAUNCH
from gpusched.placement.matching import Assignment, Line, match
from gpusched.placement.offer import MICRO
from gpusched.placement.timing.terms import LEAST_SHARE_LEFT
from gpusched.providers import registry
from gpusched.runtime import Runtime
from gpusched.scheduler import backlogs, capacity, deadlines, refusals, scan_barrier
from gpusched.scheduler.offer_cache import OFFER, OfferSnapshot, is_fresh, make_ranker
from gpusched.scheduler.offer_queries import want_key, want_of
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec
from gpusched.store import Session, events, jobs, markets, orders, spending
from gpusched.store.models import Job, Order, ProviderState

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate, Ranker

RIVALS_KEPT = 3
MOST_PER_ROUND = 250  # keeps the queue's lock short
_one_at_a_time = threading.Lock()  # waiting here holds no database connection


def match_jobs(runtime: Runtime, asked_at: float | None = None) -> None:
    asked_at = asked_at or runtime.now()
    with _one_at_a_time, runtime.db.write() as session:
        installation = jobs.lock_queue(session)
        if installation.matched_at > asked_at:
            return  # a match that began later has seen all that this one would
        now = installation.matched_at = runtime.now()
        heads = jobs.heads_of_lines(session)
        if not heads:
            jobs.replace_shape_reasons(session, {})
            return
        states = markets.states(session)
        snapshot = runtime.offer_cache.snapshot(session, states)
        lines = _lines(runtime, session, states, snapshot, heads)
        groups = jobs.groups(session, {line.group_id for line in lines if line.group_id})
        room = capacity.read(runtime, session, states, groups, now)
        due = backlogs.read(runtime, session, snapshot, lines, heads, groups, room)
        plan = match(lines, room, MOST_PER_ROUND, due)

        by_key = {line.key: line for line in lines}
        made = [
            _order(session, each, by_key[each.job.shape], installation.id, now)
            for each in plan.assignments
        ]
        for job, reason in plan.broke:
            events.record(session, now, "budget", reason, job.id)
            endings.finish(session, job, "failed", reason, now)
        for job, reason in plan.refused:
            refused = by_key[job.shape].refusals
            if refused and job.created_at <= refused.first_at:  # a later job asks for itself
                endings.finish(session, job, "failed", f"no offer is left to try: {reason}", now)
        jobs.replace_shape_reasons(session, plan.reasons)
    runtime.send_steps(map(orders.hint, made))
    if len(made) == MOST_PER_ROUND or plan.refused:
        runtime.ask_for_match()
    elif not all(by_key[key].heard_all for key in plan.reasons):
        runtime.ask_for_match(scan_barrier.HEARING_S)
    for market in _not_yet_searched(runtime, states, [by_key[key].spec for key in plan.reasons]):
        runtime.send("scan_market", provider=market, early=True)


def _lines(
    runtime: Runtime,
    session: Session,
    states: Sequence[ProviderState],
    snapshot: OfferSnapshot,
    heads: Sequence[tuple[Job, int]],
) -> list[Line[Job]]:
    requeued = [head.id for head, _ in heads if ":" in head.shape]
    spent = spending.committed_by_job(session, requeued)
    refused = refusals.read(runtime, session, [head for head, _ in heads])
    lines = []
    for head, length in heads:
        spec, key = JobSpec.model_validate(head.spec), endings.base_shape(head)
        ranker = _ranker(runtime, snapshot, key, head)
        spent_usd = spent.get(head.id, Decimal(0))
        line = Line(
            key=head.shape,
            spec=spec,
            jobs=jobs.line(session, head, length),
            candidates=snapshot.rank(ranker, key, spec, _remaining_s(spec, head)),
            why_none=partial(
                _why_none,
                runtime,
                session,
                states,
                head,
                spec,
                partial(snapshot.why_none, ranker, key),
            ),
            group_id=head.group_id,
            spent_usd=spent_usd,
            holds_s=partial(_holds_s, runtime, head, spec),
        )
        if held := refused.get(head.id):
            line.refusals = held
            if ranker is snapshot.ranker:
                line.hopes = partial(refusals.hopes, runtime, states, ranker, spec, held)
        if scan_barrier.must_wait(runtime, states, head, spec):
            line.heard_all, line.time_it = False, lambda *_: scan_barrier.ASKING
        elif spec.deadline is not None:
            timing = deadlines.Timing(runtime, head, spec, spent_usd, runtime.now())
            line.time_it = partial(deadlines.choose, timing, session)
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
        snapshot.private_rankers[key] = make_ranker(runtime.settings, offers, snapshot.memory)
    return snapshot.private_rankers[key]


def _why_none(
    runtime: Runtime,
    session: Session,
    states: Sequence[ProviderState],
    job: Job,
    spec: JobSpec,
    from_ranker: Callable[[JobSpec], str],
) -> str:
    reasons, now = [from_ranker(spec)], runtime.now()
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
    return deadlines.why_none(session, job, spec, reason, now) if spec.deadline else reason


def _order(
    session: Session, assignment: Assignment[Job], line: Line[Job], installation_id: str, now: float
) -> Order:
    job, candidate, funding = assignment.job, assignment.candidate, assignment.funding
    offer, order_id = candidate.offer, secrets.token_hex(6)
    rent = candidate.rent_usd_per_hour.quantize(MICRO)
    order = Order(
        id=order_id,
        job_id=job.id,
        group_id=job.group_id,
        label=f"gs-{installation_id}-{order_id}",
        attempt=job.attempts + 1,
        provider=offer.provider,
        rental=offer.rental,
        offer=OFFER.dump_python(offer, mode="json", exclude_defaults=True),
        offer_id=offer.id,
        kind=offer.kind,
        claim="\n".join(offer.claims) or None,
        host_id=offer.host_id,
        worker_host=offer.worker_host,
        placement=_why_it_won(candidate, line),
        created_at=now,
        step=LAUNCH,
        transfer=False,
        token=0,
        lease_until=0,
        next_run_at=now,
        hinted_at=now,
        rent_usd_per_hour=rent,
        disk_usd_per_hour=offer.disk_usd_per_hour(line.spec.disk_gb).quantize(MICRO),
        reserved_usd=assignment.reserved_usd,
        funded_until=None if funding.seconds is None else now + funding.seconds,
        funded_by=funding.tightest,
    )
    session.add(order)
    job.status = "running"
    price = f" at ${candidate.usd_per_hour:.3f}/h" if candidate.usd_per_hour else ""
    events.record(
        session, now, "matched", f"matched {offer.provider} {offer.id}{price}", job.id, order_id
    )
    return order


def _why_it_won(winner: Candidate, line: Line[Job]) -> dict[str, Any]:
    if not winner.offer.rental:
        return {"why": "a free pool slot"}
    rivals = [each for each in line.candidates[: RIVALS_KEPT + 1] if each.offer != winner.offer]
    return winner.record() | {
        "launch_s": winner.launch_s,
        "compute_s": winner.compute_s,
        "admitted": len(line.candidates),
        "rivals": [
            {
                "provider": each.offer.provider,
                "offer_id": each.offer.id,
                "kind": each.offer.kind,
                "usd_per_hour": float(each.usd_per_hour),
                "score_usd": each.score_usd,
            }
            for each in rivals[:RIVALS_KEPT]
        ],
    }


def _not_yet_searched(
    runtime: Runtime, states: Sequence[ProviderState], waiting: Sequence[JobSpec]
) -> list[str]:
    """Markets whose last, narrow scan did not look for what a job now waits for."""
    searched = {state.name: set(state.wants) for state in states}
    return [
        market
        for market in runtime.markets_in_use()
        if any(
            (want := want_of(spec, market)) and want_key(want) not in searched.get(market, ())
            for spec in waiting
        )
    ]
