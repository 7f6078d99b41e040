"""Objects under one fsspec URL. Each appears whole or not at all."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from gpusched.artifacts.object_stores import Method, ObjectStore, Part, object_store
from gpusched.errors import GpuschedError, ServiceError
from gpusched.files import PARTIAL, replacing

_FOLDER_READ = 1 << 20
_REMOTE_BLOCK = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000 in one upload
_SIGNING_SCHEMES = ("s3://", "s3a://", "gs://", "gcs://")
_NOT_SET_UP = "ImportError|NoCredentials|locate credentials"
_NO_BUCKET = "(?i)NoSuchBucket|bucket does not exist"
_ADVICE = (
    ("ImportError", "install gpusched[s3] or gpusched[gcp]"),
    ("NoCredentials|locate credentials", "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    ("(?i)access key id|signature", "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    (_NO_BUCKET, "check the bucket's name, or create it"),
    ("(?i)quota|no space left|storage ?full|insufficient ?storage", "it is full, so make room"),
    ("PermissionError|AccessDenied", "allow listing, reading, writing and deleting there"),
    ("EndpointConnectionError", "check that it is up, and AWS_ENDPOINT_URL"),
)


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


def in_words(error: Exception) -> str:
    """A storage library's error, with what to do about it where that is known."""
    words = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    advice = next((advice for sign, advice in _ADVICE if re.search(sign, words)), None)
    return without_credentials(f"{words.rstrip('.')}; {advice}" if advice else words)


class Bucket:
    def __init__(self, url: str, name: str = "the artifact store") -> None:
        self.url, self._name = url, name
        self._has_signed: bool | None = None
        path = url.removeprefix("file://")
        self.folder = None if "://" in path else Path(path).expanduser().absolute()

    @cached_property
    def _remote(self) -> tuple[Any, str]:
        return open_url(self.url)

    def locate(self, key: str) -> tuple[Any, str]:
        filesystem, root = self._remote
        return filesystem, f"{root}/{key}"

    @contextmanager
    def _guard(self, key: str) -> Iterator[None]:
        try:
            yield
        except GpuschedError:
            raise
        except Exception as error:  # each backend has errors of its own
            kind: type[ServiceError] = (
                Missing if isinstance(error, FileNotFoundError) else ServiceError
            )
            if re.search(_NOT_SET_UP, f"{type(error).__name__}: {error}"):
                kind = NotSetUp
            elif re.search(_NO_BUCKET, str(error)):
                kind = ServiceError  # which is no reason to think that an object is lost
            where = without_credentials(f"{self._name} {self.url}")
            raise kind(f"{where} failed on {key}: {in_words(error)}") from None

    def check(self) -> None:
        """Prove that objects can be written, read, listed and deleted."""
        with self._guard("its bucket"):
            self._server()  # lists it, since some servers create a mistyped bucket on a write
        prefix, content = f"check-{secrets.token_hex(8)}", secrets.token_bytes(16)
        self.write(f"{prefix}/probe", [content])
        is_intact = self.read(f"{prefix}/probe") == content
        self.delete_all(prefix)
        if not is_intact:
            raise ServiceError(f"{self._name} gave back other bytes than it was given")

    def _server(self) -> ObjectStore | None:
        return object_store(*self._remote) if self.url.startswith(_SIGNING_SCHEMES) else None

    @property
    def can_sign(self) -> bool:
        """Whether machines can be given URLs to its objects."""
        with self._guard("its bucket"):
            server = self._server()
            self._has_signed = bool(
                server and server.can_sign and server.confine_uploads(self._remote[1])
            )
        return self._has_signed

    @property
    def may_sign(self) -> bool:
        """As far as is known without a call, so that it can be asked while the store is down."""
        return self.url.startswith(_SIGNING_SCHEMES) and self._has_signed is not False

    @property
    def has_temporary_keys(self) -> bool:
        with self._guard("its bucket"):
            return (server := self._server()) is not None and server.has_temporary_keys

    def sign(self, method: Method, keys: Iterable[str], lifetime_s: float) -> list[str]:
        """A URL for each key. Only if `can_sign`."""
        assert self.can_sign
        with self._guard("its bucket"):
            server = self._server()
            assert server
            return [server.sign(method, self.locate(key)[1], lifetime_s) for key in keys]

    def shares_a_server_with(self, other: "Bucket") -> bool:
        with self._guard("its bucket"):
            return self._server() is not None and self.url[:2] == other.url[:2]

    def copy(self, key: str, parts: Sequence[Part], source: "Bucket | None" = None) -> None:
        """Store these objects end to end, without moving their bytes. Several need a server.

        `source` holds them if this bucket does not, and must share its server.
        """
        with self._guard(key):
            if self.folder:
                (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):  # from a writer of the same snapshot
                    os.link(self.folder / parts[0][0], self.folder / key)
                return
            filesystem, name = self.locate(key)
            paths = [((source or self).locate(each)[1], size) for each, size in parts]
            if server := self._server():
                server.concatenate(name, paths)
            else:
                filesystem.cp_file(paths[0][0], name)

    def abort_uploads(self, prefix: str, begun_before: float) -> None:
        with self._guard(prefix):
            if server := self._server():
                server.abort_uploads(self.locate(prefix)[1], begun_before)

    def write(self, key: str, chunks: Iterable[bytes], size: int = 0) -> None:
        """If `chunks` raises, nothing is stored. `size` only guides the size of upload parts."""
        with self._guard(key):
            if self.folder:
                path = self.folder / key
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path, 0o666) as file:
                    file.writelines(chunks)
                return
            filesystem, name = self.locate(key)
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
            filesystem, name = self.locate(key)
            return bytes(filesystem.cat_file(name))

    def read_small(self, key: str, most_bytes: int) -> bytes:
        """The start of an object that may be replaced meanwhile."""
        with self._guard(key):
            filesystem, name = self.locate(key)
            is_empty = not filesystem.size(name)  # no range of which can be read
            return b"" if is_empty else bytes(filesystem.cat_file(name, start=0, end=most_bytes))

    def size(self, key: str) -> int:
        with self._guard(key):
            filesystem, name = self.locate(key)
            return int(filesystem.size(name))

    def stored_at(self, key: str) -> float:
        with self._guard(key):
            filesystem, name = self.locate(key)
            return float(filesystem.modified(name).timestamp())

    def sizes(self, prefix: str) -> dict[str, int]:
        """The size of every object below a prefix."""
        with self._guard(prefix):
            filesystem, root = self.locate(prefix)
            found = filesystem.find(root, detail=True)
        return {prefix + path[len(root) :]: facts["size"] for path, facts in found.items()}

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
            yield from read_range(*self.locate(key), start, size)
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
                filesystem, root = self.locate(prefix)
                paths = filesystem.find(root)
        return sorted(prefix + path[len(root) :] for path in paths)

    def delete(self, keys: Iterable[str]) -> None:
        if not (keys := list(keys)):
            return
        with self._guard(keys[0]):
            if self.folder is None:
                with suppress(FileNotFoundError):
                    self._remote[0].rm([self.locate(key)[1] for key in keys])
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


class NotSetUp(ServiceError):
    """This computer lacks the store's package or keys."""
