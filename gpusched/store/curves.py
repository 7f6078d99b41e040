"""The stored curves of jobs' metrics."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session, undefer

from gpusched.store.jobs import among
from gpusched.store.models import Curve, Job

_WHOLE = select(Curve).options(undefer(Curve.points))


def of_jobs(session: Session, job_ids: Collection[str], name: str | None = None) -> Sequence[Curve]:
    query = _WHOLE.where(Curve.job_id.in_(job_ids)).order_by(Curve.name)
    return session.scalars(query if name is None else query.where(Curve.name == name)).all()


def last_values(session: Session, ids: Collection[str]) -> dict[str, dict[str, float | None]]:
    """By job and name, for these jobs and groups."""
    query = select(Curve.job_id, Curve.name, Curve.last_value).join(Job).where(among(ids))
    found: dict[str, dict[str, float | None]] = defaultdict(dict)
    for job_id, name, value in session.execute(query.order_by(Curve.name)):
        found[job_id][name] = value
    return found


def any_in_group(session: Session, group_id: str) -> bool:
    reported = select(Curve.name).join(Job).where(Job.group_id == group_id)
    return bool(session.scalar(select(reported.exists())))


def of_peers(
    session: Session, job: Job, name: str, step: float, limit: int
) -> Sequence[tuple[Curve, bool]]:
    """The newest other runs of the job's sweep that have come as far as `step`.

    With each comes whether it has run to its end.
    """
    stage = Job.origin["stage"].as_string().is_not_distinct_from(job.origin.get("stage"))
    is_whole = (Job.status == "completed") & ~Job.stopped_early
    query = (
        select(Curve, is_whole)
        .options(undefer(Curve.points))
        .join(Job)
        .where(Job.group_id == job.group_id, stage, Job.id != job.id, ~Job.removed)
        .where(Job.status.not_in(("failed", "cancelled")))
        .where(Curve.name == name, Curve.last_step >= step)
    )
    return session.execute(query.order_by(Job.seq.desc()).limit(limit)).all()


def forget(session: Session, job_id: str) -> None:
    session.execute(delete(Curve).where(Curve.job_id == job_id))
