"""The long-running processes, each alone or all under `start`."""

import logging
import os
import shlex
import signal
import socket
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from gpusched import logs
from gpusched.cli.common import backend, json_option, report, say
from gpusched.supervisor import module_command, supervise
from gpusched.web import listening

if TYPE_CHECKING:
    from gpusched.services.caller import Caller

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
FLOWER_PORT, WEB_PORT = 5555, 8265
FLOWER_LOGIN = "FLOWER_BASIC_AUTH"
PORT = click.IntRange(0, 65535)


def _require_installation(command: str) -> None:
    """On a laptop that uses a server, these commands would make a second, empty installation.

    On the server itself a login changes nothing, or it could keep the workers from restarting.
    """
    from gpusched.client.login import names_a_server
    from gpusched.settings import load_settings

    settings = load_settings()
    if names_a_server(settings) and not (settings.has_database or settings.broker_url):
        backend().local(command)


def _caller(command: str) -> "Caller":
    from gpusched.services.caller import Caller

    _require_installation(command)
    return Caller()


def _exec_role(role: str, *arguments: str) -> NoReturn:
    _require_installation(role)
    argv = module_command("workers", role, *arguments)
    os.execv(argv[0], argv)


def _flower_logins() -> str | None:
    """Flower reads only the environment, so a login in `.env` is moved there."""
    from gpusched.settings import load_settings, variables
    from gpusched.web.listening import split_logins

    load_settings()  # says what is wrong with the file, if anything
    if logins := os.environ.pop(FLOWER_LOGIN, None) or variables().get(FLOWER_LOGIN):
        os.environ[FLOWER_LOGIN] = ",".join(split_logins(logins))
    return logins


def _web_logins() -> str | None:
    from gpusched.settings import load_settings

    logins = load_settings().web_basic_auth
    return logins.get_secret_value() if logins else None


def _has_users() -> bool:
    from gpusched.services import users

    return users.exist(_caller("web").runtime)


def _bind(name: str, address: str, port: int, port_option: str) -> socket.socket:
    if name == "flower":
        listening.require_login(address, _flower_logins(), FLOWER_LOGIN)
    else:
        listening.require_login(address, _web_logins(), "GPUSCHED_WEB_BASIC_AUTH", _has_users)
    return listening.bind(address, port, port_option)


def _start_logging() -> None:
    from gpusched.settings import load_settings

    logs.configure(as_json=load_settings().log_json)


def _page_server(name: str, address_variable: str, port: int) -> list[list[str]]:
    """The command that starts a web server, or none if its port is taken: jobs run without it."""
    address = os.environ.get(address_variable) or LOOPBACK
    try:
        with _bind(name, address, port, f"--{name}-port") as listener:
            return [module_command("gpusched", name, f"--port={listener.getsockname()[1]}")]
    except listening.PortTaken as error:
        log.warning("%s is not started: %s", name, error)
        return []


@click.command()
@click.option("--interval", metavar="SECONDS", help="The time between price scans.")
@click.option("--flower/--no-flower", "with_flower", default=True)
@click.option("--web/--no-web", "with_web", default=True)
@click.option("--flower-port", default=FLOWER_PORT, type=PORT, envvar="FLOWER_PORT")
@click.option("--web-port", default=WEB_PORT, type=PORT, envvar="GPUSCHED_WEB_PORT")
def start(
    interval: str | None, with_flower: bool, with_web: bool, flower_port: int, web_port: int
) -> None:
    """Migrate, then keep a worker, beat, Flower, the dashboard and the API running."""
    from gpusched.services.workers import close_ssh_connections

    if interval is not None:
        os.environ["GPUSCHED_SCAN_INTERVAL"] = interval
    _start_logging()
    caller = _caller("start")
    caller.migrate()
    commands = [module_command("gpusched", "worker"), module_command("gpusched", "beat")]
    if with_flower:
        commands += _page_server("flower", "FLOWER_ADDRESS", flower_port)
    if with_web:
        commands += _page_server("web", "GPUSCHED_WEB_ADDRESS", web_port)
    log.info("running; Ctrl-C stops the workers, and leaves jobs and rentals as they are")
    supervise(commands)
    close_ssh_connections(caller.unchecked)


@click.command()
@click.option("--threads", type=click.IntRange(2), help="How many tasks run at once (16).")
@click.option("--queues", metavar="A,B", help="Serve only these Celery queues.")
def worker(threads: int | None, queues: str | None) -> None:
    """Run one worker. SIGTERM lets it finish the steps that it has begun."""
    if threads:
        os.environ["GPUSCHED_THREADS"] = str(threads)
    _exec_role("worker", *([f"--queues={queues}"] if queues else []))


@click.command()
def beat() -> None:
    """Run Celery beat, which triggers scans and reconciling. A second one is harmless."""
    _exec_role("beat")


@click.command()
@click.option("--address", default=LOOPBACK, envvar="FLOWER_ADDRESS", show_default=True)
@click.option("--port", default=FLOWER_PORT, type=PORT, envvar="FLOWER_PORT", show_default=True)
def flower(address: str, port: int) -> None:
    """Run Flower, read-only. Any address but loopback needs FLOWER_BASIC_AUTH."""
    _start_logging()
    with _bind("flower", address, port, "--port") as listener:
        address, port = listener.getsockname()[:2]
        log.info("Flower is at %s", listening.url_of(listener))
    _exec_role("flower", f"--address={address}", f"--port={port}", "--read_only=true")


@click.command()
@click.option("--address", default=LOOPBACK, envvar="GPUSCHED_WEB_ADDRESS", show_default=True)
@click.option("--port", default=WEB_PORT, type=PORT, envvar="GPUSCHED_WEB_PORT", show_default=True)
def web(address: str, port: int) -> None:
    """Serve the dashboard, the API and /metrics.

    Any address but loopback needs a user, or GPUSCHED_WEB_BASIC_AUTH.
    """
    from gpusched.runtime import Runtime
    from gpusched.settings import load_settings
    from gpusched.web.server import serve

    _require_installation("web")
    _start_logging()
    listener = _bind("web", address, port, "--port")
    listener.listen(socket.SOMAXCONN)
    log.info("the dashboard is at %s", listening.url_of(listener))
    # As a container's first process, it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    serve(Runtime(load_settings()), listener)


@click.command()
@json_option
def migrate(as_json: bool) -> None:
    """Create or upgrade the database's schema."""
    report(
        _caller("migrate").migrate(),
        as_json,
        lambda view: say(f"the schema is at {view['schema']}"),
    )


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
