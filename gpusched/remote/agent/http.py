"""The agent's requests. No error names a URL, since a signed one is a secret."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from gpusched.artifacts.object_stores import COPY_SOURCE
from gpusched.remote.errors import RemoteError

BLOCK = 1 << 20
_TIMEOUT_S = 60
_CODE = re.compile(rb"<Code>(\w{1,60})</Code>")


class RequestFailed(RemoteError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if there was no answer

    @property
    def may_pass(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500

    @property
    def is_denied(self) -> bool:
        return self.status in (400, 401, 403)


@contextmanager
def failing_as_a_request() -> Iterator[None]:
    try:
        yield
    except HTTPError as error:
        code = None
        with suppress(OSError, HTTPException):
            code = _CODE.search(error.read(2000))
        words = code[1].decode() if code else error.reason
        raise RequestFailed(f"HTTP {error.code} {words}", error.code) from None
    except (OSError, HTTPException) as error:
        raise RequestFailed(str(getattr(error, "reason", error)) or type(error).__name__) from None


def get(url: str, start: int, end: int) -> HTTPResponse:
    """The server may ignore the range, and answer 200 with all of it."""
    return _send(url, "GET", None, {"Range": f"bytes={start}-{end - 1}"})


def put(url: str, chunks: Iterable[bytes], size: int) -> None:
    headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
    if COPY_SOURCE in url:  # it was signed as empty
        headers[COPY_SOURCE] = ""
    _send(url, "PUT", chunks, headers).close()


def _send(
    url: str, method: str, body: Iterable[bytes] | None, headers: Mapping[str, str]
) -> HTTPResponse:
    headers = {"User-Agent": "gpusched", **headers}
    with failing_as_a_request():
        response: HTTPResponse = urlopen(
            Request(url, body, headers, method=method), timeout=_TIMEOUT_S
        )
        return response
