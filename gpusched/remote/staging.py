"""Send a run's inputs, checkpoint and runner to its machine as one tar stream."""

import json
import tarfile
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from posixpath import dirname
from shlex import quote
from typing import BinaryIO, NamedTuple

from gpusched.artifacts import trees
from gpusched.artifacts.store import Artifacts
from gpusched.artifacts.trees import Entry, is_within, joined
from gpusched.remote import cache
from gpusched.remote.cache import Cache
from gpusched.remote.channel import CHUNK, Channel
from gpusched.remote.run import Run, assignments, path_word
from gpusched.remote.scripts import sh_source
from gpusched.remote.shell import Shell
from gpusched.remote.source import in_batches

_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
# Linked and not moved, so that they are still there if this staging has to be repeated.
_TAKE_DOWNLOADS = """
    cp -plR agent/work "$incoming" 2>/dev/null || cp -pRf agent/work "$incoming" || exit
"""
_CLOCK_SLACK_S = 60  # so that inputs are not from the future on a machine whose clock is behind


class Layout(NamedTuple):
    """What a run's folder must hold, apart from its control files."""

    entries: list[Entry]  # to be delivered
    preparation: str = ""  # shell lines that take the rest from the machine's cache
    manifest: bytes = b""  # of the inputs, for the cache


def layout(run: Run, artifacts: Artifacts, inputs: str | None, checkpoint: str | None) -> Layout:
    folder, now_ns = joined("work", run.checkpoint or "."), _now_ns()
    given = [*(artifacts.read_manifest(inputs) if inputs and not run.workdir else ()), *run.taken]
    given = list(_by_path(e._replace(path=joined("work", e.path), mtime_ns=now_ns) for e in given))
    restored = []
    if checkpoint and run.checkpoint:
        if folder != "work":  # a copy of the folder among the inputs is out of date
            given = [entry for entry in given if not is_within(entry.path, folder)]
        restored = [Entry(folder, "folder", mtime_ns=now_ns)]
        restored += [
            e._replace(path=joined(folder, e.path)) for e in artifacts.read_manifest(checkpoint)
        ]
    folders = [Entry(name, "folder", mtime_ns=now_ns) for name in ("work", "unsaved")]
    if run.cache is None:
        return Layout(list(_by_path([*folders, *given, *restored])))
    wanted = cache.manifest(given)
    missing, preparation = _from_cache(run.cache, given, wanted, restored)
    return Layout(
        list(_by_path([*folders, *missing, *restored])), preparation, json.dumps(wanted).encode()
    )


def _by_path(entries: Iterable[Entry]) -> Iterable[Entry]:
    return {entry.path: entry for entry in entries}.values()


def _from_cache(
    plan: Cache, given: list[Entry], wanted: Mapping[str, str], restored: Sequence[Entry]
) -> tuple[list[Entry], str]:
    """The inputs that the machine lacks, and the shell lines that put the others in "$incoming"."""
    lines = [
        assignments(packed="1" * plan.is_packed),
        f"cache=$PWD/../{cache.FOLDER}",
        sh_source("cache"),
    ]
    lines += [f'rm -rf "$cache"/{name}' for name in plan.unwanted]
    if plan.base:
        had = wanted if plan.base_manifest is None else plan.base_manifest
        given = [entry for entry in given if had.get(entry.path) != wanted[entry.path]]
        # Unlinked first, since writing over a file would change the layer's too.
        stale = [e.path for e in (*given, *restored) if e.kind != "folder" or e.path in had]
        stale += [path for path, kind in had.items() if path not in wanted and kind != "folder"]
        stale += [restored[0].path] if restored else []
        stale = [path for path in stale if path.startswith("work/") and ".." not in path.split("/")]
        lines += [f'clone "$cache"/{plan.base.name}/work "$incoming/work" || exit']
        lines += [f'(cd "$incoming" && rm -rf{words}) || exit' for words in in_batches(stale)]
    missing, put = [], "cp" if plan.is_packed else "ln"
    for entry in given:
        if kept := entry.size and plan.outputs.get(cache.output_name(entry)):
            path, parent = (
                f'"$incoming"/{quote(each)}' for each in (entry.path, dirname(entry.path))
            )
            lines += [f'mkdir -p {parent} && {put} "$cache"/{kept} {path} || exit']
        else:
            missing.append(entry)
    return missing, "\n".join(lines)


def _now_ns() -> int:
    return int(time.time() - _CLOCK_SLACK_S) * 10**9


def describe(inputs: object, checkpoint: object) -> str:
    return " and ".join(["the inputs"] * bool(inputs) + ["the checkpoint"] * bool(checkpoint))


def send(
    shell: Shell,
    enter: str,
    run: Run,
    control: Mapping[str, bytes],
    artifacts: Artifacts,
    inputs: str | None,
    checkpoint: str | None,
    downloaded: Collection[str],
) -> int:
    """Unpacked aside and renamed into place, so a broken or late transfer changes nothing.

    The blobs in `downloaded` are left out, since the agent has put their files in agent/work.
    """
    restored = joined("work", run.checkpoint or ".")
    entries, preparation, manifest = layout(run, artifacts, inputs, checkpoint)
    entries = [entry for entry in entries if entry.blob not in downloaded]
    control = {"manifest": manifest, **control} if manifest else control
    in_place = ""
    if checkpoint and run.workdir:
        folder = f"{path_word(run.workdir)}/{quote(run.checkpoint or '.')}"
        in_place = f'mkdir -p {folder} && cp -pRf "$incoming"/{quote(restored)}/. {folder} || exit'
    # GNU tar is slow with its small default records. Other tars ignore TAR_OPTIONS.
    script = f"""{enter}
        unless_started() {{ [ ! -e go ] && [ ! -e stop ] || {{ echo started; exit 0; }}; }}
        unless_started
        incoming=incoming.$$
        trap '[ ! -e "$incoming" ] || rm -rf "$incoming"' EXIT
        trap 'exit 1' HUP PIPE TERM
        export TAR_OPTIONS=--blocking-factor=256
        mkdir -m 700 "$incoming" || exit
        {preparation}
        {_TAKE_DOWNLOADS if downloaded else ""}
        (cd "$incoming" && exec tar -xof -) || exit
        [ -s "$incoming/runner.sh" ] || {{ echo "the transfer was cut short" >&2; exit 1; }}
        unless_started
        {in_place}
        [ ! -e run ] || rm -rf run
        mv "$incoming" run
    """
    what = f"sending {describe(inputs or run.taken, checkpoint) or 'the job'}"
    with shell.tracker.tracking(what, trees.total_bytes(entries)), shell.stream(script) as channel:
        archive = _Archive(channel)
        for entry, chunks in artifacts.read_tree(entries):
            if not channel.listening:
                break
            mode = 0o755 if entry.executable or entry.kind != "file" else 0o644
            is_whole_blob = trees.is_large(entry) and not (entry.offset or entry.is_at_source)
            if artifacts.bucket.folder and channel.takes_files and is_whole_blob:
                with artifacts.bucket.open_file(entry.blob) as file:
                    archive.add_file(entry, mode, file)
            else:
                archive.add(entry, mode, chunks)
        for name, content in control.items():
            archive.add(Entry(name, "file", len(content), mtime_ns=_now_ns()), 0o600, [content])
        archive.close()
        already_started = channel.finish().checked("staging")
    return 0 if already_started else archive.size


class _Archive:
    """A tar stream in few and large writes. `tarfile` would copy every byte several times."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._held = bytearray()
        self.size = 0

    def add(self, entry: Entry, mode: int, chunks: Iterable[bytes]) -> None:
        self._write(_header(entry, mode))
        for chunk in chunks:
            if not self._channel.listening:
                return
            self._write(chunk)
        self._pad(tarfile.BLOCKSIZE)

    def add_file(self, entry: Entry, mode: int, file: BinaryIO) -> None:
        self._write(_header(entry, mode))
        self._flush()
        self._channel.write_file(file, entry.size)
        self.size += entry.size
        self._pad(tarfile.BLOCKSIZE)

    def close(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self._pad(tarfile.RECORDSIZE)
        self._flush()

    def _pad(self, unit: int) -> None:
        self._write(bytes(-self.size % unit))

    def _write(self, piece: bytes) -> None:
        self.size += len(piece)
        if len(piece) >= CHUNK:
            self._flush()
            self._channel.write(piece)
            return
        self._held += piece
        if len(self._held) >= CHUNK:
            self._flush()

    def _flush(self) -> None:
        self._channel.write(bytes(self._held))
        self._held.clear()


def _header(entry: Entry, mode: int) -> bytes:
    header = tarfile.TarInfo(entry.path)
    header.type, header.mode = _TYPES[entry.kind], mode
    header.size, header.linkname = entry.size, entry.target
    header.mtime, nanoseconds = divmod(entry.mtime_ns, 10**9)
    if nanoseconds:
        header.pax_headers = {"mtime": f"{header.mtime}.{nanoseconds:09d}"}
    return header.tobuf(tarfile.PAX_FORMAT)
