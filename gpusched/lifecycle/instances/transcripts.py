"""A trial job's calls to its provider, redacted and kept with the job's artifacts.

Any worker may make them, so the artifact store is where they meet.
"""

import json
import logging
import secrets
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpusched.files import PARTIAL
from gpusched.providers import recording
from gpusched.providers.redaction import redact
from gpusched.runtime import Runtime
from gpusched.store.models import Job

log = logging.getLogger(__name__)

Call = dict[str, Any]


def recorded(runtime: Runtime, job: Job) -> AbstractContextManager[None]:
    """Store the calls that this thread makes meanwhile, if the job is a trial."""

    def keep(exchange: recording.Exchange) -> None:
        try:
            store(runtime, job.id, [redacted(runtime, exchange)])
        except Exception:  # the reply may name a machine that now bills, so it must get through
            log.exception("a call is missing from the transcript", extra={"job_id": job.id})

    return recording.listening(keep) if job.origin.get("trial") else nullcontext()


def redacted(runtime: Runtime, exchange: recording.Exchange) -> Call:
    call = redact(exchange, runtime.ssh_keys[1], runtime.settings.private_values())
    return {"at": round(runtime.now(), 3), **call}


def store(runtime: Runtime, job_id: str, calls: list[Call]) -> None:
    key = f"{_folder(job_id)}/{secrets.token_hex(8)}.json"
    runtime.artifacts.bucket.write(key, [json.dumps(calls).encode()])


def read(runtime: Runtime, job_id: str) -> list[Call]:
    """Oldest first."""
    bucket = runtime.artifacts.bucket
    whole = (key for key in bucket.keys(_folder(job_id)) if f"/{PARTIAL}" not in key)
    calls = (call for key in whole for call in json.loads(bucket.read(key)))
    return sorted(calls, key=lambda call: call["at"])


def _folder(job_id: str) -> str:
    return f"jobs/{job_id}/transcript"
