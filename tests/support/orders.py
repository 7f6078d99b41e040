"""Writes and reads the rows of orders directly, for states that no test has the time to reach."""

from decimal import Decimal

from sqlalchemy import select

from gpusched.store import orders
from gpusched.store.models import Allocation, Attempt, Instance

_COLUMNS = {
    column.key: column
    for model in (Allocation, Attempt, Instance)  # the last wins where they share a name
    for column in model.__table__.columns
}
# One flat row for each order.
ORDER_ROWS = (
    select(
        *_COLUMNS.values(),
        Allocation.state.label("allocation_state"),
        Allocation.id.label("order_id"),
        Attempt.created_at.label("placed_at"),
    )
    .select_from(orders.JOINED)
    .order_by(Attempt.created_at)
)


def new_order(name, job_id, *, claims=(), attempt=(), allocation=(), **instance):
    """For `orders.add`: a rental that has only been requested, unless the columns say otherwise."""
    ids = {"id": name, "created_at": instance.get("created_at", 0)}
    rates = dict.fromkeys(("rent_usd_per_hour", "disk_usd_per_hour"), Decimal(0))
    offer = {"provider": "vast", "rental": True, "offer": {}, "offer_id": name, "kind": "spot"}
    links = dict.fromkeys(("id", "attempt_id", "instance_id", "folder"), name)
    return orders.NewOrder(
        ids | rates | offer | {"label": name, "holder_id": name, "state": "requested"} | instance,
        ids | {"job_id": job_id, "number": 1, "placement": {}} | dict(attempt),
        links | {"state": "pending"} | dict(allocation),
        [
            {"provider": instance.get("provider", "vast"), "key": key, "instance_id": name}
            for key in claims
        ],
    )
