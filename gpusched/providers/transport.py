"""An HTTP session whose replies are limited in time and size, however they are sent."""

import http.client
import io
import socket
import time
from functools import cache
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Timeout

MOST_BYTES = 32 << 20  # once inflated; the largest real replies, price lists, have a few MB


class TooLarge(requests.RequestException):
    pass


class _DeadlineReader(io.RawIOBase):
    """A socket's timeout starts again with every byte. This one covers all reads together."""

    def __init__(self, stream: io.RawIOBase, sock: socket.socket) -> None:
        self._stream, self._socket = stream, sock
        self._deadline = time.monotonic() + (sock.gettimeout() or 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        self._socket.settimeout(left_s)
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()


class _Reply(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_DeadlineReader(self.fp.detach(), sock))


@cache
def _with_deadline(connection: type) -> Any:
    return type(connection.__name__, (connection,), {"response_class": _Reply})


class _Adapter(HTTPAdapter):
    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        pool.ConnectionCls = _with_deadline(type(pool).ConnectionCls)
        return pool

    def send(self, request: Any, *arguments: Any, **options: Any) -> requests.Response:
        # With a total, the reply gets only the time that connecting has left.
        options["timeout"] = Timeout(total=options["timeout"])
        body = bytearray()
        with super().send(request, *arguments, **options) as response:
            for piece in response.iter_content(1 << 16):
                body += piece
                if len(body) > MOST_BYTES:
                    raise TooLarge
        response._content = bytes(body)
        response.encoding = "utf-8"  # guessing it is slow on a large reply
        return response


class Session(requests.Session):
    """`timeout` is in seconds for the whole call, and is required."""

    def __init__(self) -> None:
        super().__init__()
        for scheme in ("http://", "https://"):
            self.mount(scheme, _Adapter())

    def get_redirect_target(self, resp: requests.Response) -> None:
        """A redirect would resend the call, and the key, elsewhere."""
