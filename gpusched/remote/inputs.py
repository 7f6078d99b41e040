"""Which files a job's `inputs` name, and their snapshot in the store."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pathspec import GitIgnoreSpec

from gpusched.errors import GpuschedError, InputError
from gpusched.remote import trees
from gpusched.remote.bucket import Bucket, open_url, read_range, without_credentials
from gpusched.remote.channel import CHUNK
from gpusched.remote.files import read_or_empty
from gpusched.remote.trees import MAX_FILES, Entry, joined
from gpusched.spec import PathRule

# Other fsspec schemes would let a producer read a worker's disk or its private network.
_STORAGE_SCHEMES = ("s3", "gs", "gcs", "az", "abfs", "hf", "memory")

Reader = Callable[[], Iterable[bytes]]
Found = Iterator[tuple[Entry, Reader]]
Ignores = tuple[tuple[Path, GitIgnoreSpec], ...]  # outermost first


@dataclass(frozen=True)
class Snapshot:
    pointer: str
    bytes: int


def find(
    bucket: Bucket, base: Path | None, rules: Sequence[PathRule], home: Path, max_bytes: int
) -> dict[str, tuple[Entry, Reader]]:
    private = {folder.resolve() for folder in (home, bucket.folder) if folder}
    found: dict[str, tuple[Entry, Reader]] = {}
    size = 0
    for rule in rules:
        with _reading(rule.src):
            source = _from_url(rule) if "://" in rule.src else _from_disk(base, rule, private)
            for entry, reader in source:
                found[entry.path] = entry, reader
                size += entry.size
                if size > max_bytes or len(found) > MAX_FILES:
                    raise InputError(
                        f"inputs: more than {max_bytes / 1e9:g} GB or {MAX_FILES:,} files; "
                        "exclude some, or download them in setup"
                    )
    return found


def snapshot(
    bucket: Bucket, base: Path | None, rules: Sequence[PathRule], home: Path, max_bytes: int
) -> Snapshot:
    found = find(bucket, base, rules, home, max_bytes)
    entries = sorted(entry for entry, _ in found.values())
    if clash := trees.below_non_folder(entries):
        raise InputError(f"inputs: {clash!r} would land inside a file or link; change a dst")

    digests: dict[str, bytes] = {}

    def contents(entry: Entry) -> Iterator[bytes]:
        digest, length = hashlib.sha256(), 0
        with _reading(entry.path):
            for chunk in found[entry.path][1]():
                digest.update(chunk)
                length += len(chunk)
                yield chunk
        first_seen = digests.setdefault(entry.path, digest.digest())
        if length != entry.size or first_seen != digest.digest():
            raise InputError(f"inputs: {entry.path!r} changed while being read; exclude it")

    whole = hashlib.sha256()
    for entry in entries:
        for _ in contents(entry) if entry.size else ():
            pass
        whole.update(ascii((entry, digests.get(entry.path))).encode())
    pointer = f"inputs/{whole.hexdigest()[:40]}"
    if trees.manifest_key(pointer) not in bucket.keys(pointer):
        stored = trees.store_contents(bucket, pointer, entries, contents)
        bucket.sync(pointer)  # later snapshots trust whatever has a manifest
        trees.write_manifest(bucket, pointer, stored)
        bucket.sync(pointer)
    return Snapshot(pointer, trees.total_bytes(entries))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except GpuschedError:
        raise
    except FileNotFoundError:
        message = f"inputs: {name!r} does not exist; correct the path"
        raise InputError(without_credentials(message)) from None
    except Exception as error:  # each storage backend has errors of its own
        message = f"inputs: cannot read {name!r}: {' '.join(str(error).split())}"
        raise InputError(without_credentials(message)) from None


def _is_secret(name: str) -> bool:
    return name == ".env" or name.startswith(".env.")


def _from_url(rule: PathRule) -> Found:
    scheme = rule.src.partition("://")[0]
    if scheme not in _STORAGE_SCHEMES or "::" in rule.src:
        raise InputError(f"inputs: give a path, or a URL of {', '.join(_STORAGE_SCHEMES)}")
    filesystem, root = open_url(rule.src)
    landing = rule.dst or posixpath.basename(root)
    excluded = GitIgnoreSpec.from_lines(rule.exclude)
    listed = filesystem.find(root, detail=True)
    if not listed:
        raise FileNotFoundError
    for name, facts in listed.items():
        below = name[len(root) :].lstrip("/")
        if name.endswith("/") or _is_secret(posixpath.basename(name)):
            continue
        if ".." in (*landing.split("/"), *below.split("/")):
            raise InputError(f"inputs: the object {name!r} would leave the work folder")
        if not (below and excluded.match_file(below)):
            path = joined(landing, below) if below else _file_landing(landing, root)
            reader = partial(read_range, filesystem, name, 0, facts["size"])
            yield Entry(path, "file", facts["size"]), reader


def _from_disk(base: Path | None, rule: PathRule, private: set[Path]) -> Found:
    if base is None:
        raise InputError(f"inputs: {rule.src!r} is a path; from here give a storage URL")
    named = Path(os.path.abspath(base / os.path.expanduser(rule.src)))
    source, base = named.resolve(strict=True), Path(os.path.abspath(base))
    if _is_secret(named.name) or _is_secret(source.name) or private & {source, *source.parents}:
        raise InputError(f"inputs: {rule.src!r} may hold keys and is never sent; use secrets")
    inside = named.is_relative_to(base)
    landing = rule.dst or (named.relative_to(base).as_posix() if inside else named.name)
    if source.is_file():
        yield _file(_file_landing(landing, named.name), source, source.stat())
        return
    if not source.is_dir():
        raise InputError(f"inputs: {rule.src!r} is not a file or a folder")

    ignores = _ignores_above(source, base.resolve())
    if _ignored(source, True, ignores):
        ignores = ()  # naming a folder overrides the patterns that hide it
    excluded = ((source, GitIgnoreSpec.from_lines(rule.exclude)),)
    pending = [(source, landing, ignores)]
    while pending:
        folder, at, ignores = pending.pop()
        ignores += _gitignore(folder)
        if at != ".":
            yield Entry(at, "folder"), tuple
        for path in folder.iterdir():
            status = path.lstat()
            is_folder = stat.S_ISDIR(status.st_mode)
            if path.name == ".git" or _is_secret(path.name) or path in private:
                continue
            if _ignored(path, is_folder, excluded) or _ignored(path, is_folder, ignores):
                continue
            if is_folder:
                pending.append((path, joined(at, path.name), ignores))
            elif stat.S_ISLNK(status.st_mode):
                yield Entry(joined(at, path.name), "link", target=os.readlink(path)), tuple
            elif stat.S_ISREG(status.st_mode):
                yield _file(joined(at, path.name), path, status)


def _file_landing(landing: str, name: str) -> str:
    return posixpath.basename(name) if landing == "." else landing


def _file(landing: str, path: Path, status: os.stat_result) -> tuple[Entry, Reader]:
    def read() -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(partial(file.read, CHUNK), b"")

    return Entry(landing, "file", status.st_size, bool(status.st_mode & stat.S_IXUSR)), read


def _gitignore(folder: Path) -> Ignores:
    lines = read_or_empty(folder / ".gitignore").decode("utf-8-sig", "surrogateescape").splitlines()
    return ((folder, GitIgnoreSpec.from_lines(lines)),) if lines else ()


def _ignores_above(source: Path, base: Path) -> Ignores:
    """From the top of the repository, or else from the job's folder."""
    top = next((at for at in (source, *source.parents) if (at / ".git").exists()), base)
    above = [folder for folder in reversed(source.parents) if folder.is_relative_to(top)]
    return tuple(found for folder in above for found in _gitignore(folder))


def _ignored(path: Path, is_folder: bool, ignores: Ignores) -> bool:
    for folder, patterns in reversed(ignores):
        name = path.relative_to(folder).as_posix() + ("/" if is_folder else "")
        if (verdict := patterns.check_file(name).include) is not None:
            return verdict
    return False
