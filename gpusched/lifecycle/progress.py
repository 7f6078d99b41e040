"""Records the progress of a transfer that a step is making, for `status` and the dashboard."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from gpusched.artifacts.progress import Progress, Tracker
from gpusched.errors import ServiceError
from gpusched.runtime import Runtime
from gpusched.store import orders
from gpusched.store.orders import Order
from gpusched.store.states import InstanceState

EVERY_S = 2
STALE_AFTER_POLLS = 6


@contextmanager
def reported(runtime: Runtime, order_id: str, tracker: Tracker) -> Iterator[None]:
    """A transfer that ends within `EVERY_S` costs no write."""
    done = threading.Event()

    def report() -> None:
        shown, is_over = None, False
        while not is_over:
            is_over = done.wait(EVERY_S)
            current = None if is_over else tracker.read()
            if current or shown:
                with suppress(ServiceError), runtime.db.write() as session:
                    stored = asdict(current) if current else None
                    orders.set_progress(session, order_id, stored, runtime.now())
            shown = current

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def current(order: Order, now: float, poll_s: float) -> Progress | None:
    """None if no transfer is under way, or its worker has not said so lately."""
    allocation = order.allocation
    is_fresh = now - (allocation.progress_at or 0) < STALE_AFTER_POLLS * max(poll_s, EVERY_S)
    is_open = order.instance.state != InstanceState.TERMINATED
    return Progress(**allocation.progress) if allocation.progress and is_fresh and is_open else None
