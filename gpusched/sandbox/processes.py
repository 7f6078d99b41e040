"""Finding and killing the processes of one machine, and no others."""

import contextlib
import os

import psutil

MARKER = "GPUSCHED_SANDBOX_MACHINE"
CLOCK_SLACK_S = 10  # process start times are coarse


def kill_marked(marker: str, since: float) -> None:
    """Freeze all first, so that none can fork, or report the death of another."""
    frozen: set[psutil.Process] = set()
    while found := _marked(marker, since) - frozen:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        frozen |= found
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _marked(marker: str, since: float) -> set[psutil.Process]:
    """Those that carry the marker, and their kin, which may have cleared their environment."""
    ours: set[psutil.Process] = set()
    kin: dict[psutil.Process, tuple[int, int]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.create_time() >= since - CLOCK_SLACK_S:
                kin[process] = (process.ppid(), os.getsid(pid))
                if process.environ().get(MARKER) == marker:
                    ours.add(process)
    while True:
        # Every command starts a session of its own, so a session never holds a stranger.
        parents = {process.pid for process in ours}
        sessions = {kin[process][1] for process in ours}
        more = {p for p, (ppid, sid) in kin.items() if ppid in parents or sid in sessions} - ours
        if not more:
            return ours
        ours |= more
