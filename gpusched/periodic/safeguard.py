"""A thread in each worker that needs neither beat, the broker nor room on the disk."""

import logging
import threading
import time
from contextlib import suppress

from gpusched.errors import ServiceError
from gpusched.periodic import alarms, emergency, notifications
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.store import clock, coordination, events, instances
from gpusched.store.database import NotWritable

log = logging.getLogger(__name__)

REMINDER_S = 3600


def keep_watch(runtime: Runtime) -> None:
    settings = runtime.settings
    catching_up_s = settings.lease + 2 * settings.poll_interval
    awake_since = time.time() - catching_up_s
    while True:
        fell_asleep_at = time.time()
        time.sleep(settings.poll_interval)
        if abs(time.time() - fell_asleep_at) > catching_up_s:
            awake_since = time.time()
        try:
            # When a laptop wakes, all is overdue and its network is not back yet.
            check(runtime, may_end=time.time() - awake_since >= catching_up_s)
            has_caught_up = time.time() - awake_since >= catching_up_s + settings.scan_interval
            if settings.notify_urls and has_caught_up and alarms.announce(runtime):
                # Not by way of the broker, which may be what is down. Nor may it hold this up.
                threading.Thread(target=notifications.notify, args=[runtime], daemon=True).start()
        except Exception as error:  # it is needed most when all else fails
            log.warning("the safeguard could not check the rentals: %s", error)


def check(runtime: Runtime, *, may_end: bool = True) -> None:
    """If the steps cannot run, end the rentals that they should have ended."""
    full = disk_space.full_disk(runtime)
    try:
        emergency.record_notes(runtime)
        is_stalled = _keep_up(runtime, full) and not runtime.send("reconcile")
    except NotWritable as error:
        log.error("%s", error)
        is_stalled = True
    if may_end and (is_stalled or full):
        emergency.end_overdue(runtime, steps_may_run=not is_stalled)


def _keep_up(runtime: Runtime, full: str | None) -> bool:
    """Returns whether reconcile is overdue, as it is when beat or the broker is down."""
    settings = runtime.settings
    with runtime.db.write() as session:
        now = runtime.now()
        clock.drop_future_readings(session, now)
        # Also the proof that the database takes a write.
        coordination.begin_duty(session, "safeguard", now, 0, 0)
        if full and coordination.begin_duty(session, f"disk on {runtime.host}", now, REMINDER_S, 0):
            log.error("%s", full)
            events.record(session, now, "stuck", full)
        is_renting = instances.open_rentals(session) > 0
        silent_s = now - coordination.duty_began_at(session, "reconcile")
    if is_renting:
        with suppress(ServiceError):  # without a reserve, the rentals are ended directly
            runtime.db.keep_reserve()
    return silent_s > settings.lease + 2 * settings.poll_interval
