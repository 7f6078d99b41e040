"""The snapshot of a job's inputs in the store."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpusched.artifacts import input_blobs, input_files, trees
from gpusched.artifacts.bucket import Bucket
from gpusched.artifacts.incoming import Upload
from gpusched.artifacts.input_files import Folders
from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import Entry
from gpusched.keys import Keys
from gpusched.spec import PathRule


@dataclass(frozen=True)
class Snapshot:
    pointer: str
    bytes: int
    source_bytes: int = 0  # the part of `bytes` that stays at its source
    notes: Sequence[str] = field(default=(), compare=False)  # what the user may not expect


def measure(
    bucket: Bucket, base: Path | None, rules: Sequence[PathRule], home: Path, max_bytes: int
) -> Snapshot:
    """The sizes that a snapshot would have. It reads and stores no file, and has no pointer."""
    return _sized("", input_files.listed(Folders(base, [home, bucket.folder]), rules, max_bytes))


def _sized(pointer: str, entries: Sequence[Entry], notes: Sequence[str] = ()) -> Snapshot:
    at_source = trees.total_bytes(entry for entry in entries if entry.is_at_source)
    return Snapshot(pointer, trees.total_bytes(entries), at_source, notes)


def snapshot(
    bucket: Bucket,
    base: Path | None,
    rules: Sequence[PathRule],
    home: Path,
    max_bytes: int,
    keys: Keys = Keys(),  # noqa: B008  (frozen)
    choose_pointer: Callable[[str], str] = str,
    earlier: Callable[[], Iterable[str]] = tuple,
    tracker: Tracker | None = None,
    upload: Upload | None = None,
) -> Snapshot:
    """Store the inputs that hold none of `keys`, unless they are stored already.

    `choose_pointer` is given the pointer that their contents make, and may give another.
    `earlier` gives the pointers of snapshots that may hold some of the same files.
    `upload` adds the files that a user has sent through the API.
    """
    tracker, whole = tracker or Tracker(), hashlib.sha256()
    found = input_files.read(Folders(base, [home, bucket.folder]), rules, max_bytes, keys, tracker)
    entries = found.entries
    if upload:
        whole.update(upload.owner.encode())  # its hashes are only the sender's word
        entries = sorted({each.path: each for each in (*upload.entries, *entries)}.values())
        input_files.check_size(len(entries), trees.total_bytes(entries), max_bytes)
        input_files.check_landings(entries)
    for entry in entries:
        whole.update(ascii((entry, found.digests.get(entry.path))).encode())
    pointer = choose_pointer(f"inputs/{whole.hexdigest()[:40]}")
    if trees.manifest_key(pointer) not in bucket.keys(pointer):
        stored = [entry for entry in entries if entry.path not in found.digests]
        if upload:
            stored = upload.copied(bucket, pointer, stored, earlier())
        else:
            stored += input_blobs.store(
                bucket, pointer, found.files, found.digests, found.contents, earlier(), tracker
            )
        bucket.sync(pointer)  # later snapshots trust whatever has a manifest
        trees.write_manifest(bucket, pointer, stored)
        bucket.sync(pointer)
    return _sized(pointer, entries, found.notes)
