"""The artifact store: inputs, logs, checkpoints and outputs, where every worker can reach them."""

import re
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpusched.artifacts import inputs, sources, trees
from gpusched.artifacts.bucket import Bucket, Missing
from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import Contents, Entry
from gpusched.spec import PathRule

OWN_FOLDERS = ("inputs", "jobs", "uploads", "incoming")
_LOG_CHUNK = re.compile(r"/(\d+)-(\d+)-(\d+)$")
_GENERATION = re.compile(r"/checkpoints/(\d+)-")
_POINTER = re.compile(r"(inputs|jobs/[^/]+/(checkpoints|outputs))/[\w-]+")

LogCursor = tuple[int, int]  # an attempt, and an offset in its log


class _Chunk(NamedTuple):
    attempt: int
    start: int
    end: int
    key: str


class Artifacts:
    """`max_bytes` bounds each input snapshot, checkpoint and set of outputs."""

    def __init__(self, url: str, max_bytes: int) -> None:
        self.bucket = Bucket(url)
        self.max_bytes = max_bytes
        self.tracker = Tracker()  # of snapshots and downloads
        self._checked_at = float("-inf")

    def check(self, unless_within_s: float = 0) -> None:
        """Prove that the store can be used, unless that was proven so recently."""
        if time.monotonic() - self._checked_at >= unless_within_s:
            self.bucket.check()
            self._checked_at = time.monotonic()

    def measure(self, base: Path | None, rules: Sequence[PathRule], home: Path) -> inputs.Snapshot:
        return inputs.measure(self.bucket, base, rules, home, self.max_bytes)

    def require(self, pointer: str) -> None:
        """Raises Missing unless the tree is stored whole."""
        self.bucket.read(trees.manifest_key(pointer))

    def is_whole(self, pointer: str) -> bool:
        """Whether a checkpoint's manifest and all its blobs are in the store."""
        try:
            blobs = {entry.blob for entry in trees.read_manifest(self.bucket, pointer)}
        except Missing:
            return False
        return blobs - {""} <= set(self.bucket.keys(pointer.rpartition("/")[0]))

    def read_manifest(self, pointer: str) -> list[Entry]:
        return trees.read_manifest(self.bucket, pointer)

    def stream(self, blob: str, start: int, size: int) -> Iterator[bytes]:
        return self.bucket.stream(blob, start, size)

    def read_tree(self, entries: Sequence[Entry]) -> Contents:
        """As `trees.read_tree`, with the inputs that are at their source too."""
        links = [entry for entry in entries if entry.kind == "link"]
        stored = [entry for entry in entries if entry.kind != "link" and not entry.is_at_source]
        yield from trees.read_tree(self.bucket, stored)
        yield from ((entry, sources.stream(entry)) for entry in entries if entry.is_at_source)
        yield from trees.read_tree(self.bucket, links)

    def commit(self, pointer: str, entries: Sequence[Entry], dropped: Iterable[Entry] = ()) -> None:
        """Make a tree whole. `dropped` are the files of the one before that it does not keep."""
        entries = trees.repacked(self.bucket, pointer, entries, dropped)
        trees.write_manifest(self.bucket, pointer, entries)

    def discard(self, pointer: str) -> None:
        self.bucket.delete_all(pointer)

    def download(self, pointer: str, destination: Path) -> list[Path]:
        entries, tracker = self.read_manifest(pointer), self.tracker
        with tracker.tracking("fetching", trees.total_bytes(entries)):
            contents = ((e, tracker.counted(chunks)) for e, chunks in self.read_tree(entries))
            return trees.unpack(contents, destination)

    def append_log(
        self, job_id: str, attempt: int, offset: int, data: bytes, node: int = 0
    ) -> None:
        """Chunks may repeat or overlap; reading gives each byte once."""
        if not data:
            return
        key = f"{_log(job_id, node)}/{attempt}-{offset}-{offset + len(data)}"
        self.bucket.write(key, [data])

    def read_log(
        self, job_id: str, cursor: Sequence[int] | None = None, node: int = 0
    ) -> Iterator[tuple[LogCursor, bytes]]:
        """The log after `cursor`, across attempts, each piece with the cursor that follows it."""
        for chunk, start in self._unread(job_id, cursor, node):
            for data in self.bucket.stream(chunk.key, start - chunk.start, chunk.end - start):
                start += len(data)
                yield (chunk.attempt, start), data

    def log_chunk(
        self, job_id: str, attempt: int, start: int, end: int, node: int = 0
    ) -> bytes | None:
        """Exactly this chunk, if it exists. It needs no listing, whose cost grows with the log."""
        with suppress(Missing):
            return self.bucket.read(f"{_log(job_id, node)}/{attempt}-{start}-{end}")
        return None

    def tail_log(self, job_id: str, max_bytes: int) -> bytes:
        return b"".join(self.tail_by_attempt(job_id, max_bytes)[0].values())

    def tail_by_attempt(
        self, job_id: str, max_bytes: int, most_chunks: int = sys.maxsize
    ) -> tuple[dict[int, bytes], bool]:
        """The end of the log, and whether there is more before it. Each chunk costs a request."""
        pieces: dict[int, list[bytes]] = defaultdict(list)
        chunks = list(self._unread(job_id, None))
        is_cut = sum(chunk.end - start for chunk, start in chunks) > max_bytes
        is_cut |= len(chunks) > most_chunks
        for chunk, start in reversed(chunks[-most_chunks:]):
            if (size := min(max_bytes, chunk.end - start)) <= 0:
                break
            offset = chunk.end - chunk.start - size
            pieces[chunk.attempt].append(b"".join(self.bucket.stream(chunk.key, offset, size)))
            max_bytes -= size
        return {attempt: b"".join(reversed(pieces[attempt])) for attempt in sorted(pieces)}, is_cut

    def _unread(
        self, job_id: str, cursor: Sequence[int] | None, node: int = 0
    ) -> Iterator[tuple[_Chunk, int]]:
        found = ((key, _LOG_CHUNK.search(key)) for key in self.bucket.keys(_log(job_id, node)))
        chunks = (_Chunk(int(m[1]), int(m[2]), int(m[3]), key) for key, m in found if m)
        attempt, offset = cursor or (0, 0)
        for chunk in sorted(chunks):
            if (chunk.attempt, chunk.end) > (attempt, offset):
                yield chunk, max(chunk.start, offset if chunk.attempt == attempt else 0)
                attempt, offset = chunk.attempt, chunk.end

    def new_outputs(self, job_id: str) -> str:
        return f"{_job(job_id)}/outputs/{secrets.token_hex(8)}"

    def new_checkpoint(self, job_id: str, previous: str | None) -> str:
        generation = _generation(previous) + 1 if previous else 1
        return f"{_job(job_id)}/checkpoints/{generation}-{secrets.token_hex(8)}"

    def prune_checkpoints(self, job_id: str, keep: Sequence[str]) -> None:
        """Delete what the committed checkpoints in `keep` do not need.

        A later generation is spared: it is a pull in progress, or one that this caller is too
        stale to know of. It can refer only to its own blobs and to those of the newest kept.
        """
        prefix = f"{_job(job_id)}/checkpoints"
        if not keep:
            self.bucket.delete_all(prefix)
            return
        needed = {trees.manifest_key(pointer) for pointer in keep}
        try:
            for pointer in keep:
                needed |= {entry.blob for entry in trees.read_manifest(self.bucket, pointer)}
        except Missing:
            return  # someone who knows better has pruned already
        newest = max(map(_generation, keep))
        keys = self.bucket.keys(prefix)
        self.bucket.delete(k for k in keys if k not in needed and _generation(k) <= newest)

    def remove(self, pointer: str) -> None:
        """Remove inputs or outputs. Checkpoints share blobs, and go by `prune_checkpoints`."""
        if not _POINTER.fullmatch(pointer):
            raise ValueError(f"{pointer!r} is not a pointer")
        self.bucket.delete([trees.manifest_key(pointer)])
        self.bucket.delete_all(pointer)

    def remove_job(self, job_id: str) -> None:
        self.bucket.delete_all(_job(job_id))


def _job(job_id: str) -> str:
    """An id may come from a producer's task id, so it is escaped into one harmless name."""
    if not job_id:
        raise ValueError("a job id cannot be empty")
    return "jobs/" + re.sub(r"[^A-Za-z0-9-]", lambda found: f"_{ord(found[0]):x}_", job_id)


def _log(job_id: str, node: int) -> str:
    return f"{_job(job_id)}/{f'node-{node}-log' if node else 'log'}"


def _generation(key: str) -> int:
    found = _GENERATION.search(key)
    return int(found[1]) if found else 0
