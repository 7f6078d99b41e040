"""Staying with queued jobs, on the embedded workers if no others are up."""

from gpusched.client import Client
from gpusched.client.progress import tell, wait_with_progress
from gpusched.services.views import View


def see_through(client: Client, target: str) -> View:
    """What `show` gives at the end. The jobs outlive an interruption."""
    with client.workers():
        try:
            return wait_with_progress(client, target)
        except KeyboardInterrupt:
            tell(f"\ndetached; the work goes on. To stop it: gpusched cancel {target}")
            raise


def failures(ended: View) -> list[View]:
    return [job for job in ended.get("jobs", [ended]) if job["status"] != "completed"]


def exit_code(job: View) -> int:
    """-1 for a job that ended without success and without a code of its own."""
    return 0 if job["status"] == "completed" else job["exit_code"] or -1
