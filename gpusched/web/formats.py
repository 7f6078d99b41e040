"""Template filters: amounts, times and users' text."""

import json
import time
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from gpusched.spec.commands import readable
from gpusched.text import printable
from gpusched.wording import gpu_use_in_words, rounded_up

NOTHING = "\N{EN DASH}"
_DOING = {
    "launch_job": "taking the machine",
    "await_ready": "waiting for the machine",
    "probe_network": "checking the machine",
    "monitor_order": "running the job, or moving its files",
    "settle_cost": "ending the machine, or keeping it for a next job",
}


def usd(amount: float | Decimal | None) -> str:
    if amount is None:
        return NOTHING
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def hourly(amount: float | Decimal | None) -> str:
    if amount is None:
        return NOTHING
    return f"${rounded_up(amount):,.3f}".removesuffix("0") + "/h"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min".removesuffix(" 0 min")
    return f"{minutes} min {rest} s".removeprefix("0 min ").removesuffix(" 0 s")


def clock(at: float | str | None) -> str:
    """Views give times as ISO text, and rows as Unix seconds."""
    if at is None:
        return NOTHING
    moment = datetime.fromisoformat(at) if isinstance(at, str) else datetime.fromtimestamp(at, UTC)
    return moment.strftime("%Y-%m-%d %H:%M:%S")


def age(at: float | str) -> str:
    then = datetime.fromisoformat(at).timestamp() if isinstance(at, str) else at
    return duration(max(time.time() - then, 0))


def value(number: float | None) -> str:
    return "NaN" if number is None else f"{number:.4g}"


def text(value: object) -> str:
    """Without control and direction characters, which escaping leaves in."""
    return NOTHING if value is None else printable(str(value))


def field(value: object) -> str:
    """A job's field, much as its file has it."""
    return text(
        readable(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )


FILTERS: dict[str, Callable[[Any], str]] = {
    "usd": usd,
    "hourly": hourly,
    "duration": duration,
    "clock": clock,
    "age": age,
    "value": value,
    "gpu_use": lambda use: gpu_use_in_words(use) or NOTHING,
    "doing": _DOING.__getitem__,
    "text": text,
    "field": field,
    "number": "{:,}".format,
}
