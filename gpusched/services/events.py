"""Following the events of all jobs and alerts."""

import math
import time
from collections.abc import Iterator

from gpusched.results import Event
from gpusched.runtime import Runtime
from gpusched.services.views import event_view
from gpusched.store import events

SETTLES_S = 30  # an event with a lower id may be committed this much later


def follow(runtime: Runtime, *, history: bool, timeout: float | None) -> Iterator[Event]:
    """Events from the time of this call, or from the first with `history`."""
    with runtime.db.read() as session:
        settled = 0 if history else events.last_id(session)
    return _poll(runtime, settled, time.monotonic() + (math.inf if timeout is None else timeout))


def _poll(runtime: Runtime, settled: int, end_at: float) -> Iterator[Event]:
    given: set[int] = set()
    while True:
        with runtime.db.read() as session:
            recent = events.after(session, settled)
        yield from (event_view(event) for event in recent if event.id not in given)
        old = runtime.now() - SETTLES_S
        settled = max((event.id for event in recent if event.at < old), default=settled)
        given = {event.id for event in recent if event.id > settled}
        if time.monotonic() >= end_at:
            return
        time.sleep(0.25)
