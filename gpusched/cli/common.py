"""What the commands share: the client, common arguments, and ways to print."""

import csv
import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import click

from gpusched.errors import GpuschedError
from gpusched.text import plain, printable
from gpusched.wording import rounded_up

if TYPE_CHECKING:
    from gpusched.client import Client
    from gpusched.client.backend import Backend

Result = TypeVar("Result")

node_option = click.option(
    "--node", type=click.IntRange(0), default=0, help="Of a job's several nodes, the one to use."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
file_argument = click.argument("file", required=False, type=click.Path(readable=False))


def client() -> "Client":
    from gpusched.client import Client

    return Client()


def backend() -> "Backend":
    """For commands that need more than `Client` offers."""
    from gpusched.client.login import connect

    return connect()


def complete_id(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """The ids and names of recent jobs and groups. A shell has no place to show an error."""
    try:
        words = dict.fromkeys(backend().recent_names())
    except GpuschedError:
        return []
    # A shell puts the word on the command line as it is.
    return [word for word in words if word.startswith(typed) and shlex.quote(word) == word]


id_argument = click.argument("id", shell_complete=complete_id)


def report(view: Result, as_json: bool, show: Callable[[Result], None]) -> None:
    if as_json:
        click.echo(json.dumps(view, indent=2))
    else:
        show(view)


def say(text: str = "") -> None:
    click.echo(printable(text))


def remark(text: str) -> None:
    """Print on standard error, which leaves standard output to the log or the JSON."""
    click.echo(printable(text), err=True)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"note: {note}")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Nothing is cut or wrapped, so the output can be searched."""
    cells = [
        ["-" if cell is None else plain(str(cell)) for cell in row] for row in (headings, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    click.echo("\n".join(lines))


def write_csv(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> object:
        if not isinstance(value, str) or re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", value, re.A):
            return value
        # A spreadsheet would run it as a formula.
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value

    csv.writer(sys.stdout).writerows(map(cell, row) for row in (headings, *rows))


def dollars(amount: float | None) -> str | None:
    if amount is None:
        return None
    return f"${amount:,.2f}" if amount >= 1 or round(amount, 2) == amount else f"${amount:.4f}"


def rate(amount: float | None) -> str | None:
    return None if amount is None else f"${rounded_up(amount):.3f}/h"


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{seconds:.0f} s"
