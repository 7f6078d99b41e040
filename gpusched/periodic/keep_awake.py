"""Keeps the computer from idle sleep while a rental is open. Closing its lid still suspends it."""

import logging
import subprocess
import sys
import time
from contextlib import suppress

from gpusched.errors import ServiceError
from gpusched.runtime import Runtime
from gpusched.store import instances
from gpusched.text import one_line

log = logging.getLogger(__name__)

_WHY = "--why=A rented GPU is running"
# Each holds its lock until `cat` ends, which it does when this process does, however that comes.
_COMMAND = (
    ["caffeinate", "-i", "cat"]
    if sys.platform == "darwin"
    else ["systemd-inhibit", "--what=idle:sleep", "--who=gpusched", _WHY, "cat"]
)


def keep_awake(runtime: Runtime) -> None:
    """Returns only if the computer cannot be kept awake."""
    while True:
        _await(runtime, renting=True)
        try:
            with subprocess.Popen(
                _COMMAND, stdin=subprocess.PIPE, stderr=subprocess.PIPE
            ) as holder:
                _await(runtime, renting=False, holder=holder)
                problem = one_line(holder.communicate()[1]) if holder.poll() is not None else None
        except OSError as error:
            problem = error.strerror
        if problem is not None:
            log.warning("%s cannot keep this computer awake: %s", _COMMAND[0], problem)
            return


def _await(runtime: Runtime, renting: bool, holder: subprocess.Popen[bytes] | None = None) -> None:
    while holder is None or holder.poll() is None:
        with suppress(ServiceError), runtime.db.read() as session:
            if bool(instances.open_rentals(session)) == renting:
                return
        time.sleep(runtime.settings.poll_interval)
