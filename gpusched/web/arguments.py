"""What the pages read from a request."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from flask import abort, g, request

from gpusched.runtime import Runtime

ROWS_A_PAGE = 50


class Page(NamedTuple):
    number: int
    size: int
    total: int
    name: str  # of the argument that holds its number

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size


def page_of(size: int, total: int, name: str = "page") -> Page:
    asked = request.args.get(name, "1")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", asked):
        abort(400, f"{name}: give a number from 1")
    return Page(min(int(asked), max(-(-total // size), 1)), size, total, name)


def choice(name: str, choices: Sequence[str]) -> str | None:
    if (chosen := request.args.get(name)) not in (None, *choices):
        abort(400, f"{name}: choose from {', '.join(choices)}")
    return chosen


def words(name: str) -> str:
    """An argument that the user has typed."""
    typed = request.args.get(name, "").strip()
    if len(typed) > 200 or not typed.isprintable():
        abort(400, f"{name}: give up to 200 printable characters")
    return typed


def current_runtime() -> Runtime:
    """The one that acts for whoever has signed in."""
    runtime: Runtime = g.runtime
    return runtime
