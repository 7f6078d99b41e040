"""Which stored inputs a new job may share.

Their files are deleted after the last job that uses them is pruned, outside any transaction. So a
pointer is retired at that moment for good, and the same inputs are then stored under the next one.
"""

from collections.abc import Sequence
from itertools import count

from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from gpusched.store.models import Job

_RETIRED = select(Job.inputs).group_by(Job.inputs).having(func.count(case((~Job.pruned, 1))) == 0)


def is_retired(session: Session, pointer: str) -> bool:
    """A no holds for as long as the queue is locked."""
    return session.scalar(_RETIRED.where(Job.inputs == pointer)) is not None


def recent(session: Session, limit: int, owner: str) -> Sequence[str]:
    """The pointers that this owner used last, and are not retired."""
    query = select(Job.inputs).where(Job.inputs.is_not(None), ~Job.pruned, Job.owner == owner)
    query = query.group_by(Job.inputs)
    return list(map(str, session.scalars(query.order_by(func.max(Job.seq).desc()).limit(limit))))


def usable_pointer(session: Session, first: str) -> str:
    """The first of `first`, `first-2` and so on that is not retired."""
    retired = set(session.scalars(_RETIRED.where(Job.inputs.startswith(first))))
    pointers = (f"{first}-{number}" if number > 1 else first for number in count(1))
    return next(pointer for pointer in pointers if pointer not in retired)
