"""The errors that callers of gpusched can catch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched.results import Details


class GpuschedError(Exception):
    """Anything that gpusched raises on purpose. The message is one line for the user."""


class InputError(GpuschedError, ValueError):
    """A job, file, setting or id is wrong. Nothing was queued or changed."""


class ServiceError(GpuschedError):
    """The database, the broker or the artifact store cannot be used."""


class JobFailed(GpuschedError):
    """A job ended without success. `job` is what `gpusched show` gives."""

    def __init__(self, job: "Details") -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        return f"{self.job['id']} {self.job['status']}: {self.job['reason']}"
