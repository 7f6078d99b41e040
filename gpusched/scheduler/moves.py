"""Stops running jobs with deadlines that should move to a safer or a cheaper machine."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from gpusched.billing import budgets, shares
from gpusched.placement.plan import Capacity
from gpusched.placement.timing import Advice, Holding, Quote, advise
from gpusched.runtime import Runtime
from gpusched.scheduler import capacity, consolidation, deadlines, offer_cache, refusals
from gpusched.scheduler.offer_cache import OFFER
from gpusched.scheduler.queue import base_shape
from gpusched.spec import JobSpec
from gpusched.store import deadlines as stored
from gpusched.store import jobs, markets, orders, steps
from gpusched.store.budgets import Scope
from gpusched.store.models import Job
from gpusched.store.orders import Order
from gpusched.store.states import EndReason

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate


def review(runtime: Runtime) -> None:
    """Runs once a scan. When a job has stopped, matching picks where it goes."""
    with runtime.duty("review deadlines", runtime.settings.scan_interval * 0.75) as mine:
        if not mine:
            return
        with runtime.db.snapshot() as session:
            review = deadlines.Review(runtime, session)
            moves = dict(_moves(review))
            emptied = consolidation.orders_to_move(review)
        if moves or emptied or review.late:
            _apply(runtime, moves | emptied, review.late)


def _moves(review: deadlines.Review) -> Iterator[tuple[str, str]]:
    """The id of each order to stop, and why."""
    session = review.session
    by_shape = defaultdict(list)
    for order, job in stored.running(session):
        is_shared = order.attempt.placement.get("shared_by", 1) > 1  # and so cheap, or emptied
        if order.attempt.placement.get("compute_s") is not None and not (
            is_shared and order.instance.kind != "spot"
        ):
            by_shape[base_shape(job)].append((order, job))
    if not by_shape:
        return
    room = capacity.read(review.runtime, session, markets.states(session), [], review.now)
    any_waits = cache(partial(stored.any_waits, session))
    for running in by_shape.values():
        for order, job, advice in _advise(review, room, running):
            if advice.at_risk:
                review.note_late(job, advice.reason)
            # Only a job that has shown that it writes checkpoints is ever moved.
            if advice.key == _holding(order).key or not job.checkpoint:
                continue
            # A move takes time, which may belong to another job with a deadline.
            if room.rentals >= room.max_rentals or jobs.waiting_children(session, job.id):
                holds_up_others = any_waits()
            else:
                holds_up_others = job.group_id is not None and any_waits(job.group_id)
            if not holds_up_others:
                yield order.id, f"moving: {deadlines.in_words(advice)}"


def _holding(order: Order) -> Holding:
    instance = order.instance
    key = deadlines.market_key(instance.provider, instance.kind)
    return Holding(
        key, instance.kind == "spot", float(instance.usd_per_hour * shares.fraction(order))
    )


def _advise(
    review: deadlines.Review, room: Capacity, running: Sequence[tuple[Order, Job]]
) -> Iterator[tuple[Order, Job, Advice]]:
    """For the running jobs of one shape, which share a spec and so a ranking."""
    runtime, session, now = review.runtime, review.session, review.now
    spec = JobSpec.model_validate(running[0][1].spec)
    free = _free_candidates(review, room, running[0][1], spec)
    totals = budgets.committed(session, Scope.JOB, [job.id for _, job in running])
    quotes: dict[tuple[object, ...], list[Quote]] = {}
    for order, job in running:
        (instance, attempt, allocation), holding = order, _holding(order)
        key = (holding, *map(instance.offer.get, ("gpu", "vram_gb", "gpu_count")))
        if key not in quotes:
            like = OFFER.validate_python(instance.offer)
            quotes[key], _ = deadlines.quotes_for(review, spec, like, free, holding)
        spent = totals[job.id] - attempt.committed_usd + shares.cost(order, now).total
        ran_s = max(allocation.elapsed_s, now - (allocation.started_at or now))
        work_s, launch_s = attempt.placement["compute_s"], attempt.placement.get("launch_s", 0)
        done_s = attempt.base_work_s + ran_s
        task = deadlines.task_for(runtime, spec, work_s, done_s, launch_s, spent)
        yield order, job, advise(task, quotes[key], holding, now, runtime.settings.scan_interval)


def _free_candidates(
    review: deadlines.Review, room: Capacity, job: Job, spec: JobSpec
) -> list[Candidate]:
    snapshot = offer_cache.snapshot(review.runtime, review.session)
    ranked = snapshot.rank(snapshot.ranker, base_shape(job), spec, None, job)
    refused = refusals.read(review.runtime, review.session, [job]).get(job.id)
    return [
        ranked[row]
        for row, offer in enumerate(ranked.offers())
        if not room.obstacle(offer, spec) and not (refused and refused.of(offer))
    ]


def _apply(runtime: Runtime, moves: dict[str, str], late: dict[str, str]) -> None:
    messages = []
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        now = runtime.now()
        for job in jobs.by_id(session, late).values():
            deadlines.warn_late(session, job, late[job.id], now)
        for order in orders.lock(session, moves):
            _, attempt, allocation = order
            # A stop would abort the checkpoint that is being stored. The next review asks again.
            is_saving = allocation.transfer and allocation.lease_until > now
            if attempt.stop_reason is None and attempt.end_reason is None and not is_saving:
                order.instance.reuse_key = None  # or the job would be matched to it again
                messages += steps.ask_to_stop([order], EndReason.MOVED, moves[order.id], now)
    runtime.send_steps(messages)
