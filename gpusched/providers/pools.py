"""From a pool's settings to its provider."""

from gpusched.providers.base import Provider
from gpusched.providers.gridengine import GridEngine
from gpusched.providers.slurm import Slurm
from gpusched.providers.ssh import SshHosts
from gpusched.spec.pools import GridEnginePool, Pool, SlurmPool, SshPool


def open_pool(name: str, pool: Pool) -> Provider:
    match pool:
        case SshPool():
            return SshHosts(name, pool)
        case SlurmPool():
            return Slurm(name, pool)
        case GridEnginePool():
            return GridEngine(name, pool)
