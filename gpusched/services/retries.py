"""`retry`, and bringing a job up to date with its files and its job file."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from gpusched import protocol
from gpusched.artifacts import input_files
from gpusched.errors import Forbidden, GpuschedError, ServiceError
from gpusched.lifecycle import retrying
from gpusched.remote.cache import manifest
from gpusched.results import JobSources, Retried, StoredFile
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import ids, permissions, submit
from gpusched.services.submit_remote import upload_for
from gpusched.spec import JobSpec, parse_job
from gpusched.spec.source import Rereader, updated
from gpusched.store.models import Job
from gpusched.text import native, printable
from gpusched.wording import files_differ, some

MOST_EARLIER_INPUTS = 200
_LIMITS = ("max_price", "max_price_per_gpu", "max_cost", "max_runtime")
_DEPENDENCY_LIST = re.compile(
    r"(requirements|constraints).*\.(txt|in)|environment\.ya?ml|pyproject\.toml|setup\.(py|cfg)|.*\.lock"
)
_INSTALLS_A_COPY = re.compile(r"""\binstall +(?:(?!-e\b|--editable)-\S+ +)*['"]?\.""")


def retry(runtime: Runtime, id: str, request: protocol.Retry, *, is_local: bool) -> Retried:
    """`is_local` says that the caller's files are on this computer, and not in the request."""
    limits = {name: usd for name in _LIMITS if (usd := getattr(request, name)) is not None}
    changes = parse_job({"command": ":", **limits}).model_dump(mode="json", include=set(limits))
    target, found = _retryable(runtime, id, request.update)
    updater = _Updater(runtime, request, is_local)
    updates = {job.id: updater.of(job) for job in found if request.update or request.setup}
    notes = _stale_notes(runtime, found) if is_local and not request.update else updater.notes
    retried = retrying.retry(runtime, target, changes, request.group_max_cost, updates)
    retried["notes"] = list(map(printable, dict.fromkeys([*retried["notes"], *notes])))
    return retried


def _retryable(runtime: Runtime, id: str, update: bool) -> tuple[str, list[Job]]:
    target = ids.find(runtime, id)
    with runtime.db.read() as session:
        found = retrying.retryable(session, target, even_completed=update)
    if update and found[0].owner != runtime.actor.name:  # it would get the caller's files
        raise Forbidden(f"update: only {found[0].owner} may send new files for {target}")
    return target, [job for job in found if job.spec]


def sources(runtime: Runtime, id: str, update: bool) -> JobSources:
    """What a client needs to compare its own files with the stored ones, or to update them."""
    _, found = _retryable(runtime, id, update)
    own = [job for job in found if job.owner == runtime.actor.name and "sent_from" in job.origin]
    snapshots = {}
    for pointer in () if update else {job.inputs for job in own if job.inputs and not job.pruned}:
        with suppress(ServiceError):
            snapshots[pointer] = [
                StoredFile(path=e.path, size=e.size, target=e.target, version=e.version)
                for e in runtime.artifacts.read_manifest(pointer)
            ]
    return {
        "jobs": [
            {
                "id": job.id,
                "source": job.origin["sent_from"],
                "stage": job.origin.get("stage"),
                "subfolder": job.origin.get("subfolder"),
                "inputs": job.spec.get("inputs", []),
                "snapshot": job.inputs,
            }
            for job in own
        ],
        "snapshots": snapshots,
    }


def _stale_notes(runtime: Runtime, found: Sequence[Job]) -> list[str]:
    store, notes = runtime.artifacts, []
    here = [job for job in found if job.inputs and job.origin.get("host") == runtime.host]
    for pointer, job in {job.inputs: job for job in here}.items():
        private = [runtime.settings.home, store.bucket.folder]
        folders = input_files.Folders(Path(native(job.origin["folder"])), private)
        rules = JobSpec.model_validate(job.spec).own_inputs
        with suppress(GpuschedError):  # the stored ones still serve
            stored = store.read_manifest(pointer or "")
            if paths := input_files.changed(folders, rules, store.max_bytes, stored):
                notes.append(files_differ(paths))
    return notes


class _Updater:
    """The jobs of a sweep share their files, which are read once."""

    def __init__(self, runtime: Runtime, request: protocol.Retry, is_local: bool) -> None:
        self._runtime, self._request, self._is_local = runtime, request, is_local
        self._rereader, self._changed = Rereader(), cache(self._changed_paths)
        self._sent_for = {id: n for n, each in enumerate(request.inputs) for id in each.of}
        self._pointers: dict[object, str | None] = {}
        self.notes: list[str] = []

    def of(self, job: Job) -> retrying.Update:
        origin, stored, pointer = SubmitContext.model_validate(job.origin), job.spec, job.inputs
        if self._request.update:
            spec = updated(JobSpec.model_validate(job.spec), self._new_fields(job, origin))
            stored = spec.model_dump(mode="json", exclude_defaults=True)
            pointer = self._store(job, spec, origin)
        earlier = origin.earlier_inputs
        if pointer != job.inputs:
            is_valid = not self._affects_setup(stored.get("setup"), job, pointer)
            earlier = (
                (*earlier, job.inputs)[-MOST_EARLIER_INPUTS:] if job.inputs and is_valid else ()
            )
        changes = {
            "earlier_inputs": earlier,
            "setup_round": origin.setup_round + self._request.setup,
        }
        origin = origin.model_copy(update=changes)
        return retrying.Update(
            stored, origin.model_dump(mode="json", exclude_defaults=True), pointer
        )

    def _new_fields(self, job: Job, origin: SubmitContext) -> Mapping[str, Any]:
        if not self._is_local:
            return self._request.fields.get(job.id, {})
        if origin.source is None:
            return {}
        origin.source.require_here(job.id)
        return self._rereader.changes(origin.source, origin.stage, origin.subfolder)

    def _store(self, job: Job, spec: JobSpec, origin: SubmitContext) -> str | None:
        runtime, sent = self._runtime, self._request.inputs
        key = origin.folder, self._sent_for.get(job.id), spec.inputs, spec.outputs
        if key not in self._pointers:
            permissions.check(runtime, spec)
            submit.check_exports(runtime, spec)
            upload = None if self._is_local else upload_for(runtime, spec, sent, job.id)
            snapshot = submit.snapshot(runtime, spec, origin, upload)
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
            self.notes.append(f"setup runs again, since {some(read)} changed")
        return bool(read)
