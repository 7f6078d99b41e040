"""The shell scripts in sh/."""

from functools import cache
from pathlib import Path


@cache
def sh_source(name: str) -> str:
    """One of them, without the comments and indents that would only slow it."""
    lines = (Path(__file__).parent / "sh" / f"{name}.sh").read_text().splitlines()
    return "".join(f"{text}\n" for line in lines if (text := line.strip()) and text[0] != "#")
