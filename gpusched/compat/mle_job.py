"""mle-scheduler's `MLEJob`."""

import logging
from pathlib import Path

from gpusched.compat.experiment import Experiment, FileName
from gpusched.compat.places import Table, open_place
from gpusched.compat.waiting import exit_code, wait_with_workers
from gpusched.results import Details
from gpusched.services import jobs, workers


class MLEJob:
    """One run of a script. docs/migrating.md lists the differences."""

    def __init__(
        self,
        resource_to_run: str,
        job_filename: FileName,
        job_arguments: Table | None = None,
        config_filename: FileName | None = None,
        experiment_dir: FileName | None = None,
        seed_id: int | None = None,
        extra_cmd_line_input: Table | None = None,
        delete_config: bool = False,
        debug_mode: bool = False,
        cloud_settings: Table | None = None,
        ssh_settings: Table | None = None,
        logger_level: int = logging.WARNING,
    ) -> None:
        self.resource_to_run, self.job_filename = resource_to_run, job_filename
        self.config_filename, self.experiment_dir = config_filename, experiment_dir
        self.seed_id, self.delete_config, self.debug_mode = seed_id, delete_config, debug_mode
        self.exit_code: int | None = None  # once `monitor` has seen the end
        self._place = open_place(resource_to_run, job_arguments, ssh_settings, cloud_settings)
        self._experiment = Experiment(
            self._place, job_filename, experiment_dir, extra_cmd_line_input, logger_level
        )
        self._entry = self._experiment.entry(config_filename, seed_id)
        self._finished: set[str] = set()

    def run(self) -> int:
        """0 on success, else -1."""
        job_id = self.schedule()
        status = self.monitor(job_id)
        if not self.debug_mode:
            self.clean_up(job_id)
        return status

    def schedule(self) -> str:
        """Returns the gpusched job's id, wherever it runs."""
        job_id = self._experiment.submit([self._entry], [self.config_filename])["id"]
        self._poll(job_id)
        return job_id

    def monitor(self, job_id: str, continuous: bool = True) -> int:
        """Wait, and return as `run` does. Without `continuous`: 1 until the job ends, then 0."""
        job = wait_with_workers(self._place.caller, job_id) if continuous else self._poll(job_id)
        if not jobs.has_ended(job):
            return 1
        self.exit_code = exit_code(job)
        if job_id not in self._finished:
            self._experiment.finish(job, debug_mode=self.debug_mode)
            self._finished.add(job_id)
        return -1 if continuous and self.exit_code else 0

    def clean_up(self, job_id: str) -> None:
        """Ends a VM that is still up, and deletes the config of a run that has succeeded."""
        caller = self._place.caller
        job = jobs.show(caller.runtime, job_id)
        if not jobs.has_ended(job) and self._place.bills:
            jobs.cancel(caller.runtime, job_id)
            wait_with_workers(caller, job_id)
        if self.delete_config and self.config_filename and job["status"] == "completed":
            Path(self.config_filename).unlink(missing_ok=True)

    def _poll(self, job_id: str) -> Details:
        """Also starts the embedded workers, which stay for as long as the job needs them."""
        with workers.embedded(self._place.caller):
            return jobs.show(self._place.caller.runtime, job_id)
