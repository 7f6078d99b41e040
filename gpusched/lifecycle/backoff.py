"""How long to wait after a failure, for one order and for a whole provider."""

import random

from gpusched.providers.base import RateLimited
from gpusched.store import Session, markets

FIRST_DELAY_S = 0.25
MOST_DOUBLINGS = 12


def retry_delay_s(retry_count: int, longest_s: float, error: Exception | str) -> float:
    """Doubles with each failed try in a row, and honours a provider's Retry-After."""
    delay_s: float = min(FIRST_DELAY_S * 2 ** min(retry_count, MOST_DOUBLINGS), longest_s)
    if isinstance(error, RateLimited):
        # With jitter, or all the orders that were refused together would return together.
        return error.retry_after_s + random.uniform(0, delay_s)
    return delay_s


def pause_provider(session: Session, name: str, reason: str, until: float) -> None:
    """Buy nothing from the provider until then. A longer pause is left as it is."""
    state = markets.state(session, name)
    if until > (state.paused_until or 0):
        state.paused_until, state.pause_reason = until, reason
