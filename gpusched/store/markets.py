"""What is known of each provider: its last scan, its health, its orphans and its hosts."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from gpusched.placement.memory import Observation
from gpusched.store.database import insert_missing
from gpusched.store.models import Job, Json, Observed, Orphan, ProviderState

REMEMBERED = 20_000
_STATES = select(ProviderState).order_by(ProviderState.name)
_ORPHANS = select(Orphan)


def state(session: Session, name: str) -> ProviderState:
    """The row, locked, and made if this is the first word of that provider."""
    insert_missing(session, ProviderState, name=name)
    return session.get_one(ProviderState, name, with_for_update=True)


def find_state(session: Session, name: str) -> ProviderState | None:
    return session.get(ProviderState, name)


def states(session: Session) -> Sequence[ProviderState]:
    return session.scalars(_STATES).all()


def active_specs(session: Session) -> list[tuple[Json, bool]]:
    """A spec for each shape of the jobs that are ready or running, and whether they wait."""
    active = (Job.status.in_(("pending", "running")), Job.unfinished_parents == 0)
    one_of_each = select(func.min(Job.seq)).where(*active).group_by(Job.shape, Job.status)
    rows = session.execute(select(Job.spec, Job.status).where(Job.seq.in_(one_of_each)))
    return [(spec, status == "pending") for spec, status in rows]


def paused(session: Session, now: float) -> set[str]:
    """The providers at which nothing is bought: for a while, or until an orphan is gone."""
    halted = {orphan.provider for orphan in orphans(session) if orphan.label}
    return halted | {state.name for state in states(session) if state.paused_until > now}


def orphans(session: Session, provider: str | None = None) -> Sequence[Orphan]:
    query = _ORPHANS.where(Orphan.provider == provider) if provider else _ORPHANS
    return session.scalars(query).all()


def forget_orphans(session: Session, provider: str, machine_ids: Collection[str]) -> None:
    gone = (Orphan.provider == provider, Orphan.machine_id.in_(machine_ids))
    session.execute(delete(Orphan).where(*gone))


def remember(session: Session, observations: Iterable[Observation]) -> None:
    session.add_all(Observed(**asdict(observation)) for observation in observations)


def observations(session: Session) -> list[Observation]:
    columns = [column for column in Observed.__table__.columns if column.key != "id"]
    query = select(*columns).order_by(Observed.id.desc()).limit(REMEMBERED)
    return [Observation(**row) for row in reversed(session.execute(query).mappings().all())]


def forget_observations(session: Session) -> None:
    oldest_kept = select(Observed.id).order_by(Observed.id.desc()).offset(REMEMBERED).limit(1)
    session.execute(delete(Observed).where(Observed.id < oldest_kept.scalar_subquery()))


def has_run(session: Session, work_digest: str) -> bool:
    runs = (Observed.what == "run_s", Observed.subject.startswith(work_digest))
    return bool(session.scalar(select(select(Observed.id).where(*runs).exists())))
