"""The jobs that `doctor --rent` made."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpusched.store.models import Job


def latest(session: Session, market: str) -> Job | None:
    """Among those that still have their log and transcript."""
    query = select(Job).where(
        Job.origin["trial"].as_boolean(),
        Job.spec["providers"][0].as_string() == market,
        ~Job.pruned,
        ~Job.removed,
    )
    return session.scalars(query.order_by(Job.seq.desc()).limit(1)).first()
