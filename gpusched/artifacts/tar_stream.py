"""A tree as a tar archive that is written and read as a stream, for `fetch` through the API."""

import tarfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

from gpusched.artifacts.trees import Contents, Entry

_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
_READ_BYTES = 1 << 20


def write(contents: Contents) -> Iterator[bytes]:
    """In pieces of about a megabyte, however small the files are."""
    held = bytearray()
    for piece in _pieces(contents):
        held += piece
        if len(held) >= _READ_BYTES:
            yield bytes(held)
            held.clear()
    yield bytes(held)


def _pieces(contents: Contents) -> Iterator[bytes]:
    for entry, chunks in contents:
        member = tarfile.TarInfo(entry.path)
        member.type, member.size, member.linkname = _TYPES[entry.kind], entry.size, entry.target
        member.mode = 0o755 if entry.executable or entry.kind == "folder" else 0o644
        member.mtime = entry.mtime_ns / 1e9
        yield member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        yield from chunks
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def read(stream: IO[bytes]) -> Contents:
    """`stream` must raise if it is cut short, since tar's format may not show that."""
    with tarfile.open(
        fileobj=stream, mode="r|", bufsize=_READ_BYTES // 16, encoding="utf-8"
    ) as tar:
        for member in tar:
            chunks: Iterable[bytes] = ()
            if member.isfile() and (file := tar.extractfile(member)):
                chunks = iter(partial(file.read, _READ_BYTES), b"")
            entry = Entry(member.name, "file", member.size, bool(member.mode & 0o100))
            entry = entry._replace(mtime_ns=round(member.mtime * 1e9), target=member.linkname)
            if not member.isfile():
                entry = entry._replace(kind="link" if member.issym() else "folder")
            yield entry, chunks
