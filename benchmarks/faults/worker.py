"""The real worker or beat, with the campaign's traps wrapped around it."""

import os
import runpy
import signal
import sys
import threading

from benchmarks.faults import points
from benchmarks.faults.guards import break_guard
from benchmarks.faults.traps import Traps
from gpusched.lifecycle import engine
from gpusched.providers import registry
from gpusched.remote.host import Host

_current = threading.local()


def run(role, environment, folder, broken_guard):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(f"{role}-{os.getpid()}.log", "ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if broken_guard:
        break_guard(broken_guard)
    from workers.app import app, runtime

    traps = Traps(folder / "traps")

    def reach(point):
        order = getattr(_current, "order", {})
        # Dying before a transaction begins is dying at the point before it.
        actions = ("hold",) if point.startswith(("begin", "step")) else ("hold", "crash")
        if traps.spring(point, actions, order) == "crash":
            os.kill(os.getpid(), signal.SIGKILL)

    points.watch_commits(runtime.db, reach)
    points.watch_calls(Host, ["start"], reach, "host.")
    _watch_providers(reach)
    _watch_steps(reach)
    _watch_messages(app, traps)
    sys.argv = ["workers", role]
    runpy.run_module("workers", run_name="__main__")


def _watch_providers(reach):
    open_provider = registry.open_provider
    by_market = {"create", "terminate"}  # the calls that move money

    def opened(name, *arguments):
        provider = open_provider(name, *arguments)
        points.watch_calls(provider, by_market, reach, f"{name}.")
        points.watch_calls(provider, set(points.PROVIDER_CALLS) - by_market, reach, "provider.")
        return provider

    registry.open_provider = opened


def _watch_steps(reach):
    def announced(step, handler):
        def run(ctx):
            fields = ("id", "label", "provider", "offer_id", "machine_id", "kind", "quoted_at")
            _current.order = {field: getattr(ctx.instance, field) for field in fields}
            _current.order["job_id"] = ctx.job.id
            reach(f"step {step}")
            return handler(ctx)

        return run

    def run_step(*arguments, run=engine.run_step):
        try:
            run(*arguments)
        finally:
            _current.order = {}

    engine.HANDLERS |= {step: announced(step, each) for step, each in engine.HANDLERS.items()}
    engine.run_step = run_step


def _watch_messages(app, traps):
    send_task = app.send_task

    def send(name, *arguments, **options):
        action = traps.spring(f"send {name.removeprefix('gpusched.')}", ("drop", "duplicate"), {})
        for _ in range({"drop": 0, "duplicate": 2, None: 1}[action]):
            send_task(name, *arguments, **options)

    app.send_task = send
