"""The errors that callers of gpusched can catch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched.results import Details


class GpuschedError(Exception):
    """Anything that gpusched raises on purpose. The message is one line for the user."""


class InputError(GpuschedError, ValueError):
    """A job, file, setting or id is wrong. Nothing was queued or changed."""


class NotFound(InputError):
    """Nothing that the caller may see has this id or name."""


class Forbidden(InputError):
    """The caller is known, but may not do this."""


class NotSignedIn(InputError):
    """The token is missing, unknown, expired or revoked."""


class NotUploaded(InputError):
    """The server lacks the contents of some of the files that a request lists."""

    def __init__(self, blobs: list[str]) -> None:
        super().__init__(f"inputs: {len(blobs)} blobs have not been uploaded")
        self.blobs = blobs


class Unreadable(InputError):
    """One job's files cannot be read from here, or not just now."""


class ServiceError(GpuschedError):
    """The database, the broker, the artifact store or the server cannot be used."""


class JobFailed(GpuschedError):
    """A job ended without success. `job` is what `gpusched show` gives."""

    def __init__(self, job: "Details") -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        return f"{self.job['id']} {self.job['status']}: {self.job['reason']}"
