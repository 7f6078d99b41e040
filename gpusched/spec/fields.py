"""The types of a job's fields. Each takes its text form too, since flags and YAML bring text."""

import posixpath
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from os import PathLike
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, FailFast, Field

from gpusched.errors import InputError
from gpusched.spec import commands
from gpusched.spec.units import parse_duration, parse_money, parse_number, shown

_COMMA = re.compile(r",(?![^\[\],]*(?:,[^\[\],]*){0,64}\])")  # not the one in node[1,3]
_PORT = re.compile(r"(\d{1,5})(?:/(tcp|udp))?", re.A)
_BUCKET_URL = re.compile(r"(s3|gs|gcs)://[\w.-]+(/[^/?\0-\x1f]+)*/?")
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")
_COUNTRY_ALIASES = {"UK": "GB"}
MAX_METRIC_NAME = 100


def text(value: object) -> str:
    if isinstance(value, PathLike) or type(value) is int:
        value = str(value)
    if not isinstance(value, str):
        raise InputError(f"expected text, not {shown(value)}; put it in quotes")
    if _UNSENDABLE.search(value):
        raise InputError("holds a NUL or a byte that is not UTF-8; take it out")
    return value


def _filled(value: object) -> str:
    typed = text(value)
    if not typed.strip():
        raise InputError("is empty")
    return typed


def _line(value: object) -> str:
    line = _filled(value).strip()
    if _CONTROL.search(line):
        raise InputError(f"{shown(value)} holds a line break or a control character")
    return line


def _choice(value: object) -> str:
    word = re.sub("[ _]", "-", _line(value).lower())
    return "on-demand" if word == "ondemand" else word


def listed(value: object) -> list[Any]:
    """One value where a list is expected is a list of one."""
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _script(value: object) -> str:
    """A shell command, or a list of them. Blank items are left out."""
    if not isinstance(value, list | tuple):
        return text(value)
    items = [item for each in value if each is not None and (item := text(each)).strip()]
    if option := next((item.split()[0] for item in items[1:] if item.startswith("-")), None):
        raise InputError(
            f"each item of a list is a whole command, and {shown(option.partition('=')[0])} is"
            " an option; write a command and its arguments as one string"
        )
    return commands.joined(items)


def _split(value: object) -> list[Any]:
    parts: list[Any] = []
    for item in listed(value):
        if isinstance(item, str):
            parts += [part.strip() for part in _COMMA.split(item) if part.strip()]
        else:
            parts.append(item)
    return parts


def _words(value: object) -> list[str]:
    return [word for part in _split(value) for word in text(part).split()]


def _unique(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))


def pairs(value: object) -> Mapping[Any, Any]:
    """A table, or the same as a list of "key=value"."""
    if isinstance(value, Mapping):
        return value
    table = {}
    for position, item in enumerate(listed(value), 1):
        key, equals, rest = item.partition("=") if isinstance(item, str) else ("", "", "")
        if not equals:  # the item may be a secret, so it is not shown
            raise InputError(f"expected a table or KEY=VALUE, and item {position} is neither")
        if key in table:
            raise InputError(f"{shown(key)} is given twice; keep one")
        table[key] = rest
    return table


def respelled(given: object) -> dict[str, Any]:
    """A table of fields: `max-price` is `max_price`, and a null is a field left out."""
    table = {}
    for key, value in pairs(given).items():
        name = str(key).strip().lower().replace("-", "_")
        if name in table:
            raise InputError(f"{shown(name)} is given twice; keep one")
        if value is not None:
            table[name] = value
    return table


def _short_pairs(value: object) -> Mapping[Any, Any]:
    return pairs(value if isinstance(value, Mapping) else _split(value))


def _pattern(value: str) -> str:
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([value])
    except (ValueError, re.error):
        raise InputError(f"{shown(value)} is not a .gitignore pattern") from None
    return value


def _identifier(value: object) -> str:
    name = text(value)
    if not (name.isascii() and name.isidentifier()):
        raise InputError(
            f"{shown(name.partition('=')[0])} must be a name alone:"
            " letters, digits and _, with no digit first"
        )
    return name


def _country(value: object) -> str:
    import pycountry  # slow to load

    name = _line(value)
    try:
        return str(pycountry.countries.lookup(_COUNTRY_ALIASES.get(name.upper(), name)).alpha_2)
    except LookupError:
        raise InputError(f"{shown(value)} is not a country; use ISO codes such as US, DE") from None


def _countries(value: object) -> list[Any]:
    spaced = isinstance(value, str) and re.fullmatch(r"\w\w( +\w\w)+", value)
    return _words(value) if spaced else _split(value)


def _port(value: object) -> str:
    match = _PORT.fullmatch(_line(value).lower())
    if not match or not 0 < int(match[1]) < 65536:
        raise InputError(f"expected a port from 1 to 65535, as 8080 or 53/udp, not {shown(value)}")
    return f"{int(match[1])}/{match[2] or 'tcp'}"


def check_ports(*ports: int | None) -> None:
    if not all(port is None or 0 < port < 65536 for port in ports):
        raise InputError("port: expected a number from 1 to 65535")


def inside(value: object) -> str:
    path = posixpath.normpath(_filled(value))
    if path.startswith("/") or path.split("/")[0] in ("..", "~") or "://" in str(value):
        raise InputError(f"{shown(value)} leaves the work folder; give a path inside it")
    return path


def _outside(value: object) -> str:
    path = posixpath.normpath(_line(value))
    if not re.match(r"~?/[^/]", path):
        raise InputError(f"{shown(value)} is not a path such as /data or ~/data")
    return path


def _landing(value: object) -> str:
    """A path in the work folder, or the URL of a place in a bucket."""
    url = _filled(value)
    if "://" not in url:
        return inside(url)
    if not _BUCKET_URL.fullmatch(url) or ".." in url.split("/"):
        raise InputError(f"{shown(value)} is not a bucket's URL, such as s3://name/folder")
    return url


def _whole(value: object) -> int:
    number = parse_number(value)
    if not number.is_integer():
        raise InputError(f"expected a whole number, not {shown(value)}")
    return int(number)


def _fraction(value: object) -> float:
    percent = isinstance(value, str) and value.strip().endswith("%")
    return parse_number(value, "%") / 100 if percent else parse_number(value)


def _metric_name(value: object) -> str:
    name = _line(value)
    if len(name) > MAX_METRIC_NAME or re.search("[=:]", name):
        raise InputError(f"{shown(value)} is not a metric's name, such as loss or eval/accuracy")
    return name


def _goal(value: object) -> str:
    found = re.fullmatch(r"(min|max)(?:imi[sz]e)?[ :]+(.+)", _line(value), re.I)
    if not found:
        raise InputError(f'expected "min NAME" or "max NAME", not {shown(value)}')
    return f"{found[1].lower()} {_metric_name(found[2])}"


def _joined(value: object) -> str:
    return _line(",".join(_words(value)))


Text = Annotated[str, BeforeValidator(text)]
Filled = Annotated[str, BeforeValidator(_filled)]
Script = Annotated[str, BeforeValidator(_script)]
Command = Annotated[Script, AfterValidator(_filled)]
Line = Annotated[str, BeforeValidator(_line), Field(max_length=1000)]
Joined = Annotated[str, BeforeValidator(_joined)]
Identifier = Annotated[str, BeforeValidator(_identifier)]
InsidePath = Annotated[str, BeforeValidator(inside)]
OutsidePath = Annotated[str, BeforeValidator(_outside)]
Landing = Annotated[str, BeforeValidator(_landing)]
MetricName = Annotated[str, BeforeValidator(_metric_name)]
Goal = Annotated[str, BeforeValidator(_goal)]
AsNames = BeforeValidator(_split)
AsChoice = BeforeValidator(_choice)
AsPairs = BeforeValidator(pairs)
AsShortPairs = BeforeValidator(_short_pairs)

Count = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Number = Annotated[float, BeforeValidator(parse_number)]
Amount = Annotated[Number, Field(ge=0)]
Fraction = Annotated[float, BeforeValidator(_fraction), Field(ge=0, le=1)]
Gigabytes = Annotated[float, BeforeValidator(partial(parse_number, unit="GB")), Field(ge=0)]
Mbps = Annotated[float, BeforeValidator(partial(parse_number, unit="Mbps")), Field(ge=0)]
Speed = Annotated[Mbps, Field(ge=0.001)]
Milliseconds = Annotated[float, BeforeValidator(partial(parse_number, unit="ms")), Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Period = Annotated[Seconds, Field(gt=0)]
Rate = Annotated[Decimal, BeforeValidator(parse_money)]
Total = Annotated[Decimal, BeforeValidator(partial(parse_money, hourly=False))]

_Unique = AfterValidator(_unique)
_Item = TypeVar("_Item")
# Only the first error is shown, and collecting one for each item of a huge list takes long.
Several = Annotated[tuple[_Item, ...], FailFast()]
Names = Annotated[Several[Line], BeforeValidator(_split), _Unique]
Words = Annotated[Several[Line], BeforeValidator(_words), _Unique]
Arguments = Annotated[Several[Line], BeforeValidator(listed)]
Identifiers = Annotated[Several[Identifier], BeforeValidator(_words), _Unique]
Patterns = Annotated[Several[Annotated[Filled, AfterValidator(_pattern)]], BeforeValidator(listed)]
Ports = Annotated[Several[Annotated[str, BeforeValidator(_port)]], BeforeValidator(_words), _Unique]
Countries = Annotated[
    Several[Annotated[str, BeforeValidator(_country)]], BeforeValidator(_countries), _Unique
]
