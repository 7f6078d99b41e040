"""The interface between `Shell` and whatever carries its commands to a machine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

UNPINNED = "unpinned"


class Transport(ABC):
    """Builds the local command line that runs a command on one machine.

    That process must pass on standard input, output and error unchanged, and exit with the
    command's status. A transport is made anew for each step, so it must be cheap to construct.
    """

    name = "the connection"  # as in "ssh failed: ..."
    is_local = False

    @abstractmethod
    def argv(self, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        """The arguments that run `command` on the machine, in a terminal if one is asked for."""

    def forward_argv(self, local_port: int, port: int) -> list[str] | None:
        """The arguments of a tunnel from this computer's loopback to the machine's, if it can."""
        return None

    def connect_argv(self, port: int) -> list[str] | None:
        """The arguments that join standard input and output to a port there, if it can."""
        return None

    def environment(self) -> Mapping[str, str] | None:
        """The variables of the local process. None inherits the worker's."""
        return None

    def is_broken(self, code: int, stderr: str, *, started: bool) -> bool:
        """Whether the transport itself failed, so that the command's outcome is unknown.

        `started` says whether the command is known to have begun. An implementation may
        raise a more specific `RemoteError`.
        """
        return not started or code < 0

    def pin_host_key(self) -> str | None:
        """After a successful call, return the machine's identity, to be stored with it.

        A rented machine counts as reachable once this has returned a value.
        """
        return UNPINNED

    def close(self) -> None:  # noqa: B027  (optional)
        """Release any connection that is kept between calls. A later call opens a new one."""
