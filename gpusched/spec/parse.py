"""Turns what a user gave into a job, or into one line that says what to fix."""

import dataclasses
import difflib
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gpusched.errors import InputError
from gpusched.spec.job import Cluster, JobSpec, PathRule, Placement
from gpusched.spec.sweep import unused_keys
from gpusched.spec.units import shown

MAX_TEXT_BYTES = 1_000_000
_AT_THE_TOP = "at the top, above the first table"
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")
_TABLES = {
    "": tuple(JobSpec.model_fields),
    "placement": tuple(Placement.model_fields),
    "cluster": tuple(Cluster.model_fields),
}
_PATH_FIELDS = tuple(field.name for field in dataclasses.fields(PathRule))
# What other tools call our fields, where the spelling alone would not lead there.
_ELSEWHERE = {
    "run": "command",
    "cmd": "command",
    "script": "command",
    "accelerators": "gpu",
    "gpu_type": "gpu",
    "num_gpus": "gpu_count",
    "budget": "max_cost",
    "timeout": "max_runtime",
    "spot": "kind",
    "use_spot": "kind",
    "workdir": "inputs",
    "environment": "env",
    "country": "regions",
    "num_samples": "sweep_samples",
    "samples": "sweep_samples",
    "seed": "sweep_seed",
    "depends_on": "after",
}


def parse_job(fields: Mapping[str, Any]) -> JobSpec:
    """A new job. A stored one loads by `JobSpec.model_validate`, whatever the time is."""
    try:
        spec = JobSpec.model_validate(fields)
    except ValidationError as invalid:
        # A misspelt field is often why another one is missing.
        first = min(invalid.errors(), key=lambda error: error["type"] not in _UNKNOWN)
        raise InputError(describe(first)) from None
    if spec.deadline is not None and spec.deadline <= time.time():
        when = datetime.fromtimestamp(spec.deadline, UTC)
        raise InputError(f"deadline: {when:%Y-%m-%d %H:%M} UTC is in the past; give a later one")
    if spec.image.startswith("-") or " " in spec.image:
        raise InputError(f"image: {shown(spec.image)} is not a name such as ghcr.io/me/mine:1")
    _refuse_strays(spec)
    spec = _with_gpu_count(spec)
    texts = (spec.command, spec.setup or "", *spec.env.values())
    if sum(len(text.encode()) for text in texts) > MAX_TEXT_BYTES:
        raise InputError("command, setup and env are over 1 MB together; send files as inputs")
    return spec


def _with_gpu_count(spec: JobSpec) -> JobSpec:
    """Reads a count after a GPU's name, as in Slurm's `gpu:a100:4` and SkyPilot's `A100:4`."""
    found = [re.fullmatch(r"(?:gpu:)?(.+?) ?: ?(\d{1,4})", name, re.I | re.A) for name in spec.gpu]
    counts = {int(each[2]) for each in found if each}
    if not counts:
        return spec
    if "gpu_count" in spec.model_fields_set:
        counts.add(spec.gpu_count)
    if len(counts) > 1 or not 0 < min(counts) <= 4096:
        given = " and ".join(map(str, sorted(counts)))
        raise InputError(f"gpu: asks for {given} GPUs; give one count from 1, here or in gpu_count")
    names = (each[1] if each else name for name, each in zip(spec.gpu, found, strict=True))
    named = tuple(dict.fromkeys(name for name in names if name.lower() != "gpu"))
    return spec.model_copy(update={"gpu": named, "gpu_count": min(counts)})


def _refuse_strays(spec: JobSpec) -> None:
    """In TOML a line added at the end joins the last table, and these two accept any key."""
    limits = [name for name in spec.env if "max_" in name]
    for table, keys in (("sweep", unused_keys(spec)), ("env", limits)):
        for key in keys:
            if key.replace("-", "_") in _TABLES[""]:
                raise InputError(f"{table}: {key} is a field of the job; put it {_AT_THE_TOP}")


def describe(error: ErrorDetails) -> str:
    path = [part for part in error["loc"] if isinstance(part, str) and part != "[key]"]
    field = ".".join(p if p.isidentifier() and len(p) < 60 else shown(p) for p in path)
    kind = error["type"]
    if kind in _UNKNOWN:
        problem = "unknown field" + _hint(path[0] if len(path) > 1 else "", path[-1])
    elif kind == "missing":
        problem = "is required"
    elif kind == "value_error":
        problem = str(error["ctx"]["error"])
    elif kind in ("model_type", "dict_type"):
        problem = f"expected a table of fields, not {shown(error['input'])}"
    elif kind.startswith("bool_"):
        problem = f"expected true or false, not {shown(error['input'])}"
    else:
        rule = error["msg"].partition(" ")[2]  # drops pydantic's "Input" or "String"
        problem = f"{rule}, not {shown(error['input'])}"
    return f"{field}: {problem}" if field else problem


def _hint(table: str, name: str) -> str:
    name = name[:80]
    if table not in _TABLES:
        homes = dict.fromkeys(_TABLES[""], "") | dict.fromkeys(_PATH_FIELDS, table)
    else:
        homes = {field: home for home, fields in _TABLES.items() for field in fields}
    close = difflib.get_close_matches(_ELSEWHERE.get(name, name.rpartition(".")[2]), homes, 1, 0.7)
    if not close:
        return "; see docs/jobs.md for the fields"
    home = homes[close[0]]
    if home == table:
        return f"; did you mean {close[0]}?"
    where = f"under [{home}]" if home else _AT_THE_TOP
    return f"; did you mean {close[0]}, {where}?"
