"""Fills `{key}` in a shell command so that the value stays text, whatever quotes surround it."""

import re
import shlex
from collections.abc import Collection
from typing import Literal, NamedTuple

# "unsure" is where no quoting is right in every shell: only plain words may be put there.
Quoting = Literal["bare", "single", "double", "unsure"]

_TOKEN = re.compile(
    r"""\\\{|\{[\w.-]+\}|\$\(\(|\$[({'\[]|\(\(|<<|(?<![^\s;&|()])\#|\bcase\b|[\\'"`()\n]"""
)
_PLAIN_VARIABLE = re.compile(r"[\w:=+?#%/.,@*-]*\}")
_BEYOND_QUOTES = ("`", "${", "$((", "$[")
_BEYOND_BARE = ("$'", "((", "<<")


class Hole(NamedTuple):
    key: str
    quoting: Quoting
    after_variable: bool  # as in `$dir{key}`, where a value could lengthen the name


def split(command: str, keys: Collection[str]) -> list[str | Hole]:
    """The command as literal text and the placeholders for `keys`."""
    pieces: list[str | Hole] = []
    opened: list[str] = []  # the quotes, brackets and comment around this point
    unsure = False
    copied = position = 0
    while match := _TOKEN.search(command, position):
        token, position = match[0], match.end()
        within = opened[-1] if opened else ""
        if token[0] == "{":
            if token[1:-1] in keys and command[match.start() - 1 : match.start()] != "$":
                quoting = "unsure" if unsure else _quoting(within)
                before = command[copied : match.start()]
                after_variable = bool(re.search(r"\$\w+\Z", before))
                pieces += [before, Hole(token[1:-1], quoting, after_variable)]
                copied = position
        elif within in ("'", "#"):
            if token[-1] == ("'" if within == "'" else "\n"):
                opened.pop()
        elif token == "\\":
            position += 1
        elif token == "${" and (variable := _PLAIN_VARIABLE.match(command, position)):
            position = variable.end()
        elif token in _BEYOND_QUOTES:
            unsure = True
        elif token == "$(":
            opened.append("(")
        elif within == '"':
            if token == '"':
                opened.pop()
        elif token in _BEYOND_BARE or (token == "case" and within):
            unsure = True
        elif token in ("'", '"', "(", "#"):
            opened.append(token)
        elif token == ")" and within:
            opened.pop()
    return [*pieces, command[copied:]]


def _quoting(within: str) -> Quoting:
    kinds: dict[str, Quoting] = {"'": "single", '"': "double", "#": "unsure"}
    return kinds.get(within, "bare")


def is_plain(value: str) -> bool:
    return shlex.quote(value) == value


def fill(hole: Hole, value: str) -> str:
    if hole.quoting == "single":
        return value.replace("'", "'\\''")
    if hole.quoting == "unsure" or (is_plain(value) and not hole.after_variable):
        return value
    quoted = "'" + value.replace("'", "'\\''") + "'"
    return f'"{quoted}"' if hole.quoting == "double" else quoted
