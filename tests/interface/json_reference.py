"""Reads the types in `gpusched.results`, and writes the manual's reference of JSON keys.

python -m tests.interface.json_reference > docs/json.md
"""

from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

from gpusched import results as r

# The command, the method of Client, and the result.
COMMANDS = [
    ("add", "add", r.Added),
    (None, "queue", r.Added),
    ("run", None, r.Details),
    ("queue", None, r.GroupDetails),
    ("convert", None, r.Converted),
    ("status", "status", r.Status),
    ("show", "show", r.Details),
    ("results", "results", r.Results),
    (None, "curves", r.Curves),
    ("wait", None, r.Waited),
    (None, "wait", list[r.Details]),
    ("logs", None, r.Log),
    ("fetch", "fetch", r.Fetched),
    ("cancel", "cancel", r.Cancelled),
    ("retry", "retry", r.Retried),
    ("machines", "machines", r.Machines),
    ("machines end", "end_machine", r.EndedMachine),
    ("remove", "remove", r.Removed),
    (None, "events", list[r.Event]),
    ("offers", "offers", r.Offers),
    ("prices", "prices", r.Prices),
    ("alert add", "add_alert", r.Alert),
    ("alert list", "alerts", r.Alerts),
    ("alert remove", "remove_alert", r.Removed),
    ("costs", "costs", r.Costs),
    ("reap", "reap", r.Orphans),
    ("doctor", "doctor", r.Checks),
    ("doctor --rent", None, r.Trials),
    ("doctor --report", None, r.Trials),
    ("backtest", "backtest", r.Backtest),
    ("migrate", "migrate", r.Migrated),
    ("login", None, r.LoggedIn),
    ("users add", None, r.NewToken),
    ("users list", None, r.Users),
    ("users set", None, r.User),
    ("users remove", None, r.RemovedUser),
    ("users tokens", None, r.Tokens),
    ("secrets list", None, r.Secrets),
]
INTRODUCTION = """\
<!-- Generated from gpusched/results.py: python -m tests.interface.json_reference > docs/json.md -->

# JSON keys

A command with `--json` prints one JSON object. The matching method of `Client` returns the same
data as plain dicts and lists. A later version may add keys, but does not remove or rename them.

- Amounts are US dollars. Keys that end in `_s` are seconds, and those that end in `_h` are hours.
- Times are ISO 8601 strings in UTC, unless the description says Unix time.
- A key marked *optional* can be absent. Every other key is always present.
- The type names on this page are labels. They are not part of the API.
- `Client.events` yields its items one at a time.
- `gpusched sandbox --json` prints the environment variables that point at the sandbox, by name.
"""
JSON_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


def fields(kind):
    """Each key of a TypedDict, with its type and its description."""
    for key, hint in get_type_hints(kind, include_extras=True).items():
        yield key, *get_args(get_args(hint)[0] if get_origin(hint) is NotRequired else hint)


def paths(kind, path):
    """Every key under a type, as json_keys.txt spells it. `*` stands for any key of a mapping."""
    if is_typeddict(kind):
        for key, inner, _ in fields(kind):
            yield f"{path}.{key}"
            if (kind, key) != (r.GroupDetails, "orders"):  # always empty
                yield from paths(inner, f"{path}.{key}")
    elif get_origin(kind) is dict:
        yield f"{path}.*"
        yield from paths(get_args(kind)[1], f"{path}.*")
    else:
        for inner in get_args(kind):
            yield from paths(inner, f"{path}[]" if get_origin(kind) is list else path)


def in_words(kind, seen):
    """Appends each TypedDict that it links to, to `seen`."""
    if is_typeddict(kind):
        seen += [] if kind in seen else [kind]
        return f"[{kind.__name__}](#{kind.__name__.lower()})"
    origin = get_origin(kind)
    if origin is None:
        return JSON_NAMES[kind]
    if kind == dict[str, Any]:
        return "object"
    assert origin is not Annotated, f"{kind} has two descriptions"
    inner = [in_words(each, seen) for each in get_args(kind)]
    if origin in (Union, UnionType):
        return " or ".join(inner)
    if origin is tuple:
        return f"({', '.join(inner)})"
    return f"{'map' if origin is dict else 'list'} of {inner[-1]}"


def page():
    seen = []
    lines = [INTRODUCTION, "| Command | `Client` method | Result |", "|---|---|---|"]
    for command, method, kind in COMMANDS:
        names = " | ".join(f"`{name}`" if name else "" for name in (command, method))
        lines.append(f"| {names} | {in_words(kind, seen)} |")
    for kind in seen:  # which grows with the types that these link to
        lines += ["", f"## {kind.__name__}", "", "| Key | Type | Meaning |", "|---|---|---|"]
        for key, inner, meaning in fields(kind):
            optional = ", *optional*" if key in kind.__optional_keys__ else ""
            lines.append(f"| `{key}` | {in_words(inner, seen)}{optional} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
