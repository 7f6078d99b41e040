"""Sends a job's files to a server: only the blobs that it lacks, and to its bucket if possible."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import requests

from gpusched import keys, protocol
from gpusched.artifacts import input_blobs, input_files
from gpusched.artifacts.input_files import Folders, Reading
from gpusched.artifacts.object_stores import COPY_SOURCE
from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import Entry, total_bytes
from gpusched.client.connection import SENDING_S, TIMEOUTS_S, Connection
from gpusched.errors import NotUploaded
from gpusched.settings import Settings
from gpusched.spec import PathRule

Result = TypeVar("Result")
_MOST_ROUNDS = 3


def own_files(rules: Iterable[PathRule]) -> tuple[PathRule, ...]:
    return tuple(rule for rule in rules if not (rule.job or input_files.stays_at_source(rule)))


class Uploader:
    """For one request, which may hold the inputs of several stages or jobs."""

    def __init__(self, connection: Connection, settings: Settings, tracker: Tracker) -> None:
        self._connection, self._settings, self._tracker = connection, settings, tracker
        self._max_bytes = int(settings.max_transfer_gb * 1e9)
        self._lists: dict[object, dict[str, Any]] = {}
        self._blobs: dict[str, tuple[Reading, list[Entry]]] = {}
        self._reaches_bucket = True
        self.notes: list[str] = []

    @cached_property
    def _keys(self) -> keys.Keys:
        found, token = keys.configured(self._settings), self._connection.login.token.encode()
        return replace(found, texts={**found.texts, token: "your token"})

    def _folders(self, base: Path) -> Folders:
        return Folders(base, [self._settings.home])

    def size(self, base: Path, rules: Sequence[PathRule]) -> int:
        found = input_files.listed(self._folders(base), own_files(rules), self._max_bytes)
        return total_bytes(found)

    def changed(self, base: Path, rules: Sequence[PathRule], stored: Iterable[Entry]) -> list[str]:
        own = [rule for rule in rules if not rule.job]
        return input_files.changed(self._folders(base), own, self._max_bytes, stored)

    def include(self, name: str, base: Path, rules: Sequence[PathRule]) -> None:
        """Read the inputs of the stage or the job of this name."""
        if not (rules := own_files(rules)):
            return
        if (base, rules) not in self._lists:
            folders = self._folders(base)
            found = input_files.read(folders, rules, self._max_bytes, self._keys, self._tracker)
            blobs, placed = input_blobs.layout(found.files, found.digests)
            self._blobs |= {blob: (found, files) for blob, files in blobs.items()}
            others = [entry for entry in found.entries if entry.path not in found.digests]
            self._lists[base, rules] = {"of": [], "files": list(map(_listed, others + placed))}
            self.notes += found.notes
        self._lists[base, rules]["of"].append(name)

    def send(self, request: Callable[[list[dict[str, Any]]], Result]) -> Result:
        """Make the request with the lists of files, uploading whatever it turns out to lack."""
        for _ in range(_MOST_ROUNDS):
            try:
                return request(list(self._lists.values()))
            except NotUploaded as missing:
                self._upload([name for name in missing.blobs if name in self._blobs])
        return request(list(self._lists.values()))

    def _upload(self, names: Sequence[str]) -> None:
        size = sum(total_bytes(self._blobs[name][1]) for name in names)
        threads = ThreadPoolExecutor(input_blobs.UPLOADS_AT_ONCE)
        try:
            with self._tracker.tracking("uploading the inputs", size):
                list(threads.map(self._upload_blob, names))
        finally:
            threads.shutdown(cancel_futures=True)

    def _upload_blob(self, name: str) -> None:
        found, files = self._blobs[name]
        part_bytes = max(protocol.PART_BYTES, total_bytes(files) // protocol.MOST_PARTS + 1)
        parts = []
        for data in _parts((chunk for e in files for chunk in found.contents(e)), part_bytes):
            parts.append({"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)})
            self._upload_part(f"/blobs/{name}/parts/{parts[-1]['sha256']}", data)
            self._tracker.add(len(data))
        with suppress(NotUploaded):  # the next round sends what went missing
            self._connection.send("PUT", f"/blobs/{name}", {"parts": parts}, patience_s=SENDING_S)

    def _upload_part(self, route: str, data: bytes) -> None:
        request = self._connection.request
        status = request("GET", route, query={"size": len(data)}, patience_s=SENDING_S).json()
        if not (status["is_stored"] or self._put_in_bucket(status["url"], data)):
            request("PUT", route, data=data, patience_s=SENDING_S)

    def _put_in_bucket(self, url: str | None, data: bytes) -> bool:
        if url is None or not self._reaches_bucket:
            return False
        headers = {COPY_SOURCE: ""} if COPY_SOURCE in url else {}  # it was signed as empty
        for _ in range(_MOST_ROUNDS):
            with suppress(requests.RequestException):
                # With an `auth`, requests adds no login from ~/.netrc to the signed URL.
                if requests.put(
                    url, data, headers=headers, timeout=TIMEOUTS_S, auth=lambda each: each
                ).ok:
                    return True
        self._reaches_bucket = False
        self.notes.append("inputs: the bucket cannot be reached, so they went through the server")
        return False


def _listed(entry: Entry) -> dict[str, Any]:
    return {name: value for name, value in entry._asdict().items() if value}


def _parts(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) > size:
            yield bytes(held[:size])
            del held[:size]
    yield bytes(held)
