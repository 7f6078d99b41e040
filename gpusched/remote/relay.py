"""Copies files from a machine to the artifact store, through the worker.

The machine lists its files, then sends the chosen ones end to end. So no archive of its making is
ever unpacked, and no more is read than was listed and allowed.
"""

import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing

from gpusched.artifacts import trees
from gpusched.artifacts.bucket import Bucket
from gpusched.artifacts.trees import Entry
from gpusched.remote.channel import CHUNK
from gpusched.remote.errors import Unreachable
from gpusched.remote.run import Run
from gpusched.remote.shell import Shell
from gpusched.remote.source import FileChanged, Source, in_batches, word
from gpusched.text import one_line

# Asked when a connection breaks in mid-transfer, and told whether bytes came since it was last
# asked. It may wait before it answers.
KeepTrying = Callable[[bool], bool]


class Relay(Source):
    def __init__(
        self,
        shell: Shell,
        folder: str,
        run: Run,
        scheduled: bool,
        bucket: Bucket,
        keep_trying: KeepTrying | None,
    ) -> None:
        super().__init__(shell, folder, run, scheduled)
        self._bucket, self._keep_trying = bucket, keep_trying

    def fetch(self, pointer: str, files: Sequence[tuple[str, Entry]], what: str) -> list[Entry]:
        entries, tracker = [entry for _, entry in files], self._shell.tracker
        with (
            tracker.tracking(f"fetching {what}", trees.total_bytes(entries)),
            closing(self._pieces([(path, e.size) for path, e in files if e.size])) as pieces,
        ):

            def take(entry: Entry) -> Iterator[bytes]:
                left = entry.size
                while left:
                    left -= len(piece := next(pieces))
                    tracker.add(len(piece))
                    yield piece

            stored = trees.store_contents(self._bucket, pointer, entries, take)
            next(pieces, None)  # checks that nothing more follows
        return stored

    def _pieces(self, files: Sequence[tuple[str, int]]) -> Generator[bytes, None, None]:
        """The files' bytes, in pieces that end with each file. Resumes after a broken link."""
        index = offset = 0
        began_with = self.received
        while files:
            asked_at = self.received
            end = secrets.token_hex(16).encode()
            script = f"cd {self._work} || exit\n{self._sending(files[index:], offset)}"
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

    def _sending(self, files: Sequence[tuple[str, int]], offset: int) -> str:
        paths = [path for path, _ in files]
        first = f"tail -c +{offset + 1} {word(paths.pop(0))} || exit\n" if offset else ""
        return first + "".join(f"cat{words} || exit\n" for words in in_batches(paths))


class LiveRelay(Relay):
    """For files that a running command may add to. Each is sent as far as it was listed."""

    def _sending(self, files: Sequence[tuple[str, int]], offset: int) -> str:
        assert not offset  # it is given no `keep_trying`
        return "".join(f"head -c {size} {word(path)} || exit\n" for path, size in files)
