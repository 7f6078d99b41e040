"""What to run on a machine, and the files that tell the runner so."""

import math
import os
import pkgutil
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from shlex import quote
from typing import NamedTuple

from gpusched.artifacts.trees import Entry
from gpusched.remote.access import Access
from gpusched.remote.cache import FOLDER, Cache, setup_lines
from gpusched.remote.environment import load_image
from gpusched.remote.scripts import sh_source as sh_source

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_RUNNERS_OWN = {"PWD", "OLDPWD"} | {
    f"GPUSCHED_{name}" for name in ("RUN", "ORDER_DIR", "CHECKPOINT_DIR", "METRICS_FILE")
}
_LONGEST_S = 10**9
_RESTORE_LOCALE = """\
if [ -n "${GPUSCHED_LC_ALL+set}" ]; then LC_ALL=$GPUSCHED_LC_ALL; else unset LC_ALL; fi
unset GPUSCHED_LC_ALL"""
LONGEST_SAMPLE_S = 10
IDLE_PARK_S = 15  # how long a machine that can park waits for a worker after a stop at max_idle
PLACE_TRIES = 10  # a second apart, while an earlier attempt holds the work folder's path


class Output(NamedTuple):
    """A job's output, with `dst` as its path in the artifact store."""

    src: str
    dst: str | None = None
    exclude: Sequence[str] = ()


class Node(NamedTuple):
    """A run's place among the several nodes of its job."""

    rank: int
    token: str  # the same on all nodes of one attempt
    port: int  # MASTER_PORT. The nodes meet on the next ones
    wait_s: float  # for the others to finish their setup


@dataclass(frozen=True, kw_only=True)
class Run:
    command: str
    setup: str | None = None
    prelude: str = ""  # shell lines before setup and command, after the machine's own
    activation: str = ""  # likewise, but after the setup if that has to make the environment first
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # secrets too
    secrets: Sequence[str] = ()  # their names
    limit_s: float | None = None
    stop_grace_s: float = 30
    max_idle_s: float | None = None
    sample_s: float = LONGEST_SAMPLE_S  # between two looks at its GPUs and its output
    uses_gpus: bool = True
    job_id: str | None = None  # names a work folder that has the same path on every attempt
    attempt: int = 1
    node: Node | None = None
    workdir: str | None = None  # run in place there, and unpack no inputs
    outputs: Sequence[Output] = ()
    stores_outputs: bool = False  # even if it runs in place
    checkpoint: str | None = None  # a folder inside the work folder
    checkpoint_marker: str | None = None  # a file or a pattern inside the checkpoint folder
    awaited_save: str | None = None  # the one that the last pull found unfinished
    checkpoint_quiet_s: float = 5
    log_file: str | None = None  # on the worker's own machine, the log is appended here
    machine: str | None = None  # its instance's label, if that is not its own
    taken: Sequence[Entry] = ()  # the inputs that are other jobs' outputs
    cache: Cache | None = None  # on a rental that may run more jobs
    self_destruct: str = ""
    park: str = ""  # used in place of `self_destruct` while results are undelivered
    self_destruct_after_s: float = 900


def path_word(path: str) -> str:
    """A shell word for a path that is absolute or else relative to the machine's home."""
    return quote(path) if path.startswith("/") else f'"$HOME"/{quote(path.removeprefix("~/"))}'


def whole_seconds(seconds: float) -> int:
    return math.ceil(max(0, min(seconds, _LONGEST_S)))


def assignments(**values: object) -> str:
    return "".join(f"{name}={quote(str(value))}\n" for name, value in values.items())


@cache
def _env_resets_signals() -> str:
    """Asked once, which spares each local job the fork."""
    done = subprocess.run(["/usr/bin/env", "--default-signal"], capture_output=True, check=False)
    return "no" if done.returncode else "yes"


def control_files(
    run: Run, access: Access, label: str, is_resumed: bool = False
) -> dict[str, bytes]:
    """The runner comes last, so where it exists the rest is whole."""
    place = f"../job-{run.job_id}" if run.job_id and not run.workdir else ""
    if place and run.node and run.node.rank:  # the nodes may share a file system
        place += f"-node-{run.node.rank}"
    if run.cache and not run.cache.is_packed:
        place = "../job"  # so that what a setup has installed is where it was
    parts = [
        "processes",
        "stop",
        *["work"] * bool(place),
        *["holds"] * bool(run.self_destruct),
        "activity",
        "runner",
    ]
    settings = assignments(
        label=label,
        attempt=run.attempt,
        place=place,
        machine=f"../{run.machine}" if run.machine else ".",
        place_tries=PLACE_TRIES,
        reset_signals=_env_resets_signals() if access.is_local and not access.scheduled else "",
        limit_s="" if run.limit_s is None else whole_seconds(run.limit_s),
        grace_s=whole_seconds(run.stop_grace_s),
        max_idle_s="" if run.max_idle_s is None else whole_seconds(run.max_idle_s),
        idle_park_s=min(IDLE_PARK_S, whole_seconds(run.self_destruct_after_s)),
        sample_s=whole_seconds(min(run.sample_s, (run.max_idle_s or math.inf) / 4)),
        gpus={**run.env, **access.env}.get("CUDA_VISIBLE_DEVICES", "") if run.uses_gpus else "none",
        scheduled="1" if access.scheduled else "",
        self_destruct=run.self_destruct,
        park=run.park,
        self_destruct_after_s=whole_seconds(run.self_destruct_after_s),
    )
    files = {
        "env": _exports({"PYTHONUNBUFFERED": "1", **run.env, **access.env}),
        "exit": " " * 63 + "\n",
        "job.sh": _job_script(run, access, is_resumed),
        **({} if access.is_local and run.workdir else {"shell.sh": shell_script(run, access)}),
        **({"cache.sh": _cache_script(run.cache, label)} if run.cache else {}),
        **({"rendezvous.py": _rendezvous_source()} if run.node else {}),
        "runner.sh": settings + "".join(map(sh_source, parts)),
    }
    return {name: os.fsencode(text) for name, text in files.items()}


def _rendezvous_source() -> str:
    return (pkgutil.get_data("gpusched.remote", "rendezvous.py") or b"").decode()


def _node_variables(run: Run) -> str:
    return assignments(MASTER_PORT=run.node.port) + sh_source("node") if run.node else ""


def _rendezvous(run: Run) -> str:
    if run.node is None:
        return ""
    settings = assignments(gpusched_token=run.node.token, gpusched_wait_s=run.node.wait_s)
    return settings + sh_source("rendezvous")


def _exports(env: Mapping[str, str]) -> str:
    # `command` keeps a name that this shell holds read-only from ending it.
    return "".join(
        f"command export {name}={quote(value)}\n"
        for name, value in env.items()
        if _VARIABLE.fullmatch(name) and name not in _RUNNERS_OWN
    )


def shell_script(run: Run, access: Access) -> str:
    """Gives `gpusched ssh` the job's environment. It stays on disk, so it has no secrets."""
    env = {name: value for name, value in run.env.items() if name not in run.secrets}
    lines = [_exports({**env, **access.env}), _node_variables(run)]
    if run.checkpoint:
        lines += [f'export GPUSCHED_CHECKPOINT_DIR="$PWD"/{quote(run.checkpoint)}']
    # Before setup has made the environment, activating it would end the shell.
    activate = "\n".join([":", access.prelude, run.prelude, run.activation])
    lines += [
        f"gpusched_activate() {{\n{activate}\n}}",
        "if (gpusched_activate) >/dev/null 2>&1; then gpusched_activate; fi\n",
    ]
    return "\n".join(lines)


def _cache_script(cache: Cache, label: str) -> str:
    settings = assignments(label=label, packed="1" * cache.is_packed)
    return f'{settings}cache=${{GPUSCHED_ORDER_DIR%/*}}/{FOLDER}\n{sh_source("cache")}"$@"\n'


def _job_script(run: Run, access: Access, is_resumed: bool) -> str:
    """Whatever fails before `set-up` exists is reported as the setup's failure."""
    lines = [
        _RESTORE_LOCALE,
        "{ read -r gpusched_began _ </proc/uptime; } 2>/dev/null",
        f"cd {path_word(run.workdir) if run.workdir else '-P run/work'} || exit",
    ]
    if run.checkpoint:
        lines += [
            f'export GPUSCHED_CHECKPOINT_DIR="$PWD"/{quote(run.checkpoint)}',
            'mkdir -p "$GPUSCHED_CHECKPOINT_DIR" || exit',
        ]
    else:
        lines += ['export GPUSCHED_CHECKPOINT_DIR="$GPUSCHED_ORDER_DIR/run/unsaved"']
    lines += [
        'export GPUSCHED_METRICS_FILE="$GPUSCHED_ORDER_DIR/run/metrics"',
        load_image(access),
        '. "$GPUSCHED_ORDER_DIR/run/env" 2>/dev/null',
        ': >"$GPUSCHED_ORDER_DIR/run/env"',
        _node_variables(run),
        access.prelude,
        run.prelude,
        *_cached_setup_lines(run, is_resumed),
        _rendezvous(run),
        "{ read -r gpusched_now _ </proc/uptime; } 2>/dev/null || :",
        'echo "${gpusched_began-} ${gpusched_now-}" >"$GPUSCHED_ORDER_DIR/run/set-up"',
        f"eval {quote(' ' + run.command)}\n",
    ]
    return "\n".join(lines)


def _cached_setup_lines(run: Run, is_resumed: bool) -> Iterable[str]:
    if run.cache is None:
        return _setup_lines(run)
    if run.cache.is_set_up:
        return [run.activation]
    restored = run.checkpoint if is_resumed else None
    return setup_lines(run.cache, _setup_lines(run), run.activation, bool(run.setup), restored)


def _setup_lines(run: Run) -> list[str]:
    if not run.setup:
        return [run.activation]
    setup = f"(eval {quote(' ' + run.setup)}) || exit"
    if not run.activation:
        return [setup]
    return [
        f"gpusched_activate() {{\n{run.activation}}}",
        "if (gpusched_activate) >/dev/null 2>&1; then",
        f"gpusched_activate; {setup}",
        f"else {setup}; gpusched_activate; fi",
    ]


def batch_script(root: str, label: str, wait_s: float = 3600) -> str:
    """The body of a batch job: wait for `Host.start`, then become the runner."""
    folder = f"{path_word(root)}/{quote(label)}"
    return f"""\
(umask 077 && mkdir -p {folder}) && cd {folder} || exit 1
gpusched_naps=0
until [ -e go ]; do
    [ ! -e stop ] || exit 0
    if [ $((gpusched_naps += 1)) -gt {whole_seconds(wait_s)} ]; then
        echo "gpusched: no worker came to start this job" >&2
        exit 1
    fi
    sleep 1
done
exec /bin/sh run/runner.sh
"""
