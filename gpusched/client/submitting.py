"""From a caller's file and fields to a submission."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from gpusched.errors import InputError, ServiceError
from gpusched.messaging.broker import split_url
from gpusched.placement.budgets import max_runtime_s
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import TOOLCHAIN, SubmitContext, store_environment
from gpusched.services import submit_warnings
from gpusched.services.submit import Submission, submit
from gpusched.services.views import View, usd
from gpusched.settings import SECRET_PREFIX, Settings, job_secrets, revealed, variable_of
from gpusched.spec import JobSpec, parse_job, read_job_file
from gpusched.spec.fields import pairs, respelled
from gpusched.spec.sweep import sweep_lists
from gpusched.text import portable, printable

log = logging.getLogger(__name__)

JobFile = str | os.PathLike[str] | None
_NOT_FOR_WORKERS = {"home", "gcp_max_price", "web_basic_auth"}
_TABLES: dict[str, Callable[[Any], Mapping[str, Any]]] = {
    "placement": respelled,
    "cluster": respelled,
    "env": pairs,
    "sweep": sweep_lists,
}


def read_spec(file: JobFile, fields: Mapping[str, Any]) -> tuple[JobSpec, Path]:
    """The job, with `fields` laid over the file's, and the folder that its paths start from."""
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


def origin_of(runtime: Runtime, spec: JobSpec, folder: Path) -> SubmitContext:
    toolchain = {name: os.environ[name] for name in TOOLCHAIN if name in os.environ}
    needs_no_gpu_here = spec.providers == ("local",) and spec.gpu_count == 0
    slots = ("",) * (os.cpu_count() or 1) if needs_no_gpu_here else ()
    return origin_in(runtime, folder, toolchain, slots=slots)


def origin_in(
    runtime: Runtime, folder: Path, environment: Mapping[str, str], **place: Any
) -> SubmitContext:
    """For jobs that come from this folder of this host, with this environment."""
    variables = {name: portable(value) for name, value in environment.items()}
    with writing_in(runtime.settings.home):
        file = store_environment(runtime.settings.home, variables)
    return SubmitContext(
        host=runtime.host, folder=portable(folder), environment_file=portable(file), **place
    )


@contextmanager
def writing_in(home: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServiceError(
            f"cannot write in {home}: {error.strerror}; mend that, or set GPUSCHED_HOME to"
            " another folder"
        ) from None


def submit_and_warn(runtime: Runtime, submission: Submission, *, advise: bool) -> View:
    spec, origin, pool = submission.spec, submission.origin, submission.pool
    advised = submit_warnings.warnings(runtime, spec, origin, pool) if advise else []
    submitted = submit(runtime, submission)
    warnings = [printable(warning) for warning in (*advised, *submitted.notes)]
    for warning in warnings:
        log.warning("note: %s", warning)
    limits = limits_view(spec, runtime.now())
    return {"id": submission.id, "jobs": submitted.jobs, "limits": limits, "warnings": warnings}


def require_shared_stores(settings: Settings) -> None:
    """Workers behind a broker would never see a job, or its inputs, in this machine's files."""
    if settings.broker_url is None or settings.broker.startswith("filesystem"):
        return
    broker = split_url(settings.broker)
    missing = None
    if settings.database_url is None:
        missing = "GPUSCHED_DATABASE_URL"
    elif settings.storage_url is None and not _is_this_machine(broker.hostname):
        missing = "GPUSCHED_STORAGE_URL"
    if missing:
        raise InputError(
            f"GPUSCHED_BROKER_URL is set and {missing} is not: set it as the workers have it, "
            'or use send_task("gpusched.launch"), which needs only the broker'
        )


def _is_this_machine(host: str | None) -> bool:
    try:
        return host in (None, "localhost") or ip_address(host or "").is_loopback
    except ValueError:
        return False


def limits_view(spec: JobSpec, now: float) -> View:
    return {
        "max_price": usd(spec.max_price),
        "max_cost": usd(spec.max_cost),
        "group_max_cost": usd(spec.group_max_cost),
        "max_runtime_s": max_runtime_s(spec, now, rental=spec.max_price is not None),
    }


def fingerprints(settings: Settings) -> dict[str, str]:
    """16 bits for each setting and secret: enough to notice a change, and no way back to a key."""
    values = {SECRET_PREFIX + name: value for name, value in job_secrets().items()}
    for name, value in settings.model_dump(exclude=_NOT_FOR_WORKERS).items():
        values[variable_of(name)] = revealed(value)
    return {name: hashlib.sha256(ascii(v).encode()).hexdigest()[:4] for name, v in values.items()}
