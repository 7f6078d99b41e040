"""Checks a plan against the database as it is now, and turns it into orders.

All of it runs under the queue's lock, and only if no other plan was applied since the snapshot.
Offers, slots and the rental cap are then still free. Jobs and budgets may have changed.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from gpusched.billing import budgets
from gpusched.placement.matching import Assignment, Line
from gpusched.placement.offer import MICRO
from gpusched.runtime import Runtime
from gpusched.scheduler import deadlines, queue
from gpusched.scheduler.offer_cache import OFFER
from gpusched.scheduler.planner import Round
from gpusched.store import Session, events, jobs, orders
from gpusched.store import budgets as stored
from gpusched.store.budgets import Key, Scope
from gpusched.store.models import Job
from gpusched.store.orders import NewOrder
from gpusched.store.states import AllocationState, InstanceState, JobStatus, Step
from gpusched.store.steps import StepMessage

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate

RIVALS_KEPT = 3


def apply(runtime: Runtime, session: Session, round: Round) -> list[StepMessage]:
    """Returns the first message of each new order. An outdated assignment is left out."""
    plan, now = round.plan, runtime.now()
    planned = [each.job for each in plan.assignments] + [
        j for j, _ in plan.unaffordable + plan.refused
    ]
    current = jobs.by_id(session, {job.id for job in planned} | round.late.keys())
    waiting = {
        job.id: current[job.id]
        for job in planned
        if (current[job.id].status, current[job.id].shape) == (JobStatus.PENDING, job.shape)
    }
    for job_id, why in round.late.items():
        deadlines.warn_late(session, current[job_id], why, now)
    assignments = [each for each in plan.assignments if each.job.id in waiting]
    new = []
    for each in _reserve(runtime, session, assignments, round.lines, now):
        waiting[each.job.id].status = JobStatus.RUNNING
        new.append(_new_order(runtime, session, each, round.lines[each.job.shape], now))
    orders.add(session, new)
    _fail_hopeless(session, round, waiting, now)
    jobs.replace_shape_reasons(session, plan.reasons)
    return [
        StepMessage(row["id"], attempt["job_id"], Step.LAUNCH, 0, False, row["worker_host"], now)
        for row, attempt, *_ in new
    ]


def _reserve(
    runtime: Runtime,
    session: Session,
    assignments: Sequence[Assignment[Job]],
    lines: Mapping[str, Line[Job]],
    now: float,
) -> Iterator[Assignment[Job]]:
    """Yield the assignments whose money is still there, and take it from their budgets."""
    costly = [each.job for each in assignments if each.reserved_usd]
    left = _left(runtime, session, costly, lines, now) if costly else {}
    taken = []
    for each in assignments:
        changes = budgets.changes(each.job.id, each.job.group_id, each.reserved_usd, now)
        if all(usd <= left.get(key, usd) or not usd for key, usd in changes):
            left |= {key: left[key] - usd for key, usd in changes if key in left}
            taken += changes
            yield each
    stored.add(session, taken)


def _left(
    runtime: Runtime,
    session: Session,
    costly: Sequence[Job],
    lines: Mapping[str, Line[Job]],
    now: float,
) -> dict[Key, Decimal]:
    limits = {j.id: usd for j in costly if (usd := lines[j.shape].spec.max_cost) is not None}
    totals = budgets.committed(session, Scope.JOB, limits, keep=True)
    left = {(Scope.JOB, job_id): usd - totals[job_id] for job_id, usd in limits.items()}
    groups = jobs.groups(session, {job.group_id for job in costly if job.group_id})
    for group_id, usd in budgets.group_left(session, groups, keep=True).items():
        left[Scope.GROUP, group_id] = usd
    if (today := budgets.daily_left(runtime, session, now, keep=True)) is not None:
        left[budgets.day_key(now)] = today
    return left


def _fail_hopeless(session: Session, round: Round, waiting: Mapping[str, Job], now: float) -> None:
    for job, reason in round.plan.unaffordable:
        if job.id in waiting:
            events.record(session, now, "budget", reason, job.id)
            queue.finish(session, waiting[job.id], JobStatus.FAILED, reason, now)
    for job, reason in round.plan.refused:
        refused = round.lines[job.shape].refusals
        # A job that was added after the first refusal asks for itself.
        if job.id in waiting and refused and job.created_at <= refused.first_at:
            detail = f"no offer is left to try: {reason}"
            queue.finish(session, waiting[job.id], JobStatus.FAILED, detail, now)


def _new_order(
    runtime: Runtime, session: Session, assignment: Assignment[Job], line: Line[Job], now: float
) -> NewOrder:
    """Its instance, attempt and allocation share one id, which users know as the order's."""
    job, candidate, funding = assignment.job, assignment.candidate, assignment.funding
    offer, order_id = candidate.offer, secrets.token_hex(6)
    label = runtime.label_prefix + order_id
    price = f" at ${candidate.usd_per_hour:.3f}/h" if candidate.usd_per_hour else ""
    message = f"matched {offer.provider} {offer.id}{price}"
    events.record(session, now, "matched", message, job.id, order_id)
    instance = {
        "id": order_id,
        "state": InstanceState.REQUESTED,
        "label": label,
        "provider": offer.provider,
        "rental": offer.rental,
        "offer": OFFER.dump_python(offer, mode="json", exclude_defaults=True),
        "offer_id": offer.id,
        "kind": offer.kind,
        "host_id": offer.host_id,
        "worker_host": offer.worker_host,
        "rent_usd_per_hour": candidate.rent_usd_per_hour.quantize(MICRO),
        "disk_usd_per_hour": offer.disk_usd_per_hour(line.spec.disk_gb).quantize(MICRO),
        **dict.fromkeys(("created_at", "next_run_at", "message_at"), now),
    }
    attempt = {
        "id": order_id,
        "job_id": job.id,
        "group_id": job.group_id,
        "number": job.attempts + 1,
        "placement": _why_it_won(candidate, line),
        "created_at": now,
        "committed_usd": assignment.reserved_usd,
        "funded_until": None if funding.seconds is None else now + funding.seconds,
        "funded_by": funding.tightest,
    }
    allocation = {"state": AllocationState.PENDING, "folder": label}
    allocation |= dict.fromkeys(("id", "attempt_id", "instance_id"), order_id)
    return NewOrder(instance, attempt, allocation, offer.claims)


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
