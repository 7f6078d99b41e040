"""Reads what the waiting jobs with deadlines need, and what stands in their way."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cache, partial
from typing import Any

from gpusched.placement.backlog import Backlog, Backlogs, Due, Place
from gpusched.placement.budgets import max_runtime_s
from gpusched.placement.plan import Capacity, Line
from gpusched.placement.timing.policy import TOO_LATE
from gpusched.placement.timing.terms import padded_s
from gpusched.runtime import Runtime
from gpusched.scheduler import deadlines
from gpusched.scheduler.offer_cache import OfferSnapshot
from gpusched.scheduler.queue import base_shape
from gpusched.spec import JobSpec
from gpusched.store import deadlines as stored
from gpusched.store import jobs
from gpusched.store.models import Group, Job


def read(
    review: deadlines.Review,
    snapshot: OfferSnapshot,
    lines: Sequence[Line[Job]],
    heads: Sequence[tuple[Job, int]],
    groups: Sequence[Group],
    room: Capacity,
) -> Backlogs | None:
    """None if no job that waits can still meet a deadline. `heads` are those of `lines`."""
    timed = [(line, *head) for line, head in zip(lines, heads, strict=True) if line.spec.deadline]
    if not timed:
        return None
    runtime, session, now = review.runtime, review.session, review.now
    needed_by = _needed_by(review, snapshot)
    dues = {}
    for line, head, length in timed:
        timing = deadlines.Timing(review, head, line.spec, line.spent_usd)
        if (candidate := timing.reference(line.candidates)) is None:
            continue
        if not timing.has_a_chance(candidate):
            if line.candidates[0].offer.rental:
                review.note_late(head, TOO_LATE)
            continue
        run_s = timing.run_s(candidate) + runtime.wind_down_s
        finish_by = min(timing.deadline, needed_by.get(line.key, math.inf))
        dues[line.key] = Due(max(finish_by + runtime.wind_down_s - now, run_s), run_s, length)
    if not dues:
        return None

    open_orders = cache(partial(stored.open_orders, session))

    def busy_s(group_id: str | None) -> Iterator[float]:
        rows = open_orders()
        mine = (r for r in rows if (r.live and r.group_id == group_id if group_id else r.rental))
        return _times_left_s(review, mine)

    rentals = Backlog(dues, room.max_rentals, room.rentals, partial(busy_s, None))
    backlogs = Backlogs(dues, rentals)
    waiting = [line for line, *_ in timed if line.key in dues]
    for group in groups:
        mine = {line.key: dues[line.key] for line in waiting if line.group_id == group.id}
        if mine and group.max_running:
            running = group.max_running - room.group_slots[group.id]
            backlog = Backlog(mine, group.max_running, running, partial(busy_s, group.id))
            backlogs.limit_group(group.id, mine, backlog)
    for claims, keys in _rare_machines(waiting, dues, room).items():
        backlogs.limit_machines(claims, keys)
    return backlogs


def holds_s(
    runtime: Runtime, spec: JobSpec, queued_at: float, rental: bool, compute_s: float | None
) -> float:
    """How long a job may keep its machine once it runs, given an estimate of its work."""
    limit_s = max_runtime_s(spec, queued_at, rental=rental) or math.inf
    # Without a deadline, jobs share a shape and so the history of whichever came first.
    is_its_own = spec.deadline or spec.placement.compute_s or spec.placement.compute_s_by_gpu
    likely_s = padded_s(compute_s) if compute_s and is_its_own else math.inf
    return min(likely_s, limit_s) + runtime.wind_down_s


def _times_left_s(review: deadlines.Review, open_orders: Iterable[Any]) -> Iterator[float]:
    runtime, now = review.runtime, review.now
    specs: dict[str, JobSpec] = {}
    for order in open_orders:
        if not order.live:
            yield runtime.wind_down_s
            continue
        if (shape := order.shape.partition(":")[0]) not in specs:
            specs[shape] = JobSpec.model_validate(jobs.get(review.session, order.job_id).spec)
        spec, compute_s = specs[shape], order.compute_s
        if compute_s and spec.deadline:  # the others' estimates leave out the saved work already
            compute_s = max(compute_s - order.base_work_s, 1)
        began = order.started_at or max(order.created_at + (order.launch_s or 0), now)
        began += spec.placement.setup_s * bool(order.started_at)
        holds = partial(holds_s, runtime, spec, order.queued_at, order.rental)
        likely_s = began + holds(compute_s) - now
        # One that has outrun its estimate may go on to its limit.
        yield likely_s if likely_s > 0 else max(began + holds(None) - now, runtime.wind_down_s)


def _rare_machines(
    lines: Iterable[Line[Job]], dues: Mapping[str, Due], room: Capacity
) -> dict[frozenset[Place], list[str]]:
    """The lines that have few on-demand machines to fall back on, by those machines."""
    enough = sum(due.jobs for due in dues.values()) + room.max_rentals - room.rentals
    found = defaultdict(list)
    for line in lines:
        claims: set[Place] = set()
        for offer in line.candidates.offers():
            if offer.rental and offer.kind == "on-demand" and not room.obstacle(offer, line.spec):
                if not offer.claims or len(claims) >= enough:
                    break
                claims.add((offer.provider, offer.claims[0]))
        else:
            if claims:
                found[frozenset(claims)].append(line.key)
    return found


def _needed_by(review: deadlines.Review, snapshot: OfferSnapshot) -> dict[str, float]:
    """When each shape must be done, so that the jobs that come `after` it meet their deadlines."""
    blocked = defaultdict(list)
    for job, length in stored.blocked_heads(review.session):
        blocked[job.group_id or job.id].append((job, length))
    by_submission: dict[str, float] = defaultdict(lambda: math.inf)
    by_shape: dict[str, float] = defaultdict(lambda: math.inf)
    for submission, heads in blocked.items():  # newest first, so each before those it waits for
        job = heads[0][0]
        if "deadline" not in job.spec and submission not in by_submission:
            continue
        deadline = JobSpec.model_validate(job.spec).deadline or math.inf
        start_by = min(deadline, by_submission[submission]) - _span_s(review, snapshot, heads)
        for parent, shape in stored.waiting_parents(review.session, job.id):
            by_submission[parent] = min(by_submission[parent], start_by)
            by_shape[shape] = min(by_shape[shape], start_by)
    return by_shape


def _span_s(
    review: deadlines.Review, snapshot: OfferSnapshot, heads: Sequence[tuple[Job, int]]
) -> float:
    """From the start of a submission's first job to the end of its last; infinite if unknown."""
    runtime, runs_s = review.runtime, []
    for job, length in heads:
        spec = JobSpec.model_validate(job.spec)
        timing = deadlines.Timing(review, job, spec, Decimal(0))
        candidate = timing.reference(
            snapshot.rank(snapshot.ranker, base_shape(job), spec, None, job)
        )
        if candidate is None:
            return math.inf
        runs_s += [timing.run_s(candidate) + runtime.wind_down_s] * length
    groups = jobs.groups(review.session, [job.group_id] if job.group_id else [])
    cap = runtime.settings.max_concurrent_jobs
    at_once = min([cap, *(group.max_running or cap for group in groups)])
    longest_s = max(runs_s)
    return longest_s if len(runs_s) <= at_once else longest_s + (sum(runs_s) - longest_s) / at_once
