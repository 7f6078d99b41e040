"""Calls to one Google API: the token, paging and error reasons."""

import re
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import requests
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from gpusched.providers.base import (
    AuthError,
    Declined,
    InsufficientFunds,
    InvalidRequest,
    OfferUnavailable,
    ProviderError,
    RateLimited,
)
from gpusched.providers.http import ApiClient, Model
from gpusched.providers.rate_limits import RateLimiter

SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_NO_BILLING = re.compile("BILLING_DISABLED|billing (must|to) be enabled", re.IGNORECASE)
_TRY_ELSEWHERE = re.compile(
    r"_EXHAUSTED|STOCKOUT|quota_?exceeded|quota \S+ exceeded|enough resources|currently unavailable"
    "|does not exist in zone|resourceLocations|LOCATION_POLICY_VIOLATED",
    re.IGNORECASE,
)


def refusal_in(words: str) -> type[Declined] | None:
    """Google gives one cause under several codes, in a reply or later in a failed operation."""
    if _NO_BILLING.search(words):
        return InsufficientFunds
    return OfferUnavailable if _TRY_ELSEWHERE.search(words) else None


class Reply(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Page(Reply):
    next_page_token: str | None = None


PageT = TypeVar("PageT", bound=Page)


class Credentials:
    """The given token, or else Google's default credentials, found on first use."""

    def __init__(self, access_token: str | None, timeout_s: float) -> None:
        self._access_token = access_token
        self._timeout_s = timeout_s
        self._default: Any = None
        self._lock = threading.Lock()

    def headers(self) -> dict[str, str]:
        if self._access_token is not None:
            return {"Authorization": f"Bearer {self._access_token}"}
        try:
            import google.auth
            from google.auth.exceptions import GoogleAuthError, TransportError
            from google.auth.transport.requests import Request
        except ImportError:
            raise AuthError("gcp needs google-auth: install gpusched with its gcp extra") from None
        headers: dict[str, str] = {}
        try:
            with self._lock:
                if self._default is None:
                    self._default, _ = google.auth.default(scopes=[SCOPE])
                if not self._default.valid:
                    self._default.refresh(partial(Request(), timeout=self._timeout_s))
                self._default.apply(headers)
        except GoogleAuthError as error:
            if isinstance(error, TransportError) or error.retryable:
                raise Declined("gcp's token service did not answer") from None
            raise AuthError(
                f"gcp has no usable credentials ({type(error).__name__}): set"
                " GOOGLE_APPLICATION_CREDENTIALS or run `gcloud auth application-default login`"
            ) from None
        return headers


class Service:
    def __init__(
        self,
        bucket: str,
        url: str,
        credentials: Credentials,
        limiter: RateLimiter,
        timeout_s: float,
    ) -> None:
        self.api = ApiClient("gcp", url, {}, limiter, timeout_s)
        self._bucket = bucket
        self._credentials = credentials

    def call(self, method: str, path: str, **options: Any) -> requests.Response:
        self.api.headers = self._credentials.headers()
        response = self.api.call(method, path, bucket=self._bucket, **options)
        if response.status_code == 403 and "ratelimitexceeded" in response.text.lower():
            wait_s = self.api.retry_after(response)
            self.api.limiter.hold(f"gcp:{self._bucket}", wait_s)
            raise RateLimited(self.api.describe(response), wait_s)
        return response

    def read(self, model: type[Model], response: requests.Response) -> Model:
        status = response.status_code
        if status < 300:
            return self.api.parse(model, self.api.json(response))
        message = self.api.describe(response)
        if status in (400, 403, 412) and (refusal := refusal_in(response.text)):
            raise refusal(message)
        errors = {
            400: InvalidRequest,
            401: AuthError,
            403: AuthError,
            404: InvalidRequest,
            412: InvalidRequest,
        }
        raise errors.get(status, ProviderError)(message)

    def pages(
        self, model: type[PageT], path: str, query: Mapping[str, Any] | None = None
    ) -> Iterator[PageT]:
        params = dict(query or {})
        tokens: set[str] = set()
        while True:
            page = self.read(model, self.call("GET", path, params=params))
            yield page
            if not page.next_page_token:
                return
            if page.next_page_token in tokens:
                raise ProviderError("gcp sent the same page twice")
            tokens.add(page.next_page_token)
            params["pageToken"] = page.next_page_token
