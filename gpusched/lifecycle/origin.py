"""Where a job came from, which is stored beside its spec."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from gpusched.settings import is_ours

# What a job on the caller's own machine needs to find the caller's interpreter and libraries.
TOOLCHAIN = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "LD_LIBRARY_PATH")


class Origin(BaseModel, frozen=True):
    host: str | None = None  # None for a job that came through the broker alone
    folder: str | None = None
    environment_file: str | None = None
    subfolder: str | None = None  # keeps the outputs of a sweep's runs apart
    log_file: str | None = None
    slots: tuple[str, ...] = ()  # local slots that came with the job, its only place to run
    pool: str | None = None  # likewise a private pool

    def environment(self) -> dict[str, str]:
        if self.environment_file is None:
            return {}
        stored: dict[str, str] = json.loads(Path(self.environment_file).read_text())
        return stored


def store_environment(home: Path, environment: Mapping[str, str]) -> str:
    """In a private file on this host, since it may hold the user's tokens for other services."""
    text = json.dumps({k: v for k, v in sorted(environment.items()) if not is_ours(k)})
    path = home / "environments" / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json"
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(4).hex()}")
        draft.write_text(text)
        draft.replace(path)
    return str(path)
