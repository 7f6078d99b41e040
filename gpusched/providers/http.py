"""The HTTP client of the market adapters: one attempt per call, and no key in any error."""

import json as jsonlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

import requests
from pydantic import BaseModel, ValidationError

from gpusched.placement.offer import Offer
from gpusched.providers import recording, transport
from gpusched.providers.base import (
    AuthError,
    InsufficientFunds,
    InvalidRequest,
    ProviderError,
    RateLimited,
    ScanResult,
)
from gpusched.providers.rate_limits import RateLimiter

Model = TypeVar("Model", bound=BaseModel)
DEFAULT_RETRY_AFTER_S = 5.0
_BY_STATUS = {
    400: InvalidRequest,
    401: AuthError,
    402: InsufficientFunds,
    403: AuthError,
    422: InvalidRequest,
}
# Far beyond any real reply, and well within the memory and the stack of a worker.
MOST_VALUES, MOST_LEVELS, MOST_DIGITS = 2_000_000, 64, 400


class ApiClient:
    """An HTTP client whose replies are limited in time and size. Errors mask the headers."""

    def __init__(
        self,
        name: str,
        base_url: str,
        headers: Mapping[str, str],
        limiter: RateLimiter,
        timeout_s: float,
    ) -> None:
        self.name = name
        self.base_url = base_url.rstrip("/")
        self.headers = dict(headers)
        self.limiter = limiter
        self.timeout_s = timeout_s
        self._session = transport.Session()

    def call(
        self,
        method: str,
        path: str,
        *,
        bucket: str,
        gap_s: float = 0,
        urgent: bool = False,
        params: Mapping[str, Any] | None = None,
        json: Any = None,
        secrets: Sequence[str] = (),
    ) -> requests.Response:
        """Send once. Raises for a 3xx, a 429, a 5xx or no reply; other statuses are the caller's.

        `secrets` are parts of the request that no error may repeat.
        """
        self.limiter.take(f"{self.name}:{bucket}", gap_s, urgent=urgent)
        response = None
        try:
            response = self.transmit(method, path, headers=self.headers, params=params, json=json)
        finally:
            recording.announce(
                recording.Exchange(self.name, method, path, params, json, self.headers, response)
            )
        if 300 <= response.status_code < 400:
            status = response.status_code
            raise ProviderError(f"{self.name} answered HTTP {status}, a redirect, to {path}")
        if self.is_too_fast(response):
            wait_s = self.retry_after(response)
            self.limiter.hold(f"{self.name}:{bucket}", wait_s)
            raise RateLimited(self.describe(response, secrets), wait_s)
        if response.status_code >= 500:
            raise ProviderError(self.describe(response, secrets))
        return response

    def transmit(self, method: str, path: str, **options: Any) -> requests.Response:
        """Only the sending of `call`, for an API with other conventions. Raises for no reply."""
        began = time.monotonic()
        try:
            return self._session.request(
                method, self.base_url + path, timeout=self.timeout_s, **options
            )
        except transport.TooLarge:
            problem = f"sent a reply of more than {transport.MOST_BYTES >> 20} MB"
        except requests.RequestException as error:
            is_late = time.monotonic() - began >= self.timeout_s
            cause = f"Timeout after {self.timeout_s:g} s" if is_late else type(error).__name__
            problem = f"did not answer ({cause})"
        raise ProviderError(f"{self.name} {problem}")

    def is_too_fast(self, response: requests.Response) -> bool:
        return response.status_code == 429

    def check(self, response: requests.Response) -> None:
        """Raise the error that the HTTP status conventionally means."""
        if response.status_code >= 300:
            raise _BY_STATUS.get(response.status_code, ProviderError)(self.describe(response))

    def read(self, model: type[Model], response: requests.Response) -> Model:
        """Check the status, and parse the JSON body into a pydantic model."""
        self.check(response)
        return self.parse(model, self.json(response))

    def retry_after(self, response: requests.Response) -> float:
        try:
            seconds = float(response.headers["Retry-After"])
        except (KeyError, ValueError):
            return DEFAULT_RETRY_AFTER_S
        return seconds if math.isfinite(seconds) and seconds >= 0 else DEFAULT_RETRY_AFTER_S

    def describe(self, response: requests.Response, secrets: Sequence[str] = ()) -> str:
        """One short line on an error reply. Never use it on a reply that may hold secrets."""
        if response.text.lstrip().startswith("<"):
            return f"{self.name} answered HTTP {response.status_code} with a web page"
        words = self.clean(response.text, secrets)
        return f"{self.name} answered HTTP {response.status_code}: {words}"

    def clean(self, words: str, secrets: Sequence[str] = ()) -> str:
        keys = [value.removeprefix("Bearer ") for value in self.headers.values()]
        for secret in filter(None, (*keys, *secrets)):
            words = words.replace(jsonlib.dumps(secret)[1:-1], "***").replace(secret, "***")
        return "".join(filter(str.isprintable, " ".join(words[:10_000].split())))[:300]

    def json(self, response: requests.Response) -> Any:
        answered = f"{self.name} answered HTTP {response.status_code} with"
        if sum(map(response.content.count, (b",", b"[", b"{"))) > MOST_VALUES:
            raise ProviderError(f"{answered} more than {MOST_VALUES:,} values")
        try:
            data = jsonlib.loads(response.content, parse_float=_decimal)
            _check_depth(data)
        except RecursionError:
            raise ProviderError(f"{answered} JSON that is nested too deeply") from None
        except ArithmeticError:
            raise ProviderError(f"{answered} a number that is out of range") from None
        except ValueError:
            raise ProviderError(f"{answered} something other than JSON") from None
        return data

    def parse(self, model: type[Model], data: Any) -> Model:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) or "the top level"
            raise ProviderError(f"{self.name} sent an unexpected reply at {where}") from None


def _decimal(text: str) -> Decimal:
    number = Decimal(text)
    if abs(number.adjusted()) > MOST_DIGITS:  # as an integer, 1e999999999 would fill the memory
        raise OverflowError
    return number


def _check_depth(data: Any) -> None:
    level = [data]
    for _ in range(MOST_LEVELS):
        level = [
            child
            for each in level
            if isinstance(each, dict | list)
            for child in (each.values() if isinstance(each, dict) else each)
        ]
    if level:
        raise RecursionError


def read_offers(rows: Iterable[Any], convert: Callable[[Any], Iterable[Offer]]) -> ScanResult:
    """Convert each row, so that one malformed offer never hides the others."""
    offers: list[Offer] = []
    malformed = 0
    for row in rows:
        try:
            offers += list(convert(row))
        except ValueError:
            malformed += 1
    plural = "" if malformed == 1 else "s"
    return ScanResult(offers, [f"skipped {malformed} malformed offer{plural}"] if malformed else [])
