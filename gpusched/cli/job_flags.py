"""A flag for each field of a job. Their help comes from the tables of the manual's page on jobs."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import cached_property
from importlib.resources import files
from typing import Any, NamedTuple

import click

from gpusched.text import as_text

Fields = dict[str, Any]  # a job's fields, as given by flags
TABLES = ("placement", "cluster")
_JOB_FILE = re.compile(r".*\.(toml|ya?ml|json)", re.I)
_COMMAND = "gpusched.command"


class Row(NamedTuple):
    heading: str
    names: list[str]
    text: str


def _as_plain_text(markdown: str) -> str:
    return re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", markdown).replace("**", "").replace("`", "")


def described_fields() -> Iterator[Row]:
    """jobs.md is a link to the manual's page, and a copy of it in a wheel."""
    page = files(__package__).joinpath("jobs.md").read_text(encoding="utf-8")
    section = page.partition("\n## Fields\n")[2].partition("\n## ")[0]
    for table in re.findall(r"(?m)(?:^\|.*\n)+", section):
        head, _, *rows = (line.strip("| ").split("|") for line in table.splitlines())
        for names, *default, meaning in rows:
            given = "".join(default).strip()
            text = meaning.strip() + (
                f" [default: {given}]" if given not in ("", "Required") else ""
            )
            yield Row(head[0].strip(), re.findall(r"`\[?(\w+)\]?`", names), _as_plain_text(text))


class JobCommand(click.Command):
    """The flags' values reach the command as `fields`. Its epilog is shown as examples."""

    takes_command = True  # as the words after `--`

    @cached_property
    def _flags(self) -> dict[str, tuple[str | None, click.Option]]:
        from gpusched.spec import Cluster, JobSpec, Placement

        flags = {}
        for table, model in ((None, JobSpec), ("placement", Placement), ("cluster", Cluster)):
            for name, field in model.model_fields.items():
                flag = name.replace("_", "-")
                if field.annotation in (bool, bool | None):
                    option = click.Option([f"--{flag}/--no-{flag}"], default=None)
                else:
                    option = click.Option([f"--{flag}"], multiple=True, metavar="V")
                if name not in TABLES:
                    flags[name] = table, option
        return flags

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *(option for _, option in self._flags.values())]

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return super().collect_usage_pieces(ctx) + ["[-- COMMAND...]"] * self.takes_command

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in (self.epilog or "").splitlines()))
        own = (each.get_help_record(ctx) for each in super().get_params(ctx))
        sections = {"Options": [record for record in own if record]}
        for heading, names, text in described_fields():
            options = [self._flags[name][1] for name in names if name in self._flags]
            if records := [record[0] for each in options if (record := each.get_help_record(ctx))]:
                rows = [*((each, "") for each in records[:-1]), (records[-1], text)]
                sections.setdefault(heading, []).extend(rows)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=28)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if self.takes_command and "--" in args:
            flags, words = args[: args.index("--")], args[args.index("--") + 1 :]
            names_a_file = (
                len(words) == 1 and _JOB_FILE.fullmatch(words[0]) and os.path.isfile(words[0])
            )
            if words and not names_a_file:
                # One word is a line for the shell, as with ssh.
                args, ctx.meta[_COMMAND] = flags, shlex.join(words) if words[1:] else words[0]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        fields: Fields = {}
        for name, (table, _) in self._flags.items():
            given = ctx.params.pop(name)
            if isinstance(given, tuple):
                words = list(map(as_text, given))
                given = words[0] if len(words) == 1 else words or None
            if given is not None:
                (fields.setdefault(table, {}) if table else fields)[name] = given
        if _COMMAND in ctx.meta:
            if "command" in fields:
                raise click.UsageError("command: is given twice; leave out --command")
            fields["command"] = as_text(ctx.meta[_COMMAND])
        ctx.params["fields"] = fields
        return super().invoke(ctx)
