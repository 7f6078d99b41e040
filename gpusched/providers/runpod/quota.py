"""Runpod's quotas, read from each reply. Buying gets only the calls that watching can spare."""

import re
from collections.abc import Mapping

from gpusched.providers.rate_limits import RateLimiter

BUCKET = "api"  # quotas are per user, whatever the endpoint
_ALL, _ALL_BUT_TEARDOWN, _SPARE = f"runpod:{BUCKET}", "runpod:watching", "runpod:buying"
_PURCHASES = "runpod:purchases"
LAST_CALLS = 3  # only for teardowns, which also leaves room for calls that are under way
CALLS_PER_PURCHASE = 3  # the quote, the create and the address
# Kept for listings and teardowns: a share of the whole quota, and of the next minute's part of it.
ALWAYS_KEPT, KEPT_AHEAD, AHEAD_S = 0.15, 0.75, 60


class Quota:
    def __init__(self, limiter: RateLimiter) -> None:
        self._limiter = limiter
        self._purchase_gap_s = 0.0

    def admit(self, *, urgent: bool) -> None:
        if not urgent:
            self._limiter.take(_ALL_BUT_TEARDOWN, 0)

    def require_spare(self) -> None:
        """Raises RateLimited while no calls are to spare."""
        self._limiter.take(_SPARE, 0)

    def begin_purchase(self) -> None:
        self.require_spare()
        self._limiter.take(_PURCHASES, self._purchase_gap_s)

    def follow(self, headers: Mapping[str, str]) -> None:
        policies = {
            name: policy
            for name, policy in _items(headers.get("RateLimit-Policy", "")).items()
            if policy.get("q") and policy.get("w")
        }
        if policies:
            shortest = min(policies.values(), key=lambda policy: policy["w"])
            self._purchase_gap_s = CALLS_PER_PURCHASE * min(shortest["w"] / shortest["q"], 1)
        for name, state in _items(headers.get("RateLimit", "")).items():
            left, reset_s = state.get("r"), state.get("t")
            if left is None or not reset_s:
                continue
            if left <= LAST_CALLS:
                self._limiter.hold(_ALL_BUT_TEARDOWN, reset_s)
            if left == 0:
                self._limiter.hold(_ALL, reset_s)
            if name in policies:
                quota, window_s = policies[name]["q"], policies[name]["w"]
                if (wait_s := _spare_in_s(quota, window_s, left, reset_s)) > 0:
                    self._limiter.hold(_SPARE, wait_s)


def _spare_in_s(quota: int, window_s: int, left: int, reset_s: int) -> float:
    """What is kept shrinks as the reset comes nearer."""
    covered_s = (left / quota - ALWAYS_KEPT) / KEPT_AHEAD * window_s
    return 0 if covered_s >= AHEAD_S else reset_s - max(covered_s, 0)


def _items(header: str) -> dict[str, dict[str, int]]:
    """From `"minute";r=0;t=12, "hour";r=9;t=700`."""
    return {
        item.partition(";")[0].strip(): {
            key: int(value) for key, value in re.findall(r";\s*(\w+)=(\d{1,9})", item)
        }
        for item in header.split(",")
    }
