"""Where a job was written: reading its file, and reading it again for `retry --update`."""

import os
import socket
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pydantic import BaseModel

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.files import read_content, read_job_file
from gpusched.spec.formats import flags as converted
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


class Specs(NamedTuple):
    spec: JobSpec  # as `parse_stages` gives them
    stages: dict[str, JobSpec]
    folder: Path  # where relative paths start
    notes: list[str]  # on converting a file of another tool


def read_specs(file: JobFile, fields: Mapping[str, Any]) -> Specs:
    if file is None:
        return Specs(*parse_stages(fields), Path.cwd(), [])
    flags = f.respelled(fields)
    try:
        env = f.pairs(flags.get("env", {}))
    except InputError as error:
        raise InputError(f"env: {error}") from None
    given, folder, notes = read_content(Path(file), env)
    if notes is None:
        return Specs(*parse_stages(given, flags), folder, [])
    spec, stages = parse_stages(given, converted.adapt(given, flags))
    notes = converted.without_settled(notes, flags)
    notes += dict.fromkeys(converted.what_is_missing(stages.values() or [spec]))
    return Specs(spec, stages, folder, notes)


def read_spec(file: JobFile, fields: Mapping[str, Any]) -> JobSpec:
    """The job, or a pipeline's first stage that may rent."""
    spec, stages, *_ = read_specs(file, fields)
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
        if fields.get("written_for") == "slurm" and "inputs" not in fields:
            names -= {"inputs"}  # they were not from the script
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
