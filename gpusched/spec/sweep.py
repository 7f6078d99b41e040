"""Turns a sweep into the commands, names and folders of its jobs."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gpusched.errors import InputError
from gpusched.spec import commands, placeholders, sweep_values
from gpusched.spec.placeholders import Hole
from gpusched.spec.sweep_values import Grid
from gpusched.spec.units import shown

if TYPE_CHECKING:
    from gpusched.spec.job import JobSpec

MAX_COMMANDS_CHARACTERS = 200_000_000
NAME_LENGTH = 200
_LEAST_OWN_NAME = 20
_FOLDER_LENGTH = 80


class Variant(NamedTuple):
    name: str | None
    command: str
    values: dict[str, Any]
    folder: str


def _grids(spec: "JobSpec") -> list[Grid]:
    written = {key for table in sweep_values.tables_of(spec.sweep) for key in table}
    return sweep_values.grids_of(spec.sweep, {hole.key for hole in holes_in(spec.command, written)})


def sweep_keys(spec: "JobSpec") -> list[str]:
    return list(_grids(spec)[0]) if spec.sweep else []


def sweep_size(spec: "JobSpec") -> int:
    return sweep_values.count(_grids(spec), spec.sweep_samples)


def _templates(script: str, keys: Collection[str]) -> list[list[str | Hole]]:
    """One for each command of a list, since each has its own quoting."""
    return [placeholders.split(command, keys) for command in commands.separate(script)]


def holes_in(script: str, keys: Collection[str]) -> list[Hole]:
    pieces = itertools.chain.from_iterable(_templates(script, keys) if keys else ())
    return [piece for piece in pieces if isinstance(piece, Hole)]


def _filled(template: list[str | Hole], values: Mapping[str, Any]) -> str:
    return "".join(
        placeholders.fill(piece, str(values[piece.key])) if isinstance(piece, Hole) else piece
        for piece in template
    )


def check_sweep(spec: "JobSpec") -> None:
    grids = _grids(spec)
    jobs, holes = sweep_values.count(grids, spec.sweep_samples), holes_in(spec.command, grids[0])
    sweep = {key: [value for grid in grids for value in grid[key]] for key in grids[0]}
    longest = {key: max(len(str(value)) for value in values) for key, values in sweep.items()}
    length = len(spec.command) + sum(longest[hole.key] for hole in holes)
    if length * jobs > MAX_COMMANDS_CHARACTERS:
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
    keys = sweep_keys(spec)
    used = {hole.key for hole in holes_in(spec.command, keys)}
    return [key for key in keys if key not in used]


def expand_sweep(spec: "JobSpec") -> Iterator[Variant]:
    """A job with no sweep is its own only variant."""
    grids = _grids(spec)
    templates = _templates(spec.command, grids[0])
    digits = len(str(sweep_values.count(grids, spec.sweep_samples)))
    chosen = sweep_values.configurations(grids, spec.sweep_samples, spec.sweep_seed)
    for number, values in enumerate(chosen, 1):
        command = commands.joined([_filled(template, values) for template in templates])
        settings = [f"{key}={value}" for key, value in values.items()]
        folder = "_".join([f"{number:0{digits}}", *settings])[:_FOLDER_LENGTH]
        yield Variant(run_name(spec.name, " ".join(settings)), command, values, as_folder(folder))


def run_name(name: str | None, settings: str) -> str | None:
    """The sweep's name gives way to the settings, since they tell its runs apart."""
    room = max(NAME_LENGTH - len(settings) - 1, _LEAST_OWN_NAME) if settings else None
    return " ".join(filter(None, [(name or "")[:room], settings]))[:NAME_LENGTH] or None


def as_folder(name: str) -> str:
    return re.sub(r"[^\w.-]", "-", name, flags=re.A).strip(".")
