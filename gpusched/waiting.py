"""Waiting until jobs have ended."""

import time
from collections.abc import Callable

from gpusched.errors import ServiceError
from gpusched.results import Counts, Details
from gpusched.wording import counts_in_words


def await_end(
    counts: Callable[[], Counts],
    details: Callable[[], list[Details]],
    timeout: float | None,
    on_progress: Callable[[Counts], None] | None,
) -> list[Details]:
    """Raises TimeoutError after `timeout` seconds."""
    began = time.monotonic()
    while True:
        try:
            found = counts()
            if on_progress:
                on_progress(found)
            if not found["pending"] and not found["running"]:
                return details()
            state = counts_in_words(found)
        except ServiceError as error:  # the jobs outlast a restart of the database or the server
            state = str(error)
        waited_s = time.monotonic() - began
        if timeout is not None and waited_s >= timeout:
            raise TimeoutError(f"not ended after {timeout:g} s: {state}")
        time.sleep(min(0.1 + waited_s / 200, 0.5))
