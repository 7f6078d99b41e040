"""Reading files from a run's machine.

The machine lists its files, then sends the chosen ones end to end. So no archive of its making is
ever unpacked, and no more is read than was listed and allowed.
"""

import os
import posixpath
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from shlex import quote

from gpusched.artifacts import trees
from gpusched.artifacts.bucket import Bucket
from gpusched.artifacts.trees import Entry
from gpusched.remote.channel import CHUNK
from gpusched.remote.errors import InvalidResponse, RemoteError, Unreachable
from gpusched.remote.listing import MAX_LISTING_BYTES, Listing, read_listings
from gpusched.remote.run import Run, path_word, sh_source
from gpusched.remote.shell import Shell
from gpusched.text import one_line

TIMEOUT_S = 300.0
_LISTING_TRIES = 4
_COMMAND_LENGTH = 30_000

# Asked when a connection breaks in mid-transfer, and told whether bytes came since it was last
# asked. It may wait before it answers.
KeepTrying = Callable[[bool], bool]


class FileChanged(RemoteError):
    """Files changed, vanished or could not be read while they were being listed or sent."""


class Source:
    """A run's work folder. Paths are relative to it, or absolute."""

    def __init__(
        self, shell: Shell, folder: str, run: Run, scheduled: bool, keep_trying: KeepTrying | None
    ) -> None:
        self.run = run
        self.folder = folder  # the order's, as a shell word
        self.scheduled = scheduled
        self.received = 0
        self._shell = shell
        self._keep_trying = keep_trying
        self._work = path_word(run.workdir) if run.workdir else f"{folder}/run/work"

    def call(self, script: str, doing: str, timeout_s: float = TIMEOUT_S) -> bytes:
        """Run a script in the work folder, and return its output."""
        script = f"cd {self._work} || exit\n{script}"
        done = self._shell.run(script, timeout_s=timeout_s, max_output=MAX_LISTING_BYTES)
        if done.code:
            raise FileChanged(f"cannot {doing}: {one_line(done.stderr)}")
        return done.stdout

    def missing(self, paths: Sequence[str]) -> list[str]:
        tests = (f"[ -e {self._work}/{quote(path)} ]; echo $?\n" for path in paths)
        done = self._shell.run("".join(tests), timeout_s=TIMEOUT_S)
        answers = done.checked("looking for outputs").split()
        return [path for at, path in enumerate(paths) if answers[at : at + 1] != [b"0"]]

    def list_files(self, script: str) -> bytes:
        """Run a script that uses sh/listing.sh. A file that vanishes under it costs a new try."""
        script = sh_source("listing") + script
        for _ in range(_LISTING_TRIES - 1):
            with suppress(FileChanged):
                return self.call(script, "list the files")
        return self.call(script, "list the files")

    def describe(self, paths: Sequence[str]) -> list[Listing]:
        script = "".join(f"describe {word(path)} || exit\n" for path in paths)
        return read_listings(self.list_files(script), len(paths))

    def real_paths(self, paths: Sequence[str]) -> list[str]:
        """Each path with every link in it resolved, or "" where it leads nowhere."""
        script = "".join(
            f"[ ! -e {word(path)} ] || readlink -f {word(path)}; printf '\\000'\n" for path in paths
        )
        *answers, _ = self.call(script, "follow links").split(b"\0")
        if len(answers) != len(paths):
            raise InvalidResponse("the machine's list of links is malformed")
        found = (os.fsdecode(answer.removesuffix(b"\n")) for answer in answers)
        return [posixpath.normpath(path) if path.startswith("/") else "" for path in found]

    def fetch(
        self, bucket: Bucket, pointer: str, files: Sequence[tuple[str, Entry]]
    ) -> list[Entry]:
        """Store each entry's contents from the path beside it."""
        with closing(self._pieces([(path, e.size) for path, e in files if e.size])) as pieces:

            def take(entry: Entry) -> Iterator[bytes]:
                left = entry.size
                while left:
                    left -= len(piece := next(pieces))
                    yield piece

            stored = trees.store_contents(bucket, pointer, (entry for _, entry in files), take)
            next(pieces, None)  # checks that nothing more follows
        return stored

    def _pieces(self, files: Sequence[tuple[str, int]]) -> Generator[bytes, None, None]:
        """The files' bytes, in pieces that end with each file. Resumes after a broken link."""
        index = offset = 0
        began_with = self.received
        while files:
            asked_at = self.received
            end = secrets.token_hex(16).encode()
            script = f"cd {self._work} || exit\n{_sending(files[index:], offset)}"
            try:
                with self._shell.stream(f"{script}printf {end.decode()}\n") as channel:
                    channel.close_input()
                    while index < len(files):
                        if not (piece := channel.read(min(files[index][1] - offset, CHUNK))):
                            raise FileChanged(
                                f"a file was cut short: {one_line(channel.finish().stderr)}"
                            )
                        self.received += len(piece)
                        offset += len(piece)
                        if offset == files[index][1]:
                            index, offset = index + 1, 0
                        yield piece
                    rest = b""
                    while len(rest) <= len(end) and (piece := channel.read(len(end))):
                        rest += piece
                    if rest == end:
                        return
                    if len(rest) < len(end):
                        channel.finish()  # raises if the connection is to blame
                    raise FileChanged("the files are not the size that was listed")
            except Unreachable:
                has_begun = self.received > began_with
                if not (has_begun and self._keep_trying):
                    raise
                if not self._keep_trying(self.received > asked_at):
                    raise


def word(path: str) -> str:
    """A shell word that no command takes for an option."""
    return quote(path if path.startswith("/") else f"./{path}")


def in_batches(paths: Iterable[str]) -> Iterator[str]:
    """Shell words for the paths, in runs that each fit a command line."""
    words = ""
    for path in paths:
        words += " " + word(path)
        if len(words) > _COMMAND_LENGTH:
            yield words
            words = ""
    if words:
        yield words


def _sending(files: Sequence[tuple[str, int]], offset: int) -> str:
    paths = [path for path, _ in files]
    first = f"tail -c +{offset + 1} {word(paths.pop(0))} || exit\n" if offset else ""
    return first + "".join(f"cat{words} || exit\n" for words in in_batches(paths))
