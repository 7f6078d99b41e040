"""What users upload through the API. Each has a folder of their own, which is emptied over time.

A blob arrives in parts that are named by their hashes, so an upload can go on after any break.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from gpusched.artifacts.bucket import Bucket, Missing
from gpusched.artifacts.input_blobs import UPLOADS_AT_ONCE
from gpusched.artifacts.object_stores import LEAST_PART_BYTES
from gpusched.artifacts.trees import Entry, is_large
from gpusched.errors import InputError, NotUploaded

PREFIX = "incoming"
KEPT_S = 86400


def part_key(owner: str, blob: str, sha256: str) -> str:
    return f"{PREFIX}/{owner}/parts/{blob}/{sha256}"


def _blobs(owner: str) -> str:
    return f"{PREFIX}/{owner}/blobs"


def has(bucket: Bucket, key: str, size: int) -> bool:
    try:
        return bucket.size(key) == size
    except Missing:
        return False


def store_part(bucket: Bucket, owner: str, blob: str, sha256: str, data: bytes) -> None:
    if hashlib.sha256(data).hexdigest() != sha256:
        raise InputError("sha256: is not the hash of the bytes that arrived; send the part again")
    bucket.write(part_key(owner, blob, sha256), [data])


def join_parts(bucket: Bucket, owner: str, blob: str, parts: Sequence[tuple[str, int]]) -> None:
    """Make the blob from the parts with these hashes and sizes. It is safe to repeat."""
    key, located = f"{_blobs(owner)}/{blob}", [(part_key(owner, blob, h), n) for h, n in parts]
    if has(bucket, key, size := sum(size for _, size in parts)):
        return
    if any(size < LEAST_PART_BYTES for _, size in parts[:-1]):
        raise InputError(f"parts: each but the last needs at least {LEAST_PART_BYTES} bytes")
    stored = bucket.sizes(part_key(owner, blob, "").rstrip("/"))
    if any(stored.get(each) != size for each, size in located):
        raise NotUploaded([blob])
    try:
        if bucket.shares_a_server_with(bucket):
            bucket.copy(key, located)
        else:
            chunks = (chunk for each, size in located for chunk in bucket.stream(each, 0, size))
            bucket.write(key, chunks, size)
    except Missing:  # the same upload, made twice at once, has just finished
        if not has(bucket, key, size):
            raise NotUploaded([blob]) from None
    bucket.delete(stored)


def delete_old(bucket: Bucket, now: float) -> None:
    for key in bucket.keys(PREFIX):
        with suppress(Missing):
            if bucket.stored_at(key) < now - KEPT_S:
                bucket.delete([key])


@dataclass(frozen=True)
class Upload:
    """A list of files as a user has sent it. Each entry's `blob` is a bare name."""

    owner: str
    entries: Sequence[Entry]

    def copied(
        self, bucket: Bucket, pointer: str, entries: Sequence[Entry], earlier: Iterable[str]
    ) -> list[Entry]:
        """Copy the blobs under `pointer`, and return `entries` with their places there.

        `earlier` are the owner's snapshots. Raises NotUploaded for blobs that are nowhere.
        """
        sizes = self._blob_sizes()
        found = {
            key.rpartition("/")[2]: (key, size)
            for folder in (*earlier, _blobs(self.owner))
            for key, size in (bucket.sizes(folder) if sizes else {}).items()
        }
        if missing := [name for name in sizes if name not in found]:
            raise NotUploaded(missing)
        if wrong := [name for name, size in sizes.items() if found[name][1] != size]:
            raise InputError(f"files: those of the blob {wrong[0]} do not add up to its size")

        def copy(name: str) -> None:
            key = f"{pointer}/{name}"
            try:
                bucket.copy(key, [found[name]])
            except Missing:  # it has just been pruned
                raise NotUploaded([name]) from None

        with ThreadPoolExecutor(UPLOADS_AT_ONCE) as threads:
            list(threads.map(copy, sizes))
        return [e._replace(blob=f"{pointer}/{e.blob}") if e.blob in sizes else e for e in entries]

    def _blob_sizes(self) -> dict[str, int]:
        """Whatever reads a snapshot expects files end to end, and a large one alone."""
        by_blob = defaultdict(list)
        for entry in self.entries:
            if bool(entry.size) != bool(entry.blob) or (entry.size and entry.kind != "file"):
                raise InputError(f"files: {entry.path!r} needs both a size and a blob, or neither")
            if entry.blob:
                by_blob[entry.blob].append(entry)
        sizes = {}
        for name, files in by_blob.items():
            end, spans = 0, sorted({(each.offset, each.size) for each in files})
            shares_a_large_file = len(spans) > 1 and any(map(is_large, files))
            for offset, size in spans:
                if offset != end or shares_a_large_file:
                    raise InputError(f"files: those of the blob {name} do not lie end to end")
                end += size
            sizes[name] = end
        return sizes
