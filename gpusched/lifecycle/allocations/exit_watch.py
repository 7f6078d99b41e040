"""Learns of a command's exit at once, where another job is waiting for its machine.

Each watch is a thread and an SSH connection. Past the limit, the next poll sees the exit.
"""

import threading
from contextlib import suppress

from gpusched.errors import ServiceError
from gpusched.lifecycle.context import StepContext, open_host
from gpusched.lifecycle.instances import sharing
from gpusched.remote.errors import RemoteError
from gpusched.remote.host import Host
from gpusched.runtime import Runtime
from gpusched.store import orders, steps

MOST_WATCHES = 64
WATCH_S = 900
_watched: set[str] = set()


def ensure(ctx: StepContext) -> None:
    order_id = ctx.order.id
    if len(_watched) < MOST_WATCHES and order_id not in _watched and sharing.may_get_company(ctx):
        _watched.add(order_id)
        # Not on the shared connection, of which sshd allows only ten sessions.
        host = open_host(ctx.runtime, ctx.order, connection=f"{order_id}-exit")
        threading.Thread(target=_watch, args=[ctx.runtime, host, order_id], daemon=True).start()


def _watch(runtime: Runtime, host: Host, order_id: str) -> None:
    try:
        with suppress(RemoteError, OSError):
            if host.await_exit(WATCH_S):
                wake(runtime, order_id)
    finally:
        _watched.discard(order_id)
        with suppress(OSError):
            host.close()


def wake(runtime: Runtime, order_id: str) -> None:
    with suppress(ServiceError):  # the next poll sees the exit anyway
        with runtime.db.write() as session:
            messages = steps.wake(orders.lock(session, [order_id]), runtime.now())
        runtime.send_steps(messages)
