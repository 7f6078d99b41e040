"""Lists whose product becomes the jobs of one group."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from gpusched.errors import InputError
from gpusched.spec import commands, fields, placeholders
from gpusched.spec.placeholders import Hole
from gpusched.spec.units import shown

if TYPE_CHECKING:
    from gpusched.spec.job import JobSpec

MAX_JOBS = 100_000
MAX_COMMANDS_CHARACTERS = 200_000_000
_NAME_LENGTH = 200
_FOLDER_LENGTH = 80
# A quote opens only where a value can begin, so that an apostrophe is a letter like any other.
_GROUPING = re.compile(r"""(?:^|(?<=[,:=(\[{]))\s*+("[^"]*+"?|'[^']*+'?)|[,()\[\]{}]""")


class Variant(NamedTuple):
    name: str | None
    command: str
    values: dict[str, Any]
    folder: str


def _value(value: object) -> object:
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return fields.text(value)


def _values(key: str, text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    values, start, depth, open_quote = [], 0, 0, False
    for token in _GROUPING.finditer(text):
        if quoted := token[1]:
            open_quote = quoted.count(quoted[0]) == 1
        elif token[0] != ",":
            depth = depth + 1 if token[0] in "([{" else max(depth - 1, 0)
        elif not depth:
            values.append(text[start : token.start()].strip())
            start = token.end()
    last = text[start:].strip()
    if "," in last and (depth or open_quote):
        raise InputError(
            f"{shown(key)} has a bracket or quote that is not closed; close it, or list the"
            " values in a job file"
        )
    if "," in last and not values and last.startswith("["):
        raise InputError(
            f"{shown(key)} could be one value or several; leave out the outer brackets for"
            " several, or list the one value in a job file"
        )
    return [*values, last]


def sweep_lists(given: object) -> dict[str, list[Any]]:
    table = fields.pairs(given)
    if table is not given:
        table = {key.strip(): _values(key.strip(), text) for key, text in table.items()}
    sizes = (
        len(v) if isinstance(v, Sized) and not isinstance(v, str) else 1 for v in table.values()
    )
    jobs = 1
    for key, size in zip(table, sizes, strict=True):
        if not re.fullmatch(r"[A-Za-z_][\w-]*", str(key), re.A):
            raise InputError(f"{shown(key)} is not a key; use letters, digits, _ and -")
        if size == 0 or (table[key] == [""] and table is not given):
            raise InputError(f"{shown(key)} has no values; give at least one")
        jobs *= size
        if jobs > MAX_JOBS:
            raise InputError(f"makes over {MAX_JOBS:,} jobs; split it")
    return {key: fields.listed(values) for key, values in table.items()}


Sweep = Annotated[
    dict[str, list[Annotated[Any, BeforeValidator(_value)]]], BeforeValidator(sweep_lists)
]


def _templates(script: str, sweep: Mapping[str, Any]) -> list[list[str | Hole]]:
    """One for each command of a list, since each has its own quoting."""
    return [placeholders.split(command, sweep) for command in commands.separate(script)]


def holes_in(script: str, sweep: Mapping[str, Any]) -> list[Hole]:
    pieces = itertools.chain.from_iterable(_templates(script, sweep) if sweep else ())
    return [piece for piece in pieces if isinstance(piece, Hole)]


def _filled(template: list[str | Hole], values: Mapping[str, Any]) -> str:
    return "".join(
        placeholders.fill(piece, str(values[piece.key])) if isinstance(piece, Hole) else piece
        for piece in template
    )


def check_sweep(command: str, sweep: Mapping[str, list[Any]]) -> None:
    holes = holes_in(command, sweep)
    longest = {key: max(len(str(value)) for value in values) for key, values in sweep.items()}
    length = len(command) + sum(longest[hole.key] for hole in holes)
    if length * math.prod(map(len, sweep.values())) > MAX_COMMANDS_CHARACTERS:
        raise InputError("sweep: its commands are over 200 MB together; put them in a script")
    for key in dict.fromkeys(hole.key for hole in holes if hole.quoting == "unsure"):
        for value in sweep[key]:
            if not placeholders.is_plain(str(value)):
                raise InputError(
                    f"sweep: {shown(value)} cannot be quoted in a comment or after backticks,"
                    f" arithmetic or a here-document; begin the command with VALUE={{{key}}};"
                    ' and use "$VALUE" there'
                )


def unused_keys(spec: "JobSpec") -> list[str]:
    used = {hole.key for hole in holes_in(spec.command, spec.sweep)}
    return [key for key in spec.sweep if key not in used]


def expand_sweep(spec: "JobSpec") -> Iterator[Variant]:
    """The last key varies fastest. A job with no sweep is its own only variant."""
    templates = _templates(spec.command, spec.sweep)
    digits = len(str(math.prod(map(len, spec.sweep.values()))))
    for number, choice in enumerate(itertools.product(*spec.sweep.values()), 1):
        values = dict(zip(spec.sweep, choice, strict=True))
        command = commands.joined([_filled(template, values) for template in templates])
        settings = [f"{key}={value}" for key, value in values.items()]
        name = " ".join([spec.name, *settings] if spec.name else settings)[:_NAME_LENGTH]
        folder = "_".join([f"{number:0{digits}}", *settings])[:_FOLDER_LENGTH]
        folder = re.sub(r"[^\w.-]", "-", folder, flags=re.A).rstrip(".")
        yield Variant(name or None, command, values, folder)
