"""Objects under one fsspec URL. Each appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from gpusched.errors import GpuschedError, ServiceError
from gpusched.files import PARTIAL, replacing

_FOLDER_READ = 1 << 20
_REMOTE_BLOCK = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000 in one upload


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@|\?\S*=\S*", "", text)


def open_url(url: str) -> tuple[Any, str]:
    import fsspec  # slow to import, and not needed for a folder's everyday calls

    # Other workers write here too, so a remembered listing would be a wrong one.
    filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    return filesystem, path.rstrip("/")


def read_range(filesystem: Any, path: str, start: int, size: int) -> Iterator[bytes]:
    for at in range(start, start + size, _REMOTE_BLOCK):
        yield filesystem.cat_file(path, start=at, end=min(at + _REMOTE_BLOCK, start + size))


class Bucket:
    def __init__(self, url: str) -> None:
        self._url = url
        path = url.removeprefix("file://")
        self.folder = None if "://" in path else Path(path).expanduser().absolute()

    @cached_property
    def _remote(self) -> tuple[Any, str]:
        return open_url(self._url)

    def _locate(self, key: str) -> tuple[Any, str]:
        filesystem, root = self._remote
        return filesystem, f"{root}/{key}"

    @contextmanager
    def _guard(self, key: str) -> Iterator[None]:
        try:
            yield
        except GpuschedError:
            raise
        except Exception as error:  # each backend has errors of its own
            kind = Missing if isinstance(error, FileNotFoundError) else ServiceError
            words = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            message = f"the artifact store {self._url} failed on {key}: {words}"
            raise kind(without_credentials(message)) from None

    def write(self, key: str, chunks: Iterable[bytes], size: int = 0) -> None:
        """If `chunks` raises, nothing is stored. `size` only guides the size of upload parts."""
        with self._guard(key):
            if self.folder:
                path = self.folder / key
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path, 0o666) as file:
                    file.writelines(chunks)
                return
            filesystem, name = self._locate(key)
            if not filesystem.async_impl:  # the object stores are asynchronous, and have no folders
                filesystem.makedirs(name.rpartition("/")[0], exist_ok=True)
            block = max(_REMOTE_BLOCK, size // _MOST_PARTS)
            upload = filesystem.open(name, "wb", block_size=block, autocommit=False)
            try:
                for chunk in chunks:
                    upload.write(chunk)
                upload.close()
                upload.commit()
            except BaseException:
                with suppress(Exception):
                    upload.discard()
                with suppress(Exception):
                    upload.closed = True  # or its finaliser would send what is buffered
                raise

    def sync(self, prefix: str) -> None:
        """Make all below a prefix survive a power cut, as an object store does by itself."""
        if self.folder is None or not (keys := self.keys(prefix)):
            return
        with self._guard(prefix):
            whole = [key for key in keys if f"/{PARTIAL}" not in key]  # another writer's may vanish
            for name in (*whole, prefix, *map(str, PurePosixPath(prefix).parents)):
                descriptor = os.open(self.folder / name, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def read(self, key: str) -> bytes:
        with self._guard(key):
            if self.folder:
                return (self.folder / key).read_bytes()
            filesystem, name = self._locate(key)
            return bytes(filesystem.cat_file(name))

    @contextmanager
    def open_file(self, key: str) -> Iterator[BinaryIO]:
        """Only where the store is a folder."""
        assert self.folder
        with self._guard(key), (self.folder / key).open("rb") as file:
            yield file

    def stream(self, key: str, start: int, size: int) -> Iterator[bytes]:
        with self._guard(key):
            left = size
            for chunk in self._ranges(key, start, size):
                left -= len(chunk)
                yield chunk
            if left:
                raise OSError("the object is shorter than recorded")

    def _ranges(self, key: str, start: int, size: int) -> Iterator[bytes]:
        if self.folder is None:
            yield from read_range(*self._locate(key), start, size)
            return
        with (self.folder / key).open("rb") as file:
            file.seek(start)
            while size and (chunk := file.read(min(size, _FOLDER_READ))):
                size -= len(chunk)
                yield chunk

    def keys(self, prefix: str) -> list[str]:
        """Every object below a prefix, in order."""
        with self._guard(prefix):
            if self.folder:
                root = f"{self.folder}/{prefix}"
                paths = [f"{at}/{name}" for at, _, names in os.walk(root) for name in names]
            else:
                filesystem, root = self._locate(prefix)
                paths = filesystem.find(root)
        return sorted(prefix + path[len(root) :] for path in paths)

    def delete(self, keys: Iterable[str]) -> None:
        if not (keys := list(keys)):
            return
        with self._guard(keys[0]):
            if self.folder is None:
                with suppress(FileNotFoundError):
                    self._remote[0].rm([self._locate(key)[1] for key in keys])
                return
            for key in keys:
                (self.folder / key).unlink(missing_ok=True)
            for folder in sorted({key.rpartition("/")[0] for key in keys}, reverse=True):
                with suppress(OSError):
                    (self.folder / folder).rmdir()

    def delete_all(self, prefix: str) -> None:
        if self.folder is None:
            self.delete(self.keys(prefix))
            return
        with self._guard(prefix), suppress(FileNotFoundError):
            shutil.rmtree(self.folder / prefix)


class Missing(ServiceError):
    """The object is not in the store."""
