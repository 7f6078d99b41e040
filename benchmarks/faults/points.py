"""Names the moments just before and just after each commit and each call to a provider."""

import traceback
from contextlib import contextmanager

from gpusched.store.database import Database

PROVIDER_CALLS = (
    *("offers", "quote", "create", "machines", "machine", "terminate"),
    *("balance", "billed", "extend", "rival_bid", "raise_bid"),
)
_ON_BEHALF_OF_OTHERS = {"context.commit", "context.save", "runtime.duty"}
_PACKAGES = tuple(f"gpusched.{each}" for each in ("lifecycle", "scheduler", "billing", "periodic"))
_ELSEWHERE = {"runtime.duty", "leases._renew"}


def _committer():
    """The lifecycle's function that opens a transaction, with its step where all steps share it."""
    site = step = None
    for frame, _ in traceback.walk_stack(None):
        package, _, module = frame.f_globals.get("__name__", "").rpartition(".")
        name = f"{module}.{frame.f_code.co_name}"
        if package.startswith(_PACKAGES) and name not in _ON_BEHALF_OF_OTHERS:
            site = site or name
            step = frame.f_locals["step"] if name == "engine.run_step" else step
        elif name in _ELSEWHERE:
            site = site or name
    return f"{site}({step})" if step and site.startswith("engine.") else site


def watch_commits(database: Database, reach):
    """Calls `reach` with "begin", "before" and "after" each commit of the lifecycle."""
    write = database.write

    @contextmanager
    def watched():
        site = _committer() or "elsewhere"
        reach(f"begin commit {site}")
        with write() as session:
            yield session
            session.flush()
            reach(f"before commit {site}")
        reach(f"after commit {site}")

    database.write = watched


def watch_calls(target, names, reach, prefix=""):
    def watched(call, name):
        def run(*arguments, **options):
            reach(f"before {name}")
            try:
                return call(*arguments, **options)
            finally:
                reach(f"after {name}")

        return run

    for name in names:
        setattr(target, name, watched(getattr(target, name), prefix + name))
