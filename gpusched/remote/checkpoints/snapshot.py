"""Snapshots a save on the machine, so that it cannot change during its transfer.

A hard link costs nothing, and keeps a file that the job replaces or deletes. Only a copy keeps
one that the job rewrites in place, or appends to.
"""

import os
import posixpath
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from shlex import quote

from gpusched.artifacts.trees import Entry, joined, total_bytes
from gpusched.remote.checkpoints.folder_scan import FolderScan, scan_folder
from gpusched.remote.checkpoints.nodes import merged
from gpusched.remote.errors import RemoteError
from gpusched.remote.source import Source, in_batches, word

_FREE_SPACE_FACTOR = 3  # a copy must leave room for the job's next save
_COPY_TIMEOUT_S = 1800
_REMOVAL_TIMEOUT_S = 30


class Snapshot:
    """The files of a scan, each on the node that has it."""

    def __init__(self, sources: Sequence[Source], scan: FolderScan, paths: Collection[str]) -> None:
        self._ranks, self._settled = scan.ranks, scan.command == "succeeded"
        folder = sources[0].run.checkpoint or "."
        self._parts = [
            _Part(source, folder, self._on(rank, paths)) for rank, source in enumerate(sources)
        ]
        self.is_linked = all(part.is_linked for part in self._parts)

    def _on(self, rank: int, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if self._ranks.get(path, 0) == rank]

    def survey(self) -> FolderScan:
        """The files as they are held."""
        scans = [scan_folder(each.source, each.held, settled=self._settled) for each in self._parts]
        return merged(scans, self._ranks)

    def copy(self, files: Mapping[str, Entry]) -> bool:
        """Copy these, if there is ample room. A copy that fails is left short."""
        shares = [(part, self._on(rank, files)) for rank, part in enumerate(self._parts)]
        return bool(files) and all(
            part.copy(paths, total_bytes(map(files.__getitem__, paths)))
            for part, paths in shares
            if paths
        )

    def copies(self) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        for rank, part in enumerate(self._parts):
            entries = part.source.describe([part.copies])[0].entries
            found |= {path: entries[path] for path in self._on(rank, entries)}
        return found

    def fetch(
        self, pointer: str, files: Mapping[str, Entry], copied: Collection[str]
    ) -> dict[str, Entry]:
        """Store the files, reading those in `copied` from their copies."""
        sent = []
        for rank, part in enumerate(self._parts):
            places = [
                (joined(part.copies if path in copied else part.held, path), files[path])
                for path in self._on(rank, files)
            ]
            its_pointer = f"{pointer}/node-{rank}" if rank else pointer
            sent += part.source.fetch(its_pointer, places, "the checkpoint")
        return {entry.path: entry for entry in sent}

    def wait_for_replacement(self, path: str, seconds: float) -> None:
        """Return when the job has put another file at this path, or after `seconds`."""
        self._parts[self._ranks.get(path, 0)].wait_for_replacement(path, seconds)

    def remove(self) -> None:
        for part in self._parts:
            part.remove()


class _Part:
    """`held` is the folder to read from: the links, or the job's own where none can be made."""

    def __init__(self, source: Source, folder: str, paths: Collection[str]) -> None:
        self.source, self._folder = source, folder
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
        return self.source.call(script, "copy the files", _COPY_TIMEOUT_S) == b"copied"

    def wait_for_replacement(self, path: str, seconds: float) -> None:
        held, live = word(joined(self.held, path)), word(joined(self._folder, path))
        script = f"""
            naps={round(seconds * 10) + 1}
            while [ {held} -ef {live} ] && [ $((naps -= 1)) -ge 0 ]; do sleep 0.1 || break; done
        """
        self.source.call(script, "wait for the file")

    def remove(self) -> None:
        with suppress(RemoteError):  # the next snapshot removes it too
            if self._own:
                self.source.call(f"rm -rf {quote(self._own)}", "tidy up", _REMOVAL_TIMEOUT_S)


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
