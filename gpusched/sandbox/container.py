"""One machine's folder and processes."""

import os
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from gpusched.placement.images import is_vm
from gpusched.sandbox import image, vm
from gpusched.sandbox.processes import MARKER, kill_marked
from gpusched.sandbox.records import Rental
from gpusched.sandbox.shared import Shared
from gpusched.sandbox.shims import write_python, write_shims


class Container:
    """Costs nothing until its first command."""

    def __init__(self, rental: Rental, folder: Path, shared: Shared) -> None:
        self.rental = rental
        self.folder = folder
        self.home = folder / "home"
        self.marker = secrets.token_hex(16)
        self.active_since: float | None = None
        self._shared = shared
        self._onstart: subprocess.Popen[bytes] | None = None

    def activate(self) -> None:
        if self.active_since is not None:
            return
        self.active_since = time.time()
        for name in ("home", "bin", "tmp", "image/shims"):
            (self.folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        self._shared.install()
        self._shared.mount(self.home, self.rental.user)
        first_env = self._equip()
        if self.rental.onstart:
            with (self.folder / "onstart.log").open("ab") as log:
                self._onstart = subprocess.Popen(
                    ["/bin/sh", "-c", self.rental.onstart],
                    cwd=self.home,
                    env=first_env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def env(self) -> dict[str, str]:
        """What a login gets: a stock PATH, and nothing of the image's."""
        return self.rental.login_env | {
            "HOME": str(self.home),
            "PATH": f"{self.folder}/bin:{self._shared.system_programs}",
            "TMPDIR": str(self.folder / "tmp"),
            "USER": self.rental.user,
            "LOGNAME": self.rental.user,
            "SHELL": "/bin/sh",
            MARKER: self.marker,
        }

    def _equip(self) -> dict[str, str]:
        """Write the machine's programs. Returns the environment of its first process."""
        rental, folder, stand_in = self.rental, self.folder, self._shared.image
        write_shims(folder / "bin", rental, folder / "environ")
        python = stand_in.make_venv(folder / "image", with_packages=True)
        for name in ("python", "python3"):
            write_python(folder / "image/shims" / name, python, rental.host)
        places = [folder / "image/shims", python.parent, self._shared.image_programs]
        login = self.env()
        image_env = {"PATH": login["PATH"]}
        if not rental.host.image_env_lost:
            path = ":".join(map(str, [*places, login["PATH"]]))
            image_env = {**image.VARIABLES, **stand_in.env, "PATH": path}

        first_env = login | rental.onstart_env
        if is_vm(rental.market):
            python = stand_in.make_venv(folder / "system", with_packages=False)
            write_python(folder / "bin/python3", python, rental.host)
            vm.equip(folder, rental, image_env)
        else:
            first_env |= image_env
        entries = "".join(f"{name}={value}\0" for name, value in first_env.items())
        (folder / "environ").write_bytes(os.fsencode(entries))
        return first_env

    def _reap(self) -> None:
        if self.active_since is not None:
            self._shared.unmount(self.home, self.rental.user)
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
