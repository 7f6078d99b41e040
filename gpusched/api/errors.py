"""Every failure as JSON, with the field at fault where there is one."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any, NotRequired, cast

from fastapi import Response
from fastapi.exceptions import ValidationException
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from gpusched import errors
from gpusched.services.sign_in import WINDOW_S, TooManyFailures
from gpusched.spec.parse import describe

log = logging.getLogger(__name__)

_KINDS: dict[type[Exception], tuple[int, str]] = {
    TooManyFailures: (429, "too_many_failures"),
    errors.NotSignedIn: (401, "not_signed_in"),
    errors.Forbidden: (403, "forbidden"),
    errors.NotFound: (404, "not_found"),
    errors.NotUploaded: (409, "not_uploaded"),
    errors.Unreadable: (409, "unreadable"),
    errors.InputError: (400, "invalid"),
    errors.ServiceError: (503, "unavailable"),
}
_CODES = {404: "no_route", 405: "no_route", 413: "too_large", 426: "upgrade"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(WINDOW_S)}}


class Problem(TypedDict):
    error: str
    code: str
    field: str | None
    blobs: NotRequired[list[str]]


class Json(Response):
    """In ASCII, which can hold even a file name that is not UTF-8."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def response_to(error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, ValidationException):
        status, code, message = 400, "invalid", _first_mistake(error)
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
        code = _CODES.get(status, "invalid")
    elif kind := next((each for each in _KINDS if isinstance(error, each)), None):
        (status, code), message = _KINDS[kind], str(error)
    else:
        log.error("a request failed", exc_info=error)
        status, code, message = 500, "crashed", "the server failed; its log says why"
    named = re.match(r"([\w.-]+): ", message)
    problem: Problem = {"error": message, "code": code, "field": named and named[1]}
    if isinstance(error, errors.NotUploaded):
        problem["blobs"] = error.blobs
    return Json(problem, status, headers or _HEADERS.get(status))


def _first_mistake(invalid: ValidationException) -> str:
    first = invalid.errors()[0]
    if first["type"] == "json_invalid":
        return "body: is not JSON"
    if first["loc"] == ("body",):
        return "body: give a JSON object, with Content-Type: application/json"
    if first["type"] == "extra_forbidden":
        return (
            f"{'.'.join(each for each in first['loc'][1:] if isinstance(each, str))}: unknown field"
        )
    return describe(cast(Any, first | {"loc": first["loc"][1:]}))
