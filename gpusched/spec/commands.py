"""A list of shell commands as the one script that is stored and run, and back again."""

import re
from collections.abc import Sequence

# Each command is parsed by its own `eval`, so none can swallow the check that follows it.
# The check has a line of its own because `eval ... ||` would switch off a command's `set -e`.
_CHECK = "\n(exit $?) || exit\n"
_QUOTE = "'\\''"
_EVAL = re.compile(r"eval ' ((?:[^']++|'\\'')*+)'")

_NOT_COMMANDS = re.compile(
    r"""
      (?P<comment> (?<![^\s;&|(]) \#[^\n]* )
    | \\.
    | '[^']*+'?
    | "(?:[^"\\]++|\\.)*+"?
    | (?<!<)<<-? [ \t]* ["'\\]? (?P<end>[A-Za-z_]\w*+) .*? (?:\n\t*(?P=end)$|\Z)
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_STOPS_ON_FAILURE = re.compile(r"\bset +(?:[-+]\w+ +){0,3}(?:-[a-z]*e|-o +errexit)")
_NEEDS_NO_CHECK = re.compile(
    r"(?:export|echo|set|unset|trap|if|elif|else|then|fi|for|while|do|case|esac)(?: |$)"
    r"|\w+=\S*$|.*(?:\|\||[&|({]$)"
)


def joined(commands: Sequence[str]) -> str:
    """A script that runs the commands in one shell, and exits as soon as one fails."""
    if len(commands) == 1:
        return commands[0]
    return _CHECK.join("eval ' " + each.replace("'", _QUOTE) + "'" for each in commands)


def separate(script: str) -> list[str]:
    """The commands that `joined` was given. Any other script is one command."""
    commands = [each.replace(_QUOTE, "'") for each in _EVAL.findall(script)]
    return commands if len(commands) > 1 and joined(commands) == script else [script]


def readable(script: str) -> str:
    """For people to read, not for a shell to run."""
    return " && ".join(command.strip() for command in separate(script))


def ignores_a_failure(script: str) -> bool:
    """Whether a line can fail and the script still go on. A guess, good enough for a hint."""
    for command in separate(script):
        bare = _NOT_COMMANDS.sub(lambda found: "" if found["comment"] else "_", command)
        if _STOPS_ON_FAILURE.search(bare):
            return False
        lines = [line.strip() for line in bare.split("\n") if line.strip()]
        while lines and lines[-1] in ("fi", "done", "esac", "}", ")"):
            lines.pop()
        if not all(map(_NEEDS_NO_CHECK.match, lines[:-1])):
            return True
    return False
