"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import io
import os
import sys

import click

from gpusched.cli import convert, init, jobs, machines, markets, processes, running, sweeps, team
from gpusched.errors import GpuschedError, InputError
from gpusched.text import plain

MISTAKE, INTERRUPTED = 2, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="gpusched", message="%(version)s")
def gpusched() -> None:
    """Queue GPU jobs with a price limit; rent, run, resume and tear down unattended."""


for _module in (init, convert, running, jobs, sweeps, machines, markets, processes, team):
    for _command in _module.COMMANDS:
        gpusched.add_command(_command)


def main() -> None:
    gc.set_threshold(50_000)  # imports make little garbage, so collecting only slows start-up
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a log may hold what the locale cannot show
    try:
        sys.exit(gpusched.main(prog_name="gpusched", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(MISTAKE)
    except click.ClickException as error:
        _fail(error.format_message(), MISTAKE)
    except GpuschedError as error:
        _fail(str(error), MISTAKE if isinstance(error, InputError) else 1)
    except click.Abort:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os._exit(1)  # the reader has closed the pipe, so a flush at exit would fail
    except OSError as error:
        _fail(str(error), 1)


def _fail(message: str, code: int) -> None:
    click.echo(f"gpusched: {plain(message)}", err=True)
    sys.exit(code)
