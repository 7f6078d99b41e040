"""Stores the contents of a snapshot's files, uploading only what earlier snapshots lack.

Blobs are named by their contents. One that exists is copied inside the store, so each snapshot
still owns its blobs and can be deleted by itself.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gpusched.artifacts.bucket import Bucket
from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import PACK_BYTES, Entry, is_large, total_bytes
from gpusched.errors import ServiceError

_MEAN_PACK_BYTES = 2 << 20
UPLOADS_AT_ONCE = 4


def layout(
    files: Sequence[Entry], digests: Mapping[str, bytes]
) -> tuple[dict[str, list[Entry]], list[Entry]]:
    """The files of each blob by its name, and the files with that name and their offsets."""
    blobs, placed = {}, []
    for group in _grouped(files):
        name = hashlib.sha256(b"".join(digests[each.path] for each in group)).hexdigest()[:40]
        blobs[name], offset = group, 0
        for entry in group:
            version = digests[entry.path].hex()[:20]
            placed.append(entry._replace(blob=name, offset=offset, version=version))
            offset += entry.size
    return blobs, placed


def store(
    bucket: Bucket,
    pointer: str,
    files: Sequence[Entry],
    digests: Mapping[str, bytes],
    contents: Callable[[Entry], Iterable[bytes]],
    earlier: Iterable[str],
    tracker: Tracker,
) -> list[Entry]:
    """Returns the files with their places in the store. `earlier` are pointers to copy from."""
    blobs, placed = layout(files, digests)
    stored = [entry._replace(blob=f"{pointer}/{entry.blob}") for entry in placed]
    existing = {key.rpartition("/")[2]: key for each in earlier for key in bucket.keys(each)}

    def put(name: str) -> None:
        key, size = f"{pointer}/{name}", total_bytes(blobs[name])
        if name in existing:
            with suppress(ServiceError):  # it may just have been pruned
                bucket.copy(key, [(existing[name], size)])
                return
        chunks = (chunk for entry in blobs[name] for chunk in contents(entry))
        bucket.write(key, tracker.counted(chunks), size)

    new_bytes = sum(total_bytes(group) for name, group in blobs.items() if name not in existing)
    threads = ThreadPoolExecutor(UPLOADS_AT_ONCE)
    try:
        with tracker.tracking("uploading the inputs", new_bytes):
            list(threads.map(put, blobs))
    finally:
        threads.shutdown(cancel_futures=True)
    return stored


def _grouped(files: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Whether a pack ends at a file depends on that file alone, so a change affects one pack."""
    pack: list[Entry] = []
    size = 0
    for entry in files:
        if is_large(entry):
            yield [entry]
            continue
        pack.append(entry)
        size += entry.size
        if (
            size >= PACK_BYTES
            or zlib.crc32(ascii(entry.path).encode()) % _MEAN_PACK_BYTES < entry.size
        ):
            yield pack
            pack, size = [], 0
    if pack:
        yield pack
