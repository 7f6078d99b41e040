"""Calling providers while a user waits for the answer."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from gpusched.providers.base import RateLimited

Result = TypeVar("Result")
MAX_WAIT_S = 15


def in_parallel(names: Sequence[str], ask: Callable[[str], Result]) -> list[Result]:
    with ThreadPoolExecutor(max(len(names), 1)) as threads:
        asked = [threads.submit(copy_context().run, ask, name) for name in names]
        return [each.result() for each in asked]


def retry_rate_limited(call: Callable[[], Result]) -> Result:
    """Retry a rate-limited call for up to `MAX_WAIT_S`, since the workers share the limit."""
    give_up_at = time.monotonic() + MAX_WAIT_S
    while True:
        try:
            return call()
        except RateLimited as error:
            if time.monotonic() + error.retry_after_s > give_up_at:
                raise
            time.sleep(max(error.retry_after_s, 1))
