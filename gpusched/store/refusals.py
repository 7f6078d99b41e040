"""Which providers took or refused the jobs of a shape lately."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from gpusched.store.models import Attempt, Event, Instance, Job
from gpusched.store.orders import HELD, JOINED

_WITH_JOBS = JOINED.join(Job, Job.id == Attempt.job_id)
_LATELY = HELD | (Instance.closed_at >= bindparam("since"))
_REFUSED = (
    select(Job.shape, Instance.provider, Instance.offer_id, Instance.kind, Instance.rental)
    .add_columns(Attempt.end_reason, Attempt.end_detail, Attempt.ended_at)
    .select_from(_WITH_JOBS)
    .where(_LATELY, (Attempt.end_reason == "refused") | (Attempt.end_reason == "no_room"))
)
_ACCEPTED = (
    select(Instance.provider)
    .select_from(_WITH_JOBS)
    .where(_LATELY, Instance.machine_id.is_not(None), Job.shape.startswith(bindparam("shape")))
    .distinct()
)


def refused(session: Session, since: float) -> Sequence[Any]:
    return session.connection().execute(_REFUSED, {"since": since}).all()


def accepting(session: Session, shape: str, since: float) -> set[str]:
    return set(session.connection().scalars(_ACCEPTED, {"shape": shape, "since": since}))


def last_ended_at(session: Session, job_id: str) -> float | None:
    """For a job that the user has queued again."""
    ended = (Event.job_id == job_id, Event.kind.in_(("failed", "cancelled")))
    return session.scalar(select(func.max(Event.at)).where(*ended))
