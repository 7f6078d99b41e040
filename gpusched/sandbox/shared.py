"""What all machines of a sandbox have in common: their programs and the paths of their homes."""

import shutil
import threading
from collections import Counter, defaultdict
from pathlib import Path

from gpusched.sandbox.image import Image, link_system_programs


class Shared:
    def __init__(self, folder: Path, image: Image) -> None:
        self.image = image
        self.system_programs = folder / "system"
        self.image_programs = folder / "image"
        self._folder = folder
        self._lock = threading.Lock()
        self._homes_made: Counter[str] = Counter()
        self._free_homes: defaultdict[str, list[Path]] = defaultdict(list)

    def install(self) -> None:
        with self._lock:
            if not self.system_programs.exists():
                self.image.write_commands(self.image_programs)
                link_system_programs(self.system_programs)

    def mount(self, home: Path, user: str) -> None:
        """Move a home to the path that was last given up, and leave a link to it.

        Real machines all have one path for their home. Here a machine has the path of the one
        that it replaces, which takes no privileges and shows no machine the files of another.
        """
        with self._lock:
            if self._free_homes[user]:
                path = self._free_homes[user].pop()
            else:
                self._homes_made[user] += 1
                path = self._folder / f"{user}-{self._homes_made[user]}"
        home.rename(path)
        home.symlink_to(path)

    def unmount(self, home: Path, user: str) -> None:
        path = home.readlink()
        home.unlink()
        path.mkdir(exist_ok=True)  # a job may have deleted it
        path.rename(home)
        with self._lock:
            self._free_homes[user].append(path)

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
