"""A run's files on its machine, and the place that they are copied to."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from shlex import quote
from typing import Protocol

from gpusched.artifacts.trees import Entry
from gpusched.errors import ServiceError
from gpusched.remote.errors import InvalidResponse, RemoteError
from gpusched.remote.listing import MAX_LISTING_BYTES, Listing, read_listings
from gpusched.remote.run import Run, path_word, sh_source
from gpusched.remote.shell import Shell
from gpusched.text import one_line

TIMEOUT_S = 300.0
_LISTING_TRIES = 4
_COMMAND_LENGTH = 30_000


class FileChanged(RemoteError):
    """Files changed, vanished or could not be read while they were being listed or sent."""


class Destination(Protocol):
    """The artifact store, or the agent's uploads to it. A pointer names one tree."""

    max_bytes: int

    def new_checkpoint(self, job_id: str, previous: str | None) -> str: ...
    def new_outputs(self, job_id: str) -> str: ...
    def read_manifest(self, pointer: str) -> list[Entry]: ...
    def stream(self, blob: str, start: int, size: int) -> Iterator[bytes]: ...
    def commit(
        self, pointer: str, entries: Sequence[Entry], dropped: Iterable[Entry] = ()
    ) -> None: ...
    def discard(self, pointer: str) -> None: ...


@contextmanager
def discarded_on_failure(destination: Destination, pointer: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(ServiceError):
            destination.discard(pointer)
        raise


class Source(ABC):
    """A run's work folder. Paths are relative to it, or absolute."""

    def __init__(self, shell: Shell, folder: str, run: Run, scheduled: bool) -> None:
        self.run = run
        self.folder = folder  # the order's, as a shell word
        self.scheduled = scheduled
        self.received = 0
        self._shell = shell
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

    @abstractmethod
    def fetch(self, pointer: str, files: Sequence[tuple[str, Entry]], what: str) -> list[Entry]:
        """Store each entry's contents from the path beside it, and add to `received`."""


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
