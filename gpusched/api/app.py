"""The API as an ASGI application, and its OpenAPI document."""

from typing import Any

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError, WebSocketRequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from gpusched import protocol
from gpusched.api import jobs, logs, markets, team, tunnels
from gpusched.api.errors import response_to
from gpusched.api.gate import DOCUMENT, Gate
from gpusched.runtime import Runtime

ROUTES = [route for each in (jobs, logs, tunnels, markets, team) for route in each.router.routes]


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"token": []}]}


async def _refuse(_: HTTPConnection, error: Exception) -> Response:
    return response_to(error)


def make_api(runtime: Runtime) -> FastAPI:
    app = _Api(
        title="gpusched",
        version=str(protocol.LEVEL),
        routes=list(ROUTES),
        openapi_url=DOCUMENT,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # a request may hold secrets
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, WebSocketRequestValidationError), _refuse
        ),
    )
    app.state.log_watcher = logs.Watcher(runtime)
    app.add_middleware(Gate, runtime=runtime)
    return app
