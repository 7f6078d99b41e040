"""Submitting through the API. The server reads none of its own files for such a job."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from gpusched import protocol
from gpusched.artifacts import incoming, input_files
from gpusched.artifacts.incoming import Upload
from gpusched.artifacts.trees import Entry
from gpusched.errors import InputError
from gpusched.results import Added, PartStatus
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import submit
from gpusched.services.secrets import require_secrets
from gpusched.spec import JobSpec
from gpusched.spec.stages import parse_stages
from gpusched.text import job_id_for

URL_LIFETIME_S = 3600


def add(runtime: Runtime, request: protocol.AddJob, idempotency_key: str | None) -> Added:
    """A repeat of a request with the same key adds nothing, and gives the same jobs."""
    id = digest = None
    if request.task_id:
        id = job_id_for(request.task_id)
    elif idempotency_key:
        id, digest = _hash(runtime.actor.name, idempotency_key)[:12], _hash(request.model_dump())
    try:
        return _add(runtime, request, id, digest)
    except InputError:  # a deadline may have passed, say, since the first request was taken
        with runtime.db.read() as session:
            if id and (jobs := submit.queued_before(runtime, session, id, digest)):
                return {"id": id, "jobs": jobs}
        raise


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


def _add(runtime: Runtime, request: protocol.AddJob, id: str | None, digest: str | None) -> Added:
    origin = SubmitContext(sent_from=request.source, request=digest)
    submission = submit.submission_of(*parse_stages(request.job), lambda _: origin)
    if request.runs and (submission.spec.sweep or submission.stages):
        raise InputError("runs: cannot be given with a sweep or with stages")

    def with_upload(part: submit.Submission) -> submit.Submission:
        upload = upload_for(runtime, part.spec, request.inputs, part.origin.stage or "")
        return replace(part, upload=upload)

    submission = replace(
        with_upload(submission),
        stages=list(map(with_upload, submission.stages)),
        id=id or submission.id,
        may_repeat=id is not None,
        batch=submit.entries_of(request.runs) if request.runs else None,
    )
    if request.needs_secrets:
        require_secrets(runtime, [part.spec for part in submission.parts])
    advised = submit.advice(runtime, submission)
    submitted = submit.submit(runtime, submission)
    return submit.receipt(runtime, submission, submitted.jobs, [*advised, *submitted.notes])


def upload_for(
    runtime: Runtime, spec: JobSpec, sent: Sequence[protocol.Inputs], name: str
) -> Upload:
    """The files that were sent for the stage or the job of this name."""
    files = next((each.files for each in sent if name in each.of), None)
    paths = [rule.src for rule in spec.own_inputs if not input_files.stays_at_source(rule)]
    if files is None and paths:
        raise InputError(f"inputs: {paths[0]!r} is on your computer, so its files must be uploaded")
    if files and not paths:
        raise InputError("inputs: files were sent, and the job's own inputs name none")
    entries = [
        Entry(f.path, f.kind, f.size, f.executable, 0, f.target, f.blob or "", f.offset, f.version)
        for f in files or ()
    ]
    return Upload(runtime.actor.name, entries)


def part_status(runtime: Runtime, blob: str, sha256: str, size: int) -> PartStatus:
    bucket, key = runtime.artifacts.bucket, incoming.part_key(runtime.actor.name, blob, sha256)
    if incoming.has(bucket, key, size):
        return {"is_stored": True, "url": None}
    url = bucket.sign("PUT", [key], URL_LIFETIME_S)[0] if bucket.can_sign else None
    return {"is_stored": False, "url": url}


def store_part(runtime: Runtime, blob: str, sha256: str, data: bytes) -> None:
    incoming.store_part(runtime.artifacts.bucket, runtime.actor.name, blob, sha256, data)


def join_parts(runtime: Runtime, name: str, blob: protocol.Blob) -> None:
    parts = [(part.sha256, part.size) for part in blob.parts]
    input_files.check_size(1, sum(size for _, size in parts), runtime.artifacts.max_bytes)
    incoming.join_parts(runtime.artifacts.bucket, runtime.actor.name, name, parts)
