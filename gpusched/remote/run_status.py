"""A run's state, from the files that its runner writes."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gpusched.remote.errors import InvalidResponse
from gpusched.text import one_line

MAX_LOG_BYTES = 4 << 20
MAX_METRICS_BYTES = 4 << 20  # of more that is unread, only the end is read
_SIGNALLED = 128
Phase = Literal["new", "waiting", "running", "exited", "lost"]
Cause = Literal["setup", "time", "idle", "stopped", "disk full", "deleted", "preempted"]

_CAUSES: dict[bytes, Cause] = {
    b"setup": "setup",
    b"time": "time",
    b"idle": "idle",
    b"stopped": "stopped",
    b"disk": "disk full",
    b"deleted": "deleted",
    b"preempted": "preempted",
}
_RECORD = re.compile(
    rb"(\d{1,3}) (-|setup|time|idle|stopped|disk|deleted|preempted|lost) ([01]) ([01]) (\d{1,15})"
)
_UPTIMES = re.compile(rb"(\d{1,10}\.\d\d) (\d{1,10}\.\d\d)")
_ACTIVITY = re.compile(rb"(\d{1,12}) (\d{1,12}) (\d{1,12}) (?:(\d{1,3}) (\d{1,9}) (\d{1,9})|-.*)")
_PHASES: dict[bytes, Phase] = {
    b"new": "new",
    b"waiting": "waiting",
    b"running": "running",
    b"lost": "lost",
}


class Activity(NamedTuple):
    """What the runner has sampled. The last three are None where the GPUs cannot be read."""

    quiet_s: float  # since the last GPU use or output
    gpu_idle_s: float
    gpu_sampled_s: float
    gpu_percent: int | None = None
    memory_used_gb: float | None = None
    memory_total_gb: float | None = None


def parse_activity(line: bytes) -> Activity | None:
    if not (found := _ACTIVITY.fullmatch(line.strip())):
        return None
    quiet_s, idle_s, sampled_s = (int(each) / 100 for each in found.groups()[:3])
    times = quiet_s, min(idle_s, sampled_s), sampled_s
    if found[4] is None:
        return Activity(*times)
    used_gb, total_gb = (round(int(mib) / 1024, 2) for mib in found.groups()[4:])
    return Activity(*times, min(int(found[4]), 100), used_gb, total_gb)


@dataclass(frozen=True)
class RunStatus:
    phase: Phase
    exit_code: int | None = None  # None in phase "exited" when stopped before it began
    cause: Cause | None = None
    elapsed_s: float = 0
    log: bytes = b""
    more_log: bool = False
    killed: bool = False  # it took SIGKILL, so files may be half written
    setup_s: float | None = None  # how long it took until the command began, once it has
    activity: Activity | None = None
    metrics_bytes: int = 0  # the size of GPUSCHED_METRICS_FILE
    unreached: str | None = None  # once it waits for the other nodes: one that it cannot reach

    @property
    def has_succeeded(self) -> bool:
        return self.exit_code == 0 and self.cause in (None, "disk full")

    @property
    def is_clean(self) -> bool:
        """False if a signal or a full disk cut it short, which may leave files half written."""
        is_signalled = self.exit_code is None or self.exit_code >= _SIGNALLED
        return not (self.killed or is_signalled or self.cause == "disk full")


def poll_script(log_offset: int) -> str:
    """Prints a state, what has been measured and the exit record, a line each, and then the log.

    They are read in that order: a runner found dead has written all that it ever will.
    A folder that the command has deleted looks new until its runner rebuilds it.
    """
    return f"""
        is_rebuilt() {{
            [ -z "$scheduled" ] || sleep 3
            [ -n "$(grep -ls "GPUSCHED_RUNNER=$label:" $suspects </dev/null)" ] || [ -e claim ]
        }}
        if [ -e exit ]; then state=lost
        elif [ -s claim ]; then
            if [ -n "$scheduled" ] || runner_alive; then state=running; else state=lost; fi
        elif [ -e stop ]; then state=barred
        elif [ -e claim ] && ! printf x >>disk-check; then state=full
        elif [ -e claim ] && sleep 1 && [ ! -s claim ]; then state=lost
        elif [ -e claim ]; then state=running
        elif [ -e go ] && [ -n "$scheduled" ]; then state=waiting
        elif [ ! -e run/runner.sh ] && is_rebuilt; then state=running
        else state=new
        fi
        elapsed= set_up= record= activity= metrics= log_start=0
        {{ read -r elapsed <run/elapsed; read -r record <exit; }} 2>/dev/null
        {{ read -r set_up <run/set-up; }} 2>/dev/null
        {{ read -r activity <run/activity; }} 2>/dev/null
        [ ! -s run/metrics ] || [ ! -f run/metrics ] || metrics=$(wc -c <run/metrics)
        waits=
        [ ! -e run/unreached ] || {{ read -r waits <run/unreached; waits=";$waits"; }}
        printf '%s\\n' "$state" "$elapsed $set_up;$activity;$metrics$waits" "$record"
        [ -s log ] || exit 0
        {{ read -r log_start <log-start; }} 2>/dev/null
        tail -c +$((log_start + {log_offset + 1})) log | head -c {MAX_LOG_BYTES + 1}
    """


def left_nothing(record: bytes) -> bool:
    """Whether the runner saw every process of the command gone."""
    found = _RECORD.fullmatch(record.strip())
    return found is not None and found[4] == b"1"


def parse_status(state: bytes, measured: bytes, record: bytes, log: bytes) -> RunStatus:
    """`measured` has up to four parts, with semicolons between them.

    They are the elapsed time and the uptimes around the setup, the activity, the metrics' size,
    and the node that has not been reached.
    """
    times, activity, size = [*measured.split(b";"), b"", b""][:3]
    unreached = measured.split(b";", 3)[3:]
    elapsed, _, set_up = times.partition(b" ")
    found, size = _UPTIMES.fullmatch(set_up.strip()), size.strip()
    return replace(
        _parse(state, elapsed, record, log),
        setup_s=max(float(found[2]) - float(found[1]), 0) if found else None,
        activity=parse_activity(activity),
        metrics_bytes=int(size) if size.isdigit() and len(size) < 16 else 0,
        unreached=one_line(unreached[0]) if unreached else None,
    )


def _parse(state: bytes, elapsed: bytes, record: bytes, log: bytes) -> RunStatus:
    log, more = log[:MAX_LOG_BYTES], len(log) > MAX_LOG_BYTES
    if found := _RECORD.fullmatch(record.strip()):
        code, cause, killed, _, hundredths = found.groups()
        seconds = int(hundredths) / 100
        if cause == b"lost":
            return RunStatus("lost", None, None, seconds, log, more, killed == b"1")
        return RunStatus(
            "exited", int(code), _CAUSES.get(cause), seconds, log, more, killed == b"1"
        )
    if state in (b"barred", b"full"):
        return RunStatus(
            "exited", None, "stopped" if state == b"barred" else "disk full", 0, log, more
        )
    if record.strip() or state not in _PHASES:
        raise InvalidResponse("the machine sent an unreadable job status")
    elapsed = elapsed.strip()
    seconds = int(elapsed) / 100 if elapsed.isdigit() and len(elapsed) < 16 else 0
    return RunStatus(_PHASES[state], None, None, seconds, log, more, killed=state == b"lost")
