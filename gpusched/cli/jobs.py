"""Adding jobs, looking at them and acting on them."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import click

from gpusched.cli import display, sweeps
from gpusched.cli.common import (
    backend,
    client,
    complete_id,
    file_argument,
    id_argument,
    json_option,
    node_option,
    remark,
    report,
    say,
    say_notes,
)
from gpusched.cli.job_flags import Fields, JobCommand
from gpusched.errors import ServiceError
from gpusched.wording import NO_WORKER, counts_in_words, metric_of

if TYPE_CHECKING:
    from gpusched import results

TABLE_ROWS, JSON_ROWS = 50, 1000
WATCH_EVERY_S = 2
MOST_CHARTS = 3


@click.command(
    cls=JobCommand,
    epilog="gpusched add job.toml\ngpusched add --max-price 0.35 --inputs . -- python train.py",
)
@file_argument
@json_option
def add(file: str | None, as_json: bool, fields: Fields) -> None:
    """Queue a job or a sweep, and return."""
    from gpusched.progress import showing_transfers

    ours = backend()
    with showing_transfers(ours.tracker):
        added = ours.add(file, fields)
    report(added, as_json, lambda view: say(display.limits_line(view)))


@click.command()
@click.argument("ids", nargs=-1, shell_complete=complete_id)
@click.option("--only", "statuses", multiple=True, metavar="STATUS", help="Only this status.")
@click.option("--limit", type=click.IntRange(0, 10**9), help="The newest N (50; 1000 with --json).")
@click.option("--all", "everything", is_flag=True, help="Every job.")
@click.option("--watch", is_flag=True, help="Keep the list up to date, until Ctrl-C.")
@json_option
def status(
    ids: tuple[str, ...],
    statuses: tuple[str, ...],
    limit: int | None,
    everything: bool,
    watch: bool,
    as_json: bool,
) -> None:
    """List jobs, why they wait, and what is wrong with any provider."""

    if limit is None and not everything:
        limit = JSON_ROWS if as_json else TABLE_ROWS

    def show(view: results.Status) -> None:
        if view["jobs"]:
            display.job_table(view["jobs"])
        cut = f" (the newest {limit} are shown; see --all)" if len(view["jobs"]) == limit else ""
        if "own_counts" in view:
            say(f"yours: {counts_in_words(view['own_counts'])}{cut}")
            say(f"everyone's: {counts_in_words(view['counts'])}")
        else:
            say(counts_in_words(view["counts"]) + cut)
        say_notes(view["notes"])

    if watch and as_json:
        raise click.UsageError("--watch is for people; with --json, run the command again instead")
    ask = partial(client().status, *ids, statuses=statuses, limit=limit)
    if watch:
        _watch(ask, show)
    report(ask(), as_json, show)


def _watch(ask: Callable[[], results.Status], show: Callable[[results.Status], None]) -> NoReturn:
    """A terminal is cleared at each change. Anything else gets one list after another."""
    shown: results.Status | str | None = None
    while True:
        try:
            view: results.Status | str = ask()
        except ServiceError as error:
            view = str(error)
        if view != shown:
            click.clear()
            say(f"gpusched status at {time.strftime('%H:%M:%S')}; Ctrl-C ends this")
            say(view) if isinstance(view, str) else show(view)
        shown = view
        time.sleep(WATCH_EVERY_S)


@click.command()
@id_argument
@json_option
def show(id: str, as_json: bool) -> None:
    """Show a job's orders, costs, metrics, events and choice of offers, or a group's jobs."""
    ours = client()
    job = ours.show(id)
    report(job, as_json, display.details)
    if not as_json and "jobs" not in job and job["metrics"]:
        goal = metric_of(job["spec"].get("goal"))
        curves = sorted(ours.curves(job["id"])["curves"], key=lambda each: each["name"] != goal)
        for curve in curves[:MOST_CHARTS]:
            sweeps.draw([curve])


@click.command()
@id_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@node_option
@json_option
def logs(id: str, follow: bool, node: int, as_json: bool) -> None:
    """Print a job's log, across all its machines."""
    pieces = client().logs(id, follow=follow, node=node)
    if as_json:
        log: results.Log = {"log": "".join(pieces)}
        report(log, as_json, print)
    for text in pieces:
        click.echo(text, nl=False)


@click.command()
@click.argument("ids", nargs=-1, shell_complete=complete_id, required=True)
@click.option("--timeout", metavar="DURATION", help="Give up after this long, and exit with 1.")
@json_option
def wait(ids: tuple[str, ...], timeout: str | None, as_json: bool) -> int:
    """Wait for jobs or groups to end. Exits with 0 only if all succeeded."""
    from gpusched.spec.units import named_duration

    timeout_s = None if timeout is None else named_duration("timeout", timeout)
    ours = client()
    if NO_WORKER in ours.status(*ids, limit=0)["notes"]:
        remark(f"note: {NO_WORKER}")
    try:
        ended = ours.wait(*ids, timeout=timeout_s)
    except TimeoutError as error:
        remark(f"gpusched: {error}")
        return 1
    waited: results.Waited = {"jobs": ended}
    report(waited, as_json, lambda view: display.job_table(view["jobs"]))
    return int(any(job["status"] != "completed" for job in ended))


@click.command()
@id_argument
@click.argument("folder", default=".")
@click.option("--checkpoint", is_flag=True, help="Fetch the last checkpoint instead.")
@json_option
def fetch(id: str, folder: str, checkpoint: bool, as_json: bool) -> None:
    """Write a job's outputs, or a group's, into FOLDER. A running job gives what it has so far."""
    from gpusched.progress import showing_transfers

    ours = backend()
    with showing_transfers(ours.tracker):
        fetched = ours.fetch(id, folder, checkpoint=checkpoint)
    report(fetched, as_json, lambda view: say("\n".join(view["files"]) or "no files"))
    for note in fetched["notes"]:
        remark(f"note: {note}")


def _say_count(verb: str, ids: list[str]) -> None:
    say(f"{verb} {ids[0] if len(ids) == 1 else f'{len(ids)} jobs'}")


@click.command()
@id_argument
@click.option("--force", is_flag=True, help="Do not wait for proof that the machine is gone.")
@json_option
def cancel(id: str, force: bool, as_json: bool) -> None:
    """Cancel a job or a group, and end its machines."""
    ours = backend()
    cancelled = ours.cancel(id, force=force)
    if obstacle := ours.ensure_teardown(id):
        remark(f"note: a machine is not confirmed gone, and a rented one still bills: {obstacle}")
    report(cancelled, as_json, lambda view: _say_count("cancelled", view["cancelled"]))


@click.command()
@id_argument
@click.option("--max-price", help="A new price limit, in USD per hour.")
@click.option("--max-price-per-gpu", help="A new limit for each GPU in use.")
@click.option("--max-cost", help="A new cost limit, which includes what was already spent.")
@click.option("--max-runtime", help="A new time limit.")
@click.option("--group-max-cost", help="A new budget for the group.")
@click.option("--update", is_flag=True, help="Send the current inputs, and reread the job file.")
@click.option("--setup", is_flag=True, help="Run setup again, even on a warm machine.")
@json_option
def retry(id: str, update: bool, setup: bool, as_json: bool, **limits: str | None) -> None:
    """Queue a failed or cancelled job again, or all such jobs of a group."""
    retried = client().retry(id, update=update, setup=setup, **limits)
    report(retried, as_json, lambda view: _say_count("retried", view["retried"]))


@click.command()
@id_argument
@json_option
def remove(id: str, as_json: bool) -> None:
    """Remove a job or a group and delete its files. `costs` still counts it."""
    report(client().remove(id), as_json, lambda view: _say_count("removed", view["removed"]))


COMMANDS = (add, status, show, logs, wait, fetch, cancel, retry, remove)
