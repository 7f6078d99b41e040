"""Two workers and a beat, each restarted when it dies, as a supervisor would."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from contextlib import contextmanager, suppress

from benchmarks.faults import worker
from gpusched.settings import MARKETS

ROLES = ("worker", "worker", "beat")
# Forking from a process that has made the imports saves 2 s of CPU for each of many restarts.
PRELOADED = [
    *("benchmarks.faults.worker", "celery.bin.celery", "celery.apps.worker", "celery.apps.beat"),
    *(
        "celery.worker.consumer",
        "kombu.transport.redis",
        "psycopg",
        "gpusched.lifecycle.allocations.monitor",
    ),
    "sqlalchemy.dialects.postgresql.psycopg",
    *(f"gpusched.providers.{market}.adapter" for market in MARKETS),
]


class Crew:
    def __init__(self, environment, folder, broken_guard):
        self._arguments = (environment, folder, broken_guard)
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)
        self._leaving, self._lock = threading.Event(), threading.Lock()
        self._freezes, self._restarting = Counter(), threading.Lock()
        self._supervisor = threading.Thread(target=self._supervise)

    def __enter__(self):
        self._processes = [self._start(role) for role in ROLES]
        self._supervisor.start()
        return self

    def __exit__(self, *_):
        self._leaving.set()
        self._supervisor.join()
        for process in self._processes:
            process.kill()
            process.join()

    def pids(self, role):
        return [process.pid for process in self._processes if process.name == role]

    def kill(self, pid):
        """Whether there was such a process."""
        return self._signal(pid, signal.SIGKILL)

    @contextmanager
    def frozen(self, pid):
        with self._lock:
            self._freezes[pid] += 1
            stopped = self._signal(pid, signal.SIGSTOP)
        try:
            yield stopped
        finally:
            with self._lock:
                self._freezes[pid] -= 1
                if not self._freezes[pid]:
                    self._signal(pid, signal.SIGCONT)

    @contextmanager
    def down(self):
        with self._restarting:
            for process in self._processes:
                process.kill()
            yield

    def _signal(self, pid, number):
        if any(process.pid == pid for process in self._processes):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
                return True
        return False

    def _start(self, role):
        process = self._context.Process(target=worker.run, args=(role, *self._arguments), name=role)
        process.start()
        return process

    def _supervise(self):
        while not self._leaving.wait(0.2):
            with self._restarting:
                for index, process in enumerate(self._processes):
                    if not process.is_alive():
                        self._processes[index] = self._start(process.name)
