"""Reads a job's log from a server. Its cursor lets it go on after any break."""

import base64
import json
import logging
import time
from collections.abc import Iterator

import requests

from gpusched import protocol
from gpusched.client.connection import Connection, Unavailable, cause_of, path
from gpusched.results import LogPiece
from gpusched.text import PrintableStream

log = logging.getLogger(__name__)


class RemoteLog:
    def __init__(self, connection: Connection, job_id: str, node: int) -> None:
        self._connection, self._route = connection, path("jobs", job_id, "log")
        self._cursor, self._text, self._node = "0-0", PrintableStream(), node

    def _take(self, piece: LogPiece) -> Iterator[str]:
        self._cursor = piece["cursor"]
        if data := base64.b64decode(piece["base64"]):
            yield self._text.feed(data)

    def read(self, *, live: bool = False) -> Iterator[str]:
        has_more = True
        while has_more:
            piece: LogPiece = self._connection.get(
                self._route, cursor=self._cursor, live=live, node=self._node
            )
            yield from self._take(piece)
            has_more = piece["has_more"]

    def read_live(self) -> Iterator[str]:
        return self.read(live=True)

    def follow(self) -> Iterator[str]:
        is_cut_off = False
        while True:
            try:
                for piece in self._stream():
                    is_cut_off = False
                    yield from self._take(piece)
                    if piece["has_ended"]:
                        return
            except Unavailable as error:
                if not is_cut_off:
                    log.warning("note: %s; the log goes on when it is back", error)
                is_cut_off = True
                time.sleep(0.5)

    def _stream(self) -> Iterator[LogPiece]:
        query = {"cursor": self._cursor, "seconds": protocol.LONGEST_LOG_WAIT_S, "node": self._node}
        route, unfinished = f"{self._route}/stream", b""
        try:
            with self._connection.request("GET", route, query=query, stream=True) as reply:
                for data in reply.iter_content(None):
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    yield from map(json.loads, lines)
        except requests.RequestException as error:
            raise Unavailable(f"the connection to the server broke: {cause_of(error)}") from None
