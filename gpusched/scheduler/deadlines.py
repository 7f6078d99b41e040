"""Puts the stored price history and the offers of the moment to the timing policy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, partial
from typing import TYPE_CHECKING

from gpusched.billing import metering
from gpusched.placement import gpus
from gpusched.placement.offer import Offer
from gpusched.placement.timing import Advice, Holding, Quote, Task, advise
from gpusched.placement.timing.terms import padded_s
from gpusched.runtime import Runtime
from gpusched.spec import JobSpec
from gpusched.store import Session, events, prices
from gpusched.store.models import Job

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate, Ranking

HISTORY_S = 5 * 86400
_FLOAT_DOUBT_S = 0.001


class Review:
    """One pass over jobs with deadlines, on one snapshot. It reads each price history once."""

    def __init__(self, runtime: Runtime, session: Session) -> None:
        self.runtime, self.session, self.now = runtime, session, runtime.now()
        self.series = cache(partial(prices.series, session))
        self.history = cache(partial(prices.history, session, since=self.now - HISTORY_S))
        self.late: dict[str, str] = {}  # the jobs to warn about, and why

    def note_late(self, job: Job, why: str) -> None:
        if not job.warned_late:
            self.late.setdefault(job.id, why)


def clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"


def _model(offer: Offer) -> tuple[str, int | None]:
    return gpus.canonical(offer.gpu, offer.vram_gb) if offer.gpu else "", offer.gpu_count


def market_key(provider: str, kind: str) -> str:
    return f"{kind} on {provider}"


def quotes_for(
    review: Review,
    spec: JobSpec,
    like: Offer,
    candidates: Sequence[Candidate],
    held: Holding | None = None,
) -> tuple[list[Quote], dict[str, Candidate]]:
    """One quote per provider and kind for one GPU model, on which the work takes equally long."""
    model = _model(like)
    best: dict[str, Candidate] = {}
    for candidate in candidates:
        if candidate.offer.rental and _model(candidate.offer) == model:
            best.setdefault(market_key(candidate.offer.provider, candidate.offer.kind), candidate)
    quotes = {
        key: Quote(key, each.offer.kind == "spot", float(each.usd_per_hour))
        for key, each in best.items()
    }
    if held:  # its own machine is off the market, and would be there again
        quotes.setdefault(held.key, Quote(held.key, held.spot, held.usd_per_hour))
    for series in review.series():
        key = market_key(series.provider, series.kind)
        allowed = spec.kind in ("any", series.kind) and series.provider in (
            spec.providers or [series.provider]
        )
        limit = (spec.price_limit or 0) + metering.RATE_TOLERANCE
        # Cheap and in stock, yet nothing there suits this job: its past is no promise.
        unsuitable = (
            key not in best and key not in quotes and (series.usd_per_hour or limit + 1) <= limit
        )
        if not allowed or unsuitable or (series.gpu, series.gpu_count) != model:
            continue
        # History holds the lowest rent. This job pays more: disk, a bid margin, a better host.
        mine = quotes[key].usd_per_hour if key in quotes else None
        markup = Decimal(mine) / series.usd_per_hour if mine and series.usd_per_hour else 1
        history = [
            (at, float(price * markup) if price is not None and price * markup <= limit else None)
            for at, price in review.history(series.id)
        ]
        quotes[key] = Quote(key, series.kind == "spot", mine, history)
    return list(quotes.values()), best


def task_for(
    runtime: Runtime,
    spec: JobSpec,
    work_s: float,
    done_s: float,
    launch_s: float,
    spent_usd: Decimal,
) -> Task:
    # A preemption also loses, on average, half the time between two checkpoints.
    lost_s = min(spec.checkpoint_every, work_s) / 2 if spec.checkpoint else 0
    return Task(
        remaining_s=padded_s(work_s, done_s),
        deadline=spec.deadline or math.inf,
        launch_s=launch_s + lost_s + runtime.settings.poll_interval,
        checkpointed=spec.checkpoint is not None,
        work_s=padded_s(work_s),
        budget_usd=None if spec.max_cost is None else float(spec.max_cost - spent_usd),
    )


def warn_late(session: Session, job: Job, why: str, now: float) -> None:
    """Needs the queue's lock, and the job as it was read under it."""
    if not job.warned_late:
        job.warned_late = True
        events.record(session, now, "late", f"the deadline is at risk: {why}", job.id)


@dataclass(frozen=True)
class Timing:
    """How long one waiting job would take on each candidate, and which would be in time."""

    review: Review
    job: Job
    spec: JobSpec
    spent_usd: Decimal

    @property
    def deadline(self) -> float:
        return self.spec.deadline or math.inf

    def task(self, *candidates: Candidate) -> Task:
        """On the slowest of these, whose run times must be known."""
        work_s = max(each.compute_s or 0 for each in candidates)
        launch_s = max(each.launch_s for each in candidates)
        done_s = self.job.saved_work_s
        return task_for(self.review.runtime, self.spec, work_s, done_s, launch_s, self.spent_usd)

    def run_s(self, *candidates: Candidate) -> float:
        task = self.task(*candidates)
        return (task.remaining_s if task.checkpointed else task.work_s) + task.launch_s

    def is_in_time(self, *candidates: Candidate) -> bool:
        return self.review.now + self.run_s(*candidates) <= self.deadline

    def has_a_chance(self, candidate: Candidate) -> bool:
        """Whether it would be in time without the margins."""
        work_s = (candidate.compute_s or 0) - self.job.saved_work_s
        return self.review.now + candidate.launch_s + work_s <= self.deadline

    def fallback(self, candidates: Iterable[Candidate]) -> Candidate | None:
        """The best on-demand rental that is in time and within budget, or else the nearest."""
        near = []
        for each in candidates:
            if each.offer.kind == "spot" or each.compute_s is None or not self.has_a_chance(each):
                continue
            budget_usd, run_s = self.task(each).budget_usd, self.run_s(each)
            if budget_usd is None or float(each.usd_per_hour) * run_s / 3600 <= budget_usd:
                if self.is_in_time(each):
                    return each
                near.append(each)
        return min(near, key=self.run_s, default=None)

    def reference(self, ranking: Ranking) -> Candidate | None:
        """The rental that the job's time is planned by; None if it is known on none."""
        rows: dict[tuple[str, str | None, str], int] = {}  # the best of each sort stands for all
        for row, offer in enumerate(ranking.offers()):
            if offer.rental:
                rows.setdefault((offer.provider, offer.gpu, offer.kind), row)
        timed = [each for row in rows.values() if (each := ranking[row]).compute_s is not None]
        return self.fallback(timed) or next(iter(timed), None)


def is_too_slow(timing: Timing, ranking: Ranking, slot: Candidate) -> bool:
    """Whether a pool's slot is known to miss a deadline that an on-demand rental would meet."""
    if slot.compute_s is None or timing.has_a_chance(slot):
        return False
    rental = timing.reference(ranking)
    return rental is not None and rental.offer.kind != "spot" and timing.has_a_chance(rental)


def choose(
    timing: Timing,
    candidates: Sequence[Candidate],
    spare_s: float,
    may_wait: bool,
) -> Candidate | str:
    """For a waiting job: the rental to take now, or what it waits for and until when.

    `spare_s` is the delay that other jobs' deadlines allow it.
    """
    first, review, now = candidates[0], timing.review, timing.review.now
    model = _model(first.offer)
    fallback = timing.fallback(sorted(candidates, key=lambda each: _model(each.offer) != model))
    if fallback is None and first.compute_s is None:
        return first
    if fallback:  # a cheaper machine is of no use if it is too slow, or nobody knows its speed
        candidates = [
            each
            for each in candidates
            if each is fallback or (each.compute_s and timing.is_in_time(each))
        ]
    quotes, best = quotes_for(review, timing.spec, candidates[0].offer, candidates)
    if fallback and _model(fallback.offer) != _model(candidates[0].offer):
        key = f"{market_key(fallback.offer.provider, fallback.offer.kind)} ({fallback.offer.gpu})"
        quotes.append(Quote(key, False, float(fallback.usd_per_hour)))
        best[key] = fallback

    end_at = now + timing.run_s(*best.values()) + _FLOAT_DOUBT_S
    finish_by = min(timing.deadline, end_at + max(spare_s, 0))
    if fallback and timing.is_in_time(fallback):
        finish_by = max(finish_by, end_at)
    task = timing.task(*best.values())._replace(deadline=finish_by)
    advice = advise(task, quotes, None, now, review.runtime.settings.scan_interval)
    if advice.at_risk:
        review.note_late(timing.job, advice.reason)
    if advice.key:
        return best[advice.key]
    return fallback if fallback and not may_wait else in_words(advice)


def in_words(advice: Advice) -> str:
    until = f", until {clock(advice.until)} at the latest" if advice.until else ""
    return advice.reason + until


def why_none(review: Review, job: Job, spec: JobSpec, reason: str) -> str:
    """For a job that fits nothing now: adds how long it can afford to wait."""
    placement, now = spec.placement, review.now
    work_s = placement.compute_s or min(placement.compute_s_by_gpu.values(), default=0)
    start_by = (spec.deadline or 0) - max(work_s - job.saved_work_s, 0)
    # Said while a tenth of the slack is left, so that the user can still raise the limit.
    if now >= start_by - (start_by - job.created_at) / 10:
        review.note_late(job, reason)
    if now >= start_by:
        return f"{reason}; the deadline can no longer be met"
    return f"{reason}; to meet its deadline it must start by {clock(start_by)}"
