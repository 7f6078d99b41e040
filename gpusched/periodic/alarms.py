"""The one list of what is wrong, for `status`, the dashboard and notifications."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from gpusched.lifecycle.allocations import activity, checkpoints
from gpusched.lifecycle.instances.teardown import stuck_warning
from gpusched.periodic import heartbeat, reaper
from gpusched.placement.budgets import DAILY_BUDGET_SPENT
from gpusched.providers import registry
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.scheduler.scan import BEAT_DUTY
from gpusched.settings import MARKETS
from gpusched.store import Session, coordination, events, instances, jobs, markets, orders
from gpusched.store.checkpoints import overdue
from gpusched.wording import NO_WORKER

MOST_JOBS, MOST_MACHINES = 20, 3
REMINDER_S = 6 * 3600
_POLLS_PER_ROUND = 3


class Alarm(NamedTuple):
    text: str
    is_grave: bool = False  # money is being spent for nothing, or work has come to a halt
    job_id: str | None = None
    # Set where `announce` sends the notification. The others are sent by the step that finds them.
    key: str | None = None
    is_hint: bool = False  # nothing is wrong, so the dashboard has it on one page only
    is_public: bool = False  # members see it too
    owner: str | None = None  # of its job, who sees it too


def current(runtime: Runtime, session: Session) -> list[Alarm]:
    """Those that the runtime's actor may see, the most serious first."""
    found = [
        Alarm(
            f"STUCK: job {order.attempt.job_id}: {stuck_warning(order.instance, error)}",
            True,
            order.attempt.job_id,
            owner=order.attempt.owner,
        )
        for order in orders.stuck(session)
        if (error := order.active.last_error)
    ]
    found += [
        Alarm(f"ORPHAN: {reaper.orphan_warning(each)}", True) for each in markets.orphans(session)
    ]
    if full := disk_space.full_disk(runtime):
        found.insert(0, Alarm(f"DISK FULL: {full}", True))
    found += _of_workers(runtime, session)
    found += of_jobs(session, runtime.now())
    if DAILY_BUDGET_SPENT in jobs.shape_reasons(session).values() and jobs.any_pending(session):
        advice = "until running jobs end or until midnight UTC; raise it to start them now"
        text = f"{DAILY_BUDGET_SPENT}, so jobs wait {advice}"
        found.append(Alarm(text, key="daily budget", is_public=True))
    found += _of_providers(runtime, session)
    if (scope := runtime.actor.scope) is not None:
        found = [each for each in found if each.is_public or each.owner == scope]
    return list({each.text: each for each in found}.values())


def of_jobs(session: Session, now: float, group_id: str | None = None) -> list[Alarm]:
    idle = [(job, activity.idle_warning(o)) for o, job in orders.idle(session, group_id, MOST_JOBS)]
    unsaved = [
        (job, warning)
        for order, job in overdue(session, now, group_id, MOST_JOBS)
        if (warning := checkpoints.unsaved_warning(job, order, now))
    ]
    return [
        Alarm(f"job {job.id}: {text}", job_id=job.id, owner=job.owner)
        for job, text in idle + unsaved
    ]


def _of_workers(runtime: Runtime, session: Session) -> Iterator[Alarm]:
    if not jobs.anything_to_do(session):
        return
    settings, ticked_at = runtime.settings, coordination.duty_began_at(session, BEAT_DUTY)
    silent_s = runtime.now() - ticked_at
    if not heartbeat.workers_are_up(runtime, session):
        yield Alarm(NO_WORKER, True, is_public=True)
        if billing := _billing(session):
            yield Alarm(f"UNWATCHED: {billing}; `gpusched start` takes over again", True)
    elif ticked_at and silent_s > 2 * settings.scan_interval + settings.lease:
        silence = checkpoints.duration_in_words(silent_s)
        parts = (
            f"STALLED: no scheduled task has reached a worker for {silence}, so beat or the broker"
            " is down",
            _billing(session),
            "check both with `gpusched doctor`, and start the one that has stopped",
        )
        yield Alarm("; ".join(filter(None, parts)), True, key="stalled")


def _billing(session: Session) -> str | None:
    if not (rented := instances.billing(session)):
        return None
    names = [f"{provider} machine {id}" for provider, id, _ in rented[:MOST_MACHINES]]
    more = f" and {len(rented) - MOST_MACHINES:,} more" * (len(rented) > MOST_MACHINES)
    rate = sum((rate for *_, rate in rented), Decimal(0))
    return f"{', '.join(names)}{more} may still be billing, at ${rate:.3f}/h"


def _of_providers(runtime: Runtime, session: Session) -> Iterator[Alarm]:
    states = markets.states(session)
    for state in states:
        if state.paused_until > runtime.now():
            yield Alarm(f"{state.name} is paused: {state.pause_reason}", key=f"{state.name} paused")
        for note in filter(None, (state.scan_note, state.list_note)):
            # An outage passes by itself, but a wrong key needs the user.
            is_refused = state.name in MARKETS and registry.credential_name(state.name) in note
            yield Alarm(note, is_refused, key=f"{state.name} key" if is_refused else None)
    known = {*(state.name for state in states), *runtime.markets_in_use()}
    keyless = [m for m in MARKETS if runtime.settings.uses(m) and m not in known]
    if names := ", ".join(map(registry.credential_name, keyless)):
        yield Alarm(f"markets are skipped because their keys are not set: {names}", is_hint=True)


def announce(runtime: Runtime) -> bool:
    """Record an event for each new alarm that has a key. Returns whether there was one."""
    with runtime.db.write() as session:
        now, gap_s = runtime.now(), _POLLS_PER_ROUND * runtime.settings.poll_interval
        if not coordination.begin_duty(session, "alarms", now, gap_s, 0):
            return False
    with runtime.db.read() as session:
        found = [each for each in current(runtime, session) if each.key]
    is_new = False
    for alarm in found:
        with runtime.db.write() as session:
            if coordination.begin_duty(session, f"alarm: {alarm.key}", now, REMINDER_S, 0):
                events.record(session, now, "alarm", alarm.text)
                is_new = True
    return is_new
