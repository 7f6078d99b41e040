"""Run POSIX sh scripts on a machine, over SSH or on the worker's own."""

import os
import secrets
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from shlex import quote

from gpusched.remote.access import Container, SshTarget
from gpusched.remote.channel import Channel, Result, Traffic
from gpusched.remote.errors import RemoteError
from gpusched.remote.identity import Identity
from gpusched.remote.transports.openssh import Connection

__all__ = ["Channel", "Result", "Shell", "base_environment", "sh_command"]

MAX_OUTPUT = 16 << 20
_LONGEST_ARGUMENT = 30_000
# All that the login shell sees, and the same in sh, csh and fish. The script is the first line of
# standard input; `read` takes no byte past it, and refuses a line that was cut short.
_BOOTSTRAP = """exec sh -c 'IFS= read -r script && eval "$(printf %b "$script")"'"""
_BASE_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SGE_", "MODULE", "LMOD_", "KRB5")


def base_environment() -> dict[str, str]:
    """The little of the worker's environment that a process started for a job may see."""
    names = (*_BASE_VARIABLES, "LD_LIBRARY_PATH")
    return {name: os.environ[name] for name in names if name in os.environ}


def sh_command(script: str) -> str:
    """A command line with which any login shell runs `script` in sh, leaving its input free."""
    octal = "".join(f"\\0{byte:03o}" for byte in os.fsencode(script))
    return f"""exec sh -c 'eval "$(printf %b "{octal}")"'"""


def _inside(container: Container | None, command: str, *, terminal: bool = False) -> str:
    """Turn the command line `exec PROGRAM ...` into one that runs the program in the container."""
    if container is None:
        return command
    sudo = "sudo -n " if container.sudo else ""
    docker = f"{sudo}docker exec {'-it' if terminal else '-i'} {quote(container.name)}"
    return f"exec {docker} {command.removeprefix('exec ')}"


class Shell:
    """Cheap to make. Shells with the same target and label share one connection."""

    def __init__(
        self,
        target: SshTarget | None,
        identity: Identity | None,
        label: str,
        host_key: str | None,
        abort: threading.Event | None = None,
        traffic: Traffic | None = None,
    ) -> None:
        self._connection = Connection(target, identity, label, host_key) if target else None
        self._container = target.container if target else None
        self._abort = abort
        self._traffic = traffic or Traffic()

    def run(
        self, script: str, *, timeout_s: float, stdin: bytes = b"", max_output: int = MAX_OUTPUT
    ) -> Result:
        """Raises Unreachable when the outcome is unknown; over SSH, status 255 counts as that."""
        with self.stream(script, timeout_s=timeout_s, max_output=max_output) as channel:
            channel.write(stdin)
            return channel.finish()

    @contextmanager
    def stream(
        self, script: str, *, timeout_s: float | None = None, max_output: int = MAX_OUTPUT
    ) -> Iterator[Channel]:
        """`max_output` bounds what is held unread, not what passes through."""
        greeting = None
        piped = self._connection is not None or len(script) > _LONGEST_ARGUMENT
        if self._connection:
            argv, environment = self._connection.argv(_inside(self._container, _BOOTSTRAP)), None
            greeting = f"gpusched-{secrets.token_hex(8)}"
        else:
            argv = ["/bin/sh", "-c", _BOOTSTRAP if piped else script]
            environment = base_environment() | {
                name: os.environ[name] for name in os.environ if name.startswith(_CLUSTER_VARIABLES)
            }
        try:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise RemoteError(f"cannot run {argv[0]}: {error.strerror}") from error
        channel = Channel(
            process,
            greeting=f"{greeting}\n".encode() if greeting else None,
            timeout_s=timeout_s,
            max_output=max_output,
            abort=self._abort,
            traffic=self._traffic,
        )
        try:
            if piped:
                whole = f"echo {greeting}\n{script}" if greeting else script
                line = whole.replace("\\", "\\\\").replace("\n", "\\n")
                channel.write(os.fsencode(line) + b"\n")
            yield channel
        finally:
            channel.close()

    def pin_host_key(self) -> str | None:
        """After a successful call: a rental's host key."""
        return self._connection.pin_host_key() if self._connection else None

    def interactive_argv(self, script: str) -> list[str]:
        if self._connection is None:
            return ["/bin/sh", "-c", script]
        if self._container:  # Docker sets no SHELL
            script = f"export SHELL=$(command -v bash || echo sh); {script}"
        command = _inside(self._container, sh_command(script), terminal=True)
        return self._connection.argv(command, terminal=True)

    def close(self) -> None:
        """End the shared connection. A later call opens a new one."""
        if self._connection:
            self._connection.close()
