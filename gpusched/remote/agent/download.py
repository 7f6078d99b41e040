"""Downloads a job's inputs and checkpoint, in parallel ranges that resume where they broke."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import Download, Entry
from gpusched.remote.agent import http
from gpusched.remote.agent.http import BLOCK, RequestFailed

_AT_ONCE = 8
_RANGE_BYTES = 64 << 20
_FIRST_TRIES = 3  # for a server that has never answered
_LONGEST_PAUSE_S = 5


class _GivenUp(Exception):
    pass


class Downloader:
    def __init__(
        self,
        folder: Path,
        files: Sequence[Entry],
        downloads: Mapping[str, Download],
        tracker: Tracker,
        patience_s: float,
    ) -> None:
        self._folder, self._downloads, self._tracker = folder, downloads, tracker
        self._patience_s = patience_s
        self._files: dict[str, list[Entry]] = defaultdict(list)
        for entry in files:
            self._files[entry.blob].append(entry)
        self._is_up: dict[str, bool] = {}  # by server, once that is known
        self.failed: dict[str, str] = {}  # why, by blob
        self.received = 0

    def run(self) -> list[str]:
        """Returns the blobs whose files are whole. The worker sends the others."""
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            ranges = [each for found in threads.map(self._prepare, self._files) for each in found]
            self.received = sum(threads.map(lambda each: self._fetch(*each), ranges))
        done = [blob for blob in self._files if blob not in self.failed]
        for entry in (entry for blob in done for entry in self._files[blob]):
            os.utime(self._folder / entry.path, ns=(entry.mtime_ns, entry.mtime_ns))
        return done

    def _prepare(self, blob: str) -> list[tuple[str, int, int]]:
        """Create the blob's files, and divide it into ranges."""
        files = self._files[blob]
        start, end = min(e.offset for e in files), max(e.offset + e.size for e in files)
        try:
            for entry in files:
                (path := self._folder / entry.path).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")
                path.chmod(0o755 if entry.executable else 0o644)
        except OSError as error:
            self.failed[blob] = str(error.strerror)
        step = _RANGE_BYTES if end - start > _RANGE_BYTES and self._takes_ranges(blob) else end
        return [(blob, at, min(at + step, end)) for at in range(start, end, step)]

    def _takes_ranges(self, blob: str) -> bool:
        if not self._files[blob][0].is_at_source:
            return True
        try:
            with http.get(self._downloads[blob].url, 0, 1) as response:
                return response.status == 206
        except RequestFailed:
            return False

    def _fetch(self, blob: str, start: int, end: int) -> int:
        """Returns the bytes that arrived."""
        files = [e for e in self._files[blob] if e.offset < end and e.offset + e.size > start]
        at = start
        try:
            for data in self._resuming(blob, start, end):
                self._write(files, at, data)
                at += len(data)
        except (_GivenUp, OSError) as error:
            self.failed.setdefault(blob, str(error))
        return at - start

    def _resuming(self, blob: str, at: int, end: int) -> Iterator[bytes]:
        server = urlsplit(self._downloads[blob].url).netloc
        tries, worked_at = 0, time.monotonic()
        while at < end:
            if blob in self.failed or self._is_up.get(server) is False:
                raise _GivenUp(next(iter(self.failed.values()), "its server does not answer"))
            try:
                for data in self._read(blob, at, end):
                    self._is_up[server], tries, worked_at = True, 0, time.monotonic()
                    at += len(data)
                    yield data
            except RequestFailed as error:
                tries += 1
                is_hopeless = time.monotonic() - worked_at > self._patience_s
                if not error.may_pass:
                    raise _GivenUp(error) from None
                if is_hopeless or (server not in self._is_up and tries >= _FIRST_TRIES):
                    self.failed[blob], self._is_up[server] = str(error), False
                    raise _GivenUp(error) from None
                time.sleep(min(0.1 * 2 ** min(tries, 10), _LONGEST_PAUSE_S))

    def _read(self, blob: str, start: int, end: int) -> Iterator[bytes]:
        with http.get(self._downloads[blob].url, start, end) as response:
            self._check_version(blob, response)
            at = start if response.status == 206 else 0
            while at < end:
                with http.failing_as_a_request():
                    data = response.read(min(BLOCK, (start if at < start else end) - at))
                if not data:
                    raise RequestFailed("the connection closed")
                if at >= start:
                    yield data
                at += len(data)

    def _check_version(self, blob: str, response: HTTPResponse) -> None:
        (_, header, version), entry = self._downloads[blob], self._files[blob][0]
        headers = response.headers
        size = headers.get("Content-Range", "").partition("/")[2] or headers["Content-Length"]
        is_resized = entry.is_at_source and size not in (None, "*", str(entry.size))
        if is_resized or (header and headers.get(header, "").strip('"') != version.strip('"')):
            raise _GivenUp("it is not the version that the job was added with")

    def _write(self, files: Sequence[Entry], at: int, data: bytes) -> None:
        for entry in files:
            start, end = max(entry.offset, at), min(entry.offset + entry.size, at + len(data))
            if start < end:
                with open(self._folder / entry.path, "r+b") as file:
                    file.seek(start - entry.offset)
                    file.write(memoryview(data)[start - at : end - at])
                self._tracker.add(end - start)
