"""Uploads trees of files as numbered parts, for `inbox` to check and move into the store."""

import json
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from shlex import quote
from typing import NamedTuple

from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import PACK_BYTES, Entry, is_large, total_bytes
from gpusched.remote.agent.http import BLOCK
from gpusched.remote.agent.messages import LARGEST_PART_BYTES
from gpusched.remote.errors import RemoteError
from gpusched.remote.run import Run
from gpusched.remote.shell import Shell
from gpusched.remote.source import FileChanged, Source

_AT_ONCE = 8
_LEAST_PART_BYTES = 32 << 20

# Takes a part's number, a way to read it from its start, and its size. It retries until it works.
Put = Callable[[int, Callable[[], Iterable[bytes]], int], None]


class _File(NamedTuple):
    path: str
    entry: Entry  # with its place in its blob

    def read(self, start: int, end: int) -> Iterator[bytes]:
        """The part of the file that lies in this range of its blob."""
        entry = self.entry
        at, end = max(start - entry.offset, 0), min(end - entry.offset, entry.size)
        if at >= end:
            return
        try:
            with open(self.path, "rb", buffering=0) as file:
                while at < end and (data := os.pread(file.fileno(), min(BLOCK, end - at), at)):
                    at += len(data)
                    yield data
                is_whole = os.fstat(file.fileno()).st_size == entry.size
        except OSError as error:
            raise FileChanged(f"cannot read {entry.path}: {error.strerror}") from None
        if at < end or not is_whole:
            raise FileChanged(f"{entry.path} is not the size that was listed")


class Outbox:
    """A `source.Destination` with a fixed set of part numbers, which it uses again and again."""

    def __init__(self, parts: range, put: Put, tracker: Tracker, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._all_parts, self._put, self._tracker = parts, put, tracker
        self._manifests: dict[str, list[Entry]] = {}
        self._blobs: dict[str, list[tuple[int, int]]] = {}  # their parts' numbers and sizes
        self._first_in: dict[str, int] = {}  # by blob, the first tree that was published with it
        self._files: dict[str, list[_File]] = {}  # by blob, of the latest upload
        self._unpublished: set[int] = set()
        self._published: deque[set[int]] = deque(maxlen=2)

    def new_checkpoint(self, job_id: str, previous: str | None) -> str:
        return secrets.token_hex(8)

    def new_outputs(self, job_id: str) -> str:
        return secrets.token_hex(8)

    def read_manifest(self, pointer: str) -> list[Entry]:
        return self._manifests[pointer]

    def commit(self, pointer: str, entries: Sequence[Entry], dropped: Iterable[Entry] = ()) -> None:
        self._manifests[pointer] = list(entries)

    def discard(self, pointer: str) -> None:
        self._unpublished.clear()

    def stream(self, blob: str, start: int, size: int) -> Iterator[bytes]:
        """From the files that were just uploaded, since no URL allows reading."""
        return _read(self._files[blob], start, start + size)

    def upload(self, pointer: str, files: Sequence[tuple[str, Entry]], what: str) -> list[Entry]:
        """Returns the entries with their places."""
        free = self._free_parts()
        size = total_bytes(entry for _, entry in files)
        # Few parts each time, so that many saves fit between two visits of a worker.
        part_bytes = max(size // min(len(free) // 16 + 1, 64) + 1, _LEAST_PART_BYTES)
        part_bytes = min(part_bytes, LARGEST_PART_BYTES)
        self._files = _blobs(pointer, files, part_bytes, len(free) // 4)
        uploads = []
        for blob, inside in self._files.items():
            end, self._blobs[blob] = inside[-1].entry.offset + inside[-1].entry.size, []
            for start in range(0, end, part_bytes):
                number, length = self._take(free), min(part_bytes, end - start)
                self._blobs[blob].append((number, length))
                uploads.append((number, partial(_read, inside, start, start + length), length))
        threads = ThreadPoolExecutor(_AT_ONCE)
        try:
            with self._tracker.tracking(f"uploading {what}", size):
                list(threads.map(lambda each: self._put(*each), uploads))
        finally:
            threads.shutdown(cancel_futures=True)
        placed = {file.entry.path: file.entry for inside in self._files.values() for file in inside}
        return [placed.get(entry.path, entry) for _, entry in files]

    def publish(self, pointer: str, sequence: int, adopted: int) -> int:
        """Upload a tree's manifest, and return its part. The record must name that next.

        A file is left without parts if the worker has it from the tree `adopted` or before.
        """
        entries = self._manifests[pointer]
        self._first_in = {
            entry.blob: self._first_in.get(entry.blob, sequence)
            for entry in entries
            if entry.blob in self._blobs
        }
        self._blobs = {b: self._blobs[b] for b, first in self._first_in.items() if first > adopted}
        data = json.dumps({"entries": entries, "blobs": self._blobs}).encode()
        number = self._take(self._free_parts())
        self._put(number, lambda: [data], len(data))
        self._published.append({number, *(n for parts in self._blobs.values() for n, _ in parts)})
        self._unpublished.clear()
        self._manifests = {pointer: entries}
        return number

    def _free_parts(self) -> deque[int]:
        """The lowest come first, so that old uploads are overwritten and take no more room."""
        busy = self._unpublished.union(*self._published)
        return deque(number for number in self._all_parts if number not in busy)

    def _take(self, free: deque[int]) -> int:
        if not free:
            raise RemoteError("its upload URLs are used up until a worker collects the uploads")
        self._unpublished.add(number := free.popleft())
        return number


def _blobs(
    pointer: str, files: Sequence[tuple[str, Entry]], part_bytes: int, most_alone: int
) -> dict[str, list[_File]]:
    """Each large file is a blob, unless there are too many. Small ones share blobs."""
    is_crowded = sum(is_large(entry) for _, entry in files) > most_alone
    small_bytes = total_bytes(entry for _, entry in files if not is_large(entry))
    small_pack_bytes = max(PACK_BYTES, small_bytes // (most_alone // 2 + 1))
    blobs: dict[str, list[_File]] = {}
    filling: dict[bool, tuple[str, int]] = {}  # a blob of large files, and one of small files
    for path, entry in files:
        if not entry.size:
            continue
        kind = is_large(entry)
        room = (part_bytes if is_crowded else 0) if kind else small_pack_bytes
        blob, offset = filling.get(kind, ("", 0))
        if not blob or offset + entry.size > room:
            blob, offset = f"{pointer}/{len(blobs)}", 0
        blobs.setdefault(blob, []).append(_File(path, entry._replace(blob=blob, offset=offset)))
        filling[kind] = blob, offset + entry.size
    return blobs


def _read(files: Sequence[_File], start: int, end: int) -> Iterator[bytes]:
    for file in files:
        yield from file.read(start, end)


class LocalSource(Source):
    """The run in this process's working folder."""

    def __init__(self, run: Run, outbox: Outbox) -> None:
        super().__init__(Shell(None, None, "agent", None), quote(os.getcwd()), run, False)
        self._outbox = outbox

    def fetch(self, pointer: str, files: Sequence[tuple[str, Entry]], what: str) -> list[Entry]:
        located = [(os.path.join("run/work", path), entry) for path, entry in files]
        stored = self._outbox.upload(pointer, located, what)
        self.received += total_bytes(stored)
        return stored
