"""A cheaper way for the sandbox to kill a machine's processes, for Linux.

Its own reads the whole process table in Python under a lock. With hundreds of processes that
stalls every market for seconds. The campaign's jobs never hide their marker, so grep will do.
"""

import os
import signal
import subprocess
from contextlib import suppress

from gpusched.sandbox import container
from gpusched.sandbox.processes import MARKER


def _groups(markers):
    """Every command on a machine starts a session of its own, so a group holds no stranger."""
    found = subprocess.run(
        ["sh", "-c", "exec grep -lszxFf - /proc/[0-9]*/environ"],
        input="\n".join(f"{MARKER}={marker}" for marker in markers),
        capture_output=True,
        text=True,
    )
    groups = set()
    for path in found.stdout.split():
        with suppress(ProcessLookupError):
            groups.add(os.getpgid(int(path.split("/")[2])))
    return groups


def _signal(groups, number):
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


def _kill_marked(markers, since):
    frozen = set()
    while found := _groups(markers) - frozen:
        _signal(found, signal.SIGSTOP)
        frozen |= found
    _signal(frozen, signal.SIGKILL)


def install():
    container.kill_marked = _kill_marked
