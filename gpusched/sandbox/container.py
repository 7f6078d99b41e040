"""One machine's folder and processes."""

import os
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from gpusched.sandbox.processes import MARKER, kill_marked
from gpusched.sandbox.records import Rental
from gpusched.sandbox.shims import search_path, write_shims


class Container:
    """Costs nothing until its first command."""

    def __init__(self, rental: Rental, folder: Path) -> None:
        self.rental = rental
        self.folder = folder
        self.home = folder / "home"
        self.marker = secrets.token_hex(16)
        self.active_since: float | None = None
        self._onstart: subprocess.Popen[bytes] | None = None

    def activate(self) -> None:
        if self.active_since is not None:
            return
        self.active_since = time.time()
        for name in ("home", "bin", "tmp"):
            (self.folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        write_shims(self.folder / "bin", self.rental)
        if self.rental.onstart:
            with (self.folder / "onstart.log").open("ab") as log:
                self._onstart = subprocess.Popen(
                    ["/bin/sh", "-c", self.rental.onstart],
                    cwd=self.home,
                    env=self.rental.onstart_env | self.env(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def env(self) -> dict[str, str]:
        return self.rental.login_env | {
            "HOME": str(self.home),
            "PATH": search_path(self.folder / "bin"),
            "TMPDIR": str(self.folder / "tmp"),
            "USER": self.rental.user,
            "LOGNAME": self.rental.user,
            "SHELL": "/bin/sh",
            "LANG": "C.UTF-8",
            MARKER: self.marker,
        }

    def _reap(self) -> None:
        if self._onstart:
            self._onstart.kill()
            self._onstart.wait()
        self.active_since = self._onstart = None

    @staticmethod
    def kill(containers: list["Container"]) -> None:
        """One search of the process table serves them all."""
        starts = {each.marker: each.active_since for each in containers if each.active_since}
        if starts:
            kill_marked(starts, min(starts.values()))
        for each in containers:
            # The search misses a child that onstart forked, and left behind, while it searched.
            if each._onstart:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(each._onstart.pid, signal.SIGKILL)
        for container in containers:
            container._reap()

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
