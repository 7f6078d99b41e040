"""Commands inside a Docker container on a machine that another transport reaches."""

from collections.abc import Sequence

from gpusched.remote.access import Container
from gpusched.remote.transports.base import Transport


class DockerExec(Transport):
    def __init__(self, outer: Transport, container: Container) -> None:
        self.name, self._outer, self._container = outer.name, outer, container

    def argv(self, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        sudo = ["sudo", "-n"] if self._container.sudo else []
        docker = ["docker", "exec", "-it" if terminal else "-i", self._container.name]
        return self._outer.argv([*sudo, *docker, *command], terminal=terminal)

    def forward_argv(self, local_port: int, port: int) -> list[str] | None:
        return self._outer.forward_argv(local_port, port)  # the container has the host's network

    def connect_argv(self, port: int) -> list[str] | None:
        return self._outer.connect_argv(port)

    def is_broken(self, code: int, stderr: str, *, started: bool) -> bool:
        return self._outer.is_broken(code, stderr, started=started)

    def pin_host_key(self) -> str | None:
        return self._outer.pin_host_key()

    def close(self) -> None:
        self._outer.close()
