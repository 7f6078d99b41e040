"""Calls to Vast.ai, whose errors are in the body whatever the status."""

import re
from collections.abc import Sequence
from typing import Any

import requests

from gpusched.providers.base import (
    AuthError,
    InsufficientFunds,
    InvalidRequest,
    OfferUnavailable,
    ProviderError,
)
from gpusched.providers.http import ApiClient, Model
from gpusched.providers.vast import replies

# Vast's examples, with room for uneven travel times.
GAPS_S = {"create": 4.7, "bid": 5.7, "delete": 3.2, "get": 2.2, "list": 1.1, "start": 1.1}
QUOTA_SPENT = "search_quota_exceeded"
_TAKEN = re.compile(
    r"no_such_ask|invalid_price|gpu conflict|already rented"
    r"|resources_unavailable|resources are currently unavailable"
    r"|(offer|instance type|machine|gpu)[^.:]{0,40} (no longer |not |un)available",
    re.IGNORECASE,
)


class VastApi(ApiClient):
    def send(self, bucket: str, method: str, path: str, **options: Any) -> requests.Response:
        return self.call(method, path, bucket=bucket, gap_s=GAPS_S.get(bucket, 0), **options)

    def is_too_fast(self, response: requests.Response) -> bool:
        return super().is_too_fast(response) and QUOTA_SPENT not in response.text

    def outcome(self, response: requests.Response) -> replies.Outcome:
        return self.parse(replies.Outcome, self.json(response))

    def read(self, model: type[Model], response: requests.Response) -> Model:
        data = self.json(response)
        outcome = self.parse(replies.Outcome, data)
        if not response.ok or outcome.success is False or outcome.error:
            raise self.failure(response, outcome)
        return self.parse(model, data)

    def failure(
        self, response: requests.Response, outcome: replies.Outcome, secrets: Sequence[str] = ()
    ) -> ProviderError:
        """Quotes only `error` and `msg`: other fields may hold secrets."""
        said, status = ": ".join(filter(None, (outcome.error, outcome.msg))), response.status_code
        words = self.clean(said, secrets)
        message = f"vast answered HTTP {status}: {words or 'no reason given'}"
        if outcome.error == "auth_error" or status in (401, 403):
            return AuthError(f"vast refused the key; check VAST_API_KEY ({words})")
        if outcome.error == "insufficient_credit" or status == 402:
            return InsufficientFunds(message)
        if _TAKEN.search(said):
            return OfferUnavailable(message)
        is_refusal = outcome.error == "invalid_args" or status in (400, 409, 422)
        return InvalidRequest(message) if is_refusal else ProviderError(message)
