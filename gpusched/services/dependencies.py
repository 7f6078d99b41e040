"""The jobs that a new job comes after, and whose outputs it may take as inputs."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from gpusched.actor import Actor
from gpusched.artifacts.trees import is_within, joined
from gpusched.errors import InputError, NotFound
from gpusched.runtime import Runtime
from gpusched.services.ids import resolve
from gpusched.spec import JobSpec, PathRule
from gpusched.spec.stages import parents_of, require_output
from gpusched.store import Session, events, jobs
from gpusched.store.models import Job, Json

MOST_DEPENDENCIES = 1_000_000


def resolved(
    runtime: Runtime, spec: JobSpec, stages: Collection[str], *, is_uploaded: bool
) -> JobSpec:
    """The job with all its parents in `after`, and with ids in place of the names of jobs.

    No file of this computer becomes an input of a job that `is_uploaded`.
    """
    if not (names := parents_of(spec)):
        return spec
    with runtime.db.read() as session:
        ids = {
            name: name if name in stages else _find(session, spec, name, stages, runtime.actor)
            for name in names
        }
        inputs = [
            _from_job(session, rule, ids[rule.job], None if is_uploaded else runtime.host)
            if rule.job and rule.job not in stages
            else rule
            for rule in spec.inputs
        ]
    return spec.model_copy(
        update={"after": tuple(dict.fromkeys(ids.values())), "inputs": tuple(inputs)}
    )


def _find(session: Session, spec: JobSpec, name: str, stages: Collection[str], actor: Actor) -> str:
    field = "after" if name in spec.after else "inputs"
    try:
        return resolve(session, name, actor)
    except NotFound as error:
        if not stages:
            raise NotFound(f"{field}: {error}") from None
        close = get_close_matches(name, stages, 1)
        advice = (
            f"did you mean {close[0]}?" if close else f"the stages are {', '.join(sorted(stages))}"
        )
        raise NotFound(f"{field}: there is no stage or job {name!r}; {advice}") from None
    except InputError as error:
        raise InputError(f"{field}: {error}") from None


def _from_job(session: Session, rule: PathRule, parent_id: str, host: str | None) -> PathRule:
    parents = jobs.members(session, [parent_id])
    problems = []
    for parent in {each.shape: each for each in parents}.values():
        try:
            require_output(rule, JobSpec.model_validate({"command": ":"} | parent.spec))
        except InputError as error:
            problems.append(error)
        else:
            break
    else:
        raise problems[0]
    (parent, *others) = parents
    if parent.status == "completed" and not (others or parent.outputs or parent.pruned):
        return _left_in_place(rule, parent, host)
    return replace(rule, job=parent_id)


def _left_in_place(rule: PathRule, parent: Job, host: str | None) -> PathRule:
    """A job that ran in its caller's folder has stored no outputs, so they are read from there."""
    if host is None or parent.origin.get("host") != host:
        raise InputError(
            f"inputs: the outputs of {parent.id} are only on {parent.origin.get('host')}"
        )
    path = rule.src
    for output in JobSpec.model_validate(parent.spec).outputs:
        if is_within(rule.src, landing := output.dst or output.src):
            path = joined(output.src, posixpath.relpath(rule.src, landing))
    return PathRule(joined(parent.origin["folder"], path), rule.dst or rule.src, rule.exclude)


def add_jobs(
    session: Session,
    rows: Sequence[Json],
    spec: JobSpec,
    by_stage: Mapping[str | None, Sequence[str]],
    now: float,
    actor: Actor,
) -> None:
    """Insert the rows of one stage or submission. Needs the queue's lock if they have parents."""
    outside = [name for name in spec.after if name not in by_stage]
    parents = jobs.members(session, outside) if outside else []
    if removed := set(outside) - {id for each in parents for id in (each.id, each.group_id)}:
        raise InputError(f"after: {min(removed)} was removed")
    if ended := [parent for parent in parents if parent.status in ("failed", "cancelled")]:
        raise InputError(f"after: {ended[0].id} is {ended[0].status}; retry it first")
    read = {rule.job for rule in spec.job_inputs}
    if gone := [each for each in parents if each.pruned and read & {each.id, each.group_id}]:
        raise InputError(f"inputs: the outputs of {gone[0].id} are past GPUSCHED_RETENTION")
    earlier = [job_id for name in spec.after for job_id in by_stage.get(name, ())]
    if (len(parents) + len(earlier)) * len(rows) > MOST_DEPENDENCIES:
        raise InputError(f"after: over {MOST_DEPENDENCIES:,} dependencies; put one job in between")
    unfinished = len(earlier) + sum(parent.status != "completed" for parent in parents)
    rows = [row | {"unfinished_parents": unfinished} for row in rows]
    jobs.add(session, rows, [*earlier, *(parent.id for parent in parents)])
    events.record_for_each(
        session, now, "queued", actor.signed("queued"), (row["id"] for row in rows)
    )
