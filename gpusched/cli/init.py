"""`init`, which writes a first job file for the project in the current folder."""

import json
import shlex
from pathlib import Path

import click

from gpusched.cli.common import say
from gpusched.errors import InputError
from gpusched.text import as_text, plain

SCRIPTS = ("train.py", "main.py", "run.py", "*/train.py", "train*.py", "finetune*.py")
# The first of these files that exists decides the setup, and how Python is started.
INSTALLERS = {
    "uv.lock": (["pip install uv", "uv sync --frozen"], "uv run python"),
    "requirements.txt": (["pip install -r requirements.txt"], "python"),
    "pyproject.toml": (["pip install -e ."], "python"),
    "setup.py": (["pip install -e ."], "python"),
}
TEMPLATE = """\
# `gpusched run --help` describes every field.
name = {name}
command = {command}
{setup}

# gpu = "RTX 4090"            # without it, any GPU will do; "a100:4" is four A100s
max_price = 0.35              # USD per hour, with disk and fees; without it, nothing is rented
max_cost = 5                  # USD for the whole job
max_idle = "30m"              # stops a job that has hung

inputs = ["."]                # sent to the machine, without the files that git ignores
# outputs = ["out"]           # fetched at the end; all else is lost with the machine
# checkpoint = "checkpoints"  # stored while the job runs, and restored after a preemption
metrics = ["loss"]            # read from log lines such as loss=0.31
# secrets = ["HF_TOKEN"]      # from GPUSCHED_SECRET_<NAME>, or `gpusched secrets set`

# To try several values, write {{lr}} in the command and turn these lines on.
# goal = "min loss"
# [sweep]
# lr = [1e-3, 1e-4]
"""


def _in_toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@click.command()
@click.argument("file", default="job.toml", type=click.Path(readable=False))
def init(file: str) -> None:
    """Write a commented job file for the project in its folder. FILE is job.toml by default."""
    path = Path(file)
    if path.suffix != ".toml":
        raise InputError(f"{file}: give a name that ends in .toml")
    folder = path.absolute().parent
    script = next((each for pattern in SCRIPTS for each in sorted(folder.glob(pattern))), None)
    setup, python = next(
        (how for name, how in INSTALLERS.items() if (folder / name).exists()), ([], "python")
    )
    target = plain(as_text(str(script.relative_to(folder)))) if script else SCRIPTS[0]
    text = TEMPLATE.format(
        name=_in_toml(plain(as_text(folder.name))[:200] or "job"),
        command=_in_toml(f"{python} {shlex.quote(target)}"),
        setup=f"setup = {_in_toml(setup)}" if setup else '# setup = "pip install transformers"',
    )
    try:
        with path.open("x", encoding="utf-8") as written:
            written.write(text)
    except FileExistsError:
        raise InputError(f"{file} exists already; edit it, or give another name") from None
    check = "Check its limits" if script else "No training script was found, so set its command"
    say(f"wrote {file}. {check}, and name your results' folder in outputs.")
    say(f"To rehearse it at no cost: gpusched run {shlex.quote(file)} --sandbox")


COMMANDS = (init,)
