"""gpuqueue's `JobSubmitter`."""

import os
from collections import Counter
from collections.abc import Sequence

from gpusched.compat.waiting import exit_code, local_caller, members, wait_with_workers
from gpusched.progress import tell
from gpusched.services import batches
from gpusched.text import printable


class JobSubmitter:
    """Shell commands over local GPU slots. docs/migrating.md lists the differences."""

    def __init__(
        self,
        job_array: Sequence[str],
        available_gpus: Sequence[str | int] = ("0",),
        save_dir: str | os.PathLike[str] = "log",
        verbose: bool = False,
    ) -> None:
        self.job_array, self.available_gpus = job_array, available_gpus
        self.save_dir, self.verbose = save_dir, verbose
        self.result_dict: dict[str, int] = {}
        self.id: str | None = None  # the batch's, for `gpusched status`, `cancel` and `retry`

    def submit_jobs(self) -> None:
        """Blocks until all have ended. A command's second run is the key `COMMAND #2`."""
        self.result_dict = {}
        if self.job_array:
            self._run()
        # The spelling is gpuqueue's, which users' scripts search for.
        for title, wanted in (("sucessful", True), ("failed", False)):
            found = {key: code for key, code in self.result_dict.items() if (code == 0) == wanted}
            print(f"{title} jobs: {len(found)}")
            if self.verbose or not wanted:
                for command, code in found.items():
                    print(printable(f"  exit code {code}: {command}"))

    def _run(self) -> None:
        caller = local_caller()
        batch = batches.queue(caller, self.job_array, self.available_gpus, self.save_dir, {})
        self.id = batch["id"]
        tell(f"batch {self.id}: {len(self.job_array)} jobs, with logs in {self.save_dir}")
        runs: Counter[str] = Counter()
        for command, job in zip(
            self.job_array, members(wait_with_workers(caller, batch["id"])), strict=True
        ):
            key = command
            while key in self.result_dict:
                runs[command] += 1
                key = f"{command} #{runs[command] + 1}"
            self.result_dict[key] = exit_code(job)
