"""Runs one batch of a Hydra sweep as a group of jobs, for the plugin in `hydra_plugins`."""

import logging
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, configure_log, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from gpusched import protocol
from gpusched.client.login import connect
from gpusched.errors import GpuschedError, InputError
from gpusched.progress import wait_with_progress
from gpusched.results import Run
from gpusched.spec import PathRule, commands, read_job_file
from gpusched.spec.source import read_specs
from gpusched.spec.sweep import run_name
from gpusched.text import printable
from gpusched.wording import metric_of

log = logging.getLogger("gpusched")

RUN_FOLDER = "hydra-run"  # Hydra's output folder on the machine
# These select a launcher or a folder here, and mean nothing to a single run elsewhere.
_NOT_PASSED_ON = ("hydra/launcher", "hydra/sweeper", "hydra.launcher", "hydra.sweep", "hydra.run")


def launch(
    context: HydraContext,
    config: DictConfig,
    file: str | None,
    given: Mapping[str, Any],
    job_overrides: Sequence[Sequence[str]],
    first_number: int,
) -> list[JobReturn]:
    """Waits for the jobs. Each one's return value is the last value of its goal."""
    setup_globals()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    configs = [
        _run_config(context, config, overrides, number)
        for number, overrides in enumerate(job_overrides, first_number)
    ]
    backend, (fields, runs) = connect(), _job(config, file, given, job_overrides, configs)
    added = backend.add(file, fields, runs=runs, needs_secrets=True)
    group = added["id"]
    log.info("Queued %d jobs as %s. They go on if you press Ctrl-C", len(configs), group)
    with backend.workers():
        ended = wait_with_progress(backend, group)
    assert "jobs" in ended
    home = Path(config.hydra.sweep.dir).absolute()
    for note in backend.fetch(group, home, under_one_folder=False)["notes"]:
        log.warning("%s", note)
    view = backend.sweep_results(group)
    by_id, reasons = (
        {run["id"]: run for run in view["jobs"]},
        {j["id"]: j["reason"] for j in ended["jobs"]},
    )
    goal = metric_of(view["goal"])
    return [
        _returned(by_id[job["id"]], reasons[job["id"]], goal, overrides, each, home)
        for job, overrides, each in zip(added["jobs"], job_overrides, configs, strict=True)
    ]


def _run_config(
    context: HydraContext, config: DictConfig, overrides: Sequence[str], number: int
) -> tuple[DictConfig, str]:
    """Composing it here finds a wrong override before anything is rented. Also gives its folder."""
    composed = context.config_loader.load_sweep_config(config, list(overrides))
    with open_dict(composed):
        composed.hydra.job.id = composed.hydra.job.num = number
    earlier = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(composed)
    try:
        return composed, str(composed.hydra.sweep.subdir)
    finally:
        HydraConfig.instance().cfg = earlier


def _program(folder: Path) -> list[str]:
    """How to start this application in a copy of the folder."""
    if module := getattr(sys.modules["__main__"].__spec__, "name", None):
        return ["python", "-m", module.removesuffix(".__main__")]
    script = os.path.relpath(sys.argv[0], folder)
    if script.startswith(".."):
        raise InputError(f"{sys.argv[0]} is not in {folder}; run it from the project's folder")
    return ["python", script]


def _config_flags() -> list[str]:
    from hydra._internal.utils import get_args  # Hydra has no public way to ask for these

    given = vars(get_args())
    names = ("config_name", "config_path", "config_dir")
    return [f"--{name.replace('_', '-')}={given[name]}" for name in names if given[name]]


def _job(
    config: DictConfig,
    file: str | None,
    given: Mapping[str, Any],
    job_overrides: Sequence[Sequence[str]],
    configs: Sequence[tuple[DictConfig, str]],
) -> tuple[dict[str, Any], list[protocol.Run]]:
    """A `command` among the fields says how to start the application, such as `uv run train.py`."""
    folder = Path(file).absolute().parent if file else Path.cwd()
    fields = {name: value for name, value in given.items() if value is not None}
    stated = {*fields, *(read_job_file(file) if file else ())}
    # Earlier sweeps' results would be sent along, and would change the inputs of every batch.
    results = os.path.relpath(Path(config.hydra.sweep.dir).absolute(), folder).split(os.sep)[0]
    defaults = {
        "name": config.hydra.job.name,
        "inputs": [{"src": ".", "exclude": [f"/{results}/"] * (results not in (".", ".."))}],
    }
    if "command" not in stated:
        defaults["command"] = shlex.join(_program(folder))
    fields |= {name: value for name, value in defaults.items() if name not in stated}
    spec, stages, *_ = read_specs(file, fields)
    if spec.sweep or stages:
        raise InputError("sweep and stages: Hydra makes the runs, so leave them out of the job")
    passed_on = [
        each
        for each in config.hydra.overrides.hydra
        if not each.lstrip("+~").startswith((*_NOT_PASSED_ON, "hydra.mode"))
    ]

    def entry(overrides: Sequence[str], composed: DictConfig, subfolder: str) -> protocol.Run:
        own = [
            f"hydra.run.dir={RUN_FOLDER}",
            "hydra.mode=RUN",
            f"hydra.job.num={composed.hydra.job.num}",
        ]
        words = shlex.join([*_config_flags(), *overrides, *passed_on, *own])
        params = dict(each.lstrip("+").partition("=")[::2] for each in overrides)
        name, command = run_name(spec.name, " ".join(overrides)), _with_words(spec.command, words)
        return protocol.parse(
            protocol.Run,
            {"name": name, "command": command, "subfolder": subfolder, "params": params},
        )

    runs = [entry(overrides, *each) for overrides, each in zip(job_overrides, configs, strict=True)]
    return fields | {"outputs": (PathRule(RUN_FOLDER, "."), *spec.outputs)}, runs


def _with_words(script: str, words: str) -> str:
    *earlier, last = commands.separate(script)
    return commands.joined([*earlier, f"{last.rstrip()} {words}"])


def _returned(
    run: Run,
    reason: str | None,
    goal: str,
    overrides: Sequence[str],
    config: tuple[DictConfig, str],
    home: Path,
) -> JobReturn:
    composed, subfolder = config
    returned = JobReturn(overrides=overrides, cfg=composed, working_dir=str(home / subfolder))
    if run["status"] == "completed":
        returned.status, returned.return_value = JobStatus.COMPLETED, run["metrics"].get(goal)
    else:
        problem = f"{run['name']} {run['status']}: {reason}; see `gpusched logs {run['id']}`"
        returned.status, returned.return_value = JobStatus.FAILED, GpuschedError(printable(problem))
    return returned
