"""One order's folder on one machine, from staging to the end."""

import json
import re
import threading
import zlib
from collections.abc import Callable, Collection, Sequence
from shlex import join, quote
from typing import NamedTuple

from gpusched.artifacts.store import Artifacts
from gpusched.artifacts.trees import Entry
from gpusched.remote import cache, staging
from gpusched.remote.access import Access
from gpusched.remote.cache import Layer, Survey
from gpusched.remote.channel import Traffic
from gpusched.remote.checkpoints.pull import PulledCheckpoint, pull_checkpoint
from gpusched.remote.environment import load_image
from gpusched.remote.errors import InvalidResponse
from gpusched.remote.identity import Identity
from gpusched.remote.listing import MAX_LISTING_BYTES
from gpusched.remote.local_fast_path import LocalFolder
from gpusched.remote.outputs import PulledOutputs, pull_outputs
from gpusched.remote.relay import KeepTrying, LiveRelay, Relay
from gpusched.remote.run import (
    Run,
    assignments,
    batch_script,
    control_files,
    path_word,
    shell_script,
    whole_seconds,
)
from gpusched.remote.run_status import MAX_LOG_BYTES, RunStatus, parse_status, poll_script
from gpusched.remote.scripts import sh_source
from gpusched.remote.shell import Shell
from gpusched.text import one_line

__all__ = [
    "Host",
    "PulledCheckpoint",
    "PulledOutputs",
    "Run",
    "RunStatus",
    "Vacating",
    "batch_script",
]

CALL_TIMEOUT_S = 60.0
END_TIMEOUT_S = 300.0
_TIDY_EVERY = 64  # orders, on average

_START = """
    [ ! -e claim ] && [ ! -e stop ] || exit 0
    [ -e run/runner.sh ] || { echo "nothing is staged" >&2; exit 1; }
    true >>go || exit
    [ -z "$scheduled" ] || exit 0
    detach=
    if command -v setsid >/dev/null; then detach=setsid; else set -m 2>/dev/null; fi
    # The runner closes its output once it has made its claim, which ends this wait.
    said=$(GPUSCHED_RUNNER=$label: $detach sh run/runner.sh </dev/null 2>&1 &)
    [ -e claim ] || { echo "no runner began: $said" >&2; exit 1; }
"""
_REARM = """
    date -r parks +%s.%N && date +%s.%N
    rm -f postponed
    true >armed
    detach=
    if command -v setsid >/dev/null; then detach=setsid; fi
    $detach sh run/runner.sh rearm </dev/null >/dev/null 2>&1 &
"""
_SECONDS = re.compile(rb"\d{1,11}(\.\d+)?")
_CLEAN = """
    rm -rf run log agent incoming.* 2>/dev/null || { chmod -R u+rwx run; rm -rf run; } || :
"""
# An ended order's empty folder bars a late start. After a week none can come.
_TIDY = """
    find ../ -maxdepth 2 -name ended -mtime +7 2>/dev/null | while IFS= read -r ended; do
        old=${ended%/ended}
        [ -e "$old/go" ] || [ -e "$old/stop" ] || continue
        [ -e "$old/run" ] || { rm -f "$old"/* && rmdir "$old"; }
    done
    :
"""


class Vacating(NamedTuple):
    gpus: Sequence[int] | None  # the order's own, if it may have company
    checks_gpus: bool
    idle_s: float | None  # how long the machine may then wait, if this is its last order
    outputs: Sequence[tuple[str, Entry]] = ()  # to keep for a later job, by their paths
    outputs_for: str = ""  # the id of their job's group, or of the job


class Host:
    """Holds no state of its own: any worker can make one and carry on."""

    def __init__(
        self,
        access: Access,
        label: str,
        identity: Identity | None,
        host_key: str | None,
        abort: threading.Event | None = None,
        traffic: Traffic | None = None,
        machine: str | None = None,
    ) -> None:
        """The orders that name one `machine` share a connection."""
        if not re.fullmatch(r"\w[\w.-]*", label, re.ASCII):
            raise ValueError(f"{label!r} is not a label")
        self.access = access
        self.label = label
        self.shell = Shell(access.target, identity, machine or label, host_key, abort, traffic)
        self._folder = f"{path_word(access.root)}/{label}"
        here = access.is_local and not access.scheduled
        self._local = LocalFolder(access.root, label) if here else None

    @property
    def enter(self) -> str:
        """Shell lines that go to the order's folder, making it if need be."""
        folder = self._folder
        return f"[ -d {folder} ] || (umask 077 && mkdir -p {folder}); cd {folder} || exit\n"

    def connect(self) -> str | None:
        """Prove that the machine answers, and return the host key to pin."""
        if not self.access.is_local:
            self.shell.run(":", timeout_s=CALL_TIMEOUT_S).checked("logging in")
        return self.shell.transport.pin_host_key()

    def own_address(self) -> str:
        """The address at which it took our SSH connection. Empty if it was not reached by SSH."""
        words = self._call("asking for its address", 'echo "${SSH_CONNECTION-}"').split()
        return one_line(b"".join(words[2:3]))

    def stage(
        self,
        run: Run,
        artifacts: Artifacts,
        inputs: str | None,
        checkpoint: str | None,
        downloaded: Collection[str] = (),
    ) -> int:
        """Put in place all that the run needs, unless it has started. Returns the bytes sent."""
        inputs = None if run.workdir else inputs
        checkpoint = checkpoint if run.checkpoint else None
        files, sent = control_files(run, self.access, self.label, bool(checkpoint)), 0
        if inputs or checkpoint or run.taken or not (self._local and self._local.stage(files)):
            sent = staging.send(
                self.shell, self.enter, run, files, artifacts, inputs, checkpoint, downloaded
            )
        if self._local and run.log_file:
            self._local.send_log_to(run.log_file)
        return sent

    def start(self, on_exit: Callable[[], None] | None = None) -> None:
        """Start the command, unless it was ever started, stopped or ended."""
        if not (self._local and self._local.start(on_exit)):
            self._call("starting the runner", self._settings() + _START)

    def poll(self, log_offset: int, limit_s: float | None = None) -> RunStatus:
        """The run's state and its log from `log_offset`. `limit_s` replaces its time limit."""
        limit = None if limit_s is None else f"{whole_seconds(limit_s)}\n"
        if self._local and (status := self._local.poll(log_offset, limit)):
            return status
        script = self._with_processes(poll_script(log_offset))
        if limit:
            script = _overwrite("limit", limit.strip()) + script
        answer = self._call("looking at the run", script).split(b"\n", 3)
        if len(answer) < 4:
            raise InvalidResponse("the machine sent an unreadable job status")
        return parse_status(*answer)

    def read_metrics(self, start: int, end: int) -> bytes:
        """A part of GPUSCHED_METRICS_FILE, of at most MAX_METRICS_BYTES."""
        script = f"tail -c +{start + 1} run/metrics 2>/dev/null | head -c {end - start}"
        return self._call("reading the metrics", script)

    def await_exit(self, timeout_s: int) -> bool:
        """Block until the command has exited. False if the time runs out first."""
        script = f"""
            turns=0
            while [ ! -e exit ] && [ ! -e ended ] && [ $((turns += 1)) -le {timeout_s * 5} ]; do
                sleep 0.2 2>/dev/null || sleep 1
            done
            [ ! -e exit ] || echo exited
        """
        return bool(self._call("waiting for the exit", script, timeout_s + CALL_TIMEOUT_S))

    def survey(self, hold_s: float, is_packed: bool) -> Survey:
        """What the machine has kept from earlier jobs. It will not end itself within `hold_s`."""
        script = (
            self._with_cache(is_packed) + f'take_hold "$label" {whole_seconds(hold_s)}\nsurvey\n'
        )
        return cache.parse_survey(self._call("looking at the machine's cache", script))

    def layer_manifest(self, layer: Layer) -> dict[str, str]:
        script = f"{self.enter}cat ../{cache.FOLDER}/{layer.name}/manifest"
        done = self.shell.run(script, timeout_s=END_TIMEOUT_S, max_output=MAX_LISTING_BYTES)
        try:
            return {
                str(k): str(v) for k, v in json.loads(done.checked("reading the cache")).items()
            }
        except (ValueError, AttributeError, RecursionError):
            raise InvalidResponse("the machine's cache has a malformed manifest") from None

    def vacate(self, how: Vacating) -> str:
        """End the run and delete its files, for a next job. Returns what is wrong with the machine.

        Raises RemoteError unless it proves that none of the command's processes is left.
        """
        gpus = ",".join(map(str, how.gpus or ()))
        lines = [
            assignments(gpus=gpus),
            self._with_cache(how.gpus is not None),
            sh_source("vacate"),
        ]
        if how.idle_s is not None:
            lines += [f"take_hold idle {whole_seconds(how.idle_s)}", "delete_retired"]
        lines += [sh_source("work"), sh_source("end"), "kill_strays"]
        if how.outputs:
            lines += [f'kept="$cache"/outputs.{how.outputs_for}', 'mkdir -p "$kept"']
            lines += ['drop_changed_outputs "$kept"']
            for path, entry in how.outputs:
                words = join([f"run/work/{path}", cache.output_name(entry), str(entry.size)])
                lines += [f'keep_output "$kept" {words}']
            lines += ['true >"$kept/stamp"; nap']
        lines += ["delete_files", '! runner_alive || echo "$label" >../switch', "true >vacated"]
        lines += ['rm -f "../holds/$label"']
        if how.checks_gpus:
            lines += [f"({load_image(self.access)}check_gpus) </dev/null"]
        return one_line(self._call("cleaning the machine", "\n".join(lines), END_TIMEOUT_S))

    def _with_cache(self, is_packed: bool) -> str:
        settings = assignments(packed="1" * is_packed) + f"cache=$PWD/../{cache.FOLDER}\n"
        return self._with_processes(settings + sh_source("holds") + sh_source("cache"))

    def stop(self) -> None:
        """Ask for SIGTERM, then SIGKILL after the grace period. Also bars a later start."""
        script = """
            true >>stop || exit
            if [ -z "$scheduled" ] && runner_alive; then kill -USR1 "$runner" || :; fi
        """
        self._call("stopping the run", self._with_processes(script))

    def postpone_self_destruct(self, seconds: float) -> None:
        """The machine will not end itself within `seconds` from now."""
        due = f"$((now + {whole_seconds(seconds) * 100}))"
        script = "clock\n" + _overwrite("postponed", due)
        self._call("postponing the self-destruct", self._with_processes(script))

    def self_destruct_now(self) -> None:
        """Have the dead-man switch of a run that has exited act without its wait."""
        self._call("setting off the self-destruct", "true >>overdue\n")

    def rearm(self) -> float | None:
        """Start the dead-man switch again after parking. Returns how long ago it stopped."""
        answer = self._call("arming the dead-man switch", _REARM).split()
        times = [float(found[0]) for each in answer if (found := _SECONDS.match(each))]
        return times[1] - times[0] if len(times) == 2 else None

    def end(self, clean: bool) -> None:
        """Bar a later start and prove that none of the command's processes is left.

        A dead-man switch stays armed, in case the teardown that follows never happens.
        """
        tidy = zlib.crc32(self.label.encode()) % _TIDY_EVERY == 0
        if self._local and not tidy and self._local.end(clean):
            return
        script = sh_source("work") + sh_source("end")
        script += (_CLEAN if clean else "") + (_TIDY if tidy else "")
        try:
            self._call("ending the run", self._with_processes(script), END_TIMEOUT_S)
        finally:
            self.close()

    def close(self) -> None:
        """Close the shared connection. The run is not affected."""
        self.shell.close()

    def pull_checkpoint(
        self,
        artifacts: Artifacts,
        job_id: str,
        run: Run,
        previous: str | None,
        settled: bool,
        keep_trying: KeepTrying | None = None,
        peers: Sequence["Host"] = (),
    ) -> PulledCheckpoint:
        """`peers` are the job's other nodes, by rank."""
        source = self._relay(Relay, run, artifacts, keep_trying)
        others = [Host._relay(each, Relay, run, artifacts, None) for each in peers]
        return pull_checkpoint(source, artifacts, job_id, previous, settled, others)

    def pull_outputs(
        self, artifacts: Artifacts, job_id: str, run: Run, keep_trying: KeepTrying | None = None
    ) -> PulledOutputs:
        return pull_outputs(self._relay(Relay, run, artifacts, keep_trying), artifacts, job_id)

    def pull_outputs_so_far(self, artifacts: Artifacts, job_id: str, run: Run) -> PulledOutputs:
        return pull_outputs(self._relay(LiveRelay, run, artifacts, None), artifacts, job_id)

    def _relay(
        self, kind: type[Relay], run: Run, artifacts: Artifacts, keep_trying: KeepTrying | None
    ) -> Relay:
        scheduled = self.access.scheduled
        return kind(self.shell, self._folder, run, scheduled, artifacts.bucket, keep_trying)

    def interactive_argv(
        self, command: Sequence[str] = (), in_place: Run | None = None, *, terminal: bool = True
    ) -> list[str]:
        """For a shell or a command in the job's folder and environment.

        `in_place` describes the job in case it runs in its caller's folder.
        """
        # A login shell's profile would replace the image's PATH.
        mode = "-i" if self.access.in_image or self.access.container else "-l"
        script = f"cd -P {self._folder}/run/work 2>/dev/null\n{load_image(self.access)}"
        if self.access.container:  # Docker sets no SHELL
            script += "export SHELL=$(command -v bash || echo sh)\n"
        saved = f"{self._folder}/run/shell.sh"
        inner = f"[ ! -e {saved} ] || . {saved}\n"
        if self.access.is_local and in_place and in_place.workdir:
            there = f"cd {path_word(in_place.workdir)}\n{shell_script(in_place, self.access)}"
            inner = f"if [ -e {saved} ]; then . {saved}; else {there}fi\n"
        if len(command) == 1:  # a line for the shell, as with ssh
            inner += f"eval {quote(' ' + command[0])}"
        else:
            inner += f"exec {join(command)}" if command else f'exec "${{SHELL:-sh}}" {mode}'
        script += f'exec "$(command -v bash || echo sh)" -c {quote(inner)}'
        return self.shell.interactive_argv(script, terminal=terminal)

    def _settings(self) -> str:
        return assignments(label=self.label, scheduled="1" if self.access.scheduled else "")

    def _with_processes(self, script: str) -> str:
        return self._settings() + sh_source("processes") + script

    def _call(self, doing: str, script: str, timeout_s: float = CALL_TIMEOUT_S) -> bytes:
        most = MAX_LOG_BYTES + (1 << 16)
        done = self.shell.run(self.enter + script, timeout_s=timeout_s, max_output=most)
        return done.checked(doing)


def _overwrite(name: str, value: str) -> str:
    """In place and at a fixed width: a reader never finds it empty, and a full disk allows it."""
    return f"printf '%-20s\\n' {value} 1<>{name}\n"
