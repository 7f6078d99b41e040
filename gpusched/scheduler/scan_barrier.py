"""Delays matching until every market has been scanned, so that the quickest does not just win."""

from collections.abc import Sequence

from gpusched.providers.base import OfferQuery
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import is_fresh
from gpusched.scheduler.offer_queries import want_key, want_of
from gpusched.spec import JobSpec
from gpusched.store.models import Job, ProviderState

LONGEST_WAIT_S = 3  # the most that a slow market can delay a job


def _has_answered(runtime: Runtime, state: ProviderState | None, want: OfferQuery) -> bool:
    if state is None:
        return False
    if not is_fresh(state, runtime.settings, runtime.now()):
        return state.scan_note is not None  # it answered with an error
    return not state.wants or want_key(want) in state.wants


def must_wait(runtime: Runtime, states: Sequence[ProviderState], job: Job, spec: JobSpec) -> bool:
    """Just after a job or the worker arrived, while only some markets have been searched."""
    if runtime.now() >= max(job.created_at, runtime.arrived_at) + LONGEST_WAIT_S:
        return False
    by_name, markets = {state.name: state for state in states}, runtime.markets_in_use()
    answers = [
        _has_answered(runtime, by_name.get(market), want)
        for market in markets
        if (want := want_of(spec, market))
    ]
    # Where searches are rationed, offers that were found for others may be hours old.
    is_rationed = any(state.searches for state in states)
    return (len(answers) > 1 or is_rationed) and not all(answers)
