"""Queries about instances and their claims."""

from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from typing import Any

from sqlalchemy import bindparam, case, delete, func, select, update
from sqlalchemy.orm import Session

from gpusched.store.database import insert_missing
from gpusched.store.models import Attempt, Claim, Instance
from gpusched.store.orders import HELD, WITH_HOLDER
from gpusched.store.states import InstanceState

_RENTALS = select(func.count()).where(HELD, Instance.rental)
_CLAIMS = select(Claim.provider, Claim.key)
_RELEASE = delete(Claim).where(Claim.instance_id == bindparam("instance_id"))
_OPEN_AT_PROVIDER = select(
    *(Instance.id, Instance.label, Instance.state, Instance.account, Instance.offer_id),
    *(Instance.machine_id, Instance.machine_state, Instance.seen_at, Instance.changed_at),
    *(Instance.billed_usd, Instance.rent_usd_per_hour, Instance.disk_usd_per_hour),
).where(HELD, Instance.provider == bindparam("provider"))


def open_rentals(session: Session) -> int:
    return session.connection().scalar(_RENTALS) or 0


def ending_rentals(session: Session) -> int:
    return session.scalar(_RENTALS.where(Instance.state == InstanceState.TERMINATING)) or 0


def by_owner(session: Session) -> Sequence[tuple[str, int, int]]:
    """Each owner's open instances, slots included, and how many of them are being ended."""
    ending = func.count(case((Instance.state == InstanceState.TERMINATING, 1)))
    query = select(Attempt.owner, func.count(), ending).select_from(WITH_HOLDER).where(HELD)
    return session.execute(query.group_by(Attempt.owner)).all()


def last_given_at(session: Session, owner: str) -> float:
    """When a job of this owner last got a machine."""
    return session.scalar(select(func.max(Attempt.created_at)).where(Attempt.owner == owner)) or 0


def timer_at(session: Session, instance_id: str) -> float | None:
    return session.scalar(select(Instance.timer_at).where(Instance.id == instance_id))


def gpu_claims(instance_id: str, gpus: Iterable[int]) -> list[str]:
    return [f"gpu {index} of {instance_id}" for index in gpus]


def release_gpus(session: Session, instance_id: str, gpus: Iterable[int]) -> None:
    statement = _RELEASE.where(Claim.key.in_(gpu_claims(instance_id, gpus)))
    session.connection().execute(statement, {"instance_id": instance_id})


def claims(session: Session) -> set[tuple[str, str]]:
    """The provider and key of every claim that is held."""
    return {(provider, key) for provider, key in session.connection().execute(_CLAIMS)}


def release_claims(session: Session, instance_id: str) -> None:
    session.connection().execute(_RELEASE, {"instance_id": instance_id})


def reclaim(session: Session, instance: Instance, keys: Iterable[str]) -> None:
    """Take back those of an instance's released claims that are still free."""
    for key in keys:
        insert_missing(session, Claim, provider=instance.provider, key=key, instance_id=instance.id)


def busy_hosts(session: Session) -> set[tuple[str, str]]:
    query = select(Instance.provider, Instance.host_id).where(HELD).distinct()
    return {(provider, host) for provider, host in session.connection().execute(query) if host}


def open_at(session: Session, provider: str) -> Sequence[Any]:
    """The columns that are compared with the provider's listing."""
    return session.connection().execute(_OPEN_AT_PROVIDER, {"provider": provider}).all()


def providers_in_use(session: Session) -> set[str]:
    return set(session.scalars(select(Instance.provider).where(HELD).distinct()))


def by_label(session: Session, label: str) -> Instance | None:
    return session.scalars(select(Instance).where(Instance.label == label)).one_or_none()


def by_machine(session: Session, provider: str, machine_id: str) -> Instance | None:
    query = select(Instance).where(Instance.provider == provider, Instance.machine_id == machine_id)
    return session.scalars(query.order_by(Instance.created_at.desc())).first()


def changed_at(session: Session, instance_id: str) -> float | None:
    return session.scalar(select(Instance.changed_at).where(Instance.id == instance_id))


def set_running_bills(session: Session, bills: Collection[tuple[str, Decimal]]) -> None:
    """Store the provider's running totals, given with the ids of open instances."""
    if bills:
        statement = update(Instance).where(Instance.id == bindparam("instance_id"), HELD)
        rows = [{"instance_id": instance_id, "billed_usd": usd} for instance_id, usd in bills]
        session.connection().execute(statement, rows)


def rename_account(session: Session, provider: str, old: str, new: str) -> None:
    same = (Instance.provider == provider, Instance.account == old, HELD)
    session.connection().execute(update(Instance).where(*same).values(account=new))


def awaiting_bills(session: Session, closed_after: float) -> Sequence[Instance]:
    unbilled = (Instance.rental, Instance.machine_id.is_not(None), ~Instance.bill_final)
    return session.scalars(
        select(Instance).where(Instance.closed_at > closed_after, *unbilled)
    ).all()


def billing(session: Session) -> Sequence[tuple[str, str | None, Decimal]]:
    """The provider, the machine's id and the rate of each rental that is not confirmed gone."""
    rates = Instance.rent_usd_per_hour, Instance.disk_usd_per_hour
    query = select(Instance.provider, Instance.machine_id, *rates).order_by(Instance.created_at)
    is_up = (Instance.closed_at.is_(None), Instance.rental, Instance.machine_id.is_not(None))
    found = session.execute(query.where(*is_up))
    return [(provider, id, rent + disk) for provider, id, rent, disk in found]
