import time


def until(condition, timeout=60, what=None):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.thread_time()
        if value := condition():
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what() if callable(what) else what}")
        # A costly condition is tried less often, or it would slow what it waits for.
        time.sleep(min(max(20 * (time.thread_time() - began), 0.05), 0.3))
