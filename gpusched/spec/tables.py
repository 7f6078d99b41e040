"""What the readers of all job file formats share."""

from collections.abc import Iterable
from typing import Any

from gpusched.errors import InputError
from gpusched.spec.units import shown

MAX_FILE_BYTES = 1_000_000
VERBATIM_TABLES = ("env", "sweep")  # their values reach the job as they were typed


def unique_keys(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in items:
        if key in table:
            raise InputError(f"{shown(key)} is given twice; keep one")
        table[key] = value
    return table
