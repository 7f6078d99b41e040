"""Finding a job or a group by its id, its name, or a unique prefix of its id."""

from gpusched.actor import Actor
from gpusched.errors import InputError, NotFound
from gpusched.results import Task
from gpusched.runtime import Runtime
from gpusched.store import Session, jobs
from gpusched.text import job_id_for

MOST_NAMES = 200


def resolve(session: Session, prefix: str, actor: Actor) -> str:
    """The full id. A name means the newest job or group of that name, and wins over a prefix.

    Every service that takes an id passes it through here, which keeps members to their own jobs.
    An admin's own come first, so that nobody can put a job in the place of theirs.
    """
    if not (prefix and prefix.isprintable()):
        found = []
    elif jobs.owner_of(session, prefix) == actor.name:
        return prefix
    else:
        found = _matching(session, prefix, actor.name)
        found = found or (_matching(session, prefix, None) if actor.is_admin else [])
    if not found:
        raise NotFound(
            f"no job or group has the id or name {prefix!r}; `gpusched status` lists them"
        )
    if len(found) > 1:
        raise InputError(f"{prefix!r} matches several ids ({', '.join(found)}); give more of it")
    return found[0]


def _matching(session: Session, prefix: str, owner: str | None) -> list[str]:
    found = jobs.ids_starting(session, prefix, 4, owner)
    if found != [prefix] and (named := jobs.newest_named(session, prefix, owner)):
        return [named]
    # A removed group keeps its row for its costs; with no jobs, it would look successful.
    for group in jobs.groups(session, found):
        if not any(jobs.counts(session, [group.id]).values()):
            found.remove(group.id)
    return found


def find(runtime: Runtime, prefix: str) -> str:
    """`resolve`, in a transaction of its own."""
    with runtime.db.read() as session:
        return resolve(session, prefix, runtime.actor)


def find_job(runtime: Runtime, prefix: str) -> str:
    """Like `find`, but a group is an error."""
    with runtime.db.read() as session:
        if jobs.groups(session, [target := resolve(session, prefix, runtime.actor)]):
            raise InputError(f"{target} is a group; name one of its jobs")
    return target


def recent_names(runtime: Runtime) -> list[str]:
    """The names and ids of the newest jobs and their groups."""
    with runtime.db.read() as session:
        found = jobs.newest(session, None, (), MOST_NAMES, owner=runtime.actor.scope)
        groups = jobs.groups(session, {job.group_id for job in found if job.group_id})
    words = [word for each in groups for word in (each.name, each.id)]
    return words + [word for each in found for word in (each.name, each.id)]


def task(runtime: Runtime, task_id: str) -> Task:
    """What is known under exactly this id, even of a removed job."""
    id = job_id_for(task_id)
    with runtime.db.read() as session:
        holder = jobs.holder_of_id(session, id)
        was_stored = holder is not None and runtime.actor.scope in (None, holder)
        return {"was_stored": was_stored, "counts": jobs.counts(session, [id] * was_stored)}


def check_node(runtime: Runtime, job_id: str, node: int) -> None:
    if node:
        with runtime.db.read() as session:
            nodes = jobs.get(session, job_id).spec.get("nodes", 1)
        if not 0 < node < nodes:
            has = f"the nodes 0 to {nodes - 1}" if nodes > 1 else "only node 0"
            raise InputError(f"node: {job_id} has {has}")
