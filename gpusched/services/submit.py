"""Checking jobs and putting them in the queue."""

import hashlib
import json
import logging
import posixpath
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from gpusched import keys
from gpusched.actor import DEFAULT_OWNER
from gpusched.artifacts import exports, input_files, inputs
from gpusched.artifacts.bucket import Missing
from gpusched.artifacts.incoming import Upload
from gpusched.artifacts.store import OWN_FOLDERS
from gpusched.errors import InputError, NotFound, ServiceError
from gpusched.placement import gpus
from gpusched.placement.budgets import max_runtime_s
from gpusched.placement.memory import work_digest
from gpusched.protocol import Run
from gpusched.results import Added, Limits, QueuedJob
from gpusched.runtime import Runtime
from gpusched.scheduler import queue
from gpusched.scheduler.offer_cache import OFFERS
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import dependencies, permissions, submit_warnings
from gpusched.services.views import usd
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec, Variant, commands, expand_sweep
from gpusched.spec.pools import PoolConfig
from gpusched.spec.stages import parse_stages
from gpusched.spec.sweep_values import MAX_JOBS
from gpusched.store import IntegrityError, Session, jobs, markets, prices, snapshots
from gpusched.store.models import Group, Job, Json
from gpusched.store.states import JobStatus
from gpusched.text import job_id_for, native, one_line, printable

log = logging.getLogger(__name__)

SNAPSHOTS_TO_COPY_FROM = 10
_LARGEST_INTEGER = 2**31 - 1  # in a column of PostgreSQL
_NOT_FOR_PLACEMENT = {"name", "command", "env", "secrets", "inputs", "outputs", "after", "retries"}
_NOT_FOR_PLACEMENT |= {"metrics", "goal", "early_stop", "max_idle"}


class _InputsRetired(Exception):
    """The last job that shared the stored inputs has just been pruned."""


class Submitted(NamedTuple):
    jobs: list[QueuedJob]
    notes: Sequence[str]  # about its inputs


class Entry(NamedTuple):
    """The fields that differ between the jobs of one submission."""

    name: str | None
    command: str
    origin: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Submission:
    spec: JobSpec
    origin: SubmitContext
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    may_repeat: bool = False  # the caller chose the id, so a repeat is not an error
    batch: Sequence[Entry] | None = None  # many commands in place of the spec's one
    batch_key: str | None = None
    pool: PoolConfig | None = None  # the settings of the private pool that `origin.pool` names
    upload: Upload | None = None  # for a job that came through the API
    notes: Sequence[str] = ()  # from reading its file
    stages: Sequence[
        "Submission"
    ] = ()  # a pipeline's, in running order; `spec` is then the group's

    @property
    def is_group(self) -> bool:
        return self.batch is not None or bool(self.spec.sweep or self.stages or self.origin.stage)

    @property
    def parts(self) -> Sequence["Submission"]:
        return self.stages or [self]

    def entries(self) -> Sequence[Entry]:
        if self.batch is not None:
            return self.batch
        stage = self.origin.stage
        if not self.spec.sweep:
            return [Entry(self.spec.name, self.spec.command, {"subfolder": stage} if stage else {})]
        return [
            Entry(
                each.name,
                each.command,
                {"subfolder": posixpath.join(stage or "", each.folder), "params": each.values},
            )
            for each in expand_sweep(self.spec)
        ]


def entries_of(runs: Sequence[Run]) -> list[Entry]:
    return [
        Entry(run.name, run.command, {"subfolder": run.subfolder, "params": run.params})
        for run in runs
    ]


def submission_of(
    spec: JobSpec, stages: Mapping[str, JobSpec], origin_of: Callable[[JobSpec], SubmitContext]
) -> Submission:
    parts = [
        Submission(each, origin_of(each).model_copy(update={"stage": name}))
        for name, each in stages.items()
    ]
    return Submission(spec, origin_of(spec), stages=parts)


def check(
    runtime: Runtime, spec: JobSpec, *, private: bool = False, batch: Sequence[Entry] | None = None
) -> None:
    """Raise InputError if the job conflicts with the settings or with what the database knows."""
    with runtime.db.read() as session:
        if not private:
            _check_providers(runtime, session, spec)
            _check_gpus(runtime, session, spec)
        if _is_timed_from_history(spec):
            _check_history(session, spec, batch or expand_sweep(spec))
    permissions.check(runtime, spec)


def _check_providers(runtime: Runtime, session: Session, spec: JobSpec) -> None:
    known = [*MARKETS, "local", *runtime.settings.pools]
    for name in spec.providers:
        if name not in known and markets.find_state(session, name) is None:
            close = get_close_matches(name.lower(), known, 1)
            advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"providers: no provider {name!r}; {advice}")
    mounts_need_rental = spec.mounts and not runtime.settings.has_image_pool(spec.providers)
    if mounts_need_rental and spec.providers and set(spec.providers).isdisjoint(MARKETS):
        raise InputError("mounts: are made only on rented machines, and providers names no market")
    must_rent = mounts_need_rental or (spec.providers and set(spec.providers) <= set(MARKETS))
    if must_rent and spec.price_limit is None:
        raise InputError("max_price: is needed to rent, such as --max-price 0.35 (USD per hour)")


def _check_gpus(runtime: Runtime, session: Session, spec: JobSpec) -> None:
    unknown = [name for name in spec.gpu if not gpus.is_known(name)]
    clusters = {
        n for n in runtime.settings.pools if not runtime.settings.capabilities(n).assigns_gpus
    }
    # Each cluster has its own names for GPU types, so only the cluster can check them.
    if not unknown or clusters & set(spec.providers or (() if spec.price_limit else clusters)):
        return
    seen = {series.gpu for series in prices.series(session)}
    for state in markets.states(session):
        if state.name not in MARKETS:
            seen |= {offer.gpu for offer in OFFERS.validate_json(state.offers) if offer.gpu}
    for name in unknown:
        if not any(gpus.matches(name, each) for each in seen):
            close = gpus.suggest(name, seen)
            advice = f"did you mean {close}?" if close else "`gpusched prices` lists what is sold"
            raise InputError(f"gpu: {name!r} is not a known GPU; {advice}")


def _is_timed_from_history(spec: JobSpec) -> bool:
    placement = spec.placement
    return spec.deadline is not None and not (placement.compute_s or placement.compute_s_by_gpu)


def _check_history(session: Session, spec: JobSpec, runs: Iterable[Entry | Variant]) -> None:
    for command in dict.fromkeys(run.command for run in runs):
        if not markets.has_run(session, work_digest(spec.model_copy(update={"command": command}))):
            name = _default_name(command)
            raise InputError(f"deadline: needs placement.compute_s, since `{name}` has not run yet")


def submit(runtime: Runtime, submission: Submission) -> Submitted:
    """Store the jobs. A repeated id adds nothing."""
    names = {part.origin.stage or "" for part in submission.stages}
    parts = [_checked(runtime, part, names) for part in submission.parts]
    while True:
        taken = [snapshot(runtime, part.spec, part.origin, part.upload) for part in parts]
        sized = [
            (replace(part, spec=with_upload_size(part.spec, each)), each.pointer)
            if each
            else (part, None)
            for part, each in zip(parts, taken, strict=True)
        ]
        try:
            notes = dict.fromkeys(note for each in taken if each for note in each.notes)
            return Submitted(_queue(runtime, submission, sized), list(notes))
        except _InputsRetired as retired:
            with suppress(ServiceError):  # whoever retired them may be deleting them too
                runtime.artifacts.remove(*retired.args)


def _checked(runtime: Runtime, part: Submission, stages: Collection[str]) -> Submission:
    """With ids in place of the names of the jobs that it comes after."""
    spec, origin = part.spec, part.origin
    try:
        check(runtime, spec, private=bool(origin.slots or origin.pool), batch=part.batch)
        if not (spec.sweep or part.batch) and (spec.max_running or spec.group_max_cost is not None):
            raise InputError("max_running and group_max_cost: are for a sweep; use max_cost")
        check_exports(runtime, spec)
        spec = dependencies.resolved(runtime, spec, stages, is_uploaded=part.upload is not None)
    except InputError as error:
        raise type(error)(f"stages.{origin.stage}: {error}") if origin.stage else error from None
    facts = {
        "reads_outputs": bool(spec.job_inputs),
        "has_common_path": bool(spec.reuse and spec.price_limit),
    }
    return replace(part, spec=spec, origin=origin.model_copy(update=facts))


def check_exports(runtime: Runtime, spec: JobSpec) -> None:
    store = runtime.settings.storage.rstrip("/")
    for rule in spec.exports:
        if any(f"{rule.dst}/".startswith(f"{store}/{name}/") for name in OWN_FOLDERS):
            raise InputError(
                f"outputs: {rule.dst} is inside the artifact store; choose another dst"
            )
        try:
            exports.check(rule)
        except ServiceError as error:
            raise InputError(f"outputs: {error}") from None


def snapshot(
    runtime: Runtime, spec: JobSpec, origin: SubmitContext, upload: Upload | None
) -> inputs.Snapshot | None:
    """Store the job's own inputs as they are now. None if it has none."""
    if not spec.own_inputs:
        return None
    settings, store, folder = runtime.settings, runtime.artifacts, origin.folder

    def choose(pointer: str) -> str:
        with runtime.db.read() as session:
            return snapshots.usable_pointer(session, pointer)

    def earlier() -> Sequence[str]:
        with runtime.db.read() as session:
            return snapshots.recent(session, SNAPSHOTS_TO_COPY_FROM, runtime.actor.name)

    def take() -> inputs.Snapshot:
        base, rules = Path(native(folder)) if folder else None, spec.own_inputs
        if upload:  # whose sender has read all but these
            base, rules = None, list(filter(input_files.stays_at_source, rules))
        ours = keys.Keys() if upload else keys.configured(settings)
        return inputs.snapshot(
            store.bucket,
            base,
            rules,
            settings.home,
            store.max_bytes,
            ours,
            choose,
            earlier,
            store.tracker,
            upload,
        )

    with suppress(Missing):  # the pointer was retired, and its folder deleted, in mid-write
        return take()
    return take()


def _queue(
    runtime: Runtime, submission: Submission, parts: Sequence[tuple[Submission, str | None]]
) -> list[QueuedJob]:
    """`parts` are the stages, or the submission itself, each with the pointer of its inputs."""
    now, owner = runtime.now(), runtime.actor.name
    rows = [(part, _rows(submission, part, pointer, owner, now)) for part, pointer in parts]
    if sum(len(each) for _, each in rows) > MAX_JOBS:
        raise InputError(f"stages: they make over {MAX_JOBS:,} jobs; split them")
    try:
        return _store(runtime, submission, rows, now)
    except IntegrityError:
        if not submission.may_repeat:
            raise
        return _store(runtime, submission, rows, now)  # another caller had the same id just now


def _rows(
    submission: Submission, part: Submission, pointer: str | None, owner: str, now: float
) -> list[Json]:
    spec, origin = part.spec, part.origin
    for_the_group = {"sweep", "sweep_samples", "sweep_seed", "group_max_cost"}
    for_the_group |= set() if origin.stage else {"max_running"}
    stored = spec.model_dump(mode="json", exclude_defaults=True, exclude=for_the_group)
    group_id = submission.id if submission.is_group else None
    shape = _shape(stored, origin, group_id, owner)
    stored_origin = origin.model_dump(mode="json", exclude_defaults=True)
    return [
        {
            "id": secrets.token_hex(6) if group_id else submission.id,
            "group_id": group_id,
            "owner": owner,
            "name": entry.name or _default_name(entry.command),
            "spec": stored | {"command": entry.command},
            "origin": stored_origin | dict(entry.origin),
            # Jobs of one shape share one estimate, and each command has its own history.
            "shape": _shape(stored | {"work": entry.command}, origin, group_id, owner)
            if _is_timed_from_history(spec)
            else shape,
            "inputs": pointer,
            "created_at": now,
        }
        for entry in part.entries()
    ]


def _store(
    runtime: Runtime,
    submission: Submission,
    parts: Sequence[tuple[Submission, list[Json]]],
    now: float,
) -> list[QueuedJob]:
    origin = submission.origin
    with runtime.db.write() as session:
        if any(part.spec.after or part.spec.inputs for part, _ in parts):
            # Or a parent could end, or the inputs be retired, between our read and our insert.
            jobs.lock_queue(session)
        for pointer in {rows[0]["inputs"] for _, rows in parts} - {None}:
            if snapshots.is_retired(session, pointer):
                raise _InputsRetired(pointer)
        if submission.may_repeat and (
            earlier := queued_before(runtime, session, submission.id, origin.request)
        ):
            return earlier
        if submission.pool and origin.pool:
            state = markets.state(session, origin.pool)
            state.private_pool = submission.pool.model_dump(mode="json")
            state.worker_host = origin.host  # the caller's keys and cluster commands are there
        if submission.is_group:
            _add_group(session, submission, runtime.actor.name, now)
        by_stage = {part.origin.stage: [row["id"] for row in rows] for part, rows in parts}
        for part, rows in parts:
            dependencies.add_jobs(session, rows, part.spec, by_stage, now, runtime.actor)
    if (wait_s := runtime.submissions.wait_for(runtime.now())) is not None:
        runtime.ask_for_match(wait_s)
    return [{"id": row["id"], "name": row["name"]} for _, rows in parts for row in rows]


def queued_before(
    runtime: Runtime, session: Session, id: str, request: str | None
) -> list[QueuedJob]:
    """The jobs of an earlier submission with this id. `request` is as `SubmitContext.request`."""
    if (holder := jobs.holder_of_id(session, id)) is None:
        return []
    if holder != runtime.actor.name:
        raise InputError(f"task_id: {id} is taken; choose another id")
    if not (earlier := jobs.members(session, [id])):
        raise InputError(f"task_id: {id} was removed; choose another id")
    if request not in (None, earlier[0].origin.get("request")):
        raise InputError("Idempotency-Key: was used for another job; use a new key for each job")
    return [{"id": job.id, "name": job.name} for job in earlier]


def _default_name(command: str) -> str:
    return one_line(commands.readable(command)[:60])


def with_upload_size(spec: JobSpec, snapshot: inputs.Snapshot) -> JobSpec:
    """What stays at its source reaches the machine as the setup's downloads do."""
    if spec.placement.upload_gb is not None:
        return spec
    sizes = {"upload_gb": round((snapshot.bytes - snapshot.source_bytes) / 1e9, 3)}
    if source_gb := round(snapshot.source_bytes / 1e9, 3):
        sizes["setup_download_gb"] = spec.placement.setup_download_gb + source_gb
    placement = spec.placement.model_copy(update=sizes)
    return spec.model_copy(update={"placement": placement})


def _shape(
    stored: Mapping[str, Any], origin: SubmitContext, group_id: str | None, owner: str
) -> str:
    """A hash of all that affects placement. Jobs with the same shape are ranked once."""
    placed = {key: value for key, value in stored.items() if key not in _NOT_FOR_PLACEMENT}
    places = [origin.host, origin.slots, origin.detected, origin.pool]
    private = places if origin.slots or origin.pool else None
    more = filter(None, [origin.stage, owner != DEFAULT_OWNER and [owner]])
    text = json.dumps([placed, private, group_id, *more], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _add_group(session: Session, submission: Submission, owner: str, now: float) -> None:
    spec = submission.spec
    session.add(
        Group(
            id=submission.id,
            owner=owner,
            name=spec.name or _default_name(spec.command),
            max_running=spec.max_running and min(spec.max_running, _LARGEST_INTEGER),
            max_cost=spec.group_max_cost,
            batch_key=submission.batch_key,
            created_at=now,
        )
    )
    session.flush()


def advice(runtime: Runtime, submission: Submission) -> list[str]:
    """Warnings about the fields, each given once however many stages it applies to."""
    found = (submit_warnings.warnings(runtime, p.spec, p.origin, p.pool) for p in submission.parts)
    return list(dict.fromkeys(warning for each in found for warning in each))


def receipt(
    runtime: Runtime, submission: Submission, queued: list[QueuedJob], warnings: Iterable[str]
) -> Added:
    spec = max((part.spec for part in submission.parts), key=lambda each: each.price_limit or 0)
    limits: Limits = {
        "max_price": usd(spec.max_price),
        "max_price_per_gpu": usd(spec.max_price_per_gpu),
        "max_cost": usd(spec.max_cost),
        "group_max_cost": usd(submission.spec.group_max_cost),
        "max_runtime_s": max_runtime_s(spec, runtime.now(), rental=spec.price_limit is not None),
    }
    shown = list(map(printable, warnings))
    return {"id": submission.id, "jobs": queued, "limits": limits, "warnings": shown}


def submit_message(
    runtime: Runtime, task_id: str, fields: Mapping[str, Any], *, patient: bool = False
) -> None:
    """Submit a job that came through the broker. An invalid one is stored as a failed job.

    With `patient`, an unknown parent raises NotFound instead: its message may still be queued.
    """
    job_id = job_id_for(task_id)
    try:
        submission = submission_of(*parse_stages(fields), lambda _: SubmitContext())
        submitted = submit(runtime, replace(submission, id=job_id, may_repeat=True))
        for warning in (*advice(runtime, submission), *submitted.notes):
            log.warning("%s", printable(warning), extra={"job_id": job_id})
    except InputError as error:
        if patient and isinstance(error, NotFound):
            raise
        with runtime.db.write() as session:
            jobs.lock_queue(session)
            if not jobs.holder_of_id(session, job_id):
                name, now = one_line(str(fields.get("name") or "invalid job")), runtime.now()
                job = Job(id=job_id, name=name, spec={}, origin={}, shape="", created_at=now)
                session.add(job)
                queue.finish(session, job, JobStatus.FAILED, str(error), now)
