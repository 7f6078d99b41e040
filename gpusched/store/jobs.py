"""Jobs, groups and the queue."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    bindparam,
    case,
    delete,
    func,
    insert,
    join,
    or_,
    select,
    true,
    update,
)
from sqlalchemy.orm import Session, aliased

from gpusched.store.database import insert_missing
from gpusched.store.models import (
    Allocation,
    Attempt,
    Dependency,
    Group,
    Installation,
    Instance,
    Job,
    Json,
    Owned,
    Shape,
)
from gpusched.store.states import JobStatus, check_transition
from gpusched.wording import ENDED as ENDED

_STATUSES = ("pending", "running", *ENDED)
_READY = (Job.status == "pending", Job.unfinished_parents == 0)
# Building a statement costs more than running it, so those of every step and launch are built once.
_LOCK = select(Installation).with_for_update()
_INSTALLATION = select(Installation)
_BY_IDS = select(Job).where(Job.id.in_(bindparam("ids", expanding=True)))
_RUNNING = (
    select(Attempt.group_id, func.count())
    .where(Attempt.live, Attempt.rank == 0, Attempt.group_id.in_(bindparam("ids", expanding=True)))
    .group_by(Attempt.group_id)
)
_ADD = insert(Job)
_GET = select(Job).where(Job.id == bindparam("id"))
_OWNER = select(Job.owner).where(Job.id == bindparam("id"), ~Job.removed)
_HOLDER = (
    select(Job.owner)
    .where(Job.id == bindparam("id"))
    .union_all(select(Group.owner).where(Group.id == bindparam("id")))
)
_SHAPE_REASONS = select(Shape.key, Shape.reason)
_LINES = (
    select(func.min(Job.seq).label("seq"), func.count().label("length"))
    .where(*_READY)
    .group_by(Job.shape)
    .subquery()
)
_HEADS = select(Job, _LINES.c.length).join(_LINES, Job.seq == _LINES.c.seq)
_BEHIND = (
    select(Job)
    .where(*_READY, Job.shape == bindparam("shape"), Job.seq > bindparam("seq"))
    .order_by(Job.seq)
    .limit(bindparam("most"))
)
_WAITING_CHILDREN = (
    select(Job)
    .join(Dependency, Dependency.job_id == Job.id)
    .where(Dependency.parent_id == bindparam("id"), Job.status == "pending")
)
_GROUPS = select(Group).where(Group.id.in_(bindparam("ids", expanding=True)))


def lock_queue(session: Session) -> Installation:
    """Taken first by every transaction that changes a job's status or reserves money."""
    return session.scalars(_LOCK).one()


def outdate_plans(locked: Installation, planned_at: float = 0) -> None:
    """Have every plan that was made before now be refused when it comes to be applied."""
    locked.matched_at = max(planned_at, math.nextafter(locked.matched_at, math.inf))


def installation(session: Session) -> Installation:
    return session.scalars(_INSTALLATION).one()


def by_id(session: Session, ids: Collection[str]) -> dict[str, Job]:
    """The jobs with these ids as they are now."""
    return {job.id: job for job in session.scalars(_BY_IDS, {"ids": list(ids)})} if ids else {}


def running_by_group(session: Session, group_ids: Collection[str]) -> dict[str | None, int]:
    """Groups with no running job are left out."""
    return dict(session.execute(_RUNNING, {"ids": list(group_ids)}).all()) if group_ids else {}


def add(session: Session, rows: Sequence[dict[str, Any]], parents: Collection[str]) -> None:
    session.connection().execute(_ADD, rows)
    if parents:
        links = [{"job_id": row["id"], "parent_id": parent} for row in rows for parent in parents]
        session.connection().execute(insert(Dependency), links)


def get(session: Session, job_id: str) -> Job:
    return session.scalars(_GET, {"id": job_id}).one()


def holder_of_id(session: Session, job_or_group_id: str) -> str | None:
    """The owner of the job or group, even a removed one. None if the id is free."""
    return session.connection().scalar(_HOLDER, {"id": job_or_group_id})


def owned_by(owner: str | None, model: type[Owned] = Job) -> ColumnElement[bool]:
    """None stands for any owner, here and wherever a query takes one."""
    return true() if owner is None else model.owner == owner


def owner_of(session: Session, job_id: str) -> str | None:
    """None unless a job that is not removed has exactly this id."""
    return session.connection().scalar(_OWNER, {"id": job_id})


def ids_starting(session: Session, prefix: str, limit: int, owner: str | None) -> list[str]:
    """Ids of jobs and groups; only the exact one where there is one."""
    jobs = select(Job.id).where(~Job.removed, owned_by(owner))
    groups = select(Group.id).where(owned_by(owner, Group))
    exact = jobs.where(Job.id == prefix).union_all(groups.where(Group.id == prefix))
    near = jobs.where(Job.id.startswith(prefix, autoescape=True)).union_all(
        groups.where(Group.id.startswith(prefix, autoescape=True))
    )
    return list(session.scalars(exact)) or list(session.scalars(near.limit(limit)))


def newest_named(session: Session, name: str, owner: str | None) -> str | None:
    """The id of the newest job or group with this name."""
    job = (
        select(Job.created_at, Job.id)
        .where(Job.name == name, ~Job.removed, owned_by(owner))
        .order_by(Job.seq.desc())
    )
    has_jobs = select(Job.id).where(Job.group_id == Group.id, ~Job.removed).exists()
    group = select(Group.created_at, Group.id).where(Group.name == name, has_jobs)
    group = group.where(owned_by(owner, Group))
    found = [*session.execute(group), *session.execute(job.limit(1))]
    return str(max(found, key=lambda row: row[0])[1]) if found else None


def unfinished_of(session: Session, owner: str) -> Sequence[str]:
    """The ids of an owner's groups and single jobs that have not ended."""
    query = select(func.coalesce(Job.group_id, Job.id)).distinct()
    return session.scalars(query.where(Job.owner == owner, Job.status.not_in(ENDED))).all()


def running_by_stage(session: Session, group_id: str) -> dict[str | None, tuple[int, int]]:
    """A group's running jobs, and the reusable rentals that they are on. A sweep is stage None."""
    machine = case((Instance.reuse_key.is_not(None), Instance.id))
    rows = select(Job.origin["stage"].as_string().label("stage"), machine.label("machine"))
    rows = rows.select_from(join(Instance, Allocation).join(Attempt)).join(
        Job, Job.id == Attempt.job_id
    )
    live = rows.where(Attempt.live, Attempt.rank == 0, Attempt.group_id == group_id).subquery()
    query = select(live.c.stage, func.count(), func.count(live.c.machine.distinct()))
    found = session.execute(query.group_by(live.c.stage))
    return {stage: (running, machines) for stage, running, machines in found}


def among(ids: Collection[str]) -> ColumnElement[bool]:
    """The jobs with these ids, and those in groups with these ids."""
    return or_(Job.id.in_(ids), Job.group_id.in_(ids)) & ~Job.removed


def members(session: Session, ids: Collection[str], *statuses: str) -> Sequence[Job]:
    query = select(Job).where(among(ids)).order_by(Job.seq)
    return session.scalars(query.where(Job.status.in_(statuses)) if statuses else query).all()


def _listed(ids: Collection[str] | None, search: str, owner: str | None) -> ColumnElement[bool]:
    listed = (~Job.removed if ids is None else among(ids)) & owned_by(owner)
    return listed & Job.name.icontains(search, autoescape=True) if search else listed


def counts(
    session: Session, ids: Collection[str] | None = None, search: str = "", owner: str | None = None
) -> dict[str, int]:
    query = select(Job.status, func.count()).group_by(Job.status)
    found = dict(session.execute(query.where(_listed(ids, search, owner))).all())
    return {status: found.get(status, 0) for status in _STATUSES}


def counts_with_own(session: Session, owner: str) -> tuple[dict[str, int], dict[str, int]]:
    """Everyone's counts and one owner's, in one pass over the table."""
    query = select(Job.status, func.count(), func.count().filter(Job.owner == owner))
    everyone, own = dict.fromkeys(_STATUSES, 0), dict.fromkeys(_STATUSES, 0)
    for status, total, theirs in session.execute(query.where(~Job.removed).group_by(Job.status)):
        everyone[status], own[status] = total, theirs
    return everyone, own


def newest(
    session: Session,
    ids: Collection[str] | None,
    statuses: Collection[str],
    limit: int | None,
    offset: int = 0,
    search: str = "",
    owner: str | None = None,
) -> Sequence[Job]:
    query = select(Job).where(_listed(ids, search, owner))
    if statuses:
        query = query.where(Job.status.in_(statuses))
    return session.scalars(query.order_by(Job.seq.desc()).limit(limit).offset(offset)).all()


def heads_of_lines(session: Session) -> list[tuple[Job, int]]:
    """The oldest job of each shape that is ready to run, and how many share the shape."""
    return [(job, length) for job, length in session.execute(_HEADS)]


def line(session: Session, head: Job, length: int) -> Iterator[Job]:
    """A shape's jobs, oldest first, read only as far as they are taken."""
    yield head
    shape, last, taken = head.shape, head, 1
    while taken < length:
        values = {"shape": shape, "seq": last.seq, "most": min(4 * taken, 500)}
        page = session.scalars(_BEHIND, values).all()
        if not page:
            return
        yield from page
        last, taken = page[-1], taken + len(page)


def shape_reasons(session: Session) -> dict[str, str | None]:
    return dict(session.execute(_SHAPE_REASONS).all())


def replace_shape_reasons(session: Session, reasons: dict[str, str]) -> None:
    stored = shape_reasons(session)
    if outdated := [key for key, reason in stored.items() if reasons.get(key) != reason]:
        session.execute(delete(Shape).where(Shape.key.in_(outdated)))
    for key, reason in reasons.items():
        if stored.get(key) != reason:
            insert_missing(session, Shape, key=key, reason=reason)


def waiting_children(session: Session, parent_id: str) -> Sequence[Job]:
    return session.scalars(_WAITING_CHILDREN, {"id": parent_id}).all()


def unfinished_children(session: Session, parent_id: str) -> Sequence[Job]:
    query = select(Job).join(Dependency, Dependency.job_id == Job.id)
    return session.scalars(
        query.where(Dependency.parent_id == parent_id, Job.status.not_in(ENDED))
    ).all()


def _has_awaited_outputs() -> ColumnElement[bool]:
    """Of a `Job`: whether an unfinished job comes after it, and takes another's outputs."""
    child = aliased(Job)
    waiting = select(Dependency).join(child, child.id == Dependency.job_id)
    waiting = waiting.where(
        child.status.in_(("pending", "running")), child.origin["reads_outputs"].as_boolean()
    )
    return waiting.where(Dependency.parent_id == Job.id).exists()


def with_awaited_outputs(session: Session, ids: Collection[str]) -> Sequence[str]:
    """Of these jobs and groups, the jobs whose outputs an unfinished job may need."""
    is_named = or_(Job.id.in_(ids), Job.group_id.in_(ids))
    return session.scalars(select(Job.id).where(is_named, _has_awaited_outputs())).all()


def cancel_childless(
    session: Session, ids: Collection[str], reason: str, now: float
) -> Sequence[str]:
    """Waiting jobs that nothing waits for, in one statement, since a sweep has many."""
    check_transition(JobStatus, JobStatus.PENDING, JobStatus.CANCELLED)
    has_children = select(Dependency).where(Dependency.parent_id == Job.id).exists()
    statement = (
        update(Job)
        .where(among(ids), Job.status == "pending", ~has_children)
        .values(status="cancelled", reason=reason, finished_at=now)
    )
    return session.connection().scalars(statement.returning(Job.id)).all()


def parents(session: Session, job_id: str) -> Sequence[Job]:
    query = select(Job).join(Dependency, Dependency.parent_id == Job.id)
    return session.scalars(query.where(Dependency.job_id == job_id)).all()


def groups(session: Session, ids: Collection[str]) -> Sequence[Group]:
    return session.scalars(_GROUPS, {"ids": list(ids)}).all() if ids else []


def latest_batch(session: Session, batch_key: str) -> Group | None:
    query = select(Group).where(Group.batch_key == batch_key).order_by(Group.created_at.desc())
    return session.scalars(query).first()


def save_checkpoint(session: Session, job_id: str, pointer: str, work_s: float) -> None:
    session.execute(
        update(Job)
        .where(Job.id == job_id)
        .values(previous_checkpoint=Job.checkpoint, checkpoint=pointer, saved_work_s=work_s)
    )


def change(session: Session, job_id: str, **values: Any) -> None:
    session.execute(update(Job).where(Job.id == job_id).values(values))


def expired(session: Session, finished_before: float, limit: int) -> Sequence[Job]:
    """Ended jobs whose artifacts are due for deletion."""
    due = or_(Job.finished_at < finished_before, Job.removed)
    return session.scalars(
        select(Job).where(due, ~Job.pruned, ~_has_awaited_outputs()).limit(limit)
    ).all()


def inputs_in_use(session: Session, pointer: str) -> bool:
    return bool(session.scalar(select(func.count()).where(Job.inputs == pointer, ~Job.pruned)))


def anything_to_do(session: Session) -> bool:
    """A pool host that stays dead is no reason to keep workers up; a rental is."""
    pending = select(Job.seq).where(Job.status == "pending").exists()
    live = select(Attempt.id).where(Attempt.live).exists()
    rented = select(Instance.id).where(Instance.closed_at.is_(None), Instance.rental).exists()
    return bool(session.scalar(select(pending | live | rented)))


def unfinished_specs(session: Session) -> Sequence[Json]:
    """One spec for each shape of the jobs that wait or run."""
    unfinished = Job.status.in_(("pending", "running"))
    one_of_each = select(func.min(Job.seq)).where(unfinished).group_by(Job.shape)
    return session.scalars(select(Job.spec).where(Job.seq.in_(one_of_each))).all()


def any_pending(session: Session) -> bool:
    return bool(session.scalar(select(select(Job.seq).where(*_READY).exists())))


def environments_in_use(session: Session) -> set[str]:
    query = select(Job.origin["environment_file"].as_string()).where(~Job.pruned).distinct()
    return set(session.scalars(query))
