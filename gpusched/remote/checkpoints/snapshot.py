"""Snapshots a save on the machine, so that it cannot change during its transfer.

A hard link costs nothing, and keeps a file that the job replaces or deletes. Only a copy keeps
one that the job rewrites in place, or appends to.
"""

import os
import posixpath
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from shlex import quote

from gpusched.artifacts.trees import joined
from gpusched.remote.errors import RemoteError
from gpusched.remote.source import Source, in_batches, word

_FREE_SPACE_FACTOR = 3  # a copy must leave room for the job's next save
_COPY_TIMEOUT_S = 1800
_REMOVAL_TIMEOUT_S = 30


class Snapshot:
    """`held` is the folder to read from: the links, or the job's own where none can be made."""

    def __init__(self, source: Source, folder: str, paths: Collection[str]) -> None:
        self._source, self._folder = source, folder
        own = f"{source.folder}/run/snapshot.{secrets.token_hex(4)}"
        linking = "".join(_for_each_folder("ln", paths, '"$own"/links'))
        script = f"""
            rm -rf {source.folder}/run/snapshot.*
            own={own}
            mkdir -p "$own/links" "$own/copies" 2>/dev/null || exit 0
            printf '%s\\000' "$own"
            if (set -e; cd {word(folder)}
            {linking}) 2>/dev/null; then printf linked; else rm -rf "$own/links"; fi
        """
        path, _, linked = source.call(script, "link the files").partition(b"\0")
        self._own = os.fsdecode(path)
        self.is_linked = linked == b"linked"
        self.held = f"{self._own}/links" if self.is_linked else folder
        self.copies = f"{self._own}/copies"

    def copy(self, paths: Collection[str], size: int) -> bool:
        """Copy these into `copies`, if there is ample room. A copy that fails is left short."""
        if not (self._own and paths):
            return False
        copying = "".join(_for_each_folder("cp -p", paths, quote(self.copies)))
        script = f"""
            free=$(df -Pk {quote(self._own)} | awk 'NR == 2 {{ print $4 }}')
            [ "${{free:-0}}" -gt {size * _FREE_SPACE_FACTOR // 1024} ] || exit 0
            (cd {word(self.held)} || exit
            {copying}) 2>/dev/null
            printf copied
        """
        return self._source.call(script, "copy the files", _COPY_TIMEOUT_S) == b"copied"

    def wait_for_replacement(self, path: str, seconds: float) -> None:
        """Return when the job has put another file at this path, or after `seconds`."""
        held, live = word(joined(self.held, path)), word(joined(self._folder, path))
        script = f"""
            naps={round(seconds * 10) + 1}
            while [ {held} -ef {live} ] && [ $((naps -= 1)) -ge 0 ]; do sleep 0.1 || break; done
        """
        self._source.call(script, "wait for the file")

    def remove(self) -> None:
        with suppress(RemoteError):  # the next snapshot removes it too
            if self._own:
                self._source.call(f"rm -rf {quote(self._own)}", "tidy up", _REMOVAL_TIMEOUT_S)


def _for_each_folder(command: str, paths: Collection[str], target: str) -> Iterator[str]:
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[posixpath.dirname(path)].append(path)
    for folder, inside in by_folder.items():
        place = f"{target}/{quote(folder)}"
        making = f"mkdir -p {place}\n" if folder else ""
        yield making + "".join(
            f"{command}{words} {place} || exit\n" for words in in_batches(inside)
        )
