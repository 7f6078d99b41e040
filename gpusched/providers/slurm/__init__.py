"""Slurm clusters."""

from typing import TYPE_CHECKING, Annotated, Literal

from gpusched.discovery.plugins import Capabilities, Plugin
from gpusched.spec.pools import FOLDER, ClusterPool, Line, Lines, matching

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


class SlurmPool(ClusterPool):
    type: Literal["slurm"] = "slurm"
    folder: Annotated[Line, matching(r"[^\\]*", "a path for Slurm: leave out \\")] = FOLDER
    partition: Lines = ()


def _adapter(config: SlurmPool, context: "ProviderContext") -> "Provider":
    from gpusched.providers.slurm.adapter import Slurm

    return Slurm(context.name, config)


PLUGIN = Plugin(
    name="slurm",
    config=SlurmPool,
    adapter=_adapter,
    capabilities=Capabilities(rents=False, bills_while_booting=False),
    title="Slurm",
    order=20,
)
