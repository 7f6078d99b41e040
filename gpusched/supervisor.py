"""Keeps processes running: in the foreground for `start`, and detached for `run` and `queue`.

It imports only the standard library, since each embedded start waits for it.
"""

import fcntl
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpusched.errors import ServiceError

log = logging.getLogger(__name__)

SUPERVISOR_LOCK, ATTACHED_LOCK, LOG = "supervisor.lock", "attached.lock", "workers.log"
FINGERPRINTS = "GPUSCHED_FINGERPRINTS"  # of its starter's settings, for the embedded supervisor
LONGEST_PAUSE_S = 30
MOST_LOG_BYTES = 10_000_000
LEAVE_WITHIN_S = 30


def module_command(module: str, *arguments: str) -> list[str]:
    """-P keeps the caller's folder off the path, where it may have its own `workers`.

    UTF-8 mode makes a worker write commands and file names alike in every locale.
    """
    return [sys.executable, "-PXutf8", "-m", module, *arguments]


def _wait_tethered(child: subprocess.Popen[bytes]) -> int:
    """Should we be killed meanwhile, our end of the pipe closes, and the shell stops the child."""
    tether = ["sh", "-c", 'read -r line || kill "$0"', str(child.pid)]
    shell = subprocess.Popen(tether, stdin=subprocess.PIPE, start_new_session=True)
    code = child.wait()
    shell.communicate(b"\n")
    return code


def supervise(commands: Sequence[Sequence[str]], *, until_done: bool = False) -> None:
    """Restart whatever exits, until a signal comes or, with `until_done`, one exits with 0."""
    stopping = threading.Event()
    running: dict[int, subprocess.Popen[bytes]] = {}

    def keep(slot: int) -> None:
        pause_s = 0.25
        while not stopping.is_set():
            began = time.monotonic()
            # A session of its own, so that Ctrl-C reaches it once, from us.
            child = running[slot] = subprocess.Popen(commands[slot], start_new_session=True)
            if stopping.is_set():
                child.terminate()
            if _wait_tethered(child) == 0 and until_done:
                stopping.set()
            elif not stopping.is_set():
                pause_s = (
                    0.5 if time.monotonic() - began > 10 else min(pause_s * 2, LONGEST_PAUSE_S)
                )
                what = " ".join(commands[slot][3:])
                log.warning("`%s` exited with %s; restarting", what, child.returncode)
                stopping.wait(pause_s)

    def stop(_signal: int, _frame: object) -> None:
        impatient = stopping.is_set()
        stopping.set()
        for child in list(running.values()):
            child.send_signal(signal.SIGKILL if impatient else signal.SIGTERM)

    for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:  # as under nohup
            signal.signal(each, stop)
    keepers = [threading.Thread(target=keep, args=(slot,)) for slot in range(len(commands))]
    for keeper in keepers:
        keeper.start()
    for keeper in keepers:
        keeper.join()


def is_held(path: Path) -> bool:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Embedded(NamedTuple):
    pid: int
    fingerprints: dict[str, str]


def embedded_in(home: Path) -> Embedded | None:
    """The supervisor that is up in this home, if any."""
    try:
        found = Embedded(*json.loads((home / SUPERVISOR_LOCK).read_text()))
    except (OSError, ValueError):
        return None
    return found if is_held(home / SUPERVISOR_LOCK) else None


def _spawn(home: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    path = home / LOG
    if path.exists() and path.stat().st_size > MOST_LOG_BYTES:
        path.replace(path.with_suffix(".log.1"))
    with path.open("ab") as output:
        return subprocess.Popen(
            module_command("gpusched.supervisor", str(home)),
            env=environment,
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


@contextmanager
def attached(
    home: Path,
    environment: Mapping[str, str],
    are_needed: Callable[[], bool],
    have_work: Callable[[], bool],
    on_found: Callable[[], None],
) -> Iterator[None]:
    """While inside, embedded workers are started whenever none is up, and do not leave.

    `on_found` is called again and again while those that someone else started are up.
    """
    detaching = threading.Event()
    ours: list[subprocess.Popen[bytes]] = []

    def provide() -> None:
        while True:
            ours[:] = [each for each in ours if each.poll() is None]
            with suppress(ServiceError):
                if not ours and is_held(home / SUPERVISOR_LOCK):
                    on_found()
                elif not ours and are_needed():
                    ours.append(_spawn(home, environment))
            if detaching.wait(1):
                return

    provider = threading.Thread(target=provide, daemon=True)
    try:
        with (home / ATTACHED_LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            provider.start()
            yield
    finally:
        detaching.set()
        provider.join()
    # With nothing left to do they leave now, and the caller should not return before they have.
    give_up_at = time.monotonic() + LEAVE_WITHIN_S
    while (
        (any(each.poll() is None for each in ours) or is_held(home / SUPERVISOR_LOCK))
        and not is_held(home / ATTACHED_LOCK)
        and not have_work()
        and time.monotonic() < give_up_at
    ):
        time.sleep(0.02)


def _embedded(home: Path) -> None:
    with (home / SUPERVISOR_LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        lock.truncate(0)
        who = Embedded(os.getpid(), json.loads(os.environ.pop(FINGERPRINTS)))
        with suppress(OSError):  # on a full disk, the worker is still needed to end rentals
            os.write(lock.fileno(), json.dumps(who).encode())
        supervise([module_command("workers", "embedded")], until_done=True)
        lock.truncate(0)


if __name__ == "__main__":
    _embedded(Path(sys.argv[1]))
