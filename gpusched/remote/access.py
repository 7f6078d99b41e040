"""How to reach a machine. Stored with its order, so it holds no secret."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field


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


@dataclass(frozen=True, kw_only=True)
class Access:
    ssh: SshTarget | None  # None: the worker's own machine
    root: str = ".gpusched"  # holds one folder per order; relative to $HOME unless absolute
    scheduled: bool = False  # a batch scheduler starts the runner, on a node that we cannot see
    prelude: str = ""  # shell lines before setup and command: modules, conda, venv
    env: Mapping[str, str] = field(default_factory=dict)  # such as CUDA_VISIBLE_DEVICES


def armed_file(label: str, home: str = '"$HOME"') -> str:
    """As a shell word: what the runner makes, and a rental's start script waits for."""
    return f"{home}/{Access.root}/{shlex.quote(label)}/armed"
