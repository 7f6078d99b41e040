"""What `MLEJob` and `MLEQueue` share: one script in one place, run with configs and seeds."""

import logging
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gpusched.compat.places import Place
from gpusched.compat.waiting import failures, members
from gpusched.errors import InputError
from gpusched.progress import tell
from gpusched.results import Added, Details
from gpusched.services import logs
from gpusched.services.submit import Entry

FileName = str | os.PathLike[str]
DEBUG_LOG = "log.txt"
LOG_TAIL_BYTES = 2000


class Experiment:
    def __init__(
        self,
        place: Place,
        script: FileName,
        experiment_dir: FileName | None,
        extra: Mapping[str, Any] | None,
        logger_level: int,
    ) -> None:
        self.place = place
        self.script = place.path("job_filename", script)
        self.results = place.path("experiment_dir", experiment_dir) if experiment_dir else None
        self.name = place.args.job_name or Path(self.script).stem
        self._extra = {**place.args.extra_cmd_line_input, **(extra or {})}
        self._logger_level = logger_level
        interpreter = {".py": place.python, ".sh": "bash"}.get(Path(self.script).suffix)
        if interpreter is None:
            raise InputError(f"job_filename: {self.script!r} must end in .py or .sh")
        self._interpreter = interpreter

    def entry(self, config: FileName | None, seed: int | None, delay_s: float = 0) -> Entry:
        config = None if config is None else self.place.path("config_filename", config)
        usual = {"exp_dir": self.results, "config": config, "seed": seed}
        flags = [*(pair for pair in usual.items() if pair[1] is not None), *self._extra.items()]
        words = [word for key, value in flags for word in (f"-{key}", str(value))]
        command = self.place.before + shlex.join([self._interpreter, self.script, *words])
        name = self.name if seed is None else f"{self.name}-{seed}"
        return Entry(
            f"{name} {config}"[:200] if config else name,
            f"sleep {delay_s:g}; {command}" if delay_s else command,
        )

    def submit(
        self, runs: list[Entry], configs: Iterable[FileName | None], at_once: int | None = None
    ) -> Added:
        files = [self.script, *(self.place.path("config_filename", c) for c in configs if c)]
        name = self.name if at_once else runs[0].name or self.name
        added = self.place.submit(name, runs, files, self.results, at_once)
        self.say(logging.INFO, f"queued {added['id']}: {len(runs)} runs of {self.script}")
        return added

    def finish(self, ended: Details, *, debug_mode: bool) -> None:
        runtime = self.place.caller.runtime
        if debug_mode:
            with open(DEBUG_LOG, "a", encoding="utf-8") as log:
                for job in members(ended):
                    log.write(f"# {job['name']} ({job['id']}): {job['reason']}\n")
                    log.writelines(logs.read(runtime, job["id"]))
        for number, job in enumerate(failures(ended)):
            what = f"{job['name']} {job['status']}: {job['reason']}"
            self.say(logging.ERROR, f"{what}; see `gpusched logs {job['id']}`")
            if number == 0:
                tail = logs.tail(runtime, job["id"], LOG_TAIL_BYTES)
                self.say(logging.ERROR, tail.decode(errors="replace").rstrip())
        self.place.collect(ended["id"], self.results)
        self.say(logging.INFO, f"{ended['id']} {ended['status']}: {ended['reason']}")

    def say(self, level: int, text: str) -> None:
        if text and level >= self._logger_level:
            tell(text)
