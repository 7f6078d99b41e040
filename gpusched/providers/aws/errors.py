"""What AWS's error codes mean for an order. The HTTP status tells little: sold out is a 500."""

import re

from gpusched.providers.base import (
    AuthError,
    Declined,
    InvalidRequest,
    OfferUnavailable,
    ProviderError,
)

THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException")


class NotFound(Declined):
    """It does not exist, or is too new to be seen."""


class Duplicate(Declined):
    """It exists already."""


# The first match counts.
_MEANINGS: tuple[tuple[str, type[ProviderError]], ...] = (
    (
        r"Insufficient\w*(Capacity|AddressesInSubnet)|UnfulfillableCapacity|Unsupported"
        r"|(Vcpu|Instance|Volume)LimitExceeded|MaxSpotInstanceCountExceeded|SpotMaxPriceTooLow",
        OfferUnavailable,
    ),
    (
        r"AuthFailure|UnauthorizedOperation|AccessDenied\w*|OptInRequired|Blocked|RequestExpired"
        r"|InvalidClientTokenId|UnrecognizedClientException|ExpiredToken\w*"
        r"|SignatureDoesNotMatch|InvalidSignatureException",
        AuthError,
    ),
    (r"Invalid(InstanceID|Group)\.NotFound|InvalidPlacementGroup\.Unknown", NotFound),
    (r"Invalid\w+\.Duplicate", Duplicate),
    (r"Incorrect(Instance)?State|DependencyViolation", Declined),
    (
        r"Invalid[\w.]+|Missing\w+|PendingVerification|AuthFailure\.\w+|ParameterNotFound"
        r"|UnsupportedOperation|OperationNotPermitted|\w+LimitExceeded|ValidationException",
        InvalidRequest,
    ),
)


def error_type(code: str) -> type[ProviderError]:
    """After an unknown code, or IdempotentParameterMismatch, a machine may exist."""
    return next((kind for codes, kind in _MEANINGS if re.fullmatch(codes, code)), ProviderError)
