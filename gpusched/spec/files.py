"""Job files in TOML, YAML and JSON. Values keep the spelling that they were typed in."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, time
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from gpusched.errors import InputError
from gpusched.spec.formats import dstack, sbatch, skypilot
from gpusched.spec.formats.conversion import Conversion
from gpusched.spec.tables import MAX_FILE_BYTES, VERBATIM_TABLES, unique_keys
from gpusched.spec.toml import check_keys
from gpusched.spec.units import shown
from gpusched.text import as_text, plain

_SCRIPTS = (".sh", ".sbatch", ".slurm")
_UNKNOWN_KIND = "a job file's name ends in .toml, .yaml, .yml or .json, unless it has #SBATCH lines"


class Content(NamedTuple):
    fields: dict[str, Any]
    folder: Path  # where its relative paths start
    notes: list[str] | None = None  # a list if it was converted from another tool's format


def read_job_file(path: str | Path) -> dict[str, Any]:
    """The file's fields, for `parse_job`."""
    return read_content(path).fields


def read_content(path: str | Path, given_env: Mapping[str, Any] = {}) -> Content:
    """`given_env` holds the variables that were given beside the file."""
    path = Path(path)
    folder, suffix = path.absolute().parent, path.suffix.lower()
    with naming(path):
        if suffix not in _READERS and not (suffix in _SCRIPTS or path.is_file()):
            raise InputError(_UNKNOWN_KIND)
        text = read_text(path)
        if not text.strip():
            raise InputError("is empty")
        name = plain(as_text(path.name)).strip(". ").partition(".")[0][:200] or "job"
        if suffix not in _READERS:
            if not sbatch.recognises(text):
                raise InputError(_UNKNOWN_KIND)
            return _converted(sbatch.convert(text, name), Path.cwd())
        documents = _READERS[suffix](text)
        if _READERS[suffix] is _yaml and dstack.recognises(documents):
            return _converted(dstack.convert(documents[0], name), folder)
        if _READERS[suffix] is _yaml and skypilot.recognises(documents):
            return _converted(skypilot.convert(documents, name, given_env), Path.cwd())
        if len(documents) > 1:
            raise InputError("holds several YAML documents; keep one job in a file")
        if not (documents and documents[0] and isinstance(documents[0], dict)):
            raise InputError("holds no table of fields, such as command and gpu")
        return Content(documents[0], folder)


def _converted(conversion: Conversion, folder: Path) -> Content:
    return Content(conversion.fields, folder, list(dict.fromkeys(conversion.notes)))


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError("is over 1 MB; keep data in other files")
    return data.decode("utf-8-sig")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turns a failure to read or parse the file into one line that begins with its name."""
    try:
        yield
        return
    except OSError as error:
        problem = error.strerror or "cannot be read"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError as error:
        problem = " ".join(str(error).split())[:300]
    raise InputError(f"{str(path) if str(path).isprintable() else shown(str(path))}: {problem}")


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
                text,
                parse_float=str,
                parse_int=str,
                parse_constant=str,
                object_pairs_hook=unique_keys,
            )
        )
    except json.JSONDecodeError as error:
        raise _syntax("JSON", error.msg, text, error.lineno) from None


def _toml(text: str) -> Any:
    check_keys(text)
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
    stages = fields["stages"].values() if isinstance(fields.get("stages"), dict) else ()
    jobs = [job for job in (fields, *stages) if isinstance(job, dict)]
    for job, table in product(jobs, VERBATIM_TABLES):
        for key, value in _leaves("", job.get(table)):
            is_respelt = type(value) is int and value in respelt
            if key and (is_respelt or isinstance(value, datetime | time)):
                raise InputError(f"{table}: put {shown(key)} in quotes to keep its spelling")
    return _as_typed(fields)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}" if key else name, item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(key, item)
    else:
        yield key, value


def _yaml(text: str) -> list[Any]:
    import yaml  # slow to load

    from gpusched.spec.yaml_loader import JobLoader

    try:
        return list(filter(None, yaml.load_all(text, JobLoader)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _syntax("YAML", str(error.problem), text, line) from None
    except yaml.YAMLError:
        raise InputError("holds a control character; save it as plain UTF-8 text") from None


def _syntax(language: str, problem: str, text: str, line: int) -> InputError:
    """Names the likely cause without quoting the line, which may hold a secret."""
    # Parsers often notice a line late.
    source = "\n".join(text.split("\n")[max(line - 2, 0) : line])[:2000]
    causes = (
        remedy for where, sign, remedy in _CAUSES if language in where and re.search(sign, source)
    )
    hint = next((f"; {remedy}" for remedy in causes), "")
    return InputError(f"line {line} is not valid {language} ({problem}){hint}")


_RESPELT_INTEGER = re.compile(
    r"[=\[,\n][ \t]*(0x[\da-fA-F]+(?:_[\da-fA-F]+)*|0o[0-7]+(?:_[0-7]+)*|0b[01]+(?:_[01]+)*"
    r"|\+[1-9]\d*(?:_\d+)*|-?[1-9]\d*(?:_\d+)+|[+-]0)(?=[ \t]*(?:[,\]}#\r\n]|$))"
)
_QUOTE = "put the value in quotes"
_ANY = ("TOML", "YAML", "JSON")
_CAUSES = (
    (_ANY, "\0", "save the file as UTF-8"),
    (_ANY, "```", "take out the Markdown fence"),
    (_ANY, "[\u2018\u2019\u201c\u201d]", "use straight quotes"),
    (_ANY, "[\u00a0\u200b\ufeff]", "type the line again: it has a no-break or zero-width space"),
    (["TOML"], r"\r[^\n]", "save the file with LF or CRLF line endings"),
    (["TOML", "JSON"], r"[=:] *\d+,\d", "write decimals with a point"),
    (["TOML"], r"""(?m)^[\w -]+= *(?!true|false|[\d.]+\s*$)[^\s"'\[{].*\Z""", _QUOTE),
    (["YAML"], r"(?m)^ *\t", "indent with spaces, not tabs"),
    (["YAML"], r": (.*: |[@%`{*]).*\Z", _QUOTE),
    (["JSON"], r",\s*[\]}]", "take out the comma before the closing bracket"),
    (["JSON"], r"(?m)^\s*(//|/\*|#)", "JSON has no comments"),
)
_READERS: dict[str, Callable[[str], list[Any]]] = {  # each gives a file's documents
    ".toml": lambda text: [_toml(text)],
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": lambda text: [_json(text)],
}
