"""What the commands share: the client, a job's flags, and ways to print."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpusched.text import as_text, plain, printable

if TYPE_CHECKING:
    from gpusched.client import Client
    from gpusched.services.caller import Caller

Fields = dict[str, Any]  # a job's fields, as given by flags
Result = TypeVar("Result")
TABLES = ("placement", "cluster")

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
file_argument = click.argument("file", required=False)


def client() -> "Client":
    from gpusched.client import Client

    return Client()


def new_caller() -> "Caller":
    """For commands that need services which `Client` does not offer."""
    from gpusched.services.caller import Caller

    return Caller()


class JobCommand(click.Command):
    """Has a flag for each field of a job. Their values reach the command as `fields`."""

    @cached_property
    def _flags(self) -> dict[str, tuple[str | None, click.Option]]:
        from gpusched.spec import Cluster, JobSpec, Placement

        flags = {}
        for table, model in ((None, JobSpec), ("placement", Placement), ("cluster", Cluster)):
            for name, field in model.model_fields.items():
                flag, where = name.replace("_", "-"), f"[{table}]" if table else ""
                if field.annotation in (bool, bool | None):
                    option = click.Option([f"--{flag}/--no-{flag}"], default=None, help=where)
                else:
                    option = click.Option([f"--{flag}"], multiple=True, metavar="V", help=where)
                if name not in TABLES:
                    flags[name] = table, option
        return flags

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *(option for _, option in self._flags.values())]

    def invoke(self, ctx: click.Context) -> Any:
        fields: Fields = {}
        for name, (table, _) in self._flags.items():
            given = ctx.params.pop(name)
            if isinstance(given, tuple):
                words = list(map(as_text, given))
                given = words[0] if len(words) == 1 else words or None
            if given is not None:
                (fields.setdefault(table, {}) if table else fields)[name] = given
        ctx.params["fields"] = fields
        return super().invoke(ctx)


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


def dollars(amount: float | None) -> str | None:
    if amount is None:
        return None
    return f"${amount:,.2f}" if amount >= 1 or round(amount, 2) == amount else f"${amount:.4f}"


def rate(amount: float | None) -> str | None:
    return None if amount is None else f"${amount:.3f}/h"


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{seconds:.0f} s"
