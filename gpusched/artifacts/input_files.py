"""Which files a job's `inputs` name, and reading them."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpusched.artifacts import gitignore, links, local_files, sources, trees
from gpusched.artifacts.bucket import in_words, open_url, read_range, without_credentials
from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import MAX_FILES, Entry, joined
from gpusched.errors import GpuschedError, InputError
from gpusched.keys import Keys
from gpusched.spec import PathRule
from gpusched.text import as_text, native

# Other fsspec schemes would let a producer read a worker's disk or its private network.
_COPIED_SCHEMES = ("az", "abfs", "memory")

_MOST_NOTES = 10
_MOST_COMPARED_BYTES = 10**9
_READ_BYTES = 1 << 20

Reader = Callable[[], Iterable[bytes]]


class Source(NamedTuple):
    entry: Entry
    read: Reader = tuple
    is_named: bool = False  # by a rule of its own, and not as part of a folder


Found = Iterator[Source]


class Reading(NamedTuple):
    """The inputs as they were when they were first read."""

    entries: list[Entry]
    digests: dict[str, bytes]  # by path, of the files whose contents are to be copied
    contents: Callable[[Entry], Iterator[bytes]]  # raises InputError if the file has changed
    notes: list[str]  # what the user may not expect

    @property
    def files(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.path in self.digests]


@dataclass(frozen=True)
class Folders:
    base: Path | None  # where relative paths start; None allows URLs only
    private: Sequence[Path | None] = ()  # never sent


def stays_at_source(rule: PathRule) -> bool:
    return "://" in rule.src and rule.src.partition("://")[0] in sources.SCHEMES


@dataclass(frozen=True)
class _Search:
    base: Path | None
    private: set[Path]
    env_file: Path | None = None
    notes: list[str] = field(default_factory=list)

    def is_env_file(self, path: Path) -> bool:
        return _is_secret(path.name) or path == self.env_file


def _search(folders: Folders, env_file: Path | None = None) -> _Search:
    return _Search(folders.base, {each.resolve() for each in folders.private if each}, env_file)


def listed(folders: Folders, rules: Sequence[PathRule], max_bytes: int) -> list[Entry]:
    """Without reading any file."""
    return [source.entry for source in _find(_search(folders), rules, max_bytes).values()]


def changed(
    folders: Folders, rules: Sequence[PathRule], max_bytes: int, snapshot: Iterable[Entry]
) -> list[str]:
    """The local files that differ from a snapshot's. Past a gigabyte, only sizes are compared."""
    local = [rule for rule in rules if "://" not in rule.src]
    found = _find(_search(folders), local, max_bytes)
    stored = {entry.path: entry for entry in snapshot}
    differing = [path for path in stored if path not in found and len(local) == len(rules)]
    unread = _MOST_COMPARED_BYTES
    for path, (entry, reader, _) in sorted(found.items(), key=lambda item: item[1].entry.size):
        if (was := stored.get(path)) is None or (was.size, was.target) != (
            entry.size,
            entry.target,
        ):
            differing.append(path)
        elif was.version and (unread := unread - entry.size) >= 0:
            digest = hashlib.sha256()
            with _reading(path):
                for chunk in reader():
                    digest.update(chunk)
            differing += [path] * (not digest.hexdigest().startswith(was.version))
    return sorted(differing)


def check_size(files: int, size: int, max_bytes: int) -> None:
    if size > max_bytes or files > MAX_FILES:
        raise InputError(
            f"inputs: more than {max_bytes / 1e9:g} GB or {MAX_FILES:,} files; "
            "exclude some, or download them in setup"
        )


def check_landings(entries: Sequence[Entry]) -> None:
    if clash := trees.below_non_folder(entries):
        raise InputError(f"inputs: {clash!r} would land inside a file or link; change a dst")


def _find(search: _Search, rules: Sequence[PathRule], max_bytes: int) -> dict[str, Source]:
    found: dict[str, Source] = {}
    size = 0
    for rule in rules:
        with _reading(rule.src):
            has_files = False
            for source in _from_url(rule) if "://" in rule.src else _from_disk(search, rule):
                entry = source.entry
                has_files |= entry.kind != "folder"
                if entry.kind != "link" or entry.path not in found:  # naming a link follows it
                    found[entry.path] = source
                size += entry.size
                check_size(len(found), size, max_bytes)
        if not has_files:
            note = f"inputs: {rule.src!r} has no file that is not ignored or excluded"
            search.notes.append(without_credentials(note))
    return found


def read(
    folders: Folders, rules: Sequence[PathRule], max_bytes: int, keys: Keys, tracker: Tracker
) -> Reading:
    """Find and hash the inputs, and leave out those that hold one of `keys`."""
    search = _search(folders, keys.env_file)
    found = _find(search, rules, max_bytes)
    listed = sorted(source.entry for source in found.values())
    check_landings(listed)
    digests: dict[str, bytes] = {}

    def contents(entry: Entry) -> Iterator[bytes]:
        digest, length = hashlib.sha256(), 0
        with _reading(entry.path):
            for chunk in found[entry.path].read():
                digest.update(chunk)
                length += len(chunk)
                yield chunk
        first_seen = digests.setdefault(entry.path, digest.digest())
        if length != entry.size or first_seen != digest.digest():
            raise InputError(f"inputs: {entry.path!r} changed while being read; exclude it")

    entries = []
    to_copy = {entry.path for entry in listed if entry.size and not entry.is_at_source}
    with tracker.tracking("reading the inputs", sum(found[path].entry.size for path in to_copy)):
        for entry in listed:
            if entry.path in to_copy and (key := keys.first_in(tracker.counted(contents(entry)))):
                problem = f"inputs: {entry.path!r} holds {key} and is never sent"
                if found[entry.path].is_named:
                    advice = "take the key out, and give it to the job in secrets"
                    raise InputError(f"{problem}; {advice}")
                search.notes.append(problem)
                digests.pop(entry.path, None)
            else:
                entries.append(entry)
    link_notes = [
        f"inputs: the link {link.path!r} leads to {link.target!r}, which is not sent; to send"
        f" what it leads to, add {link.path!r} to inputs"
        for link in links.leading_out(entries)
    ]
    notes = [*_first_few(search.notes), *_first_few(link_notes)]
    return Reading(entries, digests, contents, notes)


def _first_few(notes: Sequence[str]) -> list[str]:
    shown, more = list(dict.fromkeys(notes[:_MOST_NOTES])), len(notes) - _MOST_NOTES
    return [*shown, f"inputs: {more:,} more like these are not shown"] if more > 0 else shown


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
        words = in_words(error) if "://" in name else " ".join(str(error).split())
        raise InputError(f"inputs: cannot read {without_credentials(name)!r}: {words}") from None


def _is_secret(name: str) -> bool:
    return name == ".env" or name.startswith(".env.")


def _from_url(rule: PathRule) -> Found:
    from pathspec import GitIgnoreSpec  # slow to import

    scheme = rule.src.partition("://")[0]
    schemes = (*sources.SCHEMES, *_COPIED_SCHEMES)
    if scheme not in schemes or "::" in rule.src:
        raise InputError(f"inputs: give a path, or a URL of {', '.join(schemes)}")
    name, excluded = sources.name_of(rule.src), GitIgnoreSpec.from_lines(rule.exclude)
    landing = rule.dst or name
    if not name and landing in ("", "."):
        raise InputError(f"inputs: {without_credentials(rule.src)!r} names no file; give it a dst")
    for below, entry, reader in (
        _copied(rule.src) if scheme in _COPIED_SCHEMES else _pinned(rule.src)
    ):
        if _is_secret(posixpath.basename(below or name)) or (below and excluded.match_file(below)):
            continue
        path = joined(landing, below) if below else _file_landing(landing, name)
        if ".." in (*landing.split("/"), *below.split("/"), *path.split("/")) or "\0" in path:
            raise InputError(f"inputs: the object {below or name!r} would leave the work folder")
        yield Source(entry._replace(path=path), reader, is_named=not below)


def _pinned(url: str) -> Iterator[tuple[str, Entry, Reader]]:
    for file in sources.list_files(url):
        at = Entry("", "file", file.size, blob=file.url, version=file.version)
        yield file.below, at if file.size else Entry("", "file"), tuple


def _copied(url: str) -> Iterator[tuple[str, Entry, Reader]]:
    filesystem, root = open_url(url)
    if not (listed := filesystem.find(root, detail=True)):
        raise FileNotFoundError
    for name, facts in listed.items():
        if not name.endswith("/"):
            reader = partial(read_range, filesystem, name, 0, facts["size"])
            yield name[len(root) :].lstrip("/"), Entry("", "file", facts["size"]), reader


def _from_disk(search: _Search, rule: PathRule) -> Found:
    if search.base is None:
        raise InputError(f"inputs: {rule.src!r} is a path; from here give a storage URL")
    base = Path(os.path.abspath(search.base))
    spellings = [base / os.path.expanduser(src) for src in (native(rule.src), rule.src)]
    named = Path(os.path.abspath(next(filter(os.path.exists, spellings), spellings[0])))
    source = named.resolve(strict=True)
    is_private = not search.private.isdisjoint([source, *source.parents])
    if is_private or search.is_env_file(named) or search.is_env_file(source):
        raise InputError(f"inputs: {rule.src!r} may hold keys and is never sent; use secrets")
    inside = named.is_relative_to(base)
    landing = rule.dst or as_text(str(named.relative_to(base)) if inside else named.name)
    if source.is_file():
        file = _file(_file_landing(landing, as_text(named.name)), source, source.stat())
        yield file._replace(is_named=True)
        return
    if not source.is_dir():
        raise InputError(f"inputs: {rule.src!r} is not a file or a folder")

    excluded = gitignore.Patterns(map(native, rule.exclude))

    def unwanted(path: Path, is_folder: bool) -> bool:
        name = local_files.below(source, path)
        if path in search.private or excluded.verdict(name, is_folder):
            return True
        if is_env_file := search.is_env_file(path):
            at = joined(landing, as_text(name))
            search.notes.append(f"inputs: {at!r} may hold keys and is never sent")
        return is_env_file

    if landing != ".":
        yield Source(Entry(landing, "folder"))
    for path, status in local_files.walk(source, base.resolve(), unwanted, search.notes):
        at = joined(landing, as_text(local_files.below(source, path)))
        if stat.S_ISDIR(status.st_mode):
            yield Source(Entry(at, "folder"))
        elif stat.S_ISLNK(status.st_mode):
            yield Source(Entry(at, "link", target=as_text(os.readlink(path))))
        elif stat.S_ISREG(status.st_mode):
            yield _file(at, path, status)


def _file_landing(landing: str, name: str) -> str:
    return posixpath.basename(name) if landing == "." else landing


def _file(landing: str, path: Path, status: os.stat_result) -> Source:
    def read() -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(partial(file.read, _READ_BYTES), b"")

    return Source(Entry(landing, "file", status.st_size, bool(status.st_mode & stat.S_IXUSR)), read)
