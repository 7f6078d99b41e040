"""Sends the events that users asked to hear of, from a task of its own."""

import logging

from gpusched.runtime import Runtime
from gpusched.store import events, jobs
from gpusched.text import plain

log = logging.getLogger(__name__)

BATCH = 20


def notify(runtime: Runtime) -> None:
    """At most once: an event is marked before it is sent, so no restart repeats it."""
    import apprise

    with runtime.duty("notify", 0) as mine:
        if not mine:
            return
        sender = apprise.Apprise(list(runtime.settings.notify_urls))
        # Bounded by the duty's lease, so a dead endpoint ties up one thread and no more.
        give_way_at = runtime.now() + runtime.settings.lease / 2
        while runtime.now() < give_way_at and (message := _take(runtime)):
            title, body = message
            if not sender.notify(title=title, body=body, body_format=apprise.NotifyFormat.TEXT):
                log.warning("a notification was not delivered: %s", title)


def _take(runtime: Runtime) -> tuple[str, str] | None:
    """A burst, such as a sweep's, goes out as few messages."""
    with runtime.db.write() as session:
        taken = events.take_unsent(session, BATCH)
        lines = [
            f"{jobs.get(session, each.job_id).name} ({each.job_id}) {each.kind}: {each.message}"
            if each.job_id
            else each.message
            for each in taken
        ]
    kinds = ", ".join(dict.fromkeys(each.kind for each in taken))
    return (f"gpusched: {kinds}", "\n".join(map(plain, lines))) if taken else None
