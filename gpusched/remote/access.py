"""How to reach a machine. It is stored in the database as JSON, so it holds no secret."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

# A start script creates this file in `Access.root` when the machine is about to be taken back.
# Every runner then stops its command, and the attempts end as preempted.
PREEMPTION_NOTICE = "preemption-notice"


@dataclass(frozen=True, kw_only=True)
class Container:
    """A Docker container that gpusched started on a virtual machine."""

    name: str
    sudo: bool


@dataclass(frozen=True, kw_only=True)
class SshTarget:
    host: str
    port: int | None = None
    user: str | None = None
    # A rental is reached with this installation's identity and a pinned host key. The user's own
    # host is reached with their ssh config, agent and known hosts, and the fields below.
    own_host: bool = False
    key_file: str | None = None
    jump: str | None = None  # [user@]host[:port]
    config_file: str | None = None
    container: Container | None = None  # where every script runs, if not on the host itself


@dataclass(frozen=True, kw_only=True)
class PluginTarget:
    """A machine that is reached by a transport from another package."""

    transport: str  # an entry point in the group `gpusched.transports`
    options: Mapping[str, str] = field(default_factory=dict)  # the entry point's only argument


Target = SshTarget | PluginTarget | None  # None: the worker's own machine


@dataclass(frozen=True, kw_only=True)
class Access:
    """Set `ssh` or `plugin`, or neither for the worker's own machine."""

    ssh: SshTarget | None = None
    plugin: PluginTarget | None = None
    root: str = ".gpusched"  # holds one folder per order; relative to $HOME unless absolute
    scheduled: bool = False  # a batch scheduler starts the runner, on a node that we cannot reach
    prelude: str = ""  # shell lines before setup and command: modules, conda, venv
    env: Mapping[str, str] = field(default_factory=dict)  # such as CUDA_VISIBLE_DEVICES
    in_image: bool = False  # the provider runs the job's image, whose variables a login lacks

    @property
    def target(self) -> Target:
        return self.ssh or self.plugin

    @property
    def is_local(self) -> bool:
        """Whether scripts run on the worker's own machine, which may be a cluster's login node."""
        return self.target is None

    @property
    def is_rental_login(self) -> bool:
        """Whether scripts start from a fresh login on a rental, without its image's variables."""
        return self.ssh is not None and not self.ssh.own_host and not self.container

    @property
    def container(self) -> Container | None:
        return self.ssh.container if self.ssh else None

    def inside(self, container: Container | None) -> "Access":
        """The same machine, entered through that container."""
        return replace(self, ssh=replace(self.ssh, container=container)) if self.ssh else self


def order_file(label: str, name: str, home: str = '"$HOME"') -> str:
    """A shell word for one of the files that a runner creates and a start script looks for."""
    return f"{home}/{Access.root}/{shlex.quote(label)}/{name}"
