"""Finds shared machines that are so empty that their jobs would be cheaper elsewhere."""

from collections import defaultdict
from collections.abc import Sequence

from gpusched.placement.plan import Capacity
from gpusched.scheduler import capacity, offer_cache
from gpusched.scheduler.deadlines import Review
from gpusched.scheduler.queue import base_shape
from gpusched.spec import JobSpec
from gpusched.store import markets, orders
from gpusched.store.models import Job
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState

LEAST_SAVING = 1.5  # times the cost of moving, since the time that is left is a guess


def orders_to_move(review: Review) -> dict[str, str]:
    """The id of each order to stop, and why. A machine's orders all move, or none does."""
    by_instance = defaultdict(list)
    for order, job in orders.packed(review.session):
        by_instance[order.instance.id].append((order, job))
    movable = [on_it for on_it in by_instance.values() if _can_move(review, on_it)]
    if not movable:
        return {}
    session, moves = review.session, dict[str, str]()
    room = capacity.read(review.runtime, session, markets.states(session), [], review.now)
    for on_it in movable:
        more_rentals = _rentals_if_cheaper(review, room, on_it)
        if more_rentals is not None and room.rentals + more_rentals <= room.max_rentals:
            room.rentals += more_rentals
            why = "moving: most of its machine's GPUs are unused, and a smaller one is cheaper"
            moves |= {order.id: why for order, _ in on_it}
    return moves


def _can_move(review: Review, on_it: Sequence[tuple[Order, Job]]) -> bool:
    """Only jobs that are known to write checkpoints, and that have had time to get company."""
    settled_at = review.now - 2 * review.runtime.settings.scan_interval
    in_use = sum(len(order.allocation.gpus or ()) for order, _ in on_it)
    return in_use < on_it[0][0].instance.offer["gpu_count"] and all(
        job.checkpoint
        and "deadline" not in job.spec
        and order.attempt.end_reason is None
        and order.allocation.state == AllocationState.RUNNING
        and (order.allocation.started_at or review.now) <= settled_at
        for order, job in on_it
    )


def _rentals_if_cheaper(
    review: Review, room: Capacity, on_it: Sequence[tuple[Order, Job]]
) -> int | None:
    """How many more rentals the move takes. None unless it pays."""
    runtime, order = review.runtime, on_it[0][0]
    snapshot = offer_cache.snapshot(runtime, review.session)
    shapes = {base_shape(job) for _, job in on_it}
    held_rate, options = float(order.instance.usd_per_hour), []
    left_s = min(_time_left_s(review, each) for each, _ in on_it)
    for sharing in {1, len(on_it) if len(shapes) == 1 else 1}:
        rate, moving, taken = 0.0, held_rate * runtime.wind_down_s, set[str]()
        for _, job in on_it[::sharing]:
            spec, key = JobSpec.model_validate(job.spec), f"{base_shape(job)} x{sharing}"
            ranking = snapshot.rank(snapshot.ranker, key, spec.packed(sharing), None, job)
            free = (c for c in ranking if not room.obstacle(c.offer, spec))
            if not (best := next((c for c in free if taken.isdisjoint(c.offer.claims)), None)):
                break
            taken.update(best.offer.claims)
            rate += float(best.usd_per_hour)
            moving += float(best.usd_per_hour) * (best.launch_s + spec.checkpoint_every / 2)
        else:
            saving = (held_rate - rate) * left_s - LEAST_SAVING * moving
            options.append((saving, len(on_it) // sharing - 1))
    saving, more_rentals = max(options, default=(0, 0))
    return more_rentals if saving > 0 else None


def _time_left_s(review: Review, order: Order) -> float:
    """Where nobody knows, a job is taken to be halfway through."""
    ran_s = review.now - (order.allocation.started_at or review.now)
    compute_s = order.attempt.placement.get("compute_s") or 0
    return float(compute_s - ran_s if compute_s > ran_s else ran_s + order.attempt.base_work_s)
