"""A machine's description of its files (see sh/listing.sh), parsed as untrusted input."""

import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from gpusched.artifacts.trees import MAX_FILES, Entry, below_non_folder, is_within, total_bytes
from gpusched.remote.errors import InvalidResponse

MAX_LISTING_BYTES = 48 << 20
_LONGEST_PATH = 4096
_TIME = rb"(-?\d{1,11}) [^.|]{0,30}(?:\.(\d{1,9}))?[^|]{0,10}"
_INODE = rb"(?:\|([\d:-]{3,42})\|(\d{1,10}))?"
_STAT = re.compile(rb"([0-9a-fA-F]{1,8})\|(\d{1,19})\|" + _TIME + rb"\|" + _TIME + _INODE)


@dataclass
class Listing:
    """The path "." is the file or folder that was asked about. It is absent if that is."""

    entries: dict[str, Entry] = field(default_factory=dict)
    changed_ns: dict[str, int] = field(default_factory=dict)  # ctime, which no copy preserves
    refused: list[str] = field(default_factory=list)  # devices, pipes and links that lead out
    inodes: dict[str, bytes] = field(default_factory=dict)  # of files, with their devices
    name_counts: dict[str, int] = field(default_factory=dict)  # how many hard links each file has


def read_listings(output: bytes, count: int) -> list[Listing]:
    fields = (found[1] for found in re.finditer(rb"([^\0]*)\0", output))
    listings = [Listing() for _ in range(count)]
    room = MAX_FILES
    try:
        for listing in listings:
            while names := _names(fields, room):
                room -= len(names)
                for name, line in zip(names, next(fields).splitlines(), strict=True):
                    _add(listing, _safe_path(name), line, fields)
            if path := below_non_folder(list(listing.entries.values())):
                raise InvalidResponse(f"the machine listed {path[:200]!r} inside a file or link")
    except (StopIteration, ValueError):
        raise InvalidResponse("the machine's list of files is malformed") from None
    return listings


def check_size(entries: Iterable[Entry], max_bytes: int, what: str) -> None:
    if (size := total_bytes(entries)) > max_bytes:
        raise InvalidResponse(f"{what}: {size:,} bytes is over the limit of {max_bytes:,}")


def is_safe(entry: Entry, top: str = ".") -> bool:
    """Whether an entry that a machine described stays in the folder `top`, as its link does."""
    try:
        _safe_path(b"./" + os.fsencode(entry.path) if entry.path != "." else b".")
        os.fsencode(entry.target)
    except (InvalidResponse, UnicodeError):
        return False
    if "\0" in entry.path + entry.target or not is_within(entry.path, top):
        return False
    if entry.kind == "link":
        return bool(entry.target) and _stays_inside(
            posixpath.relpath(entry.path, top), entry.target
        )
    return entry.kind == "folder" or entry.path != "."


def _names(fields: Iterator[bytes], room: int) -> list[bytes]:
    names = []
    while name := next(fields):
        names.append(name)
        if len(names) > room:
            raise InvalidResponse(f"more than {MAX_FILES:,} files; pack them into an archive")
    return names


def _safe_path(name: bytes) -> str:
    first, *parts = name.split(b"/")
    if first != b"." or {b"", b".", b".."} & set(parts) or len(name) > _LONGEST_PATH:
        raise InvalidResponse(f"the machine listed a path outside its folder: {name[:200]!r}")
    return os.fsdecode(b"/".join(parts) or b".")


def _add(listing: Listing, path: str, line: bytes, fields: Iterator[bytes]) -> None:
    if not (found := _STAT.fullmatch(line)):
        raise ValueError(line)
    mode, size = int(found[1], 16) & 0xFFFF, int(found[2])
    mtime_ns = max(0, _nanoseconds(found[3], found[4]))
    listing.changed_ns[path] = _nanoseconds(found[5], found[6])
    target = os.fsdecode(next(fields).removesuffix(b"\n")) if stat.S_ISLNK(mode) else ""
    if stat.S_ISREG(mode):
        listing.entries[path] = Entry(path, "file", size, bool(mode & stat.S_IXUSR), mtime_ns)
        listing.inodes[path], listing.name_counts[path] = found[7], int(found[8] or 0)
    elif stat.S_ISDIR(mode):
        listing.entries[path] = Entry(path, "folder", mtime_ns=mtime_ns)
    elif target and _stays_inside(path, target):
        listing.entries[path] = Entry(path, "link", mtime_ns=mtime_ns, target=target)
    else:
        listing.refused.append(path)


def _nanoseconds(seconds: bytes, fraction: bytes | None) -> int:
    return int(seconds) * 10**9 + int((fraction or b"").ljust(9, b"0"))


def _stays_inside(path: str, target: str) -> bool:
    """`..` may only lead the target: after a name, which could be a link, it may go anywhere."""
    parts = [part for part in target.split("/") if part != "."]
    ups = len(list(takewhile("..".__eq__, parts)))
    sound = path != "." and not target.startswith("/") and len(target) < _LONGEST_PATH
    return sound and ups <= path.count("/") and ".." not in parts[ups:]
