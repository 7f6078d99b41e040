"""Finding a job or a group by its id, its name, or a unique prefix of its id."""

import hashlib
import re
import shlex

from gpusched.errors import InputError
from gpusched.runtime import Runtime
from gpusched.services.caller import Caller
from gpusched.store import Session, jobs

MOST_COMPLETIONS = 200


class UnknownId(InputError):
    pass


def resolve(session: Session, prefix: str) -> str:
    """The full id. A name means the newest job or group of that name, and wins over a prefix."""
    found = jobs.ids_starting(session, prefix, 4) if prefix and prefix.isprintable() else []
    if prefix.isprintable() and found != [prefix] and (named := jobs.newest_named(session, prefix)):
        return named
    # A removed group keeps its row for its costs; with no jobs, it would look successful.
    for group in jobs.groups(session, found):
        if not any(jobs.counts(session, [group.id]).values()):
            found.remove(group.id)
    if not found:
        raise UnknownId(
            f"no job or group has the id or name {prefix!r}; `gpusched status` lists them"
        )
    if len(found) > 1:
        raise InputError(f"{prefix!r} matches several ids ({', '.join(found)}); give more of it")
    return found[0]


def find(runtime: Runtime, prefix: str) -> str:
    """`resolve`, in a transaction of its own."""
    with runtime.db.read() as session:
        return resolve(session, prefix)


def find_job(runtime: Runtime, prefix: str) -> str:
    """Like `find`, but a group is an error."""
    with runtime.db.read() as session:
        if jobs.groups(session, [target := resolve(session, prefix)]):
            raise InputError(f"{target} is a group; name one of its jobs")
    return target


def completions(caller: Caller, typed: str) -> list[str]:
    """Of the newest jobs and their groups. Where there is no database yet, none is made."""
    settings = caller.settings
    if settings.database_url is None and not (settings.home / "gpusched.db").exists():
        return []
    with caller.runtime.db.read() as session:
        found = jobs.newest(session, None, (), MOST_COMPLETIONS)
        groups = jobs.groups(session, {job.group_id for job in found if job.group_id})
    words = [word for each in groups for word in (each.name, each.id)]
    words += [word for each in found for word in (each.name, each.id)]
    # A shell puts the word on the command line as it is.
    return [w for w in dict.fromkeys(words) if w.startswith(typed) and shlex.quote(w) == w]


def was_used(runtime: Runtime, id: str) -> bool:
    """Whether a job or a group, even a removed one, has exactly this id."""
    with runtime.db.read() as session:
        return jobs.exists(session, id)


def job_id_for(task_id: str) -> str:
    is_plain = re.fullmatch(r"\w[\w.-]{0,99}", task_id, re.ASCII)
    return task_id if is_plain else hashlib.sha256(task_id.encode()).hexdigest()[:32]
