"""Local files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_WRITE_BACK_EVERY = 32 << 20


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename over it. A link at `path` is replaced, not followed."""
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_durably(path: Path, chunks: Iterable[bytes], mode: int) -> None:
    """Survives a power cut, since the only other copy goes with a machine that is ended next."""
    with replacing(path, mode) as file:
        written = handed_on = 0
        for chunk in chunks:
            written += file.write(chunk)
            if written - handed_on >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
                # Starts the disk on these pages now, which leaves little for fsync to wait for.
                os.posix_fadvise(file.fileno(), handed_on, 0, os.POSIX_FADV_DONTNEED)
                handed_on = written
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def ensure_content(path: Path, content: bytes) -> None:
    if read_or_empty(path) != content:
        with replacing(path) as file:
            file.write(content)
