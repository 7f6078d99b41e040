"""Telling a whole stored file from a truncated one, for the formats that show it.

The bytes are a stranger's, so they are only parsed, never loaded, and each read is bounded.
"""

import io
import json
import pickletools
import posixpath
import re
import zipfile
from collections.abc import Callable
from typing import Any

from gpusched.artifacts.trees import Entry
from gpusched.remote.source import Destination

SUFFIXES = (
    ".pt",
    ".pth",
    ".ckpt",
    ".bin",
    ".tar",
    ".safetensors",
    ".npz",
    ".keras",
    ".json",
    ".zip",
    ".pkl",
    ".pickle",
)
_LONGEST_READ = 32 << 20
_LEGACY_TORCH = b"\x80\x02\x8a\x0a"
_LONGEST_JSON_WORD = 12
_SHARD = re.compile(rb"__\d{1,9}_\d{1,9}\.distcp")


class _TooLarge(Exception):
    pass


class StoredFile(io.RawIOBase):
    def __init__(self, store: Destination, entry: Entry) -> None:
        self._store, self._entry, self._at = store, entry, 0
        self.size = entry.size

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self.size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self.size - self._at, 0)
        size = left if size < 0 else min(size, left)
        if size > _LONGEST_READ:
            raise _TooLarge
        start, self._at = self._entry.offset + self._at, self._at + size
        return b"".join(self._store.stream(self._entry.blob, start, size)) if size else b""

    def tail(self, size: int) -> bytes:
        self.seek(-size, io.SEEK_END)
        return self.read()


def is_whole(store: Destination, entry: Entry) -> bool | None:
    """None if the file's format does not tell."""
    if not entry.path.endswith(SUFFIXES):
        return None
    file = StoredFile(store, entry)
    check = _check_for(entry.path, file.read(9))
    file.seek(0)
    try:
        return check(file) if check else None
    except (_TooLarge, RecursionError):
        return None


def named_shards(store: Destination, metadata: Entry) -> set[str]:
    """The paths of the files that a `.metadata` of torch.distributed.checkpoint refers to."""
    found, tail = set[bytes](), b""
    for piece in (
        store.stream(metadata.blob, metadata.offset, metadata.size) if metadata.size else ()
    ):
        found.update(_SHARD.findall(text := tail + piece))
        tail = text[-64:]
    return {posixpath.join(posixpath.dirname(metadata.path), name.decode()) for name in found}


def _check_for(path: str, head: bytes) -> Callable[[StoredFile], bool | None] | None:
    if head.startswith(b"PK\x03\x04"):
        return _zip
    if path.endswith(".safetensors") and head[4:] == b"\0\0\0\0{":
        return _safetensors
    if path.endswith(".json") and head.startswith((b"{", b"[")):
        return _json
    if path.endswith((".pkl", ".pickle")) and head[:1] == b"\x80" and head[:4] != _LEGACY_TORCH:
        return lambda file: file.tail(1) == b"."
    return None


def _zip(file: StoredFile) -> bool | None:
    """`torch.save` closes its archive even after an exception, so the tensors are counted."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            index = members.get("data.pkl")
            if index is None or index.compress_type != zipfile.ZIP_STORED:
                return True
            return all(f"data/{key}" in members for key in _storage_keys(archive.read(index)))
    except zipfile.BadZipFile as error:
        return None if "CRC" in str(error) else False  # PyTorch can be told to leave CRCs out
    except (ValueError, EOFError, RuntimeError):
        return None


def _storage_keys(pickled: bytes) -> set[str]:
    """Each tensor's storage is a tuple with a key of digits, which is then loaded by reference."""
    keys, key = set(), None
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name == "MARK":
            key = None
        elif isinstance(argument, str) and argument.isdecimal():
            key = argument
        elif operation.name == "BINPERSID" and key:
            keys.add(key)
    return keys


def _safetensors(file: StoredFile) -> bool | None:
    header_size = int.from_bytes(file.read(8), "little")
    if file.size < 8 + header_size:
        return False
    try:
        tensors: Any = json.loads(file.read(header_size))
        ends = [each["data_offsets"][1] for name, each in tensors.items() if name != "__metadata__"]
        return bool(file.size >= 8 + header_size + max(ends, default=0))
    except (ValueError, LookupError, TypeError):
        return None


def _json(file: StoredFile) -> bool | None:
    try:
        json.loads(file.read())
    except json.JSONDecodeError as error:
        is_at_end = error.pos >= len(error.doc) - _LONGEST_JSON_WORD and error.msg != "Extra data"
        return False if is_at_end or error.msg.startswith("Unterminated") else None
    except ValueError:
        return None
    return True
