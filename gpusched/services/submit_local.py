"""Submitting from the caller's machine: its job file, working folder and environment."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpusched.artifacts.bucket import NotSetUp
from gpusched.errors import InputError
from gpusched.placement.budgets import max_runtime_s
from gpusched.results import Added, Limits
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import TOOLCHAIN, SubmitContext, store_environment
from gpusched.services.caller import Caller, writing_in
from gpusched.services.secrets import missing_secrets
from gpusched.services.submit import Submission, advice, submission_of, submit
from gpusched.services.views import usd
from gpusched.spec import JobSpec, read_job_file
from gpusched.spec.fields import respelled
from gpusched.spec.stages import parse_stages
from gpusched.text import portable, printable

log = logging.getLogger(__name__)

STORE_CHECK_LIFE_S = 600
JobFile = str | os.PathLike[str] | None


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
    return min(stages.values(), key=lambda each: each.price_limit is None, default=spec)


def prepare(caller: Caller, file: JobFile, fields: Mapping[str, Any]) -> Submission:
    """Parse a job and give it an id. Nothing is queued until `send`."""
    spec, stages, folder = read_specs(file, fields)
    toolchain = {name: os.environ[name] for name in TOOLCHAIN if name in os.environ}
    source = (
        {"file": portable(Path(file).absolute()), "flags": tuple(respelled(fields))} if file else {}
    )

    def origin_of(spec: JobSpec) -> SubmitContext:
        needs_no_gpu_here = spec.providers == ("local",) and spec.gpu_count == 0
        slots = ("",) * (os.cpu_count() or 1) if needs_no_gpu_here else ()
        return context_in(caller.unchecked, folder, toolchain, slots=slots, **source)

    return submission_of(spec, stages, origin_of)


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
    specs = [part.spec for part in submission.stages or [submission]]
    advised = advice(runtime, submission) if advise else []
    advised += _check_store(runtime, any(spec.own_inputs for spec in specs))
    submitted = submit(runtime, submission)
    warnings = [printable(warning) for warning in (*advised, *submitted.notes)]
    for warning in warnings:
        log.warning("note: %s", warning)
    limits = _limits(max(specs, key=lambda each: each.price_limit or 0), runtime.now())
    limits["group_max_cost"] = usd(submission.spec.group_max_cost)
    return {"id": submission.id, "jobs": submitted.jobs, "limits": limits, "warnings": warnings}


def require_secrets(caller: Caller, submission: Submission) -> None:
    """For a job that is to run now. One that is only queued gets a warning instead."""
    with writing_in(caller.settings.home):
        for part in submission.stages or [submission]:
            if missing := missing_secrets(caller.runtime, part.spec):
                raise InputError(missing[0])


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


def _limits(spec: JobSpec, now: float) -> Limits:
    return {
        "max_price": usd(spec.max_price),
        "max_price_per_gpu": usd(spec.max_price_per_gpu),
        "max_cost": usd(spec.max_cost),
        "group_max_cost": usd(spec.group_max_cost),
        "max_runtime_s": max_runtime_s(spec, now, rental=spec.price_limit is not None),
    }
