"""Many commands over slots of the caller's own machine."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpusched.errors import InputError
from gpusched.lifecycle.origin import Origin, store_environment
from gpusched.lifecycle.runtime import Runtime
from gpusched.lifecycle.submit import Entry, Submission
from gpusched.providers.local import AUTO, Local, slot_offers
from gpusched.spec import parse_job
from gpusched.spec.sweep import MAX_JOBS


def batch_key(commands: Sequence[str], slots: Sequence[str] | None, save_dir: Path) -> str:
    call = [list(commands), slots, str(save_dir), os.getcwd()]
    return hashlib.sha256(json.dumps(call).encode()).hexdigest()


def _slots(runtime: Runtime, given: Sequence[str] | None) -> tuple[str, ...]:
    slots = tuple(given or runtime.settings.local_gpus or [AUTO])
    if slots == (AUTO,):
        scan = Local(runtime.host, slots, runtime.settings.home / "runs").offers([])
        slots = tuple(offer.details["slot"] for offer in scan.offers)
        if not slots:
            why = "; ".join(scan.notes) or "no GPU was found"
            raise InputError(f"available_gpus: {why}; name the slots, such as 0 1")
    slot_offers(runtime.host, slots)  # refuses a malformed one
    return slots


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
    if "command" in fields or "sweep" in fields:
        raise InputError("a batch takes its commands as a list, not as command or sweep")
    spec = parse_job({"name": "queue", "gpu_count": 0, **fields, "command": commands[0]})
    origin = Origin(
        host=runtime.host,
        folder=os.getcwd(),
        environment_file=store_environment(runtime.settings.home, os.environ),
        slots=_slots(runtime, given_slots),
    )
    try:
        save_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"save_dir: {save_dir}: {error.strerror}") from None
    submission = Submission(spec, origin, batch_key=batch_key(commands, given_slots, save_dir))
    digits = len(str(len(commands)))
    entries = [
        Entry(None, command, {"log_file": str(save_dir / f"job_{submission.id}_{n:0{digits}}.log")})
        for n, command in enumerate(commands, 1)
    ]
    return replace(submission, batch=entries)
