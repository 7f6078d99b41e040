"""Run POSIX sh scripts on a machine, through any transport."""

import os
import secrets
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpusched.remote.access import Target
from gpusched.remote.channel import Channel, Result, Traffic
from gpusched.remote.errors import RemoteError
from gpusched.remote.identity import Identity
from gpusched.remote.transports.registry import open_transport

MAX_OUTPUT = 16 << 20
_LONGEST_ARGUMENT = 30_000
# Runs the first line of standard input as the script, which keeps secrets off command lines and
# survives a csh or fish login. `read` takes no byte past the line, and fails if it was cut short.
_BOOTSTRAP = 'IFS= read -r script && eval "$(printf %b "$script")"'


class Shell:
    """Cheap to make. Shells with the same target and label share one connection."""

    def __init__(
        self,
        target: Target,
        identity: Identity | None,
        label: str,
        host_key: str | None,
        abort: threading.Event | None = None,
        traffic: Traffic | None = None,
    ) -> None:
        self.transport = open_transport(target, identity, label, host_key)
        self._abort = abort
        self._traffic = traffic or Traffic()
        self.tracker = self._traffic.tracker

    def run(
        self, script: str, *, timeout_s: float, stdin: bytes = b"", max_output: int = MAX_OUTPUT
    ) -> Result:
        """Run a script to its end. Raises Unreachable if its outcome is unknown."""
        with self.stream(script, timeout_s=timeout_s, max_output=max_output) as channel:
            channel.write(stdin)
            return channel.finish()

    @contextmanager
    def stream(
        self, script: str, *, timeout_s: float | None = None, max_output: int = MAX_OUTPUT
    ) -> Iterator[Channel]:
        """Start a script. `max_output` limits the unread output, not the total."""
        transport = self.transport
        marker = None if transport.is_local else f"gpusched-{secrets.token_hex(8)}"
        piped = not transport.is_local or len(script) > _LONGEST_ARGUMENT
        argv = transport.argv(["sh", "-c", _BOOTSTRAP if piped else script])
        try:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env=transport.environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise RemoteError(f"cannot run {argv[0]}: {error.strerror}") from error
        channel = Channel(
            process,
            transport=transport,
            start_marker=f"{marker}\n".encode() if marker else None,
            timeout_s=timeout_s,
            max_output=max_output,
            abort=self._abort,
            traffic=self._traffic,
        )
        try:
            if piped:
                whole = f"echo {marker}\n{script}" if marker else script
                line = whole.replace("\\", "\\\\").replace("\n", "\\n")
                channel.write(os.fsencode(line) + b"\n")
            yield channel
        finally:
            channel.close()

    def interactive_argv(self, script: str, *, terminal: bool = True) -> list[str]:
        """The arguments that run `script` with standard input left to the user."""
        # In octal, the script passes unchanged through the quoting rules of any login shell.
        octal = "".join(f"\\0{byte:03o}" for byte in os.fsencode(script))
        return self.transport.argv(
            ["sh", "-c", f'eval "$(printf %b "{octal}")"'], terminal=terminal
        )

    def close(self) -> None:
        """Close the shared connection. A later call opens a new one."""
        self.transport.close()
