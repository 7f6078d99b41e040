"""A worker says that it is alive, and what its own machine's slots are."""

import logging
import os
import threading

import psutil

from gpusched.lifecycle import scan
from gpusched.lifecycle.runtime import Runtime
from gpusched.store import Session, coordination, orders

log = logging.getLogger(__name__)


def workers_are_up(runtime: Runtime, session: Session, *, here: bool = False) -> bool:
    workers = coordination.workers(session, runtime.now())
    return any(_is_alive(each.pid) if each.host == runtime.host else not here for each in workers)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Presence:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._period_s = runtime.settings.poll_interval
        self._leaving = threading.Event()

    def arrive(self) -> None:
        """Also catches up at once, instead of waiting for beat's first tick."""
        runtime = self._runtime
        threading.Thread(target=self._stay, name="presence", daemon=True).start()
        runtime.arrived_at = runtime.now()
        self._announce()
        with runtime.db.write() as session:
            # No worker was there to hear the exit of a local job, or to hold a countdown.
            mine = orders.on_host(session, runtime.host)
            hints = orders.wake(session, mine, runtime.now())
        runtime.send_steps(hints)
        scan.scan_all(runtime)
        runtime.ask_for_match()
        runtime.send("reconcile")

    def leave(self) -> None:
        self._leaving.set()
        self._record(self._runtime.now())

    def _stay(self) -> None:
        while not self._leaving.wait(self._period_s):
            try:
                self._announce()
            except Exception as error:  # without this thread the host's jobs would be abandoned
                log.warning("the worker could not announce itself: %s", error)

    def _announce(self) -> None:
        runtime = self._runtime
        self._record(runtime.now() + 3 * self._period_s + 5)
        if runtime.settings.local_gpus and runtime.settings.uses("local"):
            scan.refresh(runtime, "local", [])

    def _record(self, alive_until: float) -> None:
        with self._runtime.db.write() as session:
            coordination.announce_worker(session, self._runtime.host, os.getpid(), alive_until)
