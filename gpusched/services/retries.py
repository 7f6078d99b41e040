"""`retry`, and bringing a job up to date with its files and its job file."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from gpusched.artifacts import inputs
from gpusched.errors import GpuschedError, InputError
from gpusched.lifecycle import retrying
from gpusched.remote.cache import manifest
from gpusched.results import Retried
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import ids, submit
from gpusched.services.caller import Caller
from gpusched.spec import JobSpec, PathRule, expand_sweep, parse_job, read_job_file
from gpusched.spec.fields import respelled
from gpusched.spec.stages import merged
from gpusched.store.models import Job
from gpusched.text import native, printable

log = logging.getLogger(__name__)

MOST_NAMED = 3
MOST_EARLIER_INPUTS = 200
_FROM_THE_FILE = ("command", "setup", "inputs", "outputs", "env")
_MAKE_A_SWEEP = ("command", "sweep", "sweep_samples", "sweep_seed")
_DEPENDENCY_LIST = re.compile(
    r"(requirements|constraints).*\.(txt|in)|environment\.ya?ml|pyproject\.toml|setup\.(py|cfg)|.*\.lock"
)
_INSTALLS_A_COPY = re.compile(r"""\binstall +(?:(?!-e\b|--editable)-\S+ +)*['"]?\.""")


def retry(
    caller: Caller,
    id: str,
    limits: Mapping[str, object],
    group_max_cost: object,
    *,
    update: bool = False,
    setup: bool = False,
) -> Retried:
    """`limits` are job fields. One that is None keeps its value. Notes are logged too."""
    spec = parse_job({"command": ":", "group_max_cost": group_max_cost, **limits})
    changes = spec.model_dump(mode="json", include=set(limits), exclude_none=True)
    caller.warn_if_workers_differ()
    runtime = caller.runtime
    target = ids.find(runtime, id)
    with runtime.db.read() as session:
        found = [
            job for job in retrying.retryable(session, target, even_completed=update) if job.spec
        ]
    updater = _Updater(runtime, update, setup)
    updates = {job.id: updater.of(job) for job in found if update or setup}
    notes = updater.notes if update else _stale_notes(runtime, found)
    retried = retrying.retry(runtime, target, changes, spec.group_max_cost, updates)
    notes = list(map(printable, dict.fromkeys(notes)))
    for note in notes:
        log.warning("note: %s", note)
    return {"retried": retried, "notes": notes}


def _some(paths: Sequence[str]) -> str:
    more = len(paths) - MOST_NAMED
    return ", ".join(paths[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _stale_notes(runtime: Runtime, found: Sequence[Job]) -> list[str]:
    store, notes = runtime.artifacts, []
    here = [job for job in found if job.inputs and job.origin.get("host") == runtime.host]
    for job in {job.inputs: job for job in here}.values():
        rules, base = (
            JobSpec.model_validate(job.spec).own_inputs,
            Path(native(job.origin["folder"])),
        )
        with suppress(GpuschedError):  # the stored ones still serve
            home = runtime.settings.home
            if paths := inputs.changed(
                store.bucket, base, rules, home, store.max_bytes, job.inputs or ""
            ):
                notes.append(
                    f"the job runs with its stored inputs, and your files differ ({_some(paths)});"
                    " `gpusched retry --update` sends them"
                )
    return notes


class _Updater:
    """The jobs of a sweep share their files, which are read once."""

    def __init__(self, runtime: Runtime, reads_files: bool, repeats_setup: bool) -> None:
        self._runtime, self._reads_files, self._repeats_setup = runtime, reads_files, repeats_setup
        self._read, self._changed = cache(read_job_file), cache(self._changed_paths)
        self._commands = cache(self._sweep_commands)
        self._pointers: dict[tuple[str | None, tuple[PathRule, ...]], str | None] = {}
        self.notes: list[str] = []

    def of(self, job: Job) -> retrying.Update:
        origin, stored, pointer = SubmitContext.model_validate(job.origin), job.spec, job.inputs
        if self._reads_files:
            if origin.folder and origin.host != self._runtime.host:
                raise InputError(f"update: {job.id} was added on {origin.host}; update it there")
            spec = self._spec(job, origin)
            stored, pointer = (
                spec.model_dump(mode="json", exclude_defaults=True),
                self._store(spec, origin),
            )
        earlier = origin.earlier_inputs
        if pointer != job.inputs:
            is_valid = not self._affects_setup(stored.get("setup"), job, pointer)
            earlier = (
                (*earlier, job.inputs)[-MOST_EARLIER_INPUTS:] if job.inputs and is_valid else ()
            )
        changes = {
            "earlier_inputs": earlier,
            "setup_round": origin.setup_round + self._repeats_setup,
        }
        origin = origin.model_copy(update=changes)
        return retrying.Update(
            stored, origin.model_dump(mode="json", exclude_defaults=True), pointer
        )

    def _fields(self, file: str, stage: str | None) -> dict[str, Any]:
        fields = respelled(self._read(native(file)))
        stages = fields.pop("stages", None)
        if stage and not (isinstance(stages, Mapping) and isinstance(stages.get(stage), Mapping)):
            raise InputError(f"update: {file} no longer has the stage {stage}")
        return merged(fields, stages[stage]) if stage else fields

    def _spec(self, job: Job, origin: SubmitContext) -> JobSpec:
        """Fields that were given as flags stay, and so do the inputs from other jobs."""
        old = JobSpec.model_validate(job.spec)
        if origin.file is None or not Path(native(origin.file)).exists():
            return old
        fields = self._fields(origin.file, origin.stage)
        names = [name for name in _FROM_THE_FILE if name not in origin.flags]
        if "command" in names and ("sweep" in fields or "sweep" in origin.flags):
            run = PurePosixPath(origin.subfolder or "").name
            fields["command"] = self._commands(origin.file, origin.stage).get(run, old.command)
        given = {"command": old.command} | {name: fields[name] for name in names if name in fields}
        new = parse_job(given)
        changes = {name: getattr(new, name) for name in names}
        if "inputs" in names:
            changes["inputs"] = (*new.own_inputs, *old.job_inputs)
        return old.model_copy(update=changes)

    def _sweep_commands(self, file: str, stage: str | None) -> dict[str, str]:
        fields = self._fields(file, stage)
        spec = parse_job({name: fields.get(name) for name in _MAKE_A_SWEEP})
        return {each.folder: each.command for each in expand_sweep(spec)}

    def _store(self, spec: JobSpec, origin: SubmitContext) -> str | None:
        if (key := (origin.folder, tuple(spec.own_inputs))) not in self._pointers:
            snapshot = submit.snapshot(self._runtime, spec, origin)
            self._pointers[key] = snapshot.pointer if snapshot else None
            self.notes += snapshot.notes if snapshot else []
        return self._pointers[key]

    def _changed_paths(self, old: str, new: str) -> list[str]:
        before, after = (
            manifest(self._runtime.artifacts.read_manifest(each)) for each in (old, new)
        )
        return sorted({path for path, _ in before.items() ^ after.items()})

    def _affects_setup(self, setup: str | None, job: Job, pointer: str | None) -> bool:
        """Whether setup is likely to read a file that has changed."""
        if not (setup and job.inputs and pointer) or job.pruned or _INSTALLS_A_COPY.search(setup):
            return True
        words = {PurePosixPath(word).name for word in re.findall(r"[\w./-]+", setup)}
        names = (PurePosixPath(path).name for path in self._changed(job.inputs, pointer))
        read = [name for name in names if name in words or _DEPENDENCY_LIST.fullmatch(name)]
        if read:
            self.notes.append(f"setup runs again, since {_some(read)} changed")
        return bool(read)
