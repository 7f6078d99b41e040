"""match_jobs: plan on a snapshot, then apply the plan under a short lock."""

from collections.abc import Sequence
from functools import partial

from gpusched.runtime import Runtime
from gpusched.scheduler import plan_applier, planner, scan_barrier
from gpusched.scheduler.offer_queries import want_key, want_of, with_packs
from gpusched.spec import JobSpec
from gpusched.store import IntegrityError, jobs
from gpusched.store.models import ProviderState
from gpusched.store.steps import StepMessage


def match_jobs(runtime: Runtime, asked_at: float | None = None) -> None:
    """Returns at once if this process is matching already; it then matches once more."""
    runtime.matches.run(partial(_match, runtime), asked_at or runtime.now())


def _match(runtime: Runtime, asked_at: float) -> None:
    began = runtime.now()
    with runtime.db.snapshot() as session:
        last_at = jobs.installation(session).matched_at
        if last_at > asked_at:
            return  # a match that began later has seen all that this one would
        round = planner.plan_round(runtime, session)
        if not round.lines and not jobs.shape_reasons(session):
            return
    applied = _apply(runtime, round, last_at, began)
    if applied is None:
        runtime.ask_for_match()
        return
    started, ended = applied
    runtime.send_steps([*started, *ended])
    plan, waiting = round.plan, [round.lines[key] for key in round.plan.reasons]
    is_outdated = len(started) < sum(each.lead is None for each in plan.assignments)
    is_partial = is_outdated or len(plan.assignments) >= planner.MOST_PER_ROUND
    if is_partial or plan.refused:
        runtime.ask_for_match()
    elif not all(line.all_scanned for line in waiting):
        runtime.ask_for_match(scan_barrier.LONGEST_WAIT_S)
    for market in _not_yet_searched(runtime, round.states, [line.spec for line in waiting]):
        runtime.send("scan_market", provider=market, early=True)


def _apply(
    runtime: Runtime, round: planner.Round, last_at: float, began: float
) -> tuple[list[StepMessage], list[StepMessage]] | None:
    """None if the whole plan is out of date."""
    try:
        with runtime.db.write() as session:
            installation = jobs.lock_queue(session)
            if installation.matched_at != last_at:
                return None
            jobs.outdate_plans(installation, began)
            return plan_applier.apply(runtime, session, round)
    except IntegrityError:  # the reaper has reopened an instance, which took its claim back
        return None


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
            for each in waiting
            for spec in with_packs(each)
        )
    ]
