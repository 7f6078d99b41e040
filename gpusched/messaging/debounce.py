"""Lets a burst of new jobs share its matches, each of which holds the queue's lock."""

FIRST_WAIT_S = 0.05
LONGEST_WAIT_S = 1.0


class Debouncer:
    """The first job is matched at once, and the waits double for as long as more keep coming.

    Needs no lock: threads that race ask for one match too many.
    """

    def __init__(self) -> None:
        self._match_at = float("-inf")
        self._wait_s = 0.0

    def wait_for(self, stored_at: float) -> float | None:
        """How far ahead to ask for a match, or None if one that was asked for will see the job."""
        if abs(stored_at - self._match_at) > LONGEST_WAIT_S:  # or the clock was set back
            wait_s = 0.0
        elif stored_at < self._match_at:
            return None
        else:
            wait_s = min(2 * self._wait_s or FIRST_WAIT_S, LONGEST_WAIT_S)
        self._wait_s, self._match_at = wait_s, stored_at + wait_s
        return wait_s
