"""What the routes share."""

import inspect
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import AfterValidator
from starlette.requests import HTTPConnection

from gpusched import protocol
from gpusched.api.errors import Json, Problem
from gpusched.errors import InputError
from gpusched.runtime import Runtime
from gpusched.spec.job import MAX_NODES


async def _acting(connection: HTTPConnection) -> Runtime:
    runtime: Runtime = connection.state.runtime
    return runtime


Acting = Annotated[Runtime, Depends(_acting)]
# A name may hold a slash, so clients quote it twice.
Name = Annotated[str, AfterValidator(unquote)]
Node = Annotated[int, Query(ge=0, lt=MAX_NODES)]


class _Route(APIRoute):
    """Refuses unknown query parameters, and sends a service's result without validating it."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        @wraps(endpoint)
        def as_json(**arguments: Any) -> Response:
            result = endpoint(**arguments)
            return result if isinstance(result, Response) else Json(result)

        is_async = inspect.iscoroutinefunction(endpoint)
        super().__init__(path, endpoint if is_async else as_json, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        known = {each.alias for each in self.dependant.query_params}

        async def strictly(request: Request) -> Response:
            if unknown := sorted(request.query_params.keys() - known):
                raise InputError(f"{unknown[0]}: unknown field")
            return await handle(request)

        return strictly


def new_router() -> APIRouter:
    failures: dict[int | str, Any] = {
        status: {"model": Problem, "description": meaning}
        for status, meaning in (("4XX", "A refusal"), ("503", "The database or the store is down"))
    }
    return APIRouter(
        prefix=protocol.PREFIX,
        route_class=_Route,
        responses=failures,
        generate_unique_id_function=lambda route: route.name,
    )
