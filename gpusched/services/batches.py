"""Batches: many commands that run in the caller's folder, on its GPU slots or a private pool."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpusched.errors import InputError
from gpusched.providers.base import ProviderError
from gpusched.providers.local import AUTO, nvml
from gpusched.providers.local.adapter import Local, busy_gpus, slot_offers
from gpusched.results import Added
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import private_pool_name
from gpusched.services.caller import Caller
from gpusched.services.submit import Entry, Submission
from gpusched.services.submit_local import context_in, send
from gpusched.spec import JobSpec, parse_job
from gpusched.spec.pools import PoolConfig, slot_devices
from gpusched.spec.sweep_values import MAX_JOBS
from gpusched.store import jobs
from gpusched.text import one_line, portable

log = logging.getLogger(__name__)

LONGEST_NAME = 200
# A batch's commands run in place, side by side, and on its own slots only.
_NOT_FOR_BATCHES = (
    *("command", "sweep", "inputs", "checkpoint"),
    *("providers", "gpu", "max_price", "volume"),
)


def queue(
    caller: Caller,
    commands: Sequence[str],
    available_gpus: Sequence[str | int] | None,
    save_dir: str | os.PathLike[str],
    fields: Mapping[str, Any],
    *,
    resume: bool = False,
) -> Added:
    """Queue a batch, or with `resume` find the latest one that the same call queued."""
    if isinstance(commands, str) or isinstance(available_gpus, str):
        raise InputError("commands and available_gpus: give lists, not one string")
    slots = [str(slot) for slot in available_gpus] if available_gpus else None
    folder = Path(save_dir).absolute()
    if not resume:
        return send(caller, batch(caller.runtime, commands, slots, folder, fields))
    with caller.runtime.db.read() as session:
        group = jobs.latest_batch(session, batch_key(commands, slots, folder, fields))
        members = jobs.members(session, [group.id]) if group else []
    if group is None or not members:
        raise InputError("resume: no batch has these commands, slots, fields and folders")
    return {"id": group.id, "jobs": [{"id": job.id, "name": job.name} for job in members]}


def batch_key(
    commands: Sequence[str], slots: Sequence[str] | None, save_dir: Path, fields: Mapping[str, Any]
) -> str:
    call = [list(commands), slots, save_dir, os.getcwd(), sorted(fields.items())]
    return hashlib.sha256(json.dumps(call, default=str).encode()).hexdigest()


def in_place(
    runtime: Runtime,
    spec: JobSpec,
    environment: Mapping[str, str],
    pool: PoolConfig | None = None,
    **place: Any,
) -> Submission:
    """A submission from the caller's working folder, optionally to a pool of its own."""
    name = private_pool_name(pool, runtime.host) if pool else None
    context = context_in(runtime, Path.cwd(), environment, pool=name, **place)
    return Submission(spec, context, pool=pool)


def on_local_gpus(runtime: Runtime, spec: JobSpec, words: Sequence[str], field: str) -> Submission:
    """`words` are slots, or `auto`. Errors name `field` as their source."""
    slots = tuple(slot for word in words for slot in word.split() or [""])
    if detected := slots == (AUTO,):
        slots = _idle_slots(runtime, max(spec.gpu_count, 1), field)
    try:
        offers = slot_offers(runtime.host, slots)
    except InputError as error:
        raise InputError(f"{field}: {error}") from None
    if all((offer.gpu_count or 0) < spec.gpu_count for offer in offers):
        raise InputError(
            f"{field}: no slot has {spec.gpu_count} GPUs; join them by commas, as in 0,1"
        )
    if not detected:
        _warn_of_others(runtime, {device for slot in slots for device in slot_devices(slot)})
    return in_place(runtime, spec, os.environ, slots=slots, detected=detected)


def _idle_slots(runtime: Runtime, size: int, field: str) -> tuple[str, ...]:
    scan = Local(runtime.host, [AUTO], runtime.settings.home / "runs").offers([])
    idle = [offer.details["slot"] for offer in scan.offers]
    if len(idle) < size:
        why = "; ".join(scan.notes) or f"{len(idle)} GPUs were found, and a job needs {size}"
        raise InputError(f"{field}: {why}; name the slots, such as 0 1")
    return tuple(",".join(idle[at : at + size]) for at in range(0, len(idle) - size + 1, size))


def _warn_of_others(runtime: Runtime, devices: set[str]) -> None:
    with suppress(ProviderError):
        for index in sorted(devices & busy_gpus((runtime.settings.home / "runs").resolve())):
            log.warning("GPU %s is in use by another program; `auto` would leave it alone", index)


def _default_slots(runtime: Runtime) -> Sequence[str]:
    if runtime.settings.local_gpus:
        return runtime.settings.local_gpus
    with suppress(ProviderError):
        if nvml.gpus():
            return [AUTO]
    # As in gpuqueue; other makers' GPUs cannot be detected.
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")


def batch(
    runtime: Runtime,
    commands: Sequence[str],
    given_slots: Sequence[str] | None,
    save_dir: Path,
    fields: Mapping[str, Any],
) -> Submission:
    if not 1 <= len(commands) <= MAX_JOBS:
        raise InputError(f"commands: give from 1 to {MAX_JOBS:,}, not {len(commands):,}")
    for command in commands:
        parse_job({"command": command})
    for field in _NOT_FOR_BATCHES:
        if field in fields:
            raise InputError(
                f"{field}: cannot be used with a batch of commands; use `gpusched run`"
            )
    spec = parse_job({"name": "queue", "gpu_count": 0, **fields, "command": commands[0]})
    slots = given_slots or _default_slots(runtime)
    submission = on_local_gpus(runtime, spec, slots, "available_gpus")
    try:
        save_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"save_dir: {save_dir}: {error.strerror}") from None
    if not os.access(save_dir, os.W_OK):
        raise InputError(f"save_dir: {save_dir} cannot be written; choose another")
    key = batch_key(commands, given_slots, save_dir, fields)
    digits = len(str(len(commands)))
    entries = [
        # The end of a long command, since that is where the commands of a batch tend to differ.
        Entry(
            one_line(command, LONGEST_NAME),
            command,
            {"log_file": portable(save_dir / f"job_{submission.id}_{n:0{digits}}.log")},
        )
        for n, command in enumerate(commands, 1)
    ]
    return replace(submission, batch=entries, batch_key=key)
