"""One HTTP server for the dashboard and the API."""

import socket
from typing import Any, cast

import uvicorn
from a2wsgi import WSGIMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gpusched.api.app import make_api
from gpusched.runtime import Runtime
from gpusched.web.app import make_app

# Longer than a proxy keeps an idle connection, so that it never sends on one that is closing.
KEEP_ALIVE_S = 150


def make_site(runtime: Runtime, address: str) -> ASGIApp:
    api = make_api(runtime)
    dashboard = cast(ASGIApp, WSGIMiddleware(cast(Any, make_app(runtime, address)), workers=4))

    async def site(scope: Scope, receive: Receive, send: Send) -> None:
        await (api if scope["path"].startswith("/api/") else dashboard)(scope, receive, send)

    return site


def serve(runtime: Runtime, listener: socket.socket) -> None:
    config = uvicorn.Config(
        make_site(runtime, listener.getsockname()[0]),
        loop="asyncio",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=2,  # followers and uploads go on with the next server
        ws_max_size=1 << 20,
    )
    uvicorn.Server(config).run([listener])
