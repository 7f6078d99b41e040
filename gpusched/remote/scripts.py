"""The shell scripts in sh/."""

import pkgutil
from functools import cache


@cache
def sh_source(name: str) -> str:
    """One of them, without the comments and indents that would only slow it."""
    lines = (pkgutil.get_data("gpusched.remote", f"sh/{name}.sh") or b"").decode().splitlines()
    return "".join(f"{text}\n" for line in lines if (text := line.strip()) and text[0] != "#")
