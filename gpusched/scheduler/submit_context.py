"""Where a job came from, which is stored beside its spec."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gpusched.placement.offer import Offer
from gpusched.providers.local import AUTO
from gpusched.providers.local.adapter import slot_offers
from gpusched.settings import is_ours
from gpusched.spec.pools import PoolConfig
from gpusched.spec.source import Source

# What a job on the caller's own machine needs to find the caller's interpreter and libraries.
TOOLCHAIN = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "LD_LIBRARY_PATH")


class SubmitContext(BaseModel, frozen=True):
    host: str | None = None  # None for a job that came through the broker alone
    folder: str | None = None
    environment_file: str | None = None
    subfolder: str | None = None  # keeps the outputs of a sweep's runs apart
    params: dict[str, Any] = {}  # its values in a sweep
    log_file: str | None = None
    slots: tuple[str, ...] = ()  # local slots that came with the job, its only place to run
    detected: bool = False  # the slots were idle GPUs, to be left alone if someone else comes
    pool: str | None = None  # a private pool, likewise its only place
    gcp_project: str | None = None  # the only project that may be billed for it
    stage: str | None = None  # its name in a pipeline
    reads_outputs: bool = False  # some of its inputs are other jobs' outputs
    # Its work folder has the path that all such jobs have on a rental, so they can share a setup.
    has_common_path: bool = False
    file: str | None = None  # the job file, which `retry --update` reads again
    flags: tuple[str, ...] = ()  # the fields that were given beside that file
    sent_from: Source | None = None  # for a job that came through the API, in place of those
    request: str | None = None  # a hash of that request, which a repeat must match
    earlier_inputs: tuple[str, ...] = ()  # before updates that leave its setup valid
    setup_round: int = 0  # raised to have the setup run again
    trial: bool = False  # made by `doctor --rent`: one machine only, checked before its teardown

    @property
    def source(self) -> Source | None:
        if self.host is None or self.folder is None:
            return None
        place: dict[str, Any] = {"host": self.host, "folder": self.folder}
        return Source.model_construct(**place, file=self.file, flags=self.flags)

    def slot_offers(self) -> list[Offer]:
        mark = {AUTO: "yes"} if self.detected else {}
        offers = slot_offers(self.host or "", self.slots)
        return [replace(offer, details={**offer.details, **mark}) for offer in offers]

    def environment(self) -> dict[str, str]:
        if self.environment_file is None:
            return {}
        stored: dict[str, str] = json.loads(Path(self.environment_file).read_text())
        return stored


def private_pool_name(pool: PoolConfig, host: str) -> str:
    """The same for the same settings, and never one that config.toml could hold."""
    digest = hashlib.sha256(f"{host} {pool.model_dump_json()}".encode()).hexdigest()
    return f"{pool.type}@{digest[:12]}"


def store_environment(home: Path, environment: Mapping[str, str]) -> str:
    """In a private file on this host, since it may hold the user's tokens for other services."""
    text = json.dumps({k: v for k, v in sorted(environment.items()) if not is_ours(k)})
    path = home / "environments" / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json"
    try:
        os.utime(path)  # keeps it from being pruned before its job is stored
    except FileNotFoundError:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(4).hex()}")
        draft.write_text(text)
        draft.replace(path)
    return str(path)
