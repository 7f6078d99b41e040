"""What stands for a machine's system and for its container image."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from gpusched.sandbox.shims import SYSTEM_PATH, write_program

VARIABLES = {"PYTORCH_VERSION": "2.7.1", "NVIDIA_VISIBLE_DEVICES": "all"}
_OF_PYTHON = ("python", "pip", "activate", "conda")
_DESCRIBE = """
import glob, json, sys, sysconfig
print(json.dumps([
    sys._base_executable,
    "python%d.%d" % sys.version_info[:2],
    sysconfig.get_path("scripts"),
    [path for path in sys.path if path.endswith("-packages")],
    glob.glob(sysconfig.get_path("stdlib") + "/ensurepip/_bundled/pip-*.whl"),
]))
"""


class _Python(NamedTuple):
    executable: str
    name: str
    scripts: str
    packages: list[str]
    pip_wheels: list[str]


@dataclass(frozen=True)
class Image:
    """Stands for every image: it has the packages of `python`, and `env` as its ENV."""

    python: str | Path = sys.executable
    env: Mapping[str, str] = field(default_factory=dict)

    def make_venv(self, folder: Path, *, with_packages: bool) -> Path:
        """A throwaway environment, which takes whatever pip installs. Returns its interpreter."""
        python = _describe(self.python)
        site = folder / "lib" / python.name / "site-packages"
        if not site.exists():
            site.mkdir(parents=True)
            (folder / "bin").mkdir()
            (folder / "bin/python").symlink_to(python.executable)
            (folder / "pyvenv.cfg").write_text(
                f"home = {os.path.dirname(python.executable)}\n"
                "include-system-site-packages = false\n"
            )
            packages = python.packages if with_packages else []
            lines = [f"import site; site.addsitedir({path!a})" for path in packages]
            (site / "image.pth").write_text("\n".join(lines + python.pip_wheels))
        return folder / "bin/python"

    def write_commands(self, folder: Path) -> None:
        """The packages' commands, made to run in a machine's own environment."""
        folder.mkdir(parents=True)
        for name in ("pip", "pip3"):
            write_program(folder / name, 'exec python3 -m pip "$@"\n')
        for command in Path(_describe(self.python).scripts).glob("*"):
            if command.name.startswith(_OF_PYTHON):
                continue
            with suppress(OSError), command.open("rb") as file:
                head = file.read(512)
                if head.startswith(b"#!") and b"/python" in head:
                    script = f'exec python3 {quote(str(command))} "$@"\n'
                    write_program(folder / command.name, script)
                else:
                    (folder / command.name).symlink_to(command)


def link_system_programs(folder: Path) -> None:
    """This computer's programs without its Python, which a machine must not find or change."""
    folder.mkdir(parents=True)
    found = {
        entry.name: entry.path
        for place in reversed(SYSTEM_PATH.split(":"))
        if os.path.isdir(place)
        for entry in os.scandir(place)
        if not entry.name.startswith(_OF_PYTHON)
    }
    for name, path in found.items():
        os.symlink(path, f"{folder}/{name}")


@cache
def _describe(python: str | Path) -> _Python:
    return _Python(*json.loads(subprocess.check_output([python, "-Ec", _DESCRIBE])))
