"""The long-running processes, each alone or all under `start`."""

import os
import shlex
import tempfile
from ipaddress import ip_address
from pathlib import Path
from typing import NoReturn

import click

from gpusched.cli.common import client, json_option, remark, report, say
from gpusched.errors import InputError
from gpusched.supervisor import module_command, supervise

LOOPBACK = "127.0.0.1"
FLOWER_PORT, WEB_PORT = 5555, 8265
PORT = click.IntRange(0, 65535)


def _become(role: str, *arguments: str) -> NoReturn:
    argv = module_command("workers", role, *arguments)
    os.execv(argv[0], argv)


def require_login(address: str, login: str | None, variable: str) -> None:
    try:
        is_loopback = address == "localhost" or ip_address(address).is_loopback
    except ValueError:
        is_loopback = False
    if login and not all(all(each.partition(":")) for each in login.split(",")):
        raise InputError(f"{variable}: write it as user:password")
    if not is_loopback and not login:
        raise InputError(f"address: {address!r} is open to others; set {variable}=user:password")


@click.command()
@click.option("--interval", metavar="SECONDS", help="Between price scans.")
@click.option("--flower/--no-flower", "with_flower", default=True)
@click.option("--web/--no-web", "with_web", default=True)
@click.option("--flower-port", default=FLOWER_PORT, type=PORT, envvar="FLOWER_PORT")
@click.option("--web-port", default=WEB_PORT, type=PORT, envvar="GPUSCHED_WEB_PORT")
def start(
    interval: str | None, with_flower: bool, with_web: bool, flower_port: int, web_port: int
) -> None:
    """Migrate, then keep a worker, beat, Flower and the dashboard running."""
    if interval is not None:
        os.environ["GPUSCHED_SCAN_INTERVAL"] = interval
    client().migrate()
    commands = [module_command("gpusched", "worker"), module_command("gpusched", "beat")]
    for name, wanted, port in (("flower", with_flower, flower_port), ("web", with_web, web_port)):
        if wanted:
            commands.append(module_command("gpusched", name, f"--port={port}"))
            remark(f"{name}: http://{LOOPBACK}:{port}")
    remark("running; Ctrl-C stops the workers, and leaves jobs and rentals as they are")
    supervise(commands)


@click.command()
@click.option("--threads", type=click.IntRange(2), help="Steps at once (16).")
@click.option("--queues", metavar="A,B", help="Serve only these Celery queues.")
def worker(threads: int | None, queues: str | None) -> None:
    """Run one worker. SIGTERM lets it finish the steps that it has begun."""
    if threads:
        os.environ["GPUSCHED_THREADS"] = str(threads)
    _become("worker", *([f"--queues={queues}"] if queues else []))


@click.command()
def beat() -> None:
    """Run the clock that triggers scans and reconciling. A second one is harmless."""
    _become("beat")


@click.command()
@click.option("--address", default=LOOPBACK, envvar="FLOWER_ADDRESS", show_default=True)
@click.option("--port", default=FLOWER_PORT, type=PORT, envvar="FLOWER_PORT", show_default=True)
def flower(address: str, port: int) -> None:
    """Run Flower, read-only. Any address but loopback needs FLOWER_BASIC_AUTH."""
    require_login(address, os.environ.get("FLOWER_BASIC_AUTH"), "FLOWER_BASIC_AUTH")
    _become("flower", f"--address={address}", f"--port={port}", "--read_only=true")


@click.command()
@click.option("--address", default=LOOPBACK, envvar="GPUSCHED_WEB_ADDRESS", show_default=True)
@click.option("--port", default=WEB_PORT, type=PORT, envvar="GPUSCHED_WEB_PORT", show_default=True)
def web(address: str, port: int) -> None:
    """Serve the dashboard and /metrics. Any address but loopback needs GPUSCHED_WEB_BASIC_AUTH."""
    from gpusched.lifecycle.runtime import Runtime
    from gpusched.settings import load_settings
    from gpusched.web import serve

    settings = load_settings()
    login = settings.web_basic_auth
    require_login(address, login and login.get_secret_value(), "GPUSCHED_WEB_BASIC_AUTH")
    serve(Runtime(settings), address, port)


@click.command()
@json_option
def migrate(as_json: bool) -> None:
    """Create or upgrade the database's schema."""
    report(client().migrate(), as_json, lambda view: say(f"the schema is at {view['schema']}"))


@click.command()
@click.option("--port", default=0, type=PORT, help="Default: any free one.")
@json_option
def sandbox(port: int, as_json: bool) -> None:
    """Serve simulated markets on loopback, and print the settings that point at them."""
    from gpusched.sandbox import serve

    def exports(settings: dict[str, str]) -> None:
        say("\n".join(f"export {name}={shlex.quote(value)}" for name, value in settings.items()))

    with tempfile.TemporaryDirectory(prefix="gpusched-") as folder:
        serve(Path(folder), port, lambda settings: report(settings, as_json, exports))


COMMANDS = (start, worker, beat, flower, web, migrate, sandbox)
