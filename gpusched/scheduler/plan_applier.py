"""Checks a plan against the database as it is now, and turns it into orders.

All of it runs under the queue's lock, and only if no other plan was applied since the snapshot.
Offers, slots and the rental cap are then still free. Jobs, budgets and warm machines may have
changed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from gpusched.actor import DEFAULT_OWNER
from gpusched.billing import budgets, shares
from gpusched.placement.plan import Assignment, Line
from gpusched.runtime import Runtime
from gpusched.scheduler import deadlines, new_orders, queue
from gpusched.scheduler.planner import Round
from gpusched.store import Session, events, jobs, orders, steps, users
from gpusched.store import budgets as stored
from gpusched.store.budgets import Key, Scope
from gpusched.store.models import Job
from gpusched.store.orders import NewOrder
from gpusched.store.states import InstanceState, JobStatus
from gpusched.store.steps import StepMessage


def apply(
    runtime: Runtime, session: Session, round: Round
) -> tuple[list[StepMessage], list[StepMessage]]:
    """Returns the first message for each machine that gets work, and those for machines to end.

    An outdated assignment is left out.
    """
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
    wanted = [each for each in plan.assignments if each.job.id in waiting]
    left = _left(runtime, session, [e.job for e in wanted if e.reserved_usd], round.lines, now)
    messages: list[StepMessage] = []
    new: list[NewOrder] = []
    taken: list[tuple[Key, Decimal]] = []
    for together in _together(plan.assignments):
        if any(each.job.id not in waiting for each in together):
            continue
        together = [_after_idle_cost(session, each, left, now) for each in together]
        changes = [
            change
            for each in together
            for change in budgets.changes(each.job, each.reserved_usd, now)
        ]
        if not _can_afford(left, changes):
            continue
        if not (made := new_orders.make(runtime, session, together, round.lines, now)):
            continue
        for key, usd in changes:
            left |= {key: left[key] - usd} if key in left else {}
        for each in together:
            waiting[each.job.id].status = JobStatus.RUNNING
        taken += changes
        with_steps = [made[0], *(each for each in made[1:] if each.instance)]
        messages += [new_orders.first_message(each, now) for each in with_steps]
        if together[0].warm:  # at once, so that the next job for this machine sees it
            orders.add(session, made)
        else:
            new += made
    stored.add(session, taken)
    orders.add(session, new)
    _fail_hopeless(session, round, waiting, now)
    jobs.replace_shape_reasons(session, plan.reasons)
    return messages, _end_idle(session, round, now)


def _together(assignments: Sequence[Assignment[Job]]) -> Iterable[list[Assignment[Job]]]:
    """The jobs that share a purchase, or the nodes of one job, are placed all or not at all."""
    found = defaultdict(list)
    for each in assignments:
        found[(each.lead or each.job).id].append(each)
    return found.values()


def _after_idle_cost(
    session: Session, assignment: Assignment[Job], left: dict[Key, Decimal], now: float
) -> Assignment[Job]:
    """An idle machine has gone on costing its last order, which may share a budget with the job.

    That cost is taken from `left`, and from the job's reservation if it would no longer fit.
    """
    job, funding = assignment.job, assignment.funding
    if not (assignment.warm and left and funding.usd and funding.seconds):
        return assignment
    last, *_ = orders.lock_on_instances(session, [assignment.warm.id])
    if last.instance.state != InstanceState.IDLE:
        return assignment
    more_usd = max(shares.spent(last, now) - last.attempt.committed_usd, Decimal(0))
    for key, usd in budgets.changes(last.attempt, more_usd, now):
        left |= {key: left[key] - usd} if key in left else {}
    wanted = budgets.changes(job, assignment.reserved_usd, now)
    lacking = max((usd - left[key] for key, usd in wanted if key in left), default=Decimal(0))
    if not 0 < lacking <= min(more_usd, funding.usd / 2):
        return assignment
    seconds = funding.seconds * float(1 - lacking / funding.usd)
    return replace(assignment, funding=replace(funding, seconds=seconds, usd=funding.usd - lacking))


def _can_afford(left: Mapping[Key, Decimal], changes: Sequence[tuple[Key, Decimal]]) -> bool:
    sums: dict[Key, Decimal] = defaultdict(Decimal)
    for key, usd in changes:
        sums[key] += usd
    return all(usd <= left.get(key, usd) or not usd for key, usd in sums.items())


def _end_idle(session: Session, round: Round, now: float) -> list[StepMessage]:
    """End the idle machines that are in the way, and those that only waited for this match."""
    evicted = {each.id for each in round.plan.evicted}
    found = orders.lock_on_instances(session, [*evicted, *round.passed_over])
    ending = [
        order
        for order in found
        if order.instance.state == InstanceState.IDLE
        and (order.instance.id in evicted or (order.instance.idle_until or 0) <= now)
    ]
    for order in ending:
        order.instance.reuse_key = None
    return steps.wake(ending, now)


def _left(
    runtime: Runtime,
    session: Session,
    costly: Sequence[Job],
    lines: Mapping[str, Line[Job]],
    now: float,
) -> dict[Key, Decimal]:
    if not costly:
        return {}
    limits = {j.id: usd for j in costly if (usd := lines[j.shape].spec.max_cost) is not None}
    totals = budgets.committed(session, Scope.JOB, limits, keep=True)
    left = {(Scope.JOB, job_id): usd - totals[job_id] for job_id, usd in limits.items()}
    groups = jobs.groups(session, {job.group_id for job in costly if job.group_id})
    for group_id, usd in budgets.group_left(session, groups, keep=True).items():
        left[Scope.GROUP, group_id] = usd
    if (today := budgets.daily_left(runtime, session, now, keep=True)) is not None:
        left[budgets.day_key(now)] = today
    owners = {job.owner for job in costly} - {DEFAULT_OWNER}
    for user in users.everyone(session) if owners else ():
        if user.name in owners and (theirs := budgets.user_left(session, user, now)):
            left[Scope.OWNER, user.name] = min(theirs.values())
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
