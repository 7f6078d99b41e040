"""Reads the refusals that count against waiting jobs, and the providers that are left to try."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpusched.placement.refusals import HOLDS_S, Refusal, Refusals
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import is_fresh
from gpusched.scheduler.offer_queries import want_key, want_of
from gpusched.scheduler.queue import base_shape
from gpusched.spec import JobSpec
from gpusched.store import Session, refusals
from gpusched.store.models import Job, ProviderState
from gpusched.store.states import EndReason

if TYPE_CHECKING:
    from gpusched.placement.ranking import Ranker


def read(runtime: Runtime, session: Session, jobs: Sequence[Job]) -> dict[str, Refusals]:
    """By job id, for those that have any.

    Providers cannot tell the jobs of one shape apart, so a sweep asks once for all its jobs. A
    refusal from before a job was added or retried does not count: its cause may have been fixed.
    """
    now, cooldown_s = runtime.now(), runtime.settings.cooldown
    # An hour of orders can be many, so they are read only for a job that has had an order.
    tried = any(job.shape != base_shape(job) for job in jobs)
    since = now - max(cooldown_s, HOLDS_S if tried else 0)
    by_shape = defaultdict(list)
    for shape, provider, offer_id, kind, rental, end, words, at in refusals.refused(session, since):
        key = f"{provider}/{offer_id}/{kind}" if rental else None
        refusal = Refusal(provider, key, words, at, end == EndReason.REFUSED)
        by_shape[shape.partition(":")[0]].append(refusal)
    accepting: dict[str, set[str]] = {}
    found = {}
    for job in jobs:
        if (shape := base_shape(job)) not in by_shape:
            continue
        if shape not in accepting:
            accepting[shape] = refusals.accepting(session, shape, now - HOLDS_S)
        queued_at = refusals.last_ended_at(session, job.id) or job.created_at
        made = [each for each in by_shape[shape] if each.at >= queued_at]
        if held := Refusals(made, accepting[shape], now, cooldown_s):
            found[job.id] = held
    return found


def untried(
    runtime: Runtime,
    states: Sequence[ProviderState],
    ranker: Ranker,
    spec: JobSpec,
    refused: Refusals,
) -> list[str]:
    """The providers that have not refused, and are only too dear now or not yet heard from."""
    now = runtime.now()
    fresh = {state.name: state for state in states if is_fresh(state, runtime.settings, now)}
    names = ranker.providers_that_fit(spec)
    for pool in runtime.pools_in_use():
        if pool in (spec.providers or [pool]) and pool not in fresh:
            names.add(pool)
    for market in runtime.markets_in_use():
        if want := want_of(spec, market):
            state = fresh.get(market)
            if state is None or (state.wants and want_key(want) not in state.wants):
                names.add(market)
    return sorted(names - set(refused.providers))
