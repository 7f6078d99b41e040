"""What workers share so that any number of them act as one."""

from collections.abc import Sequence

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from gpusched.store.database import insert_missing
from gpusched.store.models import Duty, Quota, RateLimit, Worker


def begin_duty(session: Session, name: str, now: float, gap_s: float, lease_s: float) -> bool:
    insert_missing(session, Duty, name=name)
    statement = (
        update(Duty)
        .where(Duty.name == name, Duty.started_at <= now - gap_s, Duty.busy_until <= now)
        .values(started_at=now, busy_until=now + lease_s)
    )
    return session.scalar(statement.returning(Duty.name)) is not None


def renew_duty(session: Session, name: str, started_at: float, until: float) -> None:
    mine = (Duty.name == name, Duty.started_at == started_at, Duty.busy_until > 0)
    session.execute(update(Duty).where(*mine).values(busy_until=until))


def end_duty(session: Session, name: str, started_at: float) -> None:
    mine = (Duty.name == name, Duty.started_at == started_at)
    session.execute(update(Duty).where(*mine).values(busy_until=0))


def duty_began_at(session: Session, name: str) -> float:
    return session.scalar(select(Duty.started_at).where(Duty.name == name)) or 0


def rate_limit(session: Session, bucket: str) -> RateLimit:
    insert_missing(session, RateLimit, bucket=bucket)
    return session.get_one(RateLimit, bucket, with_for_update=True)


def bucket_free_at(session: Session, bucket: str) -> float:
    return session.scalar(select(RateLimit.free_at).where(RateLimit.bucket == bucket)) or 0


def find_quota(session: Session, name: str) -> Quota | None:
    return session.get(Quota, name)


def set_quota(
    session: Session, name: str, allowance: int, remaining: int, resets_at: float
) -> None:
    stated = {"allowance": allowance, "remaining": remaining, "resets_at": resets_at}
    insert_missing(session, Quota, name=name, **stated)
    session.execute(update(Quota).where(Quota.name == name).values(**stated))


def announce_worker(
    session: Session, host: str, pid: int, alive_until: float, secrets: list[str] | None = None
) -> None:
    session.merge(Worker(host=host, pid=pid, alive_until=alive_until, secrets=secrets))


def workers(session: Session, now: float) -> Sequence[Worker]:
    return session.scalars(select(Worker).where(Worker.alive_until > now)).all()


def forget_workers(session: Session, before: float) -> None:
    session.execute(delete(Worker).where(Worker.alive_until < before))
