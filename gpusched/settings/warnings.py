"""Warnings about misspelled settings and unusable plugins, which would otherwise go unnoticed."""

import logging
import os
from collections.abc import Iterator
from difflib import get_close_matches

from gpusched import discovery
from gpusched.settings import SECRET_PREFIX, Settings, env_file, variable_of, variables

log = logging.getLogger(__name__)

_PREFIX = "GPUSCHED_"
_SET_FOR_JOBS = {"GPUSCHED_CHECKPOINT_DIR"}
_COSTLY_TO_LOSE = ("DAILY_BUDGET_USD", "MAX_CONCURRENT_JOBS")


def warn_about_settings() -> None:
    """These are not errors, because other programs share the environment."""
    for problem in (*discovery.installed().warnings, *_unread_variables()):
        log.warning("WARNING: %s", problem)


def _unread_variables() -> Iterator[str]:
    if "GPUSCHED_ENV_FILE" in os.environ and not env_file().exists():
        yield f"GPUSCHED_ENV_FILE: {env_file()} does not exist, so no setting comes from it"
    given = {name.upper() for name, value in variables().items() if value}
    known = {field.upper(): variable_of(field) for field in Settings.model_fields}
    for name in sorted(given - {*known.values(), *_SET_FOR_JOBS}):
        is_meant = name.startswith(_PREFIX) and not name.startswith(SECRET_PREFIX)
        if is_meant or name in _COSTLY_TO_LOSE:
            close = get_close_matches(name.removeprefix(_PREFIX), known, 1, 0.75)
            if close and known[close[0]] not in given:
                yield f"{name} is not read; did you mean {known[close[0]]}?"
