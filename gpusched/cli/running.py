"""`run` and `queue`, which wait for their jobs to end."""

from __future__ import annotations

import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpusched.cli import display
from gpusched.cli.common import (
    backend,
    file_argument,
    json_option,
    remark,
    report,
    say,
)
from gpusched.cli.job_flags import Fields, JobCommand
from gpusched.errors import GpuschedError, InputError
from gpusched.text import as_text
from gpusched.wording import counts_in_words

if TYPE_CHECKING:
    from gpusched import results
    from gpusched.client.backend import Backend

NO_EXIT_CODE, INTERRUPTED = 125, 130
SLOT_FLAGS = ("--available_gpus", "--available-gpus")
REHEARSAL_SETTINGS = {
    "GPUSCHED_ENV_FILE": os.devnull,
    "GPUSCHED_SCAN_INTERVAL": "1",
    "GPUSCHED_POLL_INTERVAL": "1",
    "GPUSCHED_CHECKPOINT_QUIET": "0.3",
    "GPUSCHED_LISTING_GRACE": "3",
    "GPUSCHED_STOP_GRACE": "5",
    "GPUSCHED_RATE_LIMIT_SCALE": "0",
    "GPUSCHED_KEEP_AWAKE": "false",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


RUN_EXAMPLES = """\
gpusched run job.toml
gpusched run job.toml --sandbox
gpusched run --gpu a100:4 --max-price 6 --inputs . --outputs out -- torchrun train.py
gpusched run job.toml --sweep lr=1e-3,1e-4 --goal "min loss" --early-stop"""


@click.command(cls=JobCommand, epilog=RUN_EXAMPLES)
@file_argument
@click.option("--sandbox", is_flag=True, help="Rehearse on a simulated market, on this machine.")
@json_option
def run(file: str | None, sandbox: bool, as_json: bool, fields: Fields) -> int:
    """Add a job, follow its log, fetch its outputs and print the receipt.

    Exits with the job's exit code, or 125 if it ended without one.
    """
    from gpusched.cli.following import Follower
    from gpusched.progress import showing_transfers

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        ours = stack.enter_context(_rehearsal(file, fields)) if sandbox else backend()
        with showing_transfers(ours.tracker):
            added = ours.add(file, fields, needs_secrets=True)
        remark(display.limits_line(added))
        with ours.workers():
            try:
                job = Follower(ours, added, log_to_stderr=as_json).follow()
            except KeyboardInterrupt:
                if not sandbox:
                    return _detach(ours, added["id"])
                with suppress(OSError):  # the terminal may be gone
                    remark("cancelling the rehearsal")
                ours.cancel(added["id"])
                ours.wait([added["id"]])
                return INTERRUPTED
        best = display.best_run(ours.sweep_results(job["id"])) if "jobs" in job else None
        try:
            destination = Path(file).parent if file else "."
            with showing_transfers(ours.tracker):
                files = ours.fetch(job["id"], destination)["files"]
        except GpuschedError as error:  # the job has run, and must not look as if it had not
            files = None
            advice = "" if sandbox else f"; `gpusched fetch {job['id']} DIR` tries again"
            remark(f"gpusched: outputs: {error}{advice}")
    if files:
        folder = os.path.relpath(os.path.commonpath(files))
        remark(f"outputs: {folder}" + (f" ({len(files)} files)" if files[1:] else ""))
    report(job, as_json, display.receipt)
    if best:
        (remark if as_json else say)(best)
    if job["status"] == "completed":
        return int(files is None)
    return 1 if "jobs" in job else job["exit_code"] or NO_EXIT_CODE


@contextmanager
def _rehearsal(file: str | None, fields: Fields) -> Iterator[Backend]:
    """An installation with a temporary home, which ignores every configured key, URL and pool."""
    from gpusched.sandbox.rehearsal import rehearse, remove_mounts
    from gpusched.settings import SECRET_PREFIX, is_ours, job_secrets
    from gpusched.spec.source import first_to_rent, read_specs

    # The market lives in this process, and its workers would wait for it for ever.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    whole, stages, *_ = read_specs(file, fields)
    spec = first_to_rent(whole, stages)[1]
    secrets = {SECRET_PREFIX + name: value for name, value in job_secrets().items()}
    for name in list(filter(is_ours, os.environ)):
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="gpusched-") as folder, ExitStack() as stack:
        stack.callback(remove_mounts, Path(folder), [whole, *stages.values()])
        os.environ.update(secrets | REHEARSAL_SETTINGS, GPUSCHED_HOME=f"{folder}/home")
        observer = backend()
        observer.local("run --sandbox").migrate()

        def checkpointed() -> bool:
            so_far = observer.events(history=True, timeout=0)
            return any(event["kind"] == "checkpoint" for event in so_far)

        with rehearse(Path(folder, "market"), spec, checkpointed) as market:
            os.environ.update(market)
            remark("sandbox: the market is simulated, and the job runs on this machine")
            yield backend()


def _detach(ours: Backend, target: str) -> int:
    status = ours.status([target], ["running"], 1000)
    remark(f"\ndetached; the jobs keep running ({counts_in_words(status['counts'])})")
    for job in status["jobs"]:
        remark(f"  still running: {job['id']} {job['name']}")
    remark(f"to watch: gpusched status {target}\nto stop:  gpusched cancel {target}")
    return INTERRUPTED


class QueueCommand(JobCommand):
    takes_command = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Lets `--available_gpus 0 1 0 1` take all the slots that follow it."""
        spread: list[str] = []
        for word in args:
            flag, equals, slot = word.partition("=")
            if equals and flag in SLOT_FLAGS:
                spread += [flag, slot]
                continue
            takes_more = len(spread) > 1 and spread[-2] in SLOT_FLAGS
            if takes_more and re.fullmatch(r"[\d,]*|(GPU|MIG)-\S+", word):
                spread.append(spread[-2])
            spread.append(word)
        return super().parse_args(ctx, spread)


@click.command(
    cls=QueueCommand, epilog='gpusched queue "python a.py" "python b.py" --available_gpus 0 1'
)
@click.argument("commands", nargs=-1)
@click.option(
    *SLOT_FLAGS,
    multiple=True,
    metavar="SLOT...",
    help="One job runs per slot: 0 1 0 1, or 0,1 2,3. Default: the idle GPUs.",
)
@click.option("--save_dir", "--save-dir", default="log", help="The folder for each job's log.")
@click.option("--resume", is_flag=True, help="Wait for an identical earlier batch instead.")
@json_option
def queue(
    commands: tuple[str, ...],
    available_gpus: tuple[str, ...],
    save_dir: str,
    resume: bool,
    as_json: bool,
    fields: Fields,
) -> int:
    """Run many commands over this machine's GPU slots.

    With no COMMANDS, reads one per line from standard input.
    """
    from gpusched.progress import wait_with_progress
    from gpusched.services import batches

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    caller = (ours := backend()).local("queue")
    lines = list(map(as_text, commands)) or _read_commands()
    batch = batches.queue(caller, lines, available_gpus, save_dir, fields, resume=resume)
    remark(f"batch {batch['id']}: {len(batch['jobs'])} jobs, with logs in {save_dir}")
    with ours.workers():
        try:
            ended = wait_with_progress(ours, batch["id"])
        except KeyboardInterrupt:
            return _detach(ours, batch["id"])
    report(ended, as_json, _summary)
    return 0 if ended["status"] == "completed" else 1


def _read_commands() -> list[str]:
    if sys.stdin.isatty():
        raise InputError("commands: give them as arguments, or one per line on standard input")
    try:
        lines = sys.stdin.buffer.read().decode("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InputError("commands: standard input is not UTF-8 text") from None
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]


def _summary(batch: results.Details) -> None:
    assert "jobs" in batch
    say(batch["reason"] or "")
    for job in batch["jobs"]:
        if job["status"] != "completed":
            say(f"{job['status']}: {job['name']} ({job['reason']}); log: {job['log_file']}")


COMMANDS = (run, queue)
