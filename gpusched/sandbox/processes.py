"""Finding and killing the processes of sandbox machines, and no others."""

import contextlib
import os
from collections.abc import Container
from typing import NamedTuple

import psutil

MARKER = "GPUSCHED_SANDBOX_MACHINE"
CLOCK_SLACK_S = 10  # process start times are coarse


class _Seen(NamedTuple):
    process: psutil.Process
    parent: int
    session: int
    marked: bool


def kill_marked(markers: Container[str], since: float) -> None:
    """Freeze all first, so that none can fork, or report the death of another."""
    seen: dict[int, _Seen | None] = {}
    frozen: set[psutil.Process] = set()
    while True:
        seen |= {pid: _look(pid, markers, since) for pid in psutil.pids() if pid not in seen}
        if not (found := _with_kin([each for each in seen.values() if each]) - frozen):
            break
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        frozen |= found
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _look(pid: int, markers: Container[str], since: float) -> _Seen | None:
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        with process.oneshot():
            if process.create_time() >= since - CLOCK_SLACK_S:
                marked = process.environ().get(MARKER, "") in markers
                return _Seen(process, process.ppid(), os.getsid(pid), marked)
    return None


def _with_kin(seen: list[_Seen]) -> set[psutil.Process]:
    """The marked ones, their children and their sessions, which may have cleared the marker."""
    ours = {each for each in seen if each.marked}
    while True:
        # Every command starts a session of its own, so a session never holds a stranger.
        parents = {each.process.pid for each in ours}
        sessions = {each.session for each in ours}
        kin = {each for each in seen if each.parent in parents or each.session in sessions}
        if kin <= ours:
            return {each.process for each in ours}
        ours |= kin
