"""A worker says that it is alive, and what its own machine's slots are."""

import logging
import os
import threading
from contextlib import suppress

import psutil

from gpusched.errors import ServiceError
from gpusched.runtime import Runtime
from gpusched.scheduler import scan
from gpusched.settings import job_secrets
from gpusched.store import Session, coordination, orders, steps
from gpusched.store.models import Worker

log = logging.getLogger(__name__)


def workers_are_up(runtime: Runtime, session: Session, *, here: bool = False) -> bool:
    return any(each.host == runtime.host or not here for each in live_workers(runtime, session))


def live_workers(runtime: Runtime, session: Session) -> list[Worker]:
    workers = coordination.workers(session, runtime.now())
    return [each for each in workers if each.host != runtime.host or _is_alive(each.pid)]


def shared_queues_are_served(runtime: Runtime, session: Session) -> bool:
    """Lately, that is: a restart of all the workers does not count against them."""
    since = runtime.now() - runtime.settings.unreachable_timeout - runtime.settings.poll_interval
    return coordination.duty_began_at(session, "reconcile") > since


def served_from_elsewhere(runtime: Runtime, session: Session) -> bool:
    hosts = {each.host for each in coordination.workers(session, runtime.now())}
    return bool(hosts - {runtime.host}) and shared_queues_are_served(runtime, session)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Heartbeat:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._period_s = runtime.settings.poll_interval
        self._leaving = threading.Event()
        self._caught_up = False
        self.is_guest = False  # serves its own host only, beside a team's workers

    def arrive(self) -> None:
        threading.Thread(target=self._stay, name="heartbeat", daemon=True).start()
        self._show_up()

    def leave(self) -> None:
        self._leaving.set()
        with suppress(ServiceError):  # the record runs out by itself
            self._record(self._runtime.now())

    def _stay(self) -> None:
        while not self._leaving.wait(self._period_s):
            self._show_up()

    def _show_up(self) -> None:
        try:
            self._runtime.arrived_at = self._runtime.arrived_at or self._runtime.now()
            self._announce()
            if not self._caught_up:
                self._catch_up()
                self._caught_up = True
        except Exception as error:  # without this thread the host's jobs would be abandoned
            log.warning("the worker could not announce itself: %s", error)

    def _catch_up(self) -> None:
        """At once, instead of waiting for beat's first tick."""
        runtime = self._runtime
        with runtime.db.write() as session:
            # No worker was there to hear the exit of a local job, or to hold a countdown.
            mine = orders.lock(session, orders.on_host(session, runtime.host))
            messages = steps.wake(mine, runtime.now())
        runtime.send_steps(messages)
        if not self.is_guest:
            scan.scan_all(runtime)
        runtime.ask_for_match()
        runtime.send("reconcile")

    def _announce(self) -> None:
        runtime = self._runtime
        self._record(runtime.now() + 3 * self._period_s + 5)
        if runtime.settings.local_gpus and runtime.settings.uses("local"):
            scan.refresh(runtime, "local", [])

    def _record(self, alive_until: float) -> None:
        with self._runtime.db.write() as session:
            host, names = self._runtime.host, sorted(job_secrets())
            coordination.announce_worker(session, host, os.getpid(), alive_until, names)
