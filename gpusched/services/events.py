"""Reading the events of jobs and alerts, page by page."""

from gpusched.results import EventPage
from gpusched.runtime import Runtime
from gpusched.services.views import event_view
from gpusched.store import events

SETTLES_S = 30  # an event with a lower id may be committed this much later
PAGE = 5000


def page(runtime: Runtime, after: int | None) -> EventPage:
    """With None for `after`, it only tells where the events from now on begin."""
    with runtime.db.read() as session:
        if after is None:
            return {"events": [], "is_last": True, "settled_id": events.last_id(session)}
        found = events.page(session, after, PAGE, runtime.actor.scope)
    old = runtime.now() - SETTLES_S
    return {
        "events": list(map(event_view, found)),
        "is_last": len(found) < PAGE,
        "settled_id": max((event.id for event in found if event.at < old), default=0),
    }
