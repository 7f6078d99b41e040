"""Closes orders, and turns their costs into charges. All of it needs the queue's lock."""

from dataclasses import asdict, replace

from gpusched.billing import budgets, metering, shares
from gpusched.billing.metering import Cost
from gpusched.store import Session, instances, orders, steps
from gpusched.store.models import Charge
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, InstanceState


def leave(session: Session, order: Order, now: float, needed_until: float | None = None) -> None:
    """Close an order whose instance stays, for other orders or for a next one."""
    instance, _, allocation = order
    _charge(order, shares.leave(order, now, needed_until), now)
    allocation.left_at, allocation.last_error = now, None
    if allocation.state != AllocationState.LOST:
        allocation.state = AllocationState.DONE
    steps.suspend(allocation)
    if allocation.gpus:
        instances.release_gpus(session, instance.id, allocation.gpus)
    budgets.settle(session, order, now)


def close(session: Session, order: Order, now: float) -> None:
    """Close an instance together with its last order."""
    instance = order.instance
    if instance.held_from is not None:
        instance.held_until = instance.held_until or now
    _charge(order, shares.cost(order, now), now)
    instance.state, instance.closed_at = InstanceState.TERMINATED, now
    instance.lease_until, instance.next_run_at, instance.last_error = 0, None, None
    instances.release_claims(session, instance.id)
    settle(session, order, now)


def settle(session: Session, last: Order, now: float) -> None:
    """Charge a closed instance's cost, or its bill, to the budgets of its orders."""
    billed_usd, everyone = last.instance.billed_usd, [last]
    if last.instance.split and billed_usd is not None:
        session.flush()
        everyone = orders.lock_all_on(session, last.instance.id)
        parts = shares.divide(billed_usd, {o.id: shares.cost(o, now).total for o in everyone})
        for order in everyone:
            order.allocation.billed_usd = parts[order.id]
    for order in everyone:
        budgets.settle(session, order, now)


def rebook_traffic(session: Session, last: Order, now: float) -> None:
    """For traffic that was added after the instance closed."""
    traffic = metering.traffic_usd(last.instance) - shares.booked_to_others(last).traffic
    _charge(last, replace(shares.cost(last, now), traffic=traffic), now)
    settle(session, last, now)


def _charge(order: Order, final: Cost, now: float) -> None:
    if final != Cost():
        began, until = shares.period(order, now)
        order.attempt.charges = [
            Charge(
                instance_id=order.instance.id,
                kind=kind,
                usd=usd,
                billed_from=began,
                billed_until=until,
            )
            for kind, usd in asdict(final).items()
            if usd
        ]
