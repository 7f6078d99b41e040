"""Logging in to a server, and managing users, tokens and secrets."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpusched.cli.common import backend, dollars, json_option, remark, report, say, table
from gpusched.errors import InputError

if TYPE_CHECKING:
    from gpusched import results

Command = TypeVar("Command", bound=Callable[..., Any])
NONE = "none"
_LIMITS = {
    "daily-budget": ("daily_budget_usd", "USD", "The most that their jobs may cost in a UTC day."),
    "monthly-budget": ("monthly_budget_usd", "USD", "The same for a UTC month."),
    "max-machines": ("max_machines", "N", "The most rentals and slots that they hold at once."),
}
_GRANTS = {
    "secrets": "The workers' GPUSCHED_SECRET_* values that their jobs may have.",
    "pools": "The pools that they may use. Their jobs run there under your own account.",
    "urls": "The URLs, such as s3://data/ada, below which the server may read and write for them.",
    "volumes": "The network volumes that they may mount.",
}
expires_option = click.option(
    "--expires", metavar="DURATION", help="The token's life, such as 90d."
)


def _read_hidden(what: str) -> str:
    """From a prompt or standard input, since a command line is kept in the shell's history."""
    if sys.stdin.isatty():
        return str(click.prompt(what, hide_input=True, err=True))
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None
    return text.removesuffix("\n").removesuffix("\r")


@click.command()
@click.argument("url")
@click.option("--allow-http", is_flag=True, help="Send the token even without encryption.")
@json_option
def login(url: str, allow_http: bool, as_json: bool) -> None:
    """Use a server from now on. The token is read from a prompt or standard input."""
    from gpusched.client.http_backend import HttpBackend
    from gpusched.client.login import LOCAL, LOGIN_FILE, Login, require_encryption, server_url
    from gpusched.settings import load_settings

    settings, url = load_settings(), server_url(url)
    require_encryption(url, allow_http := allow_http or settings.api_allow_http)
    given = Login(url, _read_hidden("Token").strip(), allow_http)
    view: results.LoggedIn = {"url": url, "user": HttpBackend(given, settings).me()}
    given.save(settings.home / LOGIN_FILE)
    if settings.api_url or settings.api_token:
        remark("note: GPUSCHED_API_URL or GPUSCHED_API_TOKEN is set, and wins over this login")
    if settings.has_database:
        remark(f"note: to reach this computer's own jobs, set GPUSCHED_API_URL={LOCAL}")
    report(view, as_json, lambda _: say(f"logged in to {url} as {view['user']['name']}"))


@click.command()
def logout() -> None:
    """Forget the stored token. It stays valid until it is revoked."""
    from gpusched.client.login import LOGIN_FILE
    from gpusched.settings import load_settings

    (load_settings().home / LOGIN_FILE).unlink(missing_ok=True)
    say("logged out")


@click.group()
def users() -> None:
    """Manage the people who may use the API and the dashboard."""


def user_options(command: Command) -> Command:
    for name, meaning in reversed(_GRANTS.items()):
        command = click.option(f"--{name}", metavar="A,B", multiple=True, help=meaning)(command)
    for flag, (name, metavar, meaning) in reversed(_LIMITS.items()):
        command = click.option(f"--{flag}", name, metavar=metavar, help=meaning)(command)
    role = "An admin sees and changes everything, and a member only their own jobs."
    return click.option("--admin/--member", default=None, help=role)(command)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value not in (None, ())}
    cleared: dict[str, Any] = {name: [] for name, value in given.items() if value == (NONE,)}
    return given | cleared | {name: None for name, value in given.items() if value == NONE}


def _show_token(made: results.NewToken) -> None:
    say(made["token"])
    until = f" until {made['expires_at'][:10]}" if made["expires_at"] else ""
    remark(f"that is {made['name']}'s token {made['token_id']}{until}; it is not shown again")


def _user_table(listed: list[results.User]) -> None:
    def row(user: results.User) -> tuple[object, ...]:
        budgets = dollars(user["daily_budget_usd"]), dollars(user["monthly_budget_usd"])
        grants = user["secrets"], user["pools"], user["urls"], user["volumes"]
        shown = ("all" if user["admin"] else ",".join(each) or None for each in grants)
        role = "admin" if user["admin"] else "member"
        return user["name"], role, *budgets, user["max_machines"], *shown

    headings = ("NAME", "ROLE", "DAILY", "MONTHLY", "MACHINES", *map(str.upper, _GRANTS))
    table(headings, map(row, listed))


@users.command("add")
@click.argument("name")
@user_options
@expires_option
@json_option
def add_user(name: str, as_json: bool, **options: Any) -> None:
    """Add a user, and print their first token."""
    from gpusched import protocol

    request = protocol.parse(protocol.AddUser, _given(options) | {"name": name})
    report(backend().add_user(request), as_json, _show_token)


@users.command("list")
@json_option
def list_users(as_json: bool) -> None:
    """List the users, with their limits and what they may use."""
    report(backend().users(), as_json, lambda view: _user_table(view["users"]))


@users.command("set")
@click.argument("name")
@user_options
@json_option
def set_user(name: str, as_json: bool, **options: Any) -> None:
    """Change a user. A list replaces the one before, and `none` clears a list or a limit."""
    from gpusched import protocol

    changes = protocol.parse(protocol.UserChanges, _given(options))
    report(backend().change_user(name, changes), as_json, lambda view: _user_table([view]))


@users.command("remove")
@click.argument("name")
@json_option
def remove_user(name: str, as_json: bool) -> None:
    """Revoke a user's tokens, delete their secrets, and cancel their unfinished jobs."""

    def show(view: results.RemovedUser) -> None:
        say(f"removed {name}, and cancelled {len(view['cancelled'])} of their jobs")

    report(backend().remove_user(name), as_json, show)


@users.command()
@click.argument("name")
@click.option("--new", is_flag=True, help="Make another token, and print it.")
@expires_option
@click.option("--revoke", metavar="ID", help="End this token at once.")
@json_option
def tokens(name: str, new: bool, expires: str | None, revoke: str | None, as_json: bool) -> None:
    """List, make or revoke a user's tokens."""
    from gpusched import protocol

    def show(view: results.Tokens) -> None:
        rows = ((t["id"], t["state"], t["created_at"], t["expires_at"]) for t in view["tokens"])
        table(("ID", "STATE", "MADE", "EXPIRES"), rows)

    if (new and revoke is not None) or (expires and not new):
        raise click.UsageError("give --new, with --expires if you like, or else --revoke")
    ours = backend()
    if new:
        request = protocol.parse(protocol.AddToken, _given({"expires": expires}))
        report(ours.add_token(name, request), as_json, _show_token)
    else:
        report(
            ours.tokens(name) if revoke is None else ours.revoke_token(name, revoke), as_json, show
        )


@click.group()
def secrets() -> None:
    """Manage your own secrets, which a job asks for by name."""


@secrets.command("set")
@click.argument("name")
@json_option
def set_secret(name: str, as_json: bool) -> None:
    """Store a secret. Its value is read from a prompt or standard input."""
    from gpusched import protocol

    if "=" in name:
        raise InputError("name: give the name alone, and the value at the prompt")
    ours, value = backend(), protocol.parse(protocol.SecretValue, {"value": _read_hidden("Value")})
    report(ours.set_secret(name, value), as_json, lambda _: say(f"stored {name}"))


@secrets.command("list")
@json_option
def list_secrets(as_json: bool) -> None:
    """List the names of the secrets that your jobs may ask for."""

    def show(view: results.Secrets) -> None:
        rows = [(s["name"], "shared" if s["shared"] else "yours") for s in view["secrets"]]
        table(("NAME", "WHOSE"), rows)

    report(backend().secrets(), as_json, show)


@secrets.command("remove")
@click.argument("name")
@json_option
def remove_secret(name: str, as_json: bool) -> None:
    """Delete a secret of your own."""
    report(backend().remove_secret(name), as_json, lambda _: say(f"removed {name}"))


COMMANDS = (login, logout, users, secrets)
