"""Listing and ending machines, and reaching a job's."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from gpusched.cli.common import (
    backend,
    client,
    dollars,
    id_argument,
    json_option,
    node_option,
    rate,
    remark,
    report,
    say,
    say_notes,
    table,
)
from gpusched.text import as_text
from gpusched.wording import gpu_use_in_words

if TYPE_CHECKING:
    from gpusched import results


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def machines(ctx: click.Context, as_json: bool) -> None:
    """List the rentals that are up, and what each is doing."""

    def row(each: results.Machine) -> tuple[object, ...]:
        gpus = (
            f"{each['gpus_in_use']} of {each['gpu_count']}x {each['gpu']}" if each["gpu"] else None
        )
        money = rate(each["usd_per_hour"]), dollars(each["cost_usd"])
        use = gpu_use_in_words(each["gpu_use"])
        return each["id"], each["provider"], gpus, use, each["state"], *money, each["doing"]

    def show(view: results.Machines) -> None:
        if view["machines"]:
            headings = (
                "ID",
                "PROVIDER",
                "GPUS IN USE",
                "GPU USE",
                "STATE",
                "RATE",
                "COST",
                "DOING",
            )
            table(headings, map(row, view["machines"]))
        else:
            say("no machine is rented")
        say_notes(view["notes"])

    if ctx.invoked_subcommand is None:
        report(client().machines(), as_json, show)


@machines.command()
@click.argument("id")
@json_option
def end(id: str, as_json: bool) -> None:
    """End a rental. Its jobs are stopped, and resume on another machine."""

    def show(view: results.EndedMachine) -> None:
        moved = f"; {', '.join(view['jobs'])} will wait for another" if view["jobs"] else ""
        say(f"ending {view['id']}{moved}")
        say_notes(view["notes"])

    report(client().end_machine(id), as_json, show)


@click.command()
@id_argument
@click.argument("command", nargs=-1)
@node_option
def ssh(id: str, command: tuple[str, ...], node: int) -> int:
    """Open a shell, or run the COMMAND after --, in a job's folder and environment."""
    return backend().ssh(id, list(map(as_text, command)), node)


@click.command()
@id_argument
@click.argument("port", type=int)
@click.option("--local-port", type=int, help="The port on this computer, if not the same.")
def forward(id: str, port: int, local_port: int | None) -> None:
    """Reach a PORT on a job's machine, such as TensorBoard's, from this computer."""
    told = f"http://localhost:{local_port or port} leads to the job's port {port}; Ctrl-C ends that"
    backend().forward(id, port, local_port, lambda: remark(told))


COMMANDS = (machines, ssh, forward)
