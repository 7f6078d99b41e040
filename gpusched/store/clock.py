"""Keeps stored times in step with a clock that was set back."""

from sqlalchemy import ColumnElement, case, delete, func, join, select, update
from sqlalchemy.orm import Session

from gpusched.store.models import (
    Allocation,
    Attempt,
    Base,
    Budget,
    Charge,
    Duty,
    Installation,
    Instance,
    ProviderState,
    Quota,
    RateLimit,
    Worker,
)

LEAST_STEP_S = 5  # a smaller one only delays work by as much
_MOMENTS = ("_at", "_since", "_from", "_until")  # how the names of columns that hold a time end
_MOST_MARK_AGE_S = 120


def lead_s(session: Session, now: float) -> float:
    """How far the last duty began ahead of `now`. Workers begin one every poll."""
    return (session.scalar(select(func.max(Duty.started_at))) or 0) - now


def follow_step(session: Session, now: float, measured_s: float) -> float:
    """Move live records back with the clock, unless another process has. Returns by how much.

    `measured_s` is the step as this process saw it, or 0 if it began later.
    """
    session.execute(select(Installation.row).with_for_update())
    if (ahead_s := lead_s(session, now)) < LEAST_STEP_S:
        return 0
    step_s = measured_s if ahead_s <= measured_s <= ahead_s + _MOST_MARK_AGE_S else ahead_s
    # All of a job's orders move together, so that they stay in sequence.
    orders = select(Attempt.job_id).select_from(join(Instance, Allocation).join(Attempt))
    recent_jobs = orders.where(Instance.closed_at.is_(None) | (Instance.closed_at > now))
    attempts = select(Attempt.id).where(Attempt.job_id.in_(recent_jobs.correlate(None)))
    attempts = attempts.correlate(None)
    instances = select(Allocation.instance_id).where(Allocation.attempt_id.in_(attempts))
    _move(session, Charge, step_s, Charge.attempt_id.in_(attempts))
    _move(session, Allocation, step_s, Allocation.attempt_id.in_(attempts))
    _move(session, Attempt, step_s, Attempt.id.in_(attempts))
    _move(session, Instance, step_s, Instance.id.in_(instances))  # last: it defines `recent_jobs`
    for model in (Installation, Duty, RateLimit, Quota, Worker, ProviderState):
        _move(session, model, step_s)
    # A running step holds the old times in memory, and a message's countdown may be one of them.
    for leased in (Instance, Allocation):
        token = leased.token + case((leased.lease_until > 0, 1), else_=0)
        scheduled = update(leased).where(leased.next_run_at.is_not(None))
        session.connection().execute(scheduled.values(token=token, message_at=0))
    session.connection().execute(delete(Budget))  # costs may have moved to another day
    session.connection().execute(
        update(Attempt).where(Attempt.carried_usd > 0).values(carried_usd=0)
    )
    return step_s


def _move(session: Session, model: type[Base], by_s: float, *where: ColumnElement[bool]) -> None:
    moved = {
        column.name: case((column > 0, column - by_s), else_=column)  # 0 means "never"
        for column in model.__table__.columns
        if column.name.endswith(_MOMENTS)
    }
    session.connection().execute(update(model).where(*where).values(moved))


def drop_future_readings(session: Session, now: float) -> None:
    """A scan or listing that spanned the step stored its start by the old clock."""
    for column in (ProviderState.scanned_at, ProviderState.listed_at):
        statement = update(ProviderState).where(column > now + LEAST_STEP_S)
        session.connection().execute(statement.values({column: now}))
