"""Grid Engine clusters."""

from typing import TYPE_CHECKING, Annotated, Literal

from gpusched.discovery.plugins import Capabilities, Plugin
from gpusched.spec.pools import FOLDER, ClusterPool, Line, Lines, matching

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


class GridEnginePool(ClusterPool):
    type: Literal["sge"] = "sge"
    folder: Annotated[Line, matching(r"[^$]*", "a path for Grid Engine: leave out $")] = FOLDER
    queue: Lines = ()
    parallel_environment: Line = "smp"  # asked for when a job needs more than one core
    memory_resource: Line | None = None  # counted per core; by default h_vmem, or mem_free on GPUs
    gpu_type_resource: Line = "gputype"


def _adapter(config: GridEnginePool, context: "ProviderContext") -> "Provider":
    from gpusched.providers.gridengine.adapter import GridEngine

    return GridEngine(context.name, config)


PLUGIN = Plugin(
    name="sge",
    config=GridEnginePool,
    adapter=_adapter,
    capabilities=Capabilities(rents=False, bills_while_booting=False),
    title="Grid Engine",
    order=30,
)
