"""What all market adapters share: one attempt per call, paced, with no key in any error."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

import requests
from pydantic import BaseModel, ValidationError

from gpusched.market.offer import Offer
from gpusched.providers.base import BadKey, NoFunds, ProviderError, RateLimited, Refused, Scan
from gpusched.providers.pacing import Pacer

Model = TypeVar("Model", bound=BaseModel)
DEFAULT_RETRY_AFTER_S = 5.0
_BY_STATUS = {400: Refused, 401: BadKey, 402: NoFunds, 403: BadKey, 422: Refused}


def fingerprint(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:12]


class Api:
    def __init__(
        self, name: str, base_url: str, headers: Mapping[str, str], pacer: Pacer, timeout_s: float
    ) -> None:
        self.name = name
        self.base_url = base_url.rstrip("/")
        self.headers = dict(headers)
        self.pacer = pacer
        self.timeout_s = timeout_s
        self._session = requests.Session()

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
    ) -> requests.Response:
        """Send once. Raises for a 429, a 5xx or no reply; other statuses are the caller's."""
        self.pacer.take(f"{self.name}:{bucket}", gap_s, urgent=urgent)
        try:
            response = self._session.request(
                method,
                self.base_url + path,
                params=params,
                json=json,
                headers=self.headers,
                timeout=self.timeout_s,
                allow_redirects=False,  # a redirect would resend the call, and the key, elsewhere
            )
        except requests.RequestException as error:
            raise ProviderError(f"{self.name} did not answer ({type(error).__name__})") from None
        if response.status_code == 429:
            wait_s = self.retry_after(response)
            self.pacer.hold(f"{self.name}:{bucket}", wait_s)
            raise RateLimited(self.describe(response), wait_s)
        if response.status_code >= 500:
            raise ProviderError(self.describe(response))
        return response

    def check(self, response: requests.Response) -> None:
        """For a service whose statuses mean what they usually do."""
        if response.status_code >= 300:
            raise _BY_STATUS.get(response.status_code, ProviderError)(self.describe(response))

    def read(self, model: type[Model], response: requests.Response) -> Model:
        self.check(response)
        return self.parse(model, self.json(response))

    def retry_after(self, response: requests.Response) -> float:
        try:
            seconds = float(response.headers["Retry-After"])
        except (KeyError, ValueError):
            return DEFAULT_RETRY_AFTER_S
        return seconds if math.isfinite(seconds) and seconds >= 0 else DEFAULT_RETRY_AFTER_S

    def describe(self, response: requests.Response) -> str:
        """One short line on an error reply. Never use it on a reply that may hold secrets."""
        if response.text.lstrip().startswith("<"):
            return f"{self.name} answered HTTP {response.status_code} with a web page"
        return f"{self.name} answered HTTP {response.status_code}: {self.clean(response.text)}"

    def clean(self, words: str) -> str:
        for value in self.headers.values():
            words = words.replace(value.removeprefix("Bearer "), "***")
        return "".join(filter(str.isprintable, " ".join(words.split())))[:300]

    def json(self, response: requests.Response) -> Any:
        try:
            return response.json(parse_float=Decimal)
        except ValueError:
            raise ProviderError(
                f"{self.name} answered HTTP {response.status_code} with something other than JSON"
            ) from None

    def parse(self, model: type[Model], data: Any) -> Model:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) or "the top level"
            raise ProviderError(f"{self.name} sent an unexpected reply at {where}") from None


def read_offers(rows: Iterable[Any], convert: Callable[[Any], Iterable[Offer]]) -> Scan:
    """Convert each row, so that one malformed offer never hides the others."""
    offers: list[Offer] = []
    malformed = 0
    for row in rows:
        try:
            offers += list(convert(row))
        except ValueError:
            malformed += 1
    plural = "" if malformed == 1 else "s"
    return Scan(offers, [f"skipped {malformed} malformed offer{plural}"] if malformed else [])
