"""Sends objects to the store by their signed URLs, for as long as that takes."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpusched.artifacts.progress import Tracker
from gpusched.remote.agent import http
from gpusched.remote.agent.http import BLOCK, RequestFailed
from gpusched.remote.agent.messages import Urls
from gpusched.remote.errors import Aborted

Chunks = Callable[[], Iterable[bytes]]


class Sender:
    def __init__(self, urls_file: Path, tracker: Tracker, longest_pause_s: float) -> None:
        self._urls_file, self._tracker = urls_file, tracker
        self._longest_pause_s, self._lock = longest_pause_s, threading.Lock()
        self._loaded: tuple[int, Urls] | None = None
        self.is_unwanted: Callable[[], bool] = lambda: False
        self.sent = 0
        self.error: RequestFailed | None = None
        self.failing_since = 0.0

    @property
    def urls(self) -> Urls:
        """A worker renews them by replacing the file."""
        changed_ns = self._urls_file.stat().st_mtime_ns
        if self._loaded is None or self._loaded[0] != changed_ns:
            self._loaded = changed_ns, Urls(**json.loads(self._urls_file.read_bytes()))
        return self._loaded[1]

    def put_part(self, number: int, chunks: Chunks, size: int) -> None:
        self.put(lambda urls: urls.parts[number], chunks, size, is_tracked=True)

    def put(
        self,
        choose: Callable[[Urls], str],
        chunks: Chunks,
        size: int,
        *,
        tries: int | None = None,
        is_tracked: bool = False,
    ) -> None:
        """Raises RequestFailed after `tries`, or Aborted once `is_unwanted` says so."""
        failures = 0
        while True:
            if self.is_unwanted() and is_tracked:
                raise Aborted("the upload is no longer needed")
            try:
                self._put_once(choose(self.urls), chunks, size, is_tracked)
            except RequestFailed as error:
                if self.error is None:
                    self.failing_since = time.monotonic()
                self.error, failures = error, failures + 1
                if failures == tries:
                    raise
                time.sleep(min(0.1 * 2 ** min(failures, 10), self._longest_pause_s))
            else:
                # A full store may still take the small record, and that proves nothing.
                if is_tracked or self._tracker.read() is None:
                    self.error = None
                return

    def _put_once(self, url: str, chunks: Chunks, size: int, is_tracked: bool) -> None:
        sent = 0

        def counted() -> Iterator[bytes]:
            nonlocal sent
            for chunk in chunks():
                if is_tracked and self.is_unwanted():
                    raise Aborted("the upload is no longer needed")
                yield chunk
                sent += len(chunk)
                self._tracker.add(len(chunk) * is_tracked)
                with self._lock:
                    self.sent += len(chunk)

        try:
            http.put(url, counted(), size)
        except RequestFailed as error:
            self._tracker.add(-sent * is_tracked)
            # A server that refuses a large body hangs up, and says why only to a small one.
            if not error.status and is_tracked and size > BLOCK:
                http.put(url, [b"-"], 1)
            raise
