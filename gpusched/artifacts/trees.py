"""A folder in the artifact store: blobs of file contents, and a manifest that is written last."""

import json
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from gpusched.artifacts.bucket import Bucket
from gpusched.errors import InputError
from gpusched.files import replacing
from gpusched.text import native

MAX_FILES = 200_000
_OWN_BLOB_BYTES = 1 << 20  # smaller files share a blob, since an object store charges per call
PACK_BYTES = 8 << 20


class Entry(NamedTuple):
    path: str  # relative and normalised
    kind: Literal["file", "folder", "link"]
    size: int = 0
    executable: bool = False
    mtime_ns: int = 0
    target: str = ""  # of a link
    blob: str = ""  # the key that holds a file's contents, or the URL of an input's source
    offset: int = 0
    version: str = ""  # of an input: its source's when the job was added, or else a hash

    @property
    def is_at_source(self) -> bool:
        return "://" in self.blob


class Download(NamedTuple):
    """How a machine gets a blob by itself."""

    url: str
    header: str = ""  # the header of the reply that must hold `version`, if any
    version: str = ""


Contents = Iterator[tuple[Entry, Iterable[bytes]]]


def total_bytes(entries: Iterable[Entry]) -> int:
    return sum(entry.size for entry in entries)


def is_large(entry: Entry) -> bool:
    return entry.size >= _OWN_BLOB_BYTES


def is_within(path: str, folder: str) -> bool:
    return folder in (".", path) or path.startswith(folder + "/")


def joined(folder: str, path: str) -> str:
    return posixpath.normpath(f"{folder}/{path}")


def below_non_folder(entries: Sequence[Entry]) -> str | None:
    """A path that could only be written by going through a file or a link."""
    leaves = {entry.path for entry in entries if entry.kind != "folder"}
    checked = {""}
    for entry in entries:
        parent = entry.path.rpartition("/")[0]
        while parent not in checked:
            if parent in leaves:
                return entry.path
            checked.add(parent)
            parent = parent.rpartition("/")[0]
    return None


def store_contents(
    bucket: Bucket,
    pointer: str,
    files: Iterable[Entry],
    contents: Callable[[Entry], Iterable[bytes]],
    first_number: int = 0,
) -> list[Entry]:
    """Read each file once, in order, and return the entries with their places in the store."""
    stored: list[Entry] = []
    pack, pack_key = bytearray(), ""
    for number, entry in enumerate(files, first_number):
        key = f"{pointer}/{number}"
        if is_large(entry):
            bucket.write(key, contents(entry), entry.size)
            entry = entry._replace(blob=key)
        elif entry.size:
            pack_key = pack_key or key
            entry = entry._replace(blob=pack_key, offset=len(pack))
            pack += b"".join(contents(entry))
            if len(pack) >= PACK_BYTES:
                bucket.write(pack_key, [bytes(pack)])
                pack, pack_key = bytearray(), ""
        stored.append(entry)
    if pack:
        bucket.write(pack_key, [bytes(pack)])
    return stored


def repacked(
    bucket: Bucket, pointer: str, entries: Sequence[Entry], dropped: Iterable[Entry]
) -> list[Entry]:
    """Move small files out of the blobs that they share with dropped ones, so that those can go."""
    stale = {entry.blob for entry in dropped if entry.blob}
    stale -= {entry.blob for entry in entries if is_large(entry)}
    moving = [entry for entry in entries if entry.blob in stale]
    current: Iterable[bytes] = ()

    def one_by_one() -> Iterator[Entry]:
        nonlocal current
        for entry, current in read_tree(bucket, moving):  # noqa: B007
            yield entry

    moved = store_contents(bucket, pointer, one_by_one(), lambda _: current, MAX_FILES)
    return [entry for entry in entries if entry.blob not in stale] + moved


def manifest_key(pointer: str) -> str:
    return f"{pointer}/manifest"


def write_manifest(bucket: Bucket, pointer: str, entries: Iterable[Entry]) -> None:
    bucket.write(manifest_key(pointer), [json.dumps(list(entries)).encode()])


def read_manifest(bucket: Bucket, pointer: str) -> list[Entry]:
    return [Entry(*fields) for fields in json.loads(bucket.read(manifest_key(pointer)))]


def read_tree(bucket: Bucket, entries: Sequence[Entry]) -> Contents:
    """Folders, then files with their contents, then links, so nothing is written through one."""
    rank = {"folder": 0, "file": 1, "link": 2}
    in_order = sorted(entries, key=lambda e: (rank[e.kind], e.blob, e.offset, e.size, e.path))
    ends = {entry.blob: entry.offset + entry.size for entry in in_order}
    window, window_key, start = b"", "", 0  # small files are read many at a time
    for entry in in_order:
        end = entry.offset + entry.size
        if is_large(entry):
            yield entry, bucket.stream(entry.blob, entry.offset, entry.size)
            continue
        if entry.size and (entry.blob != window_key or end > start + len(window)):
            window_key, start = entry.blob, entry.offset
            size = max(min(ends[entry.blob] - start, 2 * PACK_BYTES), entry.size)
            window = b"".join(bucket.stream(entry.blob, start, size))
        yield entry, [window[entry.offset - start : end - start]]


def unpack(contents: Contents, destination: Path) -> list[Path]:
    """Write a tree over what is there, and return its files and links."""
    written = []
    path = destination
    try:
        destination.mkdir(parents=True, exist_ok=True)
        root = destination.resolve()
        for entry, chunks in contents:
            path = destination / native(entry.path)
            folder = path if entry.kind == "folder" else path.parent
            if not folder.resolve().is_relative_to(root):
                raise InputError(f"{str(folder)!r} leads out of {root}; fetch to another folder")
            folder.mkdir(parents=True, exist_ok=True)
            if entry.kind == "folder":
                continue
            if entry.kind == "file":
                with replacing(path, 0o777 if entry.executable else 0o666) as file:
                    file.writelines(chunks)
                os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
            elif Path(os.path.realpath(folder / native(entry.target))).is_relative_to(root):
                path.unlink(missing_ok=True)
                path.symlink_to(native(entry.target))
            else:
                continue  # by way of links that were already here, it would lead out
            written.append(path)
    except (OSError, RuntimeError) as error:  # the latter is a loop of links
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot write {str(path)!r}: {reason}; fetch to another folder") from None
    return written
