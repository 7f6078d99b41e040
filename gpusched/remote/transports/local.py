"""Commands on the worker's own machine."""

import os
from collections.abc import Sequence

from gpusched.remote.transports.base import Transport

_BASE_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SGE_", "MODULE", "LMOD_", "KRB5")


def base_environment() -> dict[str, str]:
    """The worker's variables that a job's processes may inherit. None of them holds a key."""
    names = (*_BASE_VARIABLES, "LD_LIBRARY_PATH")
    return {name: os.environ[name] for name in names if name in os.environ}


class Local(Transport):
    is_local = True

    def argv(self, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        return ["/bin/sh", *command[1:]] if command[0] == "sh" else list(command)

    def environment(self) -> dict[str, str]:
        cluster = (name for name in os.environ if name.startswith(_CLUSTER_VARIABLES))
        return base_environment() | {name: os.environ[name] for name in cluster}

    def is_broken(self, code: int, stderr: str, *, started: bool) -> bool:
        return False

    def pin_host_key(self) -> None:
        return None
