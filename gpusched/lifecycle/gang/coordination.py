"""Stops all nodes when one fails, and wakes them when one has moved on."""

from gpusched.lifecycle import attempts
from gpusched.lifecycle.context import StepContext, brief
from gpusched.runtime import Runtime
from gpusched.store import orders, steps
from gpusched.store.orders import Order
from gpusched.store.states import EndReason


def _why_to_stop(order: Order) -> str | None:
    """Why the other nodes must stop, if they must. One that has succeeded stops none."""
    attempt = order.attempt
    if attempt.end_reason not in (None, EndReason.COMPLETED, EndReason.PEER_ENDED):
        return brief(f"stopped with the other nodes ({attempts.cause_in_words(order)})")
    if attempt.stop_reason not in (None, EndReason.PEER_ENDED):
        return brief(f"stopped with the other nodes ({attempt.stop_detail})")
    return None


def follow_peers(ctx: StepContext) -> None:
    """Before a step: take up a stop that the message for it did not bring."""
    attempt = ctx.attempt
    if attempt.end_reason and attempt.stop_reason == EndReason.PEER_ENDED:
        ctx.withdraw_stop(EndReason.PEER_ENDED)  # or it would hurry a fetch and end an inspection
    elif not (attempt.end_reason or attempt.stop_reason) and (
        why := next(filter(None, map(_why_to_stop, ctx.peers)), None)
    ):
        ctx.ask_to_stop(EndReason.PEER_ENDED, why)


def milestones(order: Order) -> tuple[object, ...]:
    """All that another node may be waiting for."""
    instance, attempt, allocation = order
    return (
        *(instance.machine_id, instance.private_address, allocation.state),
        *(attempt.end_reason, attempt.live, allocation.stop_sent_at),
    )


def tell_peers(runtime: Runtime, order: Order, peers: list[Order]) -> None:
    """After a step has committed. One transaction for each, so that two nodes cannot deadlock."""
    why = _why_to_stop(order)
    for peer in (each for each in peers if each.closed_at is None):
        with runtime.db.write() as session:
            locked, now = orders.lock(session, [peer.id]), runtime.now()
            attempt = locked[0].attempt
            if why and not (attempt.end_reason or attempt.stop_reason):
                messages = steps.ask_to_stop(locked, EndReason.PEER_ENDED, why, now)
            else:
                messages = steps.wake(locked, now)
        runtime.send_steps(messages)
