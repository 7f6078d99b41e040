"""Hydra's `hydra/launcher=gpusched`. Hydra imports this in every application, so it stays light."""

from collections.abc import Sequence

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

# Any other field of a job is added with a plus sign, as in `+hydra.launcher.disk_gb=50`.
USUAL_FIELDS = (
    *("name", "setup", "image", "secrets", "providers", "gpu", "gpu_count", "min_vram_gb"),
    *("max_price", "max_price_per_gpu", "max_cost", "max_runtime", "max_idle", "inputs"),
    *("checkpoint", "metrics", "goal", "early_stop", "max_running", "group_max_cost"),
)


class GpuschedLauncher(Launcher):
    def __init__(self, file: str | None = None, **fields: object) -> None:
        self._file, self._fields = file, fields

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._config = hydra_context, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from gpusched.compat.hydra import launch

        arguments = self._file, self._fields, job_overrides, initial_job_idx
        return launch(self._context, self._config, *arguments)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="gpusched",
    node={"_target_": f"{__name__}.GpuschedLauncher", "_convert_": "all", "file": None}
    | dict.fromkeys(USUAL_FIELDS),
    provider="gpusched",
)
