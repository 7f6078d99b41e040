"""What every request passes before it is routed, so that no route can leave a check out."""

import re
from importlib.metadata import version

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpusched import protocol
from gpusched.api.errors import response_to
from gpusched.runtime import Runtime
from gpusched.services import tokens, users
from gpusched.services.sign_in import SchemaCheck, Throttle

DOCUMENT = f"{protocol.PREFIX}/openapi.json"
_LIMITS = {
    r"/blobs/[^/]+/parts/[^/]+": protocol.MOST_PART_BYTES,
    r"/jobs(/[^/]+/retry)?|/offers": protocol.MOST_JOB_REQUEST_BYTES,
}


def token_of(connection: HTTPConnection) -> str:
    scheme, _, token = connection.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class Gate:
    """Checks the client's level, its token and the body's size, in that order.

    The route then finds the runtime that acts for the user as `state.runtime`.
    """

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app, self._runtime, self._release = app, runtime, version("gpusched")
        self._require_schema, self._throttle = SchemaCheck(runtime), Throttle()
        headers = {
            protocol.RELEASE_HEADER: self._release,
            protocol.LEVELS_HEADER: f"{protocol.OLDEST_LEVEL}-{protocol.LEVEL}",
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
        }
        self._headers = [(name.lower().encode(), text.encode()) for name, text in headers.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, has_answered = HTTPConnection(scope), False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_answered
            if message["type"].endswith(("response.start", "accept")):
                message["headers"], has_answered = [*message["headers"], *self._headers], True
            await send(message)

        try:
            self._check_levels(connection.headers.get(protocol.LEVELS_HEADER))
            connection.state.runtime = await run_in_threadpool(self._admit, connection)
            await self._app(scope, _limited(connection, receive), send_with_headers)
        except Exception as error:
            if has_answered:  # the server then breaks the connection, which the client notices
                raise
            await response_to(error)(scope, receive, send_with_headers)

    def _admit(self, connection: HTTPConnection) -> Runtime | None:
        self._require_schema()
        if connection.scope["path"] == DOCUMENT and users.exist(self._runtime):
            return None
        with self._throttle.counting(connection.client.host if connection.client else ""):
            actor = tokens.authenticate(self._runtime, token_of(connection))
        return self._runtime.acting_as(actor)

    def _check_levels(self, given: str | None) -> None:
        """A program that sends none is taken to know what it does."""
        if given is None:
            return
        if not (found := re.fullmatch(r"(\d{1,9})-(\d{1,9})", given, re.ASCII)):
            raise HTTPException(400, f"{protocol.LEVELS_HEADER}: give a range, such as 1-1")
        if int(found[2]) < protocol.OLDEST_LEVEL:
            raise HTTPException(426, f"this client is too old; upgrade it to {self._release}")
        if int(found[1]) > protocol.LEVEL:
            raise HTTPException(
                426, f"the server ({self._release}) is too old for this client; upgrade the server"
            )


def _limited(connection: HTTPConnection, receive: Receive) -> Receive:
    """Refuses a declared size at once, and any other as soon as it passes the limit."""
    route = connection.scope["path"].removeprefix(protocol.PREFIX)
    limits = (most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, route))
    left = most = next(limits, protocol.MOST_REQUEST_BYTES)
    refusal = HTTPException(413, f"body: is over the limit of {most >> 20} MiB")
    if int(connection.headers.get("Content-Length", 0)) > most:
        raise refusal

    async def counted() -> Message:
        nonlocal left
        message = await receive()
        if (left := left - len(message.get("body", b""))) < 0:
            raise refusal
        return message

    return counted
