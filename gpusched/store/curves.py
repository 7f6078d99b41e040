"""The stored curves of jobs' metrics."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import bindparam, delete, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session, undefer

from gpusched.store.jobs import among
from gpusched.store.models import Curve, Job

_WHOLE = select(Curve).options(undefer(Curve.points))
_INSERTS: dict[str, Any] = {"sqlite": sqlite.insert(Curve), "postgresql": postgresql.insert(Curve)}
# Every poll of a job with metrics runs these two, so they are built once and bypass the ORM.
_COLUMNS = Curve.__table__.columns
_OF_JOB = select(*_COLUMNS).where(Curve.job_id == bindparam("id"))
_SAVE = {
    name: insert.on_conflict_do_update(
        index_elements=["job_id", "name"],
        set_={each.name: insert.excluded[each.name] for each in _COLUMNS if not each.primary_key},
    )
    for name, insert in _INSERTS.items()
}


def of_job(session: Session, job_id: str) -> dict[str, Curve]:
    rows = session.connection().execute(_OF_JOB, {"id": job_id}).mappings()
    return {row["name"]: Curve(**row) for row in rows}


def save(session: Session, changed: Collection[Curve]) -> None:
    if rows := [
        {column.name: getattr(each, column.name) for column in _COLUMNS} for each in changed
    ]:
        connection = session.connection()
        connection.execute(_SAVE[connection.dialect.name], rows)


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
