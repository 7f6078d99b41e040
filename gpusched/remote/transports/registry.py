"""Choose the transport for a stored target."""

from collections.abc import Callable, Mapping
from functools import cache

from gpusched.remote.access import PluginTarget, Target
from gpusched.remote.errors import RemoteError
from gpusched.remote.identity import Identity
from gpusched.remote.transports.base import Transport
from gpusched.remote.transports.docker import DockerExec
from gpusched.remote.transports.local import Local
from gpusched.remote.transports.openssh import OpenSsh

ENTRY_POINTS = "gpusched.transports"


def open_transport(
    target: Target, identity: Identity | None, label: str, host_key: str | None
) -> Transport:
    if target is None:
        return Local()
    if isinstance(target, PluginTarget):
        return _plugin(target.transport)(target.options)
    ssh = OpenSsh(target, identity, label, host_key)
    return DockerExec(ssh, target.container) if target.container else ssh


@cache
def _plugin(name: str) -> Callable[[Mapping[str, str]], Transport]:
    from importlib.metadata import entry_points  # slow to import

    for entry_point in entry_points(group=ENTRY_POINTS, name=name):
        factory: Callable[[Mapping[str, str]], Transport] = entry_point.load()
        return factory
    raise RemoteError(f"the transport {name!r} is not installed; install its package on the worker")
