"""Progress on standard error: one that is redrawn on a terminal, and elsewhere a line at times."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gpusched.artifacts.progress import Tracker
from gpusched.client.backend import Backend
from gpusched.results import Counts, Details
from gpusched.text import printable
from gpusched.wording import NO_WORKER, WAITING_ITS_TURN, counts_in_words

STALLED_AFTER_S = 2
TRANSFER_LINE_EVERY_S = 5


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def showing_transfers(tracker: Tracker) -> Iterator[None]:
    """Shows the transfers that this process makes in the block, once they have taken a second."""
    done, on_terminal = threading.Event(), sys.stderr.isatty()

    def show() -> None:
        wait_s, has_drawn, told, told_at = 1.0, False, "", 0.0
        while not done.wait(wait_s):
            if (transfer := tracker.read()) and on_terminal:
                print(f"\r{transfer}\x1b[K", end="", file=sys.stderr, flush=True)
                has_drawn = True
            elif transfer and (
                transfer.what != told or time.monotonic() - told_at > TRANSFER_LINE_EVERY_S
            ):
                told, told_at = transfer.what, time.monotonic()
                tell(str(transfer))
            wait_s = 0.25
        if has_drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _StallReporter:
    """Prints why a group is waiting, once none of its jobs has run for `STALLED_AFTER_S`."""

    def __init__(self, backend: Backend, target: str) -> None:
        self._backend, self._target = backend, target
        self._since = time.monotonic()
        self._said: str | None = None

    def notice(self, counts: Counts) -> None:
        if counts["running"]:
            self._since = time.monotonic()
        elif time.monotonic() - self._since > STALLED_AFTER_S:
            self._since = time.monotonic()
            for job in self._backend.status([self._target], ["pending"], limit=1)["jobs"]:
                if job["reason"] not in (self._said, NO_WORKER, WAITING_ITS_TURN):
                    self._said = job["reason"]
                    tell(f"waiting: {self._said}")


def wait_with_progress(backend: Backend, target: str) -> Details:
    """Returns what `show` gives, once all its jobs have ended."""
    with ExitStack() as stack:
        if on_terminal := sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True)))
            task = bar.add_task("starting")
        tenths_shown, stall = -1, _StallReporter(backend, target)

        def show(counts: Counts) -> None:
            nonlocal tenths_shown
            total, words = sum(counts.values()), counts_in_words(counts)
            ended = total - counts["pending"] - counts["running"]
            if on_terminal:
                bar.update(task, completed=ended, total=total, description=words)
            elif total and 10 * ended // total > tenths_shown:
                tenths_shown = 10 * ended // total
                tell(f"[{'#' * tenths_shown:<10}] {ended}/{total}: {words}")
            stall.notice(counts)

        return backend.wait([target], on_progress=show)[0]
