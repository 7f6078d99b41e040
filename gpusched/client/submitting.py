"""From a caller's file and fields to a submission."""

import os
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gpusched.client.views import View, usd
from gpusched.errors import InputError
from gpusched.lifecycle.origin import TOOLCHAIN, Origin, store_environment
from gpusched.lifecycle.runtime import Runtime
from gpusched.market.budgets import max_runtime_s
from gpusched.settings import Settings
from gpusched.spec import JobSpec, parse_job, read_job_file
from gpusched.spec.fields import pairs

JobFile = str | os.PathLike[str] | None
_TABLES = ("placement", "cluster", "env", "sweep")


def read_spec(file: JobFile, fields: Mapping[str, Any]) -> tuple[JobSpec, Path]:
    """The job, with `fields` laid over the file's, and the folder that its paths start from."""
    if file is None:
        return parse_job(fields), Path.cwd()
    given = {str(key).replace("-", "_"): value for key, value in read_job_file(Path(file)).items()}
    merged = given | dict(fields)
    for table in _TABLES:
        if isinstance(given.get(table), Mapping) and table in fields:
            laid_over = pairs(fields[table])
            if table == "sweep" and laid_over is not fields[table]:
                laid_over = {key: text.split(",") for key, text in laid_over.items()}
            merged[table] = {**given[table], **laid_over}
    return parse_job(merged), Path(file).absolute().parent


def origin_of(runtime: Runtime, spec: JobSpec, folder: Path) -> Origin:
    toolchain = {name: os.environ[name] for name in TOOLCHAIN if name in os.environ}
    needs_no_gpu_here = spec.providers == ("local",) and spec.gpu_count == 0
    return Origin(
        host=runtime.host,
        folder=str(folder),
        environment_file=store_environment(runtime.settings.home, toolchain),
        slots=("",) * (os.cpu_count() or 1) if needs_no_gpu_here else (),
    )


def require_shared_stores(settings: Settings) -> None:
    """Workers behind a broker would never see a job, or its inputs, in this machine's files."""
    if settings.broker_url is None or settings.broker.startswith("filesystem"):
        return
    missing = None
    if settings.database_url is None:
        missing = "GPUSCHED_DATABASE_URL"
    elif settings.storage_url is None and not _is_this_machine(urlsplit(settings.broker).hostname):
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
