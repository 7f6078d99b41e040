"""How to reach a machine. Stored with its order, so it holds no secret."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class Container:
    """A Docker container that we started on a virtual machine."""

    name: str
    sudo: bool


@dataclass(frozen=True, kw_only=True)
class SshTarget:
    host: str
    port: int | None = None
    user: str | None = None
    # A rental gets our identity and a host key pinned for its order. The user's own host gets
    # their ssh config, agent and known hosts, and the fields below.
    own_host: bool = False
    key_file: str | None = None
    jump: str | None = None  # [user@]host[:port]
    config_file: str | None = None
    container: Container | None = None  # where every script runs, if not on the host itself


@dataclass(frozen=True, kw_only=True)
class Access:
    ssh: SshTarget | None  # None: the worker's own machine
    root: str = ".gpusched"  # holds one folder per order; relative to $HOME unless absolute
    scheduled: bool = False  # a batch scheduler starts the runner, on a node that we cannot see
    prelude: str = ""  # shell lines before setup and command: modules, conda, venv
    env: Mapping[str, str] = field(default_factory=dict)  # such as CUDA_VISIBLE_DEVICES
    in_image: bool = False  # the provider runs the job's image, whose variables a login lacks

    @property
    def container(self) -> Container | None:
        return self.ssh.container if self.ssh else None

    def inside(self, container: Container | None) -> "Access":
        """The same machine, entered through that container."""
        return replace(self, ssh=replace(self.ssh, container=container)) if self.ssh else self


def armed_file(label: str, home: str = '"$HOME"') -> str:
    """As a shell word: what the runner makes, and a rental's start script waits for."""
    return f"{home}/{Access.root}/{shlex.quote(label)}/armed"
