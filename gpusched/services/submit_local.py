"""Submitting from the caller's machine: its job file, working folder and environment."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpusched.artifacts.bucket import NotSetUp
from gpusched.results import Added
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import TOOLCHAIN, SubmitContext, store_environment
from gpusched.services.caller import Caller, writing_in
from gpusched.services.submit import Submission, advice, receipt, submission_of, submit
from gpusched.spec import JobSpec
from gpusched.spec.source import JobFile, Source, read_specs
from gpusched.text import portable

log = logging.getLogger(__name__)

STORE_CHECK_LIFE_S = 600


def prepare(caller: Caller, file: JobFile, fields: Mapping[str, Any]) -> Submission:
    """Parse a job and give it an id. Nothing is queued until `send`."""
    spec, stages, folder, notes = read_specs(file, fields)
    toolchain = {name: os.environ[name] for name in TOOLCHAIN if name in os.environ}
    source = Source.here(file, folder, fields)

    def origin_of(spec: JobSpec) -> SubmitContext:
        needs_no_gpu_here = spec.providers == ("local",) and spec.gpu_count == 0
        slots = ("",) * (os.cpu_count() or 1) if needs_no_gpu_here else ()
        return context_in(
            caller.unchecked, folder, toolchain, slots=slots, file=source.file, flags=source.flags
        )

    return replace(submission_of(spec, stages, origin_of), notes=notes)


def context_in(
    runtime: Runtime, folder: Path, environment: Mapping[str, str], **place: Any
) -> SubmitContext:
    """The context of jobs that are submitted from this folder, with this environment."""
    variables = {name: portable(value) for name, value in environment.items()}
    with writing_in(runtime.settings.home):
        file = store_environment(runtime.settings.home, variables)
    return SubmitContext(
        host=runtime.host, folder=portable(folder), environment_file=portable(file), **place
    )


def send(caller: Caller, submission: Submission, *, advise: bool = True) -> Added:
    """Queue the jobs and log warnings. Turn `advise` off if the user did not write the fields."""
    caller.require_shared_stores()
    with writing_in(caller.settings.home):
        runtime = caller.runtime
        runtime.celery  # noqa: B018  (rejects a bad broker URL before the job is stored)
        caller.warn_if_workers_differ()
    advised = [*submission.notes, *(advice(runtime, submission) if advise else ())]
    advised += _check_store(runtime, any(part.spec.own_inputs for part in submission.parts))
    submitted = submit(runtime, submission)
    added = receipt(runtime, submission, submitted.jobs, [*advised, *submitted.notes])
    for warning in added["warnings"]:
        log.warning("note: %s", warning)
    return added


def _check_store(runtime: Runtime, has_inputs: bool) -> list[str]:
    """A producer that sends no inputs need not have the bucket's keys, so that is only a note."""
    if runtime.artifacts.bucket.folder is None:
        try:
            runtime.artifacts.check(unless_within_s=STORE_CHECK_LIFE_S)
        except NotSetUp as error:
            if has_inputs:
                raise
            return [f"{error}; the workers need that, and so do `logs` and `fetch`"]
    return []
