"""mle-scheduler's `MLEQueue`."""

import logging
import os
import random
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from gpusched.compat.experiment import Experiment, FileName
from gpusched.compat.places import Table, open_place
from gpusched.compat.waiting import exit_code, failures, members, wait_with_workers
from gpusched.errors import InputError, JobFailed
from gpusched.progress import tell
from gpusched.spec.sweep_values import MAX_JOBS

NOT_STARTED, COMPLETED, RUNNING, FAILED = -1, 0, 1, 2


class MLEQueue:
    """Each config with each seed, as one group. docs/migrating.md lists the differences."""

    def __init__(
        self,
        resource_to_run: str,
        job_filename: FileName,
        job_arguments: Table | None = None,
        config_filenames: FileName | Iterable[FileName] | None = None,
        experiment_dir: FileName | None = None,
        num_seeds: int = 1,
        default_seed: int = 0,
        random_seeds: Iterable[int] | None = None,
        max_running_jobs: int | None = 10,
        automerge_seeds: bool = False,
        automerge_configs: bool = False,
        delete_config: bool = False,
        debug_mode: bool = False,
        cloud_settings: Table | None = None,
        ssh_settings: Table | None = None,
        use_slack_bot: bool = False,
        slack_message_id: str | None = None,
        slack_user_name: str | None = None,
        slack_auth_token: str | None = None,
        protocol_db: object = None,
        logger_level: int = logging.WARNING,
    ) -> None:
        _refuse(
            use_slack_bot=use_slack_bot or None,
            slack_message_id=slack_message_id,
            slack_user_name=slack_user_name,
            slack_auth_token=slack_auth_token,
            protocol_db=protocol_db,
        )
        self.resource_to_run, self.job_filename = resource_to_run, job_filename
        self.experiment_dir, self.debug_mode = experiment_dir, debug_mode
        self.automerge_seeds, self.automerge_configs = automerge_seeds, automerge_configs
        self.delete_config = delete_config
        self.config_filenames: list[FileName | None] = (
            [config_filenames]
            if config_filenames is None or isinstance(config_filenames, str | os.PathLike)
            else list(config_filenames)
        )
        self.random_seeds = _seeds(num_seeds, default_seed, random_seeds)
        self.num_seeds = len(self.random_seeds)
        self.num_total_jobs = total = len(self.config_filenames) * self.num_seeds
        if not 1 <= total <= MAX_JOBS:
            raise InputError(
                f"config_filenames and seeds: make {total:,} runs; make from 1 to {MAX_JOBS:,}"
            )
        self.max_running_jobs = total if max_running_jobs is None else max_running_jobs
        if self.max_running_jobs < 1:
            raise InputError("max_running_jobs: give at least 1, or None for no limit")
        self._place = open_place(resource_to_run, job_arguments, ssh_settings, cloud_settings)
        self._experiment = Experiment(self._place, job_filename, experiment_dir, None, logger_level)
        if automerge_seeds or automerge_configs:
            _mle_logging()  # if it is missing, fail before the runs

        self.mle_run_ids = [Path(c or "").name.split(".")[0] for c in self.config_filenames]
        self.mle_log_dirs = [os.path.join(experiment_dir or "", stem) for stem in self.mle_run_ids]
        self.queue: list[dict[str, Any]] = [
            {
                "config_fname": config,
                "seed_id": seed,
                "base_str": stem,
                "experiment_dir": folder,
                "log_dir": os.path.join(folder, "logs"),
                "status": NOT_STARTED,
                "job_id": None,
                "exit_code": None,
            }
            for config, stem, folder in zip(
                self.config_filenames, self.mle_run_ids, self.mle_log_dirs, strict=True
            )
            for seed in self.random_seeds
        ]
        self.num_completed_jobs = self.num_failed_jobs = 0
        self.id: str | None = None  # the group's, for `gpusched status`, `cancel` and `retry`
        self.log: Any = None

    def run(self) -> None:
        """Raises JobFailed unless every run succeeded, after fetching what there is."""
        ended = wait_with_workers(self._place.caller, self._submit())
        for run, job in zip(self.queue, members(ended), strict=True):
            run["exit_code"] = exit_code(job)
            run["status"] = FAILED if run["exit_code"] else COMPLETED
        self.num_failed_jobs = len(failures(ended))
        self.num_completed_jobs = self.num_total_jobs - self.num_failed_jobs
        self._experiment.finish(ended, debug_mode=self.debug_mode)
        if self.delete_config and not self.debug_mode:
            still_needed = {run["config_fname"] for run in self.queue if run["exit_code"]}
            for config in filter(None, set(self.config_filenames) - still_needed):
                Path(config).unlink(missing_ok=True)
        if self.num_failed_jobs:
            raise JobFailed(ended)
        if self.automerge_configs:
            self.merge_configs(merge_seeds=True)
        elif self.automerge_seeds:
            for folder in self.mle_log_dirs:
                self.merge_seeds(folder)

    def _submit(self) -> str:
        pause_s, at_once = self._place.args.time_between_launch, self.max_running_jobs
        entries = [
            # Only the first runs would start together; the rest start as those end.
            self._experiment.entry(run["config_fname"], run["seed_id"], n * pause_s * (n < at_once))
            for n, run in enumerate(self.queue)
        ]
        added = self._experiment.submit(entries, self.config_filenames, at_once)
        self.id = group_id = added["id"]
        for run, job in zip(self.queue, added["jobs"], strict=True):
            run["status"], run["job_id"] = RUNNING, job["id"]
        tell(f"group {group_id}: {len(entries)} runs on {self.resource_to_run}")
        return group_id

    def merge_seeds(self, experiment_dir: FileName, load: bool = True) -> None:
        """Merge one config's logs into `logs/log.hdf5`."""
        library, logs = _mle_logging(), Path(experiment_dir, "logs")
        merged, found = logs / "log.hdf5", list(logs.glob("*"))
        if found != [merged]:
            # mle-logging would wait for ever for the right number of files.
            if len(found) != self.num_seeds:
                raise InputError(f"{logs} holds {len(found)} logs for {self.num_seeds} seeds")
            library.merge_seed_logs(str(merged), str(experiment_dir), self.num_seeds)
        if load:
            self.log = library.load_log(str(experiment_dir))

    def merge_configs(self, merge_seeds: bool = False, load: bool = True) -> None:
        """Merge all configs' logs into `meta_log.hdf5`."""
        library, folder = _mle_logging(), Path(self.experiment_dir or "")
        for each in self.mle_log_dirs if merge_seeds else ():
            self.merge_seeds(each, load=False)
        library.merge_config_logs(str(folder), self.mle_run_ids)
        if load:
            self.log = library.load_log(str(folder / "meta_log.hdf5"), aggregate_seeds=True)


def _refuse(**unsupported: object) -> None:
    for name, value in unsupported.items():
        if value is not None:
            advice = "set GPUSCHED_NOTIFY_URLS" if "slack" in name else "use Client().events()"
            raise InputError(f"{name}: is not supported; leave it out, and {advice}")


def _seeds(count: int, default: int, given: Iterable[int] | None) -> list[int]:
    if given is not None:
        return list(given)
    if not 1 <= count <= MAX_JOBS:
        raise InputError(f"num_seeds: give from 1 to {MAX_JOBS:,}")
    return [default] if count == 1 else random.sample(range(100_000, 1_000_000), count)


def _mle_logging() -> ModuleType:
    try:
        return import_module("mle_logging")
    except ModuleNotFoundError as error:
        raise InputError(f"merging logs needs mle-logging ({error}); install it") from None
