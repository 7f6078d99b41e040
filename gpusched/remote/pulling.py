"""Bring checkpoints and outputs from a machine into the artifact store.

The machine lists its files, then sends the chosen ones end to end. So no archive of its making is
ever unpacked, and no more is read than was listed and allowed.
"""

import posixpath
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from shlex import quote

from pathspec import GitIgnoreSpec

from gpusched.errors import ServiceError
from gpusched.remote import trees
from gpusched.remote.artifacts import Artifacts
from gpusched.remote.bucket import Missing
from gpusched.remote.channel import CHUNK
from gpusched.remote.errors import Hostile, RemoteError
from gpusched.remote.listing import MAX_LISTING_BYTES, Listing, read_listings
from gpusched.remote.run import Run, path_word, sh_source
from gpusched.remote.shell import Shell
from gpusched.remote.text import one_line
from gpusched.remote.trees import Entry, joined

LISTING_TIMEOUT_S = 300.0
_TRIES = 3
_CHEAP_TO_RETRY_BYTES = 32 << 20
_COMMAND_LENGTH = 30_000

KeepTrying = Callable[[bool], bool]


@dataclass(frozen=True)
class Pulled:
    pointer: str | None
    bytes: int = 0
    busy: bool = False  # there is something new that is not whole yet: look again soon


@dataclass(frozen=True)
class Fetched:
    pointer: str | None
    missing: list[str] = field(default_factory=list)
    bytes: int = 0
    refused: list[str] = field(default_factory=list)  # devices, pipes and links that lead out


class _Torn(RemoteError):
    """Files changed, vanished or could not be read while they were being listed or sent."""


class Source:
    """A run's work folder."""

    def __init__(
        self, shell: Shell, folder: str, run: Run, scheduled: bool, keep_trying: KeepTrying | None
    ) -> None:
        self.run = run
        self.received = 0
        self._shell = shell
        self._folder = folder
        self._work = path_word(run.workdir) if run.workdir else f"{folder}/run/work"

    def missing(self, paths: Sequence[str]) -> list[str]:
        tests = (f"[ -e {self._word(path)} ]; echo $?\n" for path in paths)
        done = self._shell.run("".join(tests), timeout_s=LISTING_TIMEOUT_S)
        answers = done.checked("looking for outputs").split()
        return [path for at, path in enumerate(paths) if answers[at : at + 1] != [b"0"]]

    def describe(self, paths: Sequence[str]) -> tuple[list[Listing], int]:
        """Also gives the time by the clock that dates those files, which may be a file server's."""
        clock = f"{self._folder}/go"
        script = f"touch -c {clock}; describe {clock}\n" + self._describing(paths)
        done = self._shell.run(
            sh_source("listing") + script, timeout_s=LISTING_TIMEOUT_S, max_output=MAX_LISTING_BYTES
        )
        if done.code:
            raise _Torn(f"cannot list the files: {one_line(done.stderr)}")
        now, *listings = read_listings(done.stdout, 1 + len(paths))
        return listings, now.changed_ns.get(".", 0)

    def fetch(
        self,
        artifacts: Artifacts,
        pointer: str,
        files: Sequence[tuple[str, Entry]],
        then_describe: Sequence[str] = (),
    ) -> tuple[list[Entry], list[Listing]]:
        """Store each entry's contents from the path beside it, in one round trip."""
        end = secrets.token_hex(16)
        script = sh_source("listing") if then_describe else ""
        script += f"cd {self._work} || exit\n"
        script += "".join(_cat_commands([path for path, entry in files if entry.size]))
        script += f"printf {end}\n" + self._describing(then_describe)
        with self._shell.stream(script, max_output=MAX_LISTING_BYTES) as channel:
            channel.close_input()

            def take(size: int) -> Iterator[bytes]:
                while size:
                    if not (chunk := channel.read(min(size, CHUNK))):
                        raise _Torn(f"a file was cut short: {one_line(channel.finish().stderr)}")
                    size -= len(chunk)
                    self.received += len(chunk)
                    yield chunk

            entries = (entry for _, entry in files)
            stored = trees.store_contents(
                artifacts.bucket, pointer, entries, lambda e: take(e.size)
            )
            if b"".join(take(len(end))) != end.encode():
                raise _Torn("the files are not the size that was listed")
            self.received -= len(end)
            done = channel.finish()
        if done.code:
            raise _Torn(f"cannot list the files: {one_line(done.stderr)}")
        return stored, read_listings(done.stdout, len(then_describe))

    def _describing(self, paths: Sequence[str]) -> str:
        return "".join(f"describe {self._word(path)} || exit\n" for path in paths)

    def _word(self, path: str) -> str:
        return f"{self._work}/{quote(path)}"


def _cat_commands(paths: Sequence[str]) -> Iterator[str]:
    words = ""
    for number, path in enumerate(paths, 1):
        words += " " + quote(f"./{path}")
        if len(words) > _COMMAND_LENGTH or number == len(paths):
            yield f"cat{words} || exit\n"
            words = ""


@contextmanager
def _discarded_on_failure(artifacts: Artifacts, pointer: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(ServiceError):
            artifacts.bucket.delete_all(pointer)
        raise


def _within_limit(entries: Sequence[Entry], artifacts: Artifacts, what: str) -> None:
    if (size := trees.total_bytes(entries)) > artifacts.max_bytes:
        raise Hostile(f"{what}: {size:,} bytes is over the limit of {artifacts.max_bytes:,}")


def pull_outputs(source: Source, artifacts: Artifacts, job_id: str) -> Fetched:
    if not source.run.outputs:
        return Fetched(None)
    if source.run.workdir:
        return Fetched(None, source.missing([rule.src for rule in source.run.outputs]))
    for _ in range(_TRIES - 1):
        with suppress(_Torn):
            return _try_outputs(source, artifacts, job_id)
    return _try_outputs(source, artifacts, job_id)


def _try_outputs(source: Source, artifacts: Artifacts, job_id: str) -> Fetched:
    rules = source.run.outputs
    listings, _ = source.describe([rule.src for rule in rules])
    chosen: dict[str, tuple[str, Entry]] = {}
    missing, refused = [], []
    for rule, listing in zip(rules, listings, strict=True):
        if "." not in listing.entries:
            missing.append(rule.src)
            continue
        landing = rule.dst or rule.src
        if landing == "." and listing.entries["."].kind == "file":
            landing = posixpath.basename(rule.src)
        excluded = GitIgnoreSpec.from_lines(rule.exclude).match_file
        refused += [joined(rule.src, path) for path in listing.refused if not excluded(path)]
        for path, entry in listing.entries.items():
            if path == "." or not excluded(path + ("/" if entry.kind == "folder" else "")):
                landed = entry._replace(path=joined(landing, path))
                chosen[landed.path] = joined(rule.src, path), landed
    if not chosen:
        return Fetched(None, missing)
    entries = [entry for _, entry in chosen.values()]
    _within_limit(entries, artifacts, "outputs")
    if clash := trees.below_non_folder(entries):
        raise Hostile(f"outputs: {clash[:200]!r} would land inside a file or link")
    pointer = artifacts.new_outputs(job_id)
    with _discarded_on_failure(artifacts, pointer):
        stored, _ = source.fetch(artifacts, pointer, list(chosen.values()))
        trees.write_manifest(artifacts.bucket, pointer, stored)
    return Fetched(pointer, missing, source.received, refused)


def pull_checkpoint(
    source: Source, artifacts: Artifacts, job_id: str, previous: str | None, settled: bool
) -> Pulled:
    if not source.run.checkpoint:
        return Pulled(None)
    known: dict[str, Entry] = {}
    if previous:
        with suppress(Missing):  # then everything is sent afresh
            known = {e.path: e for e in trees.read_manifest(artifacts.bucket, previous)}
    for tries_left in reversed(range(_TRIES)):
        try:
            pointer = artifacts.new_checkpoint(job_id, previous)
            return _try_checkpoint(source, artifacts, pointer, known, settled)
        except _Torn:
            if settled and not tries_left:
                raise  # nothing is writing, so waiting will not mend it
            if not settled and source.received > _CHEAP_TO_RETRY_BYTES:
                break
    return Pulled(None, source.received, busy=True)


def _try_checkpoint(
    source: Source, artifacts: Artifacts, pointer: str, known: dict[str, Entry], settled: bool
) -> Pulled:
    run = source.run
    folder = run.checkpoint or "."
    (before,), now_ns = source.describe([folder])
    entries = {path: entry for path, entry in before.entries.items() if path != "."}
    changed = [entry for path, entry in entries.items() if not _same(entry, known.get(path))]
    # An emptied folder is a job about to write anew, never a checkpoint.
    if all(entry.kind == "folder" for entry in entries.values()):
        return Pulled(None, source.received)
    if not changed and entries.keys() == known.keys():
        return Pulled(None, source.received)
    _within_limit(list(entries.values()), artifacts, "checkpoint")

    if marker := _marker(run, entries):
        # Under a marker that is stored already, any difference is the next save half done.
        whole = any(entry.path == marker for entry in changed) and all(
            entry.mtime_ns <= entries[marker].mtime_ns for entry in changed if entry.kind == "file"
        )
    else:
        quiet_s = (now_ns - max(before.changed_ns.values())) / 1e9
        whole = settled or quiet_s >= run.checkpoint_quiet_s
    if not whole:
        return Pulled(None, source.received, busy=True)

    with _discarded_on_failure(artifacts, pointer):
        files = [(joined(folder, entry.path), entry) for entry in changed]
        stored, (after,) = source.fetch(artifacts, pointer, files, [folder])
        # With a marker, the job may begin its next files while these are on their way.
        sent = [entry.path for entry in changed if entry.kind == "file"]
        watched = sent if marker else before.entries.keys() | after.entries.keys()
        if any(before.facts(path) != after.facts(path) for path in watched):
            raise _Torn("the checkpoint changed while it was being sent")
        manifest = {path: known.get(path, entry) for path, entry in entries.items()}
        manifest |= {entry.path: entry for entry in stored}
        trees.write_manifest(artifacts.bucket, pointer, manifest.values())
    return Pulled(pointer, source.received)


def _marker(run: Run, entries: dict[str, Entry]) -> str | None:
    """People name the marker from the checkpoint folder or from the work folder."""
    marker = run.checkpoint_marker
    if marker is None or marker in entries:
        return marker
    return marker.removeprefix(f"{run.checkpoint}/")


def _same(now: Entry, stored: Entry | None) -> bool:
    if stored is None or now.kind != stored.kind:
        return False
    if now.kind != "file":
        return now.target == stored.target
    # Some tars restore whole seconds only.
    restored = (stored.mtime_ns, stored.mtime_ns // 10**9 * 10**9)
    return now.size == stored.size and now.mtime_ns in restored
