"""Where a job was written: reading its file, and reading it again for `retry --update`."""

import os
import socket
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.files import read_job_file
from gpusched.spec.job import JobSpec
from gpusched.spec.parse import parse_job
from gpusched.spec.stages import merged, parse_stages
from gpusched.spec.sweep import expand_sweep
from gpusched.text import native, portable

JobFile = str | os.PathLike[str] | None
FROM_THE_FILE = ("command", "setup", "inputs", "outputs", "env")
_MAKE_A_SWEEP = ("command", "sweep", "sweep_samples", "sweep_seed")


class Source(BaseModel, frozen=True, extra="forbid"):
    """The computer, folder and file that a job came from. Only that computer reads them."""

    host: f.Text
    folder: f.Text
    file: f.Text | None = None
    flags: tuple[f.Text, ...] = ()  # the fields that were given beside the file

    @classmethod
    def here(cls, file: JobFile, folder: Path, fields: Mapping[str, Any]) -> "Source":
        return cls.model_construct(
            host=socket.gethostname(),
            folder=portable(folder),
            file=portable(Path(file).absolute()) if file else None,
            flags=tuple(f.respelled(fields)) if file else (),
        )

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def require_here(self, job_id: str) -> None:
        if not self.is_here:
            raise InputError(f"update: {job_id} was added on {self.host}; update it there")


def read_specs(
    file: JobFile, fields: Mapping[str, Any]
) -> tuple[JobSpec, dict[str, JobSpec], Path]:
    """What `parse_stages` gives, and the base folder of the relative paths."""
    if file is None:
        return *parse_stages(fields), Path.cwd()
    return *parse_stages(read_job_file(Path(file)), fields), Path(file).absolute().parent


def read_spec(file: JobFile, fields: Mapping[str, Any]) -> JobSpec:
    """The job, or a pipeline's first stage that may rent."""
    spec, stages, _ = read_specs(file, fields)
    return first_to_rent(spec, stages)[1]


def first_to_rent(spec: JobSpec, stages: Mapping[str, JobSpec]) -> tuple[str | None, JobSpec]:
    return min(stages.items(), key=lambda each: each[1].price_limit is None, default=(None, spec))


def updated(old: JobSpec, changes: Mapping[str, Any]) -> JobSpec:
    """The job with new values for some fields. Its inputs from other jobs stay."""
    if others := sorted(set(changes) - set(FROM_THE_FILE)):
        raise InputError(f"fields: an update changes only {', '.join(FROM_THE_FILE)}, not {others}")
    new = parse_job({"command": old.command, **changes})
    values = {name: getattr(new, name) for name in changes}
    if "inputs" in values:
        values["inputs"] = (*new.own_inputs, *old.job_inputs)
    return old.model_copy(update=values)


class Rereader:
    """The jobs of a sweep share their file, which is read once."""

    def __init__(self) -> None:
        self._read, self._commands = cache(read_job_file), cache(self._sweep_commands)

    def changes(self, source: Source, stage: str | None, subfolder: str | None) -> dict[str, Any]:
        """What the file now says, for `updated`. Fields that were given as flags are left out."""
        if source.file is None or not Path(native(source.file)).exists():
            return {}
        fields = self._fields(source.file, stage)
        if "command" not in source.flags and ("sweep" in fields or "sweep" in source.flags):
            run = PurePosixPath(subfolder or "").name
            fields["command"] = self._commands(source.file, stage).get(run)
        names = {name for name in FROM_THE_FILE if name not in source.flags}
        names -= set() if fields.get("command") else {"command"}
        new = parse_job({"command": ":"} | {name: fields.get(name) for name in names})
        return new.model_dump(mode="json", include=names)

    def _fields(self, file: str, stage: str | None) -> dict[str, Any]:
        fields = f.respelled(self._read(native(file)))
        stages = fields.pop("stages", None)
        if stage and not (isinstance(stages, Mapping) and isinstance(stages.get(stage), Mapping)):
            raise InputError(f"update: {file} no longer has the stage {stage}")
        return merged(fields, stages[stage]) if stage else fields

    def _sweep_commands(self, file: str, stage: str | None) -> dict[str, str]:
        fields = self._fields(file, stage)
        spec = parse_job({name: fields.get(name) for name in _MAKE_A_SWEEP})
        return {each.folder: each.command for each in expand_sweep(spec)}
