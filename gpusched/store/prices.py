"""Price history and alerts."""

import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import groupby
from operator import itemgetter

from sqlalchemy import delete, func, select, text, update
from sqlalchemy.orm import Session, aliased

from gpusched.store.models import Alert, PricePoint, PriceSeries

HOUR, DAY = 3600, 86400
# (older than, keep one point per)
ROLL_UP = ((6 * HOUR, 900), (7 * DAY, 2 * HOUR), (30 * DAY, DAY))
KEPT_S = 366 * DAY

SeriesKey = tuple[str, int, str]  # GPU, count, kind


def series(session: Session, provider: str | None = None) -> Sequence[PriceSeries]:
    query = select(PriceSeries).order_by(PriceSeries.gpu, PriceSeries.gpu_count)
    return session.scalars(
        query.where(PriceSeries.provider == provider) if provider else query
    ).all()


def record(
    session: Session,
    provider: str,
    lowest: Mapping[SeriesKey, tuple[Decimal, int]],
    looked_for: Callable[[str, int, str], bool],
    now: float,
    life_s: float = math.inf,
) -> None:
    """Store one scan's lowest price and stock per series.

    A point is added for a change, and around a stretch of over `life_s` without a look.
    """
    known = {(each.gpu, each.gpu_count, each.kind): each for each in series(session, provider)}
    for gpu, count, kind in lowest.keys() - known.keys():
        new = PriceSeries(provider=provider, gpu=gpu, gpu_count=count, kind=kind, stock=0)
        new.seen_at = now
        session.add(known.setdefault((gpu, count, kind), new))
    session.flush()
    for key, each in known.items():
        # A narrow scan says nothing about the GPUs that it did not ask for.
        if key in lowest or looked_for(*key):
            price, each.stock = lowest.get(key, (None, 0))
            has_gap = now - each.seen_at > max(life_s, 2) and each.usd_per_hour is not None
            if has_gap:
                at, last = int(each.seen_at) + 1, each.usd_per_hour
                session.merge(PricePoint(series_id=each.id, at=at, usd_per_hour=last, unseen=True))
            each.seen_at = now
            if has_gap or price != each.usd_per_hour:
                each.usd_per_hour = price
                session.merge(PricePoint(series_id=each.id, at=int(now), usd_per_hour=price))


def history(
    session: Session, series_id: int, since: float, *, with_gaps: bool = False
) -> list[tuple[float, Decimal | None]]:
    """The changes since then, beginning with the price that stood at that time.

    None is out of stock. A price that nobody looked at is the last known, or None `with_gaps`.
    """
    mine = PricePoint.series_id == series_id
    standing = session.scalar(select(func.max(PricePoint.at)).where(mine, PricePoint.at <= since))
    query = select(PricePoint.at, PricePoint.usd_per_hour, PricePoint.unseen)
    query = query.where(mine, PricePoint.at >= (standing or 0)).order_by(PricePoint.at)
    steps = (
        (max(float(at), since), None if unseen and with_gaps else price)
        for at, price, unseen in session.execute(query)
    )
    return [next(run) for _, run in groupby(steps, itemgetter(1))]


def roll_up(session: Session, series_id: int, now: float) -> None:
    """Thin old points to the last one in each bucket."""
    mine = PricePoint.series_id == series_id
    later = aliased(PricePoint)
    for age_s, bucket_s in ROLL_UP:
        superseded = select(later.at).where(
            later.series_id == series_id,
            later.at > PricePoint.at,
            later.at < (PricePoint.at // bucket_s + 1) * bucket_s,
        )
        old = PricePoint.at < int(now - age_s)
        session.connection().execute(delete(PricePoint).where(mine, old, superseded.exists()))
    standing = select(func.max(later.at)).where(
        later.series_id == series_id, later.at < int(now - KEPT_S)
    )
    too_old = PricePoint.at < standing.scalar_subquery()
    session.connection().execute(delete(PricePoint).where(mine, too_old))


def repack(session: Session) -> None:
    """PostgreSQL never merges index pages, so thinning leaves a whole page to each old point."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(text("SET LOCAL lock_timeout = '2s'"))  # a backup may hold the table
        session.execute(text(f"LOCK TABLE {PricePoint.__tablename__}"))
        session.execute(text(f"REINDEX TABLE {PricePoint.__tablename__}"))


def alerts(session: Session) -> Sequence[Alert]:
    return session.scalars(select(Alert).order_by(Alert.created_at)).all()


def cross(session: Session, alert_id: str, below: bool) -> bool:
    """Move an alert to that side of its price. True for the one caller that moved it."""
    statement = update(Alert).where(Alert.id == alert_id, Alert.below != below).values(below=below)
    return session.scalar(statement.returning(Alert.id)) is not None
