"""What can go wrong between a worker and a machine."""

from gpusched.errors import GpuschedError


class RemoteError(GpuschedError):
    """A step on a machine failed."""


class Unreachable(RemoteError):
    """No answer in time, or the connection broke. The step may or may not have happened."""


class HostKeyChanged(RemoteError):
    """The machine is not the one that this order first met."""


class InvalidResponse(RemoteError):
    """What the machine sent would leave its folder or pass a limit."""


class DiskFull(RemoteError):
    """The machine's disk or quota is full."""


class Aborted(RemoteError):
    """The caller's `abort` event was set."""


class ProbeFailed(RemoteError):
    """The network probe ran out of time or its bytes came back changed."""
