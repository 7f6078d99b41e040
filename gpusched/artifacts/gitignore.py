"""Patterns as git reads them, for folders where there is no git to ask.

`pathspec` lets a pattern match all below a folder, which `!*/` and `data/**` must not.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "cntrl": "\0-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": " \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_MEMBER = re.compile(r"\[:(\w*):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_TOKEN = re.compile(r"\[([!^]?+)(\]?+(?:\[:\w*:\]|\\.|[^\]\\])*+)\]|\\.|.", re.DOTALL)
_UP_TO_TRAILING_SPACES = re.compile(r"(?: *+(?:\\.|[^ ]))*+", re.DOTALL)
_NOTHING = "(?!)"


class Patterns:
    """The lines of one file. Paths are relative to its folder."""

    def __init__(self, lines: Iterable[str]) -> None:
        rules = [rule for line in lines if (rule := _rule(line))][::-1]  # the last match decides
        self._ignores = [ignores for _, ignores, _ in rules]
        self._folders = re.compile("|".join(f"({regex})" for regex, _, _ in rules) or _NOTHING)
        for_files = (f"({_NOTHING if only_folders else regex})" for regex, _, only_folders in rules)
        self._files = re.compile("|".join(for_files) or _NOTHING)

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """Whether the path itself is ignored, or None if no line speaks of it."""
        found = (self._folders if is_folder else self._files).fullmatch(path)
        return self._ignores[found.lastindex - 1] if found and found.lastindex else None


def read(folder: Path) -> Patterns:
    path = folder / ".gitignore"
    if path.is_symlink() or not path.is_file():
        return Patterns(())
    text = os.fsdecode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    return Patterns(re.split(r"\r?\n", text + "\n"))


def _rule(line: str) -> tuple[str, bool, bool] | None:
    """The line's expression, whether it ignores, and whether it is for folders only."""
    trimmed = _UP_TO_TRAILING_SPACES.match(line)
    if not trimmed or not trimmed[0] or line.startswith("#"):
        return None
    pattern = trimmed[0].removeprefix("!")
    path = pattern.removesuffix("/")
    *folders, name = path.removeprefix("/").split("/") if "/" in path else ("**", path)
    regex = "".join("(?:[^/]+/)*" if _is_deep(each) else _segment(each) + "/" for each in folders)
    regex += "(?s:.+)" if _is_deep(name) else _segment(name)
    return regex, not line.startswith("!"), path != pattern


def _is_deep(segment: str) -> bool:
    return len(segment) > 1 and not segment.strip("*")


def _segment(pattern: str) -> str:
    between_stars = [""]
    for token in _TOKEN.finditer(pattern):
        if token[0] == "*":
            between_stars.append("")
        elif token[2]:
            members = "".join(map(_member, _MEMBER.finditer(token[2])))
            between_stars[-1] += f"(?!/)[{'^' if token[1] else ''}{members}]"
        elif token[0] in ("[", "\\"):
            return _NOTHING  # git lets a pattern that is not finished match nothing
        else:
            between_stars[-1] += "[^/]" if token[0] == "?" else re.escape(token[0][-1])
    first, *rest = between_stars
    # Atomic, so that many stars cannot make a match take exponential time.
    middle = "".join(f"(?>[^/]*?{piece})" for piece in rest[:-1])
    return f"{first}{middle}[^/]*{rest[-1]}" if rest else first


def _member(found: re.Match[str]) -> str:
    name, first, last = found.groups()
    if name is not None:
        return _CLASSES.get(name, "/")
    return re.escape(first) + (f"-{re.escape(last)}" if last and last > first else "")
