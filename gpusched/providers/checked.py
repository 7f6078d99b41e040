"""Types for values that a market passes on from strangers' machines."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, Field


def _hostname(text: str | None) -> str | None:
    text = (text or "").strip()
    return text if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.:-]{0,252}", text) else None


# Rounding drops the noise of the sender's floats: 0.39999999999999997 is 0.4.
Amount = Annotated[Decimal, Field(ge=0, lt=10**12), AfterValidator(lambda usd: round(usd, 12))]
Price = Annotated[Amount, Field(gt=0)]
Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Hostname = Annotated[str | None, AfterValidator(_hostname)]  # None unless it is safe to dial
