"""The process that calls the services: its settings, and its connections."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from gpusched import supervisor
from gpusched.errors import InputError, ServiceError
from gpusched.messaging.broker import split_url
from gpusched.results import Migrated
from gpusched.runtime import Runtime
from gpusched.settings import (
    SECRET_PREFIX,
    Settings,
    checked_settings,
    job_secrets,
    revealed,
    variable_of,
)
from gpusched.settings.warnings import warn_about_settings
from gpusched.store import outdated_workers, schema
from gpusched.text import is_loopback

log = logging.getLogger(__name__)

_NOT_FOR_WORKERS = {"home", "gcp_max_price", "web_basic_auth"}
_NOT_FOR_WORKERS |= {"api_url", "api_token", "api_allow_http"}


class Caller:
    """Settings come from the environment, and keyword arguments override them.

    Most services take `runtime`. Those that depend on the caller's own machine take the `Caller`.
    """

    def __init__(self, loaded: Settings | None = None, /, **overrides: Any) -> None:
        self.overrides, self.settings = overrides, loaded or checked_settings(overrides)
        self.unchecked = Runtime(self.settings)  # for work that needs no current schema
        warn_about_settings()
        self._warned_of: int | None = None

    @cached_property
    def runtime(self) -> Runtime:
        """Checks the database's schema on first use."""
        with writing_in(self.settings.home):
            self.unchecked.require_schema()
        return self.unchecked

    def migrate(self) -> Migrated:
        with writing_in(self.settings.home):
            outdated_workers.end(schema.migrate(self.unchecked.db))
        return {"schema": schema.HEAD}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return fingerprints(self.settings)

    def warn_if_workers_differ(self) -> None:
        """Warn once if the embedded workers run with other settings.

        They are not restarted, because this caller may lack the key that ends their rentals.
        """
        running = supervisor.embedded_in(self.settings.home)
        if running is None or running.pid == self._warned_of:
            return
        self._warned_of = running.pid
        different = running.fingerprints.items() ^ self.fingerprints.items()
        if names := sorted({name for name, _ in different}):
            log.warning(
                "WARNING: the embedded workers were started with other values of %s, and yours do "
                "not apply. End them with `kill %s`; the next `run` or `start` uses yours",
                ", ".join(names),
                running.pid,
            )

    def require_shared_stores(self) -> None:
        """Refuse settings under which the broker's workers could not see a job or its inputs."""
        settings = self.settings
        if settings.broker_url is None or settings.broker.startswith("filesystem"):
            return
        broker = split_url(settings.broker)
        missing = None
        if settings.database_url is None:
            missing = "GPUSCHED_DATABASE_URL"
        elif settings.storage_url is None and not is_loopback(broker.hostname or "localhost"):
            missing = "GPUSCHED_STORAGE_URL"
        if missing:
            raise InputError(
                f"GPUSCHED_BROKER_URL is set and {missing} is not: set it as the workers have it, "
                'or use send_task("gpusched.launch"), which needs only the broker'
            )


@contextmanager
def writing_in(home: Path) -> Iterator[None]:
    """Reports an OSError in the block as a ServiceError about the home folder."""
    try:
        yield
    except OSError as error:
        raise ServiceError(
            f"cannot write in {home}: {error.strerror}; fix that, or set GPUSCHED_HOME to"
            " another folder"
        ) from None


def fingerprints(settings: Settings) -> dict[str, str]:
    """A 16-bit hash of each setting and secret, which shows a change but cannot reveal a key."""
    values = {SECRET_PREFIX + name: value for name, value in job_secrets().items()}
    for name, value in settings.model_dump(exclude=_NOT_FOR_WORKERS).items():
        values[variable_of(name)] = revealed(value)
    return {name: hashlib.sha256(ascii(v).encode()).hexdigest()[:4] for name, v in values.items()}
