"""Books traffic that no step of its own order has committed."""

from gpusched.billing import booking, metering
from gpusched.remote.channel import Traffic
from gpusched.runtime import Runtime
from gpusched.store import jobs, orders


def book_traffic(runtime: Runtime, order_id: str, traffic: Traffic) -> None:
    if not (traffic.sent or traffic.received):
        return
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        (order,) = orders.lock(session, [order_id])
        metering.add_traffic(order.instance, traffic)
        if order.instance.closed_at is not None:
            (last,) = orders.lock_on_instances(session, [order.instance.id])
            booking.rebook_traffic(session, last, runtime.now())
