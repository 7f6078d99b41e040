"""Requests to a server: the token, retries, and errors as the same exceptions as locally."""

import json
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import requests
from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.exceptions import MaxRetryError

from gpusched import protocol
from gpusched.client.login import Login
from gpusched.errors import (
    Forbidden,
    GpuschedError,
    InputError,
    NotFound,
    NotSignedIn,
    NotUploaded,
    ServiceError,
    Unreadable,
)
from gpusched.text import one_line

READING_S, SENDING_S = 3, 120  # how long a request that is safe to repeat is tried again
TIMEOUTS_S = (10, 300)  # to connect, and between bytes
_ERRORS: dict[str, type[GpuschedError]] = {
    "not_signed_in": NotSignedIn,
    "forbidden": Forbidden,
    "not_found": NotFound,
    "unreadable": Unreadable,
}


class Unavailable(ServiceError):
    """The server, or something that it needs, did not answer. It may come back."""


def path(*steps: str) -> str:
    """Quotes names twice, since servers and proxies take a quoted slash or dot for a plain one."""
    if not all(steps):
        raise NotFound("an id or a name is empty")
    once = (quote(step, safe="", errors="surrogatepass") for step in steps)
    return "".join(f"/{quote(step.replace('.', '%2E'))}" for step in once)


class Connection:
    def __init__(self, login: Login) -> None:
        self.login, self.has_connected = login, False
        self.headers = {
            "Authorization": f"Bearer {login.token}",
            protocol.LEVELS_HEADER: f"{protocol.OLDEST_LEVEL}-{protocol.LEVEL}",
        }
        self._session = session = requests.Session()
        # Read once, and so that ~/.netrc cannot replace the token. Plain HTTP uses no proxy.
        found = session.merge_environment_settings(login.url, {}, None, None, None)
        session.trust_env, session.verify = False, found["verify"]
        session.proxies = dict(found["proxies"]) if login.url.startswith("https:") else {}
        session.headers.update(self.headers)
        self.trusted_certificates = (
            DEFAULT_CA_BUNDLE_PATH if session.verify is True else str(session.verify)
        )

    def get(self, route: str, **query: Any) -> Any:
        return self.request("GET", route, query=query, patience_s=READING_S).json()

    def send(
        self,
        method: str,
        route: str,
        body: Any = None,
        *,
        patience_s: float = 0,
        headers: Mapping[str, str] = {},
    ) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **headers}
        return self.request(method, route, data=data, headers=headers, patience_s=patience_s).json()

    def request(
        self,
        method: str,
        route: str,
        *,
        query: Mapping[str, Any] = {},
        patience_s: float = 0,
        **options: Any,
    ) -> requests.Response:
        """Give `patience_s` only for a request that is safe to repeat."""
        began, pause_s = time.monotonic(), 0.1
        options["params"] = {
            name: value.encode(errors="replace") if isinstance(value, str) else value
            for name, value in query.items()
        }
        while True:
            try:
                return self._once(method, route, options)
            except Unavailable:
                # A wrong address should not take minutes to show.
                limit_s = patience_s if self.has_connected else min(patience_s, READING_S)
                if time.monotonic() - began + pause_s > limit_s:
                    raise
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 2)

    def _once(self, method: str, route: str, options: Mapping[str, Any]) -> requests.Response:
        url = self.login.url
        try:
            reply = self._session.request(
                method,
                url + protocol.PREFIX + route,
                timeout=TIMEOUTS_S,
                allow_redirects=False,
                **options,
            )
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE" not in str(error) and "WRONG_VERSION" not in str(error):
                raise Unavailable(f"the connection to {url} broke: {cause_of(error)}") from None
            raise ServiceError(
                f"{url} has no certificate that this computer trusts ({cause_of(error)}); for a"
                " private authority, set REQUESTS_CA_BUNDLE"
            ) from None
        except requests.RequestException as error:
            # That one is raised when no connection was made.
            self.has_connected |= not isinstance(error.args and error.args[0], MaxRetryError)
            raise Unavailable(f"the server {url} does not answer: {cause_of(error)}") from None
        self.has_connected = True
        if reply.status_code >= 300 or protocol.RELEASE_HEADER not in reply.headers:
            raise self.error_of(reply.status_code, reply.headers, reply.content)
        return reply

    def error_of(self, status: int, headers: Mapping[str, str], body: bytes) -> GpuschedError:
        url = self.login.url
        if protocol.RELEASE_HEADER not in headers:
            if status in (502, 503, 504):
                return Unavailable(f"the server {url} does not answer: its proxy gives {status}")
            if status == 413:
                return InputError(f"the proxy of {url} refuses so large a request")
            if "Location" in headers:
                return InputError(f"{url} has moved to {one_line(headers['Location'])}; use that")
            return ServiceError(
                f"{url} has no gpusched API (HTTP {status}); check the address, or upgrade the"
                " server"
            )
        problem = json.loads(body)
        message, code = str(problem["error"]), problem["code"]
        if code == "not_uploaded":
            return NotUploaded(problem["blobs"])
        if int(headers[protocol.LEVELS_HEADER].partition("-")[2]) < protocol.LEVEL and (
            code == "no_route" or "unknown field" in message
        ):
            message += (
                f". The server ({headers[protocol.RELEASE_HEADER]}) is older than this client"
                f" ({version('gpusched')}), so it may need an upgrade"
            )
        kind = InputError if status < 500 else Unavailable if status == 503 else ServiceError
        return _ERRORS.get(code, kind)(message)


def cause_of(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__)
