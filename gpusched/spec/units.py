"""Numbers, money, durations and times, as people type them."""

import re
import reprlib
import time
from datetime import date, datetime, timedelta
from decimal import Decimal

from gpusched.errors import InputError

_LARGEST = Decimal(10**12)
_NUMBER = re.compile(r"[+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?", re.I | re.A)
_MONEY = re.compile(r"(?:us\$|\$|usd)? ?(.*?) ?(?:\$|usd)? ?((?:/|per ) ?(?:h|hr|hour))?")
_UNIT_S = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 604800),
}
_SPAN = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?([a-z]+) ?", re.A)
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d)", re.A)
_UNIX_TIMES = range(10**9, 10**11)  # no duration is as long as 31 years

_short = reprlib.Repr()
_short.maxstring = 60


def shown(value: object) -> str:
    """A user's value in a message: short, and on one line."""
    return _short.repr(value)


def _typed(value: object, expected: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise InputError(f"expected {expected}, not {shown(value)}")
    text = " ".join(str(value).lower().split())
    if len(text) > 80:
        raise InputError(f"expected {expected}, not {shown(value)}")
    if re.search(r"\d,\d", text):
        raise InputError(
            f"{shown(value)} has a comma; write decimals with a point and thousands with nothing"
        )
    return text


def _decimal(text: str, value: object, expected: str) -> Decimal:
    if not _NUMBER.fullmatch(text):
        raise InputError(f"expected {expected}, not {shown(value)}")
    number = Decimal(text)
    if abs(number) >= _LARGEST:
        raise InputError(f"{shown(value)} is too large")
    return number


def _amount(text: str, value: object, expected: str) -> Decimal:
    number = _decimal(text, value, expected)
    if number < 0:
        raise InputError(f"cannot be negative, and is {shown(value)}")
    return abs(number)  # "-0"


def parse_number(value: object, unit: str = "") -> float:
    """A finite number, which may be followed by its field's own unit."""
    expected = f"a number of {unit}" if unit else "a number"
    text = _typed(value, expected).removesuffix(unit.lower()).strip()
    return float(_decimal(text, value, expected))


def parse_money(value: object, *, hourly: bool = True) -> Decimal:
    """USD from 0.35 or "$0.35", and from "0.35/h" where a rate is meant."""
    expected = "US dollars such as 0.35"
    match = _MONEY.fullmatch(_typed(value, expected))
    assert match  # every part is optional
    if match[2] and not hourly:
        raise InputError(f"is a total, and {shown(value)} is a rate; leave out the per hour")
    return _amount(match[1], value, expected)


def parse_duration(value: object) -> float:
    """Seconds from "90m", "1h30m", "2 days", "1:30:00" or a bare number of seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    expected = "a duration such as 90m, 1h30m or 2d"
    text = _typed(value, expected)
    if clock := _CLOCK.fullmatch(text):
        text = "{}h{}m{}s".format(*clock.groups())
    elif clock := re.fullmatch(r"(\d+):(\d\d)", text):
        first, second = clock.groups()
        raise InputError(f"{text} is ambiguous; write {first}h{second}m or {first}m{second}s")
    spans = _SPAN.findall(text)
    if spans and not _SPAN.sub("", text) and all(unit in _UNIT_S for _, unit in spans):
        text = str(sum(Decimal(count) * _UNIT_S[unit] for count, unit in spans))
    return float(_amount(text, value, expected))


def parse_moment(value: object) -> float:
    """Unix seconds from an ISO 8601 time (local without an offset) or a duration from now."""
    if isinstance(value, date):
        value = value.isoformat()
    if isinstance(value, str) and re.match(r"\s*\d{4}-", value):
        text = re.sub(r" ?(UTC|GMT|Z)$", "Z", value.strip().upper())
        try:
            moment = datetime.fromisoformat(text).timestamp()
        except (ValueError, OverflowError):
            raise InputError(
                f"expected a time such as 2030-01-31T18:00Z, not {shown(value)}"
            ) from None
        if moment < _UNIX_TIMES.start:
            raise InputError(f"{shown(value)} is in the past")
    else:
        try:
            moment = parse_duration(value)
        except InputError as error:
            raise InputError(f"{error}; a time is written 2030-01-31T18:00Z") from None
        if moment < _UNIX_TIMES.start:
            moment += time.time()
    if moment >= _UNIX_TIMES.stop:
        raise InputError(f"{shown(value)} is too far in the future")
    return moment


def named_duration(name: str, value: object) -> float:
    """For an argument, where no model is there to say which one was wrong."""
    try:
        return parse_duration(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
