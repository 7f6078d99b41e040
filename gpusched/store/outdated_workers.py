"""Ends the workers that a migration has left on the earlier schema.

Such a worker would take messages and fail on each, while rentals go on billing.
"""

import logging
import socket
from collections.abc import Iterable
from contextlib import suppress

log = logging.getLogger(__name__)


def end(workers: Iterable[tuple[str, int]]) -> None:
    """Takes the host and process id of each. Warns of those that it cannot end."""
    for host, pid in workers:
        if host == socket.gethostname() and _kill(pid):
            log.warning(
                "note: worker %s ran an earlier version, and is no longer running. If it was "
                "started by hand with `gpusched worker`, start it again",
                pid,
            )
        else:
            log.warning("note: worker %s on %s runs an earlier version; restart it now", pid, host)


def _kill(pid: int) -> bool:
    """With SIGKILL, because a supervisor does not replace a worker that exits cleanly."""
    import psutil

    try:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if {"workers", "workers.app"} & set(process.cmdline()):  # or the id has been reused
                process.kill()
    except psutil.AccessDenied:
        return False
    return True
