"""Send a run's inputs, checkpoint and runner to its machine as one tar stream."""

import tarfile
import time
from collections.abc import Iterable, Iterator, Mapping
from shlex import quote

from gpusched.remote import trees
from gpusched.remote.artifacts import Artifacts
from gpusched.remote.channel import CHUNK
from gpusched.remote.run import Run, path_word
from gpusched.remote.shell import Shell
from gpusched.remote.trees import Entry, is_within, joined

_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
_CLOCK_SLACK_S = 60  # so that inputs are not from the future on a machine whose clock is behind


def send(
    shell: Shell,
    enter: str,
    run: Run,
    control: Mapping[str, bytes],
    artifacts: Artifacts,
    inputs: str | None,
    checkpoint: str | None,
) -> int:
    """Unpacked aside and renamed into place, so a broken or late transfer changes nothing."""
    restored = joined("work", run.checkpoint or ".")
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
        mkdir -m 700 "$incoming" && (cd "$incoming" && exec tar -xof -) || exit
        [ -s "$incoming/runner.sh" ] || {{ echo "the transfer was cut short" >&2; exit 1; }}
        unless_started
        {in_place}
        [ ! -e run ] || rm -rf run
        mv "$incoming" run
    """
    now_ns = int(time.time() - _CLOCK_SLACK_S) * 10**9
    entries = [Entry(name, "folder", mtime_ns=now_ns) for name in ("work", "unsaved")]
    if inputs:
        entries += [
            entry._replace(path=joined("work", entry.path), mtime_ns=now_ns)
            for entry in trees.read_manifest(artifacts.bucket, inputs)
        ]
    if checkpoint:
        if restored != "work":  # a copy of the folder among the inputs is out of date
            entries = [entry for entry in entries if not is_within(entry.path, restored)]
        entries.append(Entry(restored, "folder", mtime_ns=now_ns))
        entries += [
            entry._replace(path=joined(restored, entry.path))
            for entry in trees.read_manifest(artifacts.bucket, checkpoint)
        ]
    entries = list({entry.path: entry for entry in entries}.values())

    def archive() -> Iterator[bytes]:
        for entry, chunks in trees.read_tree(artifacts.bucket, entries):
            mode = 0o755 if entry.executable or entry.kind != "file" else 0o644
            yield from _member(entry, mode, chunks)
        for name, content in control.items():
            yield from _member(Entry(name, "file", len(content), mtime_ns=now_ns), 0o600, [content])
        yield bytes(2 * tarfile.BLOCKSIZE)

    sent = 0
    with shell.stream(script) as channel:
        for block in _in_records(archive()):
            if not channel.listening:
                break
            sent += channel.write(block)
        already_started = channel.finish().checked("staging")
    return 0 if already_started else sent


def _member(entry: Entry, mode: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(entry.path)
    header.type, header.mode = _TYPES[entry.kind], mode
    header.size, header.linkname = entry.size, entry.target
    header.mtime, nanoseconds = divmod(entry.mtime_ns, 10**9)
    if nanoseconds:
        header.pax_headers = {"mtime": f"{header.mtime}.{nanoseconds:09d}"}
    yield header.tobuf(tarfile.PAX_FORMAT)
    yield from chunks
    yield bytes(-entry.size % tarfile.BLOCKSIZE)


def _in_records(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Fewer and larger writes, padded at the end to a whole tar record."""
    held, total = bytearray(), 0
    for piece in pieces:
        total += len(piece)
        if not held and len(piece) >= CHUNK:
            yield piece
            continue
        held += piece
        if len(held) >= CHUNK:
            yield bytes(held)
            held.clear()
    yield bytes(held) + bytes(-total % tarfile.RECORDSIZE)
