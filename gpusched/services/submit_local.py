"""Submitting from the caller's machine: its job file, working folder and environment."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gpusched.artifacts.bucket import NotSetUp
from gpusched.errors import InputError
from gpusched.placement.budgets import max_runtime_s
from gpusched.results import Added, Limits
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import TOOLCHAIN, SubmitContext, store_environment
from gpusched.services import submit_warnings
from gpusched.services.caller import Caller, writing_in
from gpusched.services.submit import Submission, submit
from gpusched.services.views import usd
from gpusched.spec import JobSpec, parse_job, read_job_file
from gpusched.spec.fields import pairs, respelled
from gpusched.spec.sweep import sweep_lists
from gpusched.text import portable, printable

log = logging.getLogger(__name__)

STORE_CHECK_LIFE_S = 600
JobFile = str | os.PathLike[str] | None
_TABLES: dict[str, Callable[[Any], Mapping[str, Any]]] = {
    "placement": respelled,
    "cluster": respelled,
    "env": pairs,
    "sweep": sweep_lists,
}


def read_spec(file: JobFile, fields: Mapping[str, Any]) -> tuple[JobSpec, Path]:
    """The job, with `fields` overriding the file's, and the base folder of its relative paths."""
    if file is None:
        return parse_job(fields), Path.cwd()
    given, over = respelled(read_job_file(Path(file))), respelled(fields)
    merged = given | over
    for table, read in _TABLES.items():
        if table in given and table in over:
            try:
                merged[table] = {**read(given[table]), **read(over[table])}
            except InputError as error:
                raise InputError(f"{table}: {error}") from None
    return parse_job(merged), Path(file).absolute().parent


def prepare(caller: Caller, file: JobFile, fields: Mapping[str, Any]) -> Submission:
    """Parse a job and give it an id. Nothing is queued until `send`."""
    spec, folder = read_spec(file, fields)
    toolchain = {name: os.environ[name] for name in TOOLCHAIN if name in os.environ}
    needs_no_gpu_here = spec.providers == ("local",) and spec.gpu_count == 0
    slots = ("",) * (os.cpu_count() or 1) if needs_no_gpu_here else ()
    return Submission(spec, context_in(caller.unchecked, folder, toolchain, slots=slots))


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


def add(caller: Caller, file: JobFile, fields: Mapping[str, Any]) -> Added:
    return send(caller, prepare(caller, file, fields))


def send(caller: Caller, submission: Submission, *, advise: bool = True) -> Added:
    """Queue the jobs and log warnings. Turn `advise` off if the user did not write the fields."""
    caller.require_shared_stores()
    with writing_in(caller.settings.home):
        runtime = caller.runtime
        runtime.celery  # noqa: B018  (rejects a bad broker URL before the job is stored)
        caller.warn_if_workers_differ()
    spec, origin, pool = submission.spec, submission.origin, submission.pool
    advised = submit_warnings.warnings(runtime, spec, origin, pool) if advise else []
    advised += _check_store(runtime, spec)
    submitted = submit(runtime, submission)
    warnings = [printable(warning) for warning in (*advised, *submitted.notes)]
    for warning in warnings:
        log.warning("note: %s", warning)
    limits = _limits(spec, runtime.now())
    return {"id": submission.id, "jobs": submitted.jobs, "limits": limits, "warnings": warnings}


def _check_store(runtime: Runtime, spec: JobSpec) -> list[str]:
    """A producer that sends no inputs need not have the bucket's keys, so that is only a note."""
    if runtime.artifacts.bucket.folder is None:
        try:
            runtime.artifacts.check(unless_within_s=STORE_CHECK_LIFE_S)
        except NotSetUp as error:
            if spec.inputs:
                raise
            return [f"{error}; the workers need that, and so do `logs` and `fetch`"]
    return []


def _limits(spec: JobSpec, now: float) -> Limits:
    return {
        "max_price": usd(spec.max_price),
        "max_cost": usd(spec.max_cost),
        "group_max_cost": usd(spec.group_max_cost),
        "max_runtime_s": max_runtime_s(spec, now, rental=spec.max_price is not None),
    }
