"""One machine's folder and processes."""

import secrets
import shutil
import subprocess
import time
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

    def kill(self) -> None:
        if self.active_since is None:
            return
        kill_marked(self.marker, self.active_since)
        if self._onstart:
            self._onstart.kill()
            self._onstart.wait()
        self.active_since = self._onstart = None

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
