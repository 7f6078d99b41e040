"""Shortcuts on the worker's own machine, where starting a shell costs more than a trivial job.

Each covers the common case of a step. `Host` runs its usual script for every other case.
"""

import os
import select
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from gpusched.files import ensure_content, read_or_empty, replacing
from gpusched.remote.channel import Result
from gpusched.remote.errors import Unreachable
from gpusched.remote.run_status import MAX_LOG_BYTES, RunStatus, left_nothing, parse_status
from gpusched.remote.transports.local import base_environment

_CLAIM_TIMEOUT_MS = 30_000
# Folders whose runner is a live child of this process.
_running: set[Path] = set()


@contextmanager
def _failing_like_a_script(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        Result(1, b"", str(error)).checked(doing)


class LocalFolder:
    def __init__(self, root: str, label: str) -> None:
        self.path = Path.home() / root.removeprefix("~/") / label

    def stage(self, files: Mapping[str, bytes]) -> bool:
        """False if there is an earlier staging to replace."""
        with _failing_like_a_script("staging"):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._barred():
                return True
            run = self.path / "run"
            try:
                run.mkdir(mode=0o700)
            except FileExistsError:
                return False
            (run / "work").mkdir()
            (run / "unsaved").mkdir()
            with suppress(OSError):  # saves the runner a fork, where the file system has pipes
                os.mkfifo(run / "pipe", 0o600)
            *others, runner = files
            for name in others:
                with open(f"{run}/{name}", "xb", opener=partial(os.open, mode=0o600)) as file:
                    file.write(files[name])
            with replacing(run / runner) as file:  # its presence marks the staging as complete
                file.write(files[runner])
        return True

    def send_log_to(self, log_file: str) -> None:
        link, target = self.path / "log", Path(log_file).absolute()
        if self._barred() or link.is_symlink():
            return
        with _failing_like_a_script("opening the log file"):
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("ab") as log:
                if earlier := log.tell():
                    (self.path / "log-start").write_text(f"{earlier}\n")
            with suppress(FileExistsError):
                link.symlink_to(target)

    def start(self, on_exit: Callable[[], None] | None) -> bool:
        """False unless the run is staged and untouched."""
        if self._barred(after_go=False) or not (self.path / "run/runner.sh").exists():
            return False
        with _failing_like_a_script("starting the runner"):
            (self.path / "go").touch()
            runner = subprocess.Popen(
                ["/bin/sh", "run/runner.sh"],
                cwd=self.path,
                env=base_environment() | {"GPUSCHED_RUNNER": f"{self.path.name}:"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        _running.add(self.path)
        threading.Thread(target=self._await, args=(runner, on_exit), daemon=True).start()
        assert runner.stdout
        with runner.stdout as claimed:  # the runner closes it once the claim is made
            poller = select.poll()
            poller.register(claimed, select.POLLIN)
            if not poller.poll(_CLAIM_TIMEOUT_MS):
                raise Unreachable("the runner did not begin in time")
        return (self.path / "claim").exists()

    def _await(self, runner: subprocess.Popen[bytes], on_exit: Callable[[], None] | None) -> None:
        runner.wait()
        _running.discard(self.path)
        if on_exit:
            on_exit()

    def poll(self, log_offset: int, limit_line: str | None) -> RunStatus | None:
        """None unless the run has exited or is known to be running."""
        running = self.path in _running
        with _failing_like_a_script("looking at the run"):
            record = read_or_empty(self.path / "exit")
            if not record and not running:
                return None
            if limit_line and not record:
                with suppress(OSError):  # on a full disk the old limit stands
                    ensure_content(self.path / "limit", limit_line.encode())
            log = b""
            with suppress(FileNotFoundError), (self.path / "log").open("rb") as file:
                start = int(read_or_empty(self.path / "log-start") or 0) + log_offset
                if (unread := os.fstat(file.fileno()).st_size - start) > 0:
                    log = os.pread(file.fileno(), min(unread, MAX_LOG_BYTES + 1), start)
            elapsed = b"" if record else read_or_empty(self.path / "run/elapsed")
            activity, metrics = read_or_empty(self.path / "run/activity"), self.path / "run/metrics"
            size = metrics.stat().st_size if metrics.is_file() else 0
        return parse_status(b"running", b"%b;%b;%d" % (elapsed, activity, size), record, log)

    def end(self, clean: bool) -> bool:
        """False unless the runner has exited and left nothing behind."""
        try:
            moved = (self.path / "run/work").is_symlink()
            if moved or not left_nothing(read_or_empty(self.path / "exit")):
                return False
            (self.path / "ended").touch()
            (self.path / "run/env").unlink(missing_ok=True)
            if clean:
                (self.path / "log").unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    shutil.rmtree(self.path / "run")
        except OSError:
            return False
        return True

    def _barred(self, after_go: bool = True) -> bool:
        names = ("go", "stop") if after_go else ("claim", "stop")
        return any(os.path.exists(f"{self.path}/{name}") for name in names)
