"""Job files in TOML, YAML and JSON. Values keep the spelling that they were typed in."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from gpusched.errors import InputError
from gpusched.spec.units import shown

MAX_FILE_BYTES = 1_000_000
_VERBATIM_TABLES = ("env", "sweep")
_MAX_YAML_DEPTH = 20


def read_job_file(path: str | Path) -> dict[str, Any]:
    """The file's fields, for `parse_job`."""
    path = Path(path)
    try:
        read = _READERS.get(path.suffix.lower())
        if read is None:
            raise InputError("a job file's name ends in .toml, .yaml, .yml or .json")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError("is over 1 MB; send data as inputs")
        fields = read(data.decode("utf-8-sig"))
        if not isinstance(fields, dict) or not fields:
            raise InputError("holds no table of fields, such as command and gpu")
        return fields
    except OSError as error:
        problem = error.strerror or "cannot be read"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError as error:
        problem = " ".join(str(error).split())[:300]
    raise InputError(f"{str(path) if str(path).isprintable() else shown(str(path))}: {problem}")


def _table(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in items:
        if key in table:
            raise InputError(f"{shown(key)} is given twice; keep one")
        table[key] = value
    return table


def _as_typed(value: Any) -> Any:
    """Gives back the text of what the parser took for a boolean or a time."""
    if isinstance(value, dict):
        return {key: _as_typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    if isinstance(value, bool):
        return json.dumps(value)
    return value.isoformat() if isinstance(value, date | time) else value


def _json(text: str) -> Any:
    try:
        return _as_typed(
            json.loads(
                text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_table
            )
        )
    except json.JSONDecodeError as error:
        raise _syntax("JSON", error.msg, text, error.lineno) from None


def _toml(text: str) -> Any:
    try:
        fields = tomllib.loads(text, parse_float=str)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).partition(" (at ")
        line = re.match(r"line (\d+)", place)
        problem = problem.replace("Cannot overwrite a value", "a key is given twice")
        raise _syntax(
            "TOML", problem, text, int(line[1]) if line else text.count("\n") + 1
        ) from None
    # tomllib keeps no spelling for 0x10, 1_000 or a time, and a job would get another one.
    respelt = {int(word, 0) for word in _RESPELT_INTEGER.findall(text)}
    for table in _VERBATIM_TABLES:
        for key, given in fields[table].items() if isinstance(fields.get(table), dict) else ():
            for value in given if isinstance(given, list) else [given]:
                if isinstance(value, datetime | time) or (type(value) is int and value in respelt):
                    raise InputError(f"{table}: put {shown(key)} in quotes to keep its spelling")
    return _as_typed(fields)


def _yaml(text: str) -> Any:
    import yaml  # slow to load

    budget = MAX_FILE_BYTES

    def build(node: yaml.Node, depth: int, verbatim: bool) -> Any:
        """Every scalar stays text, so NO is Norway, 1:30 is not 90 and 08 keeps its zero."""
        nonlocal budget
        budget -= 1 + len(node.value)
        if budget < 0 or depth > _MAX_YAML_DEPTH:
            raise InputError("is over 1 MB, or nested too deeply, with its aliases written out")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") and not verbatim else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1, verbatim) for item in node.value]
        merged: dict[str, Any] = {}
        items = []
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _syntax("YAML", "a key must be text", text, key.start_mark.line + 1)
            filled = key.value in _VERBATIM_TABLES and not isinstance(item, yaml.ScalarNode)
            value = build(item, depth + 1, verbatim or filled)
            if key.tag.endswith(":merge") and isinstance(value, dict):
                merged |= value
            else:
                items.append((key.value, value))
        return merged | _table(items)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise _syntax("YAML", problem, text, line) from None
    except yaml.YAMLError:
        raise InputError("holds a control character; save it as plain UTF-8 text") from None
    return root and build(root, 0, False)


def _syntax(language: str, problem: str, text: str, line: int) -> InputError:
    """Names the likely cause without quoting the line, which may hold a secret."""
    source = "".join(text.split("\n")[line - 1 : line])
    hint = next((f"; {mend}" for sign, mend in _CAUSES if re.search(sign, source)), "")
    return InputError(f"line {line} is not valid {language} ({problem}){hint}")


_RESPELT_INTEGER = re.compile(
    r"[=\[,\n][ \t]*(0x[\da-fA-F]+(?:_[\da-fA-F]+)*|0o[0-7]+(?:_[0-7]+)*|0b[01]+(?:_[01]+)*"
    r"|\+[1-9]\d*(?:_\d+)*|-?[1-9]\d*(?:_\d+)+|[+-]0)(?=[ \t]*(?:[,\]}#\r\n]|$))"
)
_CAUSES = (
    ("\0", "save the file as UTF-8"),
    ("[\u2018\u2019\u201c\u201d]", "use straight quotes"),
    ("[\u00a0\u200b\ufeff]", "the line holds an invisible character; type it again"),
    (r"[=:] *\d+,\d", "write decimals with a point"),
    (r"""^[\w -]+= *(?!true|false|[\d.]+\s*$)[^\s"'\[{]""", "put the value in quotes"),
)
_READERS: dict[str, Callable[[str], Any]] = {
    ".toml": _toml,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": _json,
}
