"""The real lifecycle on a real SQLite store, in one process, with every message in our hands."""

import copy
import itertools
import secrets
import sqlite3
import tempfile
import threading
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from queue import SimpleQueue

import pytest
from sqlalchemy import event

from benchmarks.faults import points
from gpusched import runtime
from gpusched.errors import ServiceError
from gpusched.lifecycle import context, engine
from gpusched.lifecycle.allocations import exit_watch
from gpusched.periodic import reconcile, retention, sync
from gpusched.providers.base import ProviderError, RateLimited
from gpusched.remote import probes
from gpusched.remote.errors import Unreachable
from gpusched.remote.identity import Identity
from gpusched.scheduler import match, scan
from gpusched.settings import Settings
from gpusched.store import schema
from gpusched.store.database import Database
from gpusched.store.leases import Lease
from gpusched.store.states import Step
from tests.faults import model

NOON = 20_000 * 86400 + 43200
POLL_S, LEASE_S, GRACE_S = 10, 10, 5
TASKS = {
    "scan_market": lambda rt, provider, early=False: scan.scan_market(rt, provider, early=early),
    "match_jobs": match.match_jobs,
    "reconcile": reconcile.reconcile,
    "watch_provider": lambda rt, provider: sync.watch_provider(rt, provider),
    "keep_house": retention.keep_house,
} | {
    step: lambda rt, job_id, order_id, token, step=step: engine.run_step(rt, step, order_id, token)
    for step in Step
}


class Killed(BaseException):
    pass


@dataclass(eq=False)
class Message:
    due_at: float
    task: str
    ids: dict


@dataclass(eq=False)
class Trap:
    point: str
    action: str  # crash, freeze, fail or refuse
    seconds: float = 0
    times: int = 1


@dataclass(eq=False)
class Frozen:
    until: float
    thawed: threading.Event = field(default_factory=threading.Event)


@cache
def _store():
    """One engine for all examples, since compiling its statements costs more than a run."""
    folder = tempfile.TemporaryDirectory(prefix="lifecycle-")
    database = Database(f"sqlite:///{folder.name}/gpusched.db")
    event.listen(database.engine, "connect", lambda c, _: c.execute("PRAGMA synchronous=OFF"))
    schema.migrate(database)
    empty = sqlite3.connect(":memory:")
    with closing(sqlite3.connect(database.file)) as migrated:
        migrated.backup(empty)
    return folder, database, empty


class World:
    """Each task runs in a thread, so that it can be frozen, but only one thread runs at a time."""

    def __init__(self, observer, **settings):
        folder, shared, empty = _store()
        with closing(sqlite3.connect(shared.file)) as file:
            empty.backup(file)
        self.clock, self.observer = model.Clock(NOON), observer
        self.messages, self.traps, self.frozen, self.reached = [], [], [], set()
        self._ticks, self._next_tick_at = itertools.count(), NOON
        self._pauses, self._thread = SimpleQueue(), threading.local()
        self.markets = {
            name: model.Market(name, labels, self.clock, observer.on_create, observer.on_terminate)
            for name, labels in (("runpod", True), ("clore", False))
        }
        self.db = copy.copy(shared)
        self.db.now = self.clock
        numbers = itertools.count()
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(secrets, "token_hex", lambda size: f"{next(numbers):0{2 * size}x}")
        self.patch.setattr(runtime, "Database", lambda *_, **__: self.db)
        self.patch.setattr(context, "Host", self._host)
        self.patch.setattr(exit_watch, "MOST_WATCHES", 0)  # its threads would not wait their turn
        self.patch.setattr(probes, "probe_machine", lambda *_: probes.MachineReport({}))
        timers = {"poll_interval": POLL_S, "lease": LEASE_S, "listing_grace": GRACE_S}
        timers |= {"scan_interval": 30, "unreachable_timeout": 15, "cooldown": 5, "stop_grace": 1}
        self.runtime = runtime.Runtime(
            Settings(_env_file=None, home=Path(folder.name), **timers, **settings)
        )
        self.runtime.provider = self.markets.__getitem__
        self.runtime.markets_in_use = lambda: list(self.markets)
        self.runtime.ssh_keys = (Identity("model", Path(folder.name)), "ssh-ed25519 model")
        self.runtime.send = self.send
        # Each task stands for another worker, so a frozen match must not hold up the others.
        self.runtime.matches.run = lambda work, asked_at: work(asked_at)
        # A task takes no time unless it is frozen, and then nothing renews its lease.
        self.runtime.leases.hold = lambda *_: nullcontext(Lease())
        points.watch_commits(self.db, self._reach)
        for market in self.markets.values():
            points.watch_calls(market, points.PROVIDER_CALLS, self._reach, "provider.")

    def close(self):
        self.traps.clear()
        try:
            while self.frozen:
                self.thaw(self.frozen[0])
        finally:
            self.patch.undo()

    @property
    def boxes(self):
        return {box.id: box for market in self.markets.values() for box in market.boxes.values()}

    def _host(self, access, label, *_):
        host = model.Host(self.boxes[access.ssh.host], label, self.clock, self.observer.on_start)
        points.watch_calls(host, host.CALLS, self._reach, "host.")
        return host

    def send(self, task, queue=None, delay_s=0, **ids):
        self.messages.append(Message(self.clock() + max(delay_s, 0), task, ids))
        return True

    def _reach(self, point):
        if not hasattr(self._thread, "killed"):
            return  # a user's command, not a task
        self.reached.add(point)
        if self._thread.killed:
            raise Killed  # a dead process runs no `finally`
        if not (trap := next((each for each in self.traps if each.point == point), None)):
            return
        trap.times -= 1
        if not trap.times:
            self.traps.remove(trap)
        self.observer.on_setback(trap.seconds)
        if trap.action == "crash":
            self._thread.killed = True
            raise Killed
        if trap.action == "freeze":
            self.frozen.append(frozen := Frozen(self.clock() + trap.seconds))
            self._pauses.put(None)
            frozen.thawed.wait()
        elif trap.action == "refuse":
            raise RateLimited("429", 1)
        elif "commit" in point:
            raise ServiceError("the database is not available")
        else:
            raise (Unreachable if "host." in point else ProviderError)("no answer")

    def deliver(self, message):
        self.messages.remove(message)

        def run():
            self._thread.killed, done = False, Future()
            try:
                with suppress(Killed, ServiceError):
                    TASKS[message.task](self.runtime, **message.ids)
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)
            self._pauses.put(done)

        threading.Thread(target=run, daemon=True).start()
        self._await_pause()

    def thaw(self, frozen):
        self.frozen.remove(frozen)
        frozen.thawed.set()
        self._await_pause()

    def _await_pause(self):
        if done := self._pauses.get(timeout=60):
            done.result()
        self.observer.on_pause()

    def tick(self):
        self._next_tick_at = self.clock() + POLL_S
        if next(self._ticks) % 3 == 0:
            scan.scan_all(self.runtime)
        self.send("reconcile")

    def work(self, seconds, until=lambda: False):
        """Healthy workers and beat, for so long or until the condition holds."""
        end = self.clock() + seconds
        while not until():
            agenda = [(self._next_tick_at, self.tick, ())]
            agenda += [(each.due_at, self.deliver, (each,)) for each in self.messages]
            agenda += [(each.until, self.thaw, (each,)) for each in self.frozen]
            at, act, arguments = min(agenda, key=lambda entry: entry[0])
            self.clock.at = max(self.clock.at, min(at, end))
            if at > end:
                return
            act(*arguments)
