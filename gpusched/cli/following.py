"""Showing a job's events and log, or a group's progress, as they happen."""

import time
from functools import cached_property

import click

from gpusched.artifacts.progress import Progress
from gpusched.cli.common import remark
from gpusched.client.backend import Backend, LogReader
from gpusched.errors import ServiceError
from gpusched.progress import TRANSFER_LINE_EVERY_S, wait_with_progress
from gpusched.results import Added, Details, Event, JobDetails, Transfer
from gpusched.wording import ENDED, NO_WORKER, WAITING_ITS_TURN

QUIET_EVENTS = ("queued", "completed", "failed", "cancelled")  # the final summary shows those


class Follower:
    def __init__(self, backend: Backend, added: Added, *, log_to_stderr: bool) -> None:
        self._backend, self._id, self._log_to_stderr = backend, added["id"], log_to_stderr
        self._is_group = added["jobs"][0]["id"] != added["id"]
        self._events_shown: set[str] = set()
        self._last_said, self._transfer_shown_at = "", float("-inf")

    @cached_property
    def _log(self) -> LogReader:
        return self._backend.log_reader(self._id)

    def follow(self) -> Details:
        """Returns what `show` gives, once the job has ended."""
        if self._is_group:
            return wait_with_progress(self._backend, self._id)
        while True:
            try:
                job = self._backend.show(self._id)
                assert "events" in job
                self._show(job)
                if job["status"] in ENDED:
                    return job
            except ServiceError as error:
                self._say_once(str(error))
            time.sleep(0.25)

    def _show(self, job: JobDetails) -> None:
        fresh = [event for event in job["events"] if event["id"] not in self._events_shown]
        self._events_shown |= {event["id"] for event in fresh}
        # The log comes after the event that starts it, and before those that follow from it.
        starts = max((n for n, e in enumerate(fresh, 1) if e["kind"] == "started"), default=0)
        self._show_events(fresh[:starts])
        for text in self._log.read_live():
            click.echo(text, nl=False, err=self._log_to_stderr)
        self._show_events(fresh[starts:])
        if job["transfer"] and time.monotonic() - self._transfer_shown_at > TRANSFER_LINE_EVERY_S:
            self._transfer_shown_at = time.monotonic()
            self._say_once(_transfer_in_words(job["transfer"]))
        if job["status"] == "pending" and job["reason"] not in (NO_WORKER, WAITING_ITS_TURN):
            self._say_once(f"waiting: {job['reason']}")

    def _show_events(self, events: list[Event]) -> None:
        for event in events:
            if event["kind"] not in QUIET_EVENTS:
                is_warning = event["kind"] in ("warning", "unsaved", "parked", "idle")
                _tell(("warning: " if is_warning else "") + event["message"])

    def _say_once(self, text: str) -> None:
        if text != self._last_said:
            _tell(text)
            self._last_said = text


def _transfer_in_words(view: Transfer) -> str:
    return str(Progress(view["what"], view["bytes"], view["total_bytes"], view["bytes_per_s"]))


def _tell(text: str) -> None:
    remark(f"[{time.strftime('%H:%M:%S')}] {text}")
