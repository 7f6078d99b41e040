"""What the failure of a pod's creation means."""

import re

from gpusched.providers.base import (
    AuthError,
    InvalidRequest,
    OfferUnavailable,
    ProviderError,
    QuotaExceeded,
)
from gpusched.providers.kubernetes.kubectl import ApiError

_QUOTA = re.compile(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)")
_AMOUNT = re.compile(r"([^=,]+)=([\d.]+)([A-Za-z]*)(?=,|$)")
_UNITS = {
    "": 1,
    "m": 1e-3,
    **{unit: 1000**power for power, unit in enumerate("kMGTP", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTP", 1)},
}


def classify(error: ProviderError, retry_after_s: float) -> ProviderError:
    """A `Declined` where it is certain that no pod was made, and otherwise the same error."""
    words = re.sub(r'^pods "[^"]*" is forbidden: ', "", str(error))
    if not isinstance(error, ApiError):
        was_not_sent = re.search(r"connection to the server \S+ was refused|no such host", words)
        return OfferUnavailable(words) if was_not_sent else error
    if quota := _QUOTA.search(words):
        requested, limited = _amounts(quota[1]), _amounts(quota[2])
        if any(amount > limited.get(name, amount) for name, amount in requested.items()):
            return InvalidRequest(
                f"the job needs more than the namespace's whole quota: {quota[0]}"
            )
        return QuotaExceeded(f"the namespace's quota is in use: {quota[0]}", retry_after_s)
    if error.reason == "NotFound" or "cannot create resource" in words:
        return AuthError(words)
    if error.reason in ("Conflict", "TooManyRequests") or "status unknown for quota" in words:
        return OfferUnavailable(words)
    if error.reason in ("Forbidden", "Invalid", "BadRequest") or "denied the request" in words:
        return InvalidRequest(words)
    return error


def _amounts(text: str) -> dict[str, float]:
    found = _AMOUNT.findall(text)
    return {name: float(number) * _UNITS[unit] for name, number, unit in found if unit in _UNITS}
