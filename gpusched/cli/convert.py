"""`convert`, which prints another tool's file as a job file."""

import click

from gpusched.cli.common import json_option, remark, report
from gpusched.errors import InputError


@click.command()
@click.argument("file", type=click.Path(readable=False))
@json_option
def convert(file: str, as_json: bool) -> None:
    """Print a SkyPilot, dstack or #SBATCH file as a job file, with notes on what is different."""
    import tomli_w

    from gpusched import results
    from gpusched.spec.files import read_content
    from gpusched.spec.formats.flags import jobs_in
    from gpusched.spec.source import read_specs

    fields, _, notes = read_content(file)
    if notes is None:
        raise InputError(f"{file} is a gpusched job file already")

    def show(converted: results.Converted) -> None:
        # Bytes, since a job file is UTF-8 whatever the locale.
        click.echo(tomli_w.dumps(fields, multiline_strings=True).encode(), nl=False)
        for note in converted["notes"]:
            remark(f"note: {note}")

    report(results.Converted(jobs=jobs_in(fields), notes=read_specs(file, {}).notes), as_json, show)


COMMANDS = (convert,)
