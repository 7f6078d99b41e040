"""Starting the embedded workers when no others are up, and cleaning up after workers."""

import json
from contextlib import AbstractContextManager, suppress

from gpusched import supervisor
from gpusched.errors import ServiceError
from gpusched.lifecycle.context import open_host
from gpusched.periodic import heartbeat
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.services import ids
from gpusched.services.caller import Caller
from gpusched.services.jobs import show, wait
from gpusched.settings import worker_environment
from gpusched.store import jobs, orders
from gpusched.wording import NO_WORKER


def embedded(caller: Caller) -> AbstractContextManager[None]:
    """Keeps workers up during the block, and afterwards while any job is pending or running."""
    runtime, settings = caller.runtime, caller.settings
    caller.require_shared_stores()

    def have_work() -> bool:
        with runtime.db.read() as session:
            return jobs.anything_to_do(session)

    environment = worker_environment(settings, caller.overrides)
    environment[supervisor.FINGERPRINTS] = json.dumps(caller.fingerprints)
    warn = caller.warn_if_workers_differ
    return supervisor.attached(
        settings.home, environment, lambda: _needed(runtime), have_work, warn
    )


def _needed(runtime: Runtime) -> bool:
    with runtime.db.read() as session:
        here = bool(runtime.settings.local_gpus or orders.on_host(session, runtime.host))
        return not heartbeat.workers_are_up(runtime, session, here=here)


def ensure_teardown(caller: Caller, id: str) -> str | None:
    """After a cancel with no worker up, start the embedded ones and wait for the teardown.

    Returns the reason if they cannot be started, or do not finish in time.
    """
    runtime = caller.runtime
    with runtime.db.read() as session:
        unclosed = orders.unclosed(session, [target := ids.resolve(session, id, runtime.actor)])
    # On a full disk, `cancel` has ended the machines itself.
    if not unclosed or not _needed(runtime) or disk_space.full_disk(runtime):
        return None
    if caller.settings.broker_url is not None:
        return NO_WORKER
    with embedded(caller):
        try:
            wait(runtime, [target], runtime.wind_down_s)
        except TimeoutError:
            return show(runtime, target)["reason"]
    return None


def close_ssh_connections(runtime: Runtime) -> None:
    """Close this host's shared SSH connections, unless a worker here is still up."""
    with suppress(ServiceError):
        with runtime.db.read() as session:
            in_use = heartbeat.workers_are_up(runtime, session, here=True)
            held = [] if in_use else orders.with_access(session)
        for order in held:
            open_host(runtime, order).close()
