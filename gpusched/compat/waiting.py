"""Waiting for queued jobs, with the embedded workers if no others are up."""

from typing import Any

from gpusched.client.local_backend import LocalBackend
from gpusched.client.login import connect
from gpusched.progress import tell, wait_with_progress
from gpusched.results import Details, JobSummary, Summary
from gpusched.services import workers
from gpusched.services.caller import Caller


def local_caller(**settings: Any) -> Caller:
    """These classes run commands in the caller's own folder, which a server cannot reach."""
    return connect(**settings).local("gpusched.compat")


def wait_with_workers(caller: Caller, target: str) -> Details:
    """Returns what `show` gives once the jobs have ended. They keep running after Ctrl-C."""
    with workers.embedded(caller):
        try:
            return wait_with_progress(LocalBackend(caller), target)
        except KeyboardInterrupt:
            tell(f"\ndetached; the jobs keep running. To stop them: gpusched cancel {target}")
            raise


def members(ended: Details) -> list[JobSummary]:
    return [ended] if "events" in ended else ended["jobs"]


def failures(ended: Details) -> list[JobSummary]:
    return [job for job in members(ended) if job["status"] != "completed"]


def exit_code(job: Summary) -> int:
    """-1 for a job that ended without success and without a code of its own."""
    return 0 if job["status"] == "completed" else job["exit_code"] or -1
