"""A folder in the artifact store: blobs of file contents, and a manifest that is written last."""

import json
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from gpusched.artifacts.bucket import Bucket
from gpusched.errors import InputError, ServiceError
from gpusched.files import replacing
from gpusched.text import native

MAX_FILES = 200_000
_OWN_BLOB_BYTES = 1 << 20  # smaller files share a blob, since an object store charges per call
_PACK_BYTES = 8 << 20


class Entry(NamedTuple):
    path: str  # relative and normalised
    kind: Literal["file", "folder", "link"]
    size: int = 0
    executable: bool = False
    mtime_ns: int = 0
    target: str = ""  # of a link
    blob: str = ""  # where a file's contents are stored, if it has any
    offset: int = 0


def total_bytes(entries: Iterable[Entry]) -> int:
    return sum(entry.size for entry in entries)


def has_own_blob(entry: Entry) -> bool:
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
        if has_own_blob(entry):
            bucket.write(key, contents(entry), entry.size)
            entry = entry._replace(blob=key)
        elif entry.size:
            pack_key = pack_key or key
            entry = entry._replace(blob=pack_key, offset=len(pack))
            pack += b"".join(contents(entry))
            if len(pack) >= _PACK_BYTES:
                bucket.write(pack_key, [bytes(pack)])
                pack, pack_key = bytearray(), ""
        stored.append(entry)
    if pack:
        bucket.write(pack_key, [bytes(pack)])
    return stored


def repacked(
    bucket: Bucket, pointer: str, entries: Sequence[Entry], dropped: Iterable[Entry]
) -> list[Entry]:
    """Move files out of the blobs that they share with dropped ones, so that those can go."""
    stale = {entry.blob for entry in dropped if entry.blob}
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


def read_tree(bucket: Bucket, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Iterable[bytes]]]:
    """Folders, then files with their contents, then links, so nothing is written through one."""
    rank = {"folder": 0, "file": 1, "link": 2}
    pack, pack_key = b"", ""
    for entry in sorted(entries, key=lambda each: (rank[each.kind], each.blob, each.path)):
        if has_own_blob(entry):
            yield entry, bucket.stream(entry.blob, 0, entry.size)
            continue
        if entry.size and entry.blob != pack_key:
            pack, pack_key = bucket.read(entry.blob), entry.blob
        content = pack[entry.offset : entry.offset + entry.size]
        if len(content) != entry.size:
            raise ServiceError(f"the artifact store's {entry.blob} is shorter than recorded")
        yield entry, [content]


def unpack(bucket: Bucket, entries: Sequence[Entry], destination: Path) -> list[Path]:
    """Write the tree over what is there, and return its files and links."""
    written = []
    path = destination
    try:
        destination.mkdir(parents=True, exist_ok=True)
        root = destination.resolve()
        for entry, chunks in read_tree(bucket, entries):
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
