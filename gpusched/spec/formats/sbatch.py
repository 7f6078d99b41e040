"""Shell scripts with `#SBATCH` lines. The script itself becomes the command, unchanged."""

import math
import posixpath
import re
import shlex
from collections.abc import Iterator
from functools import partial
from typing import Any

from gpusched.errors import InputError
from gpusched.spec.formats.conversion import ALIKE_NODES, Conversion, Table
from gpusched.spec.formats.resources import gigabytes, tidy
from gpusched.spec.sweep_values import MAX_JOBS
from gpusched.spec.units import shown

ARRAY_KEY = "array_task_id"
_DIRECTIVE = re.compile(r"^#SBATCH\b", re.M)
_SHEBANG = re.compile(r"#! *(?:\S*/env +)?(?:\S*/)?(\S+)(.*)")
_TIME = re.compile(r"(?:(\d{1,6})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.A)
_ARRAY_PART = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", re.A)
_SHORT = {
    "A": "account",
    "a": "array",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "L": "licenses",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
_IGNORED = {
    **dict.fromkeys(("output", "error", "open-mode"), "`gpusched logs` has the job's output"),
    **dict.fromkeys(("requeue", "no-requeue"), "gpusched starts a preempted job again itself"),
    **dict.fromkeys(("parsable", "wait"), "gpusched calls sbatch itself"),
}
_REFUSED = {
    "input": "the job has no standard input; redirect it in the script",
    "clusters": "put it in the options of the pool instead",
    **dict.fromkeys(("hold", "test-only", "wrap"), "the job would never run; take it out"),
}
_READ = (
    *("job-name", "time", "nodes", "ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu"),
    *("cpus-per-task", "cpus-per-gpu", "gres", "gpus", "gpus-per-node", "gpus-per-task", "mem"),
    *("mem-per-gpu", "mem-per-cpu", "partition", "account", "exclude", "array", "dependency"),
    *("chdir", "export"),
)
_KNOWN = (*_READ, *_IGNORED, *_REFUSED)
_GIVEN = "true"  # the value of an option that takes none


def recognises(text: str) -> bool:
    return any(map(_DIRECTIVE.match, text.splitlines()))


def convert(text: str, name: str) -> Conversion:
    script = re.sub("\r\n?", "\n", text)
    job = Conversion()
    header, body = _split(script)
    ours, passed_on = _options(header)
    options = Table({f"--{name}": value for name, value in ours.items()}, "", job.notes)
    job.set(name=options.take("--job-name", str) or name, written_for="slurm")
    first_lines = [*_shell_options(script), *(options.take("--array", partial(_array, job)) or [])]
    job.set(command="\n".join([*first_lines, script]))
    options.take("--chdir", _check_folder)
    options.take("--export", partial(_export, job))
    passed_on += _read_resources(job, options)
    job.set(
        max_runtime=options.take("--time", _duration), after=options.take("--dependency", _after)
    )
    cluster = {
        "partition": options.take("--partition", str),
        "account": options.take("--account", str),
        "exclude_nodes": options.take("--exclude", str),
        "options": passed_on,
    }
    job.set(cluster={key: value for key, value in cluster.items() if value})
    options.finish(*({f"--{k}": why for k, why in each.items()} for each in (_IGNORED, _REFUSED)))
    job.notes += _notes(body, passed_on)
    return job


def _split(script: str) -> tuple[list[str], str]:
    """The header ends at the first command."""
    lines = script.split("\n")
    commands = (n for n, line in enumerate(lines) if line.strip() and line.lstrip()[0] != "#")
    first = next(commands, None)
    if first is None:
        raise InputError("has no command after its #SBATCH lines")
    return lines[:first], "\n".join(lines[first:])


def _options(header: list[str]) -> tuple[dict[str, str], list[str]]:
    """Those in `_KNOWN` by their long names, of which the last wins, and the others as words."""
    ours: dict[str, str] = {}
    others = []
    for number, line in enumerate(header, 1):
        try:
            found = list(_in_line(line.removeprefix("#SBATCH"))) if _DIRECTIVE.match(line) else []
        except ValueError as error:
            raise InputError(f"line {number}: {error}") from None
        for name, value in found:
            if name[2:] in _KNOWN:
                if value is None and name[2:] in _READ:
                    raise InputError(f"line {number}: {name} needs a value")
                ours[name[2:]] = _GIVEN if value is None else value
            else:
                joiner = "=" if name.startswith("--") else ""
                others.append(name if value is None else f"{name}{joiner}{value}")
    return ours, others


def _in_line(text: str) -> Iterator[tuple[str, str | None]]:
    if not text.isascii() and re.search(
        "[\u00a0\u2013\u2014\u2018\u2019\u201c\u201d]", text.partition("#")[0]
    ):
        raise InputError("type it again with plain dashes, quotes and spaces")
    words = shlex.split(text, comments=True)[::-1]
    while words:
        word = words.pop()
        if word in ("hetjob", "packjob"):
            raise InputError(ALIKE_NODES)
        if not re.match("--?[A-Za-z]", word):
            raise InputError(f"expected an option such as --time=30, not {shown(word)}")
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            # sbatch takes any unique beginning of a name.
            longer = [known for known in _KNOWN if known.startswith(name)]
            name = "--" + (longer[0] if len(longer) == 1 else name)
        else:
            name = f"--{_SHORT[word[1]]}" if word[1] in _SHORT else word[:2]
            equals = value = word[2:]
        if not equals and words and not words[-1].startswith("-"):
            equals, value = "=", words.pop()
        yield name, value if equals else None


def _shell_options(script: str) -> list[str]:
    shebang = _SHEBANG.match(script)
    if shebang and shebang[1] not in ("bash", "sh"):
        raise InputError(f"line 1: gpusched runs the script in bash, not in {shown(shebang[1])}")
    flags = "".join(re.findall(r" -([a-z]+)", shebang[2])) if shebang else ""
    kept = "".join(flag for flag in "eux" if flag in flags)
    return [f"set -{kept}"] * bool(kept)


def _count(value: str) -> int:
    if not re.fullmatch(r"\d{1,9}", value, re.A):
        raise InputError(f"expected a whole number, not {shown(value)}")
    return int(value)


def _least_nodes(value: str) -> int:
    return _count(value.partition("-")[0]) or 1


def _check_folder(value: str) -> None:
    if posixpath.normpath(value) != ".":
        raise InputError("the job starts in its own folder; begin the script with cd instead")


def _export(job: Conversion, value: str) -> None:
    for name, equals, text in (each.partition("=") for each in value.split(",")):
        if equals:
            job.set(env=job.fields.get("env", {}) | {name: text})
        elif name.upper() in ("ALL", "NONE", "NIL"):
            job.notes.append(f"--export: {name} is ignored; pass --env for your shell's variables")
        else:
            job.need_secret(name)


def _duration(value: str) -> str | None:
    """Slurm reads 30 as minutes, 1:30 as minutes and seconds, and 1-12 as days and hours."""
    if value.upper() in ("UNLIMITED", "INFINITE"):
        return None
    found = _TIME.fullmatch(value)
    if not found:
        raise InputError(f"expected a time such as 30, 2:00:00 or 1-12, not {shown(value)}")
    units = "dhms" if found[1] or found[4] else "-ms-"
    parts = zip(found.groups(), units, strict=True)
    return "".join(f"{int(count)}{unit}" for count, unit in parts if count and int(count)) or None


def _after(value: str) -> list[str]:
    kinds = [part.split(":") for part in value.split(",")]
    if "?" in value or any(kind != "afterok" or not ids for kind, *ids in kinds):
        raise InputError("gpusched knows only afterok, with the ids or names of its own jobs")
    return [id for _, *ids in kinds for id in ids]


def _array(job: Conversion, value: str) -> list[str]:
    """Returns the line that gives each job its index."""
    ranges, percent, at_once = value.partition("%")
    ids: dict[int, None] = {}
    total = 0
    for part in ranges.split(","):
        if not (found := _ARRAY_PART.fullmatch(part)) or int(found[2] or found[1]) < int(found[1]):
            raise InputError(f"expected indexes such as 0-9, 1,3 or 0-15:4%2, not {shown(value)}")
        indexes = range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if (total := total + len(indexes)) > MAX_JOBS:
            raise InputError(f"makes over {MAX_JOBS:,} jobs; split it")
        ids |= dict.fromkeys(indexes)
    facts = {"COUNT": len(ids), "MIN": min(ids), "MAX": max(ids), "STEP": indexes.step}
    job.set(
        sweep={ARRAY_KEY: list(ids)},
        max_running=_count(at_once) or None if percent else None,
        env={f"SLURM_ARRAY_TASK_{name}": str(count) for name, count in facts.items()},
    )
    return [f"export SLURM_ARRAY_TASK_ID={{{ARRAY_KEY}}}"]


def _typed_count(value: str) -> tuple[str | None, int]:
    """From `2`, `a100:2` or `a100`."""
    kind, _, count = value.rpartition(":")
    if count.isdigit() or kind:
        return kind or None, _count(count)
    return count or None, 1


def _read_resources(job: Conversion, options: Table) -> list[str]:
    """Returns the options that tell Slurm how the totals are divided among tasks."""
    gres = options.take("--gres", lambda value: value.split(",")) or []
    cards = [each for each in gres if re.match(r"(gres[:/])?gpu(:|$)", each)]
    if len(cards) > 1:
        raise InputError("--gres: gpusched asks for one kind of GPU")
    total = options.take("--ntasks", _count)
    per_node = [options.take(f"--{name}-per-node", _count) for name in ("ntasks", "tasks")]
    tasks = next(filter(None, per_node), 0)
    nodes = options.take("--nodes", _least_nodes) or (
        math.ceil(total / tasks) if total and tasks else 1
    )
    in_all = options.take("--gpus", _typed_count)
    for_each_node = [
        in_all and (in_all[0], math.ceil(in_all[1] / nodes)),
        options.take("--gpus-per-node", _typed_count),
        *(_typed_count(each.partition("gpu")[2].lstrip(":")) for each in cards),
    ]
    asked = list(filter(None, for_each_node))
    kind = next((kind for kind, _ in asked if kind), None)
    gpus = max((count for _, count in asked), default=0)
    per_gpu = options.take("--ntasks-per-gpu", _count) or 0
    if total and total > (tasks or total) * nodes:
        raise InputError(f"--ntasks: is more than {nodes} times --ntasks-per-node")
    tasks = math.ceil(total / nodes) if total else tasks or per_gpu * gpus or 1
    total = max(total, nodes) if total else tasks * nodes
    env: dict[str, Any] = {}
    if per_task := options.take("--gpus-per-task", _typed_count):
        kind, gpus = per_task[0] or kind, max(gpus, per_task[1] * tasks)
        env = {"SLURM_GPUS_PER_TASK": str(per_task[1])} if total > 1 else {}  # srun reads it
    cpus = (options.take("--cpus-per-task", _count) or 0) * tasks
    cpus = cpus or (options.take("--cpus-per-gpu", _count) or 0) * gpus
    times = {"--mem": 1, "--mem-per-gpu": gpus, "--mem-per-cpu": cpus or tasks}
    sizes = {name: options.take(name, partial(gigabytes, bare_unit="m")) for name in times}
    memory_gb = next((size * times[name] for name, size in sizes.items() if size), 0) or None
    job.set(gpu=kind and [kind], gpu_count=gpus, cpus=cpus or None)
    job.set(memory_gb=memory_gb and tidy(memory_gb), env=job.fields.get("env", {}) | env)
    passed_on = [f"--gres={','.join(gres)}"] * (gres != cards) + ["--mem=0"] * (sizes["--mem"] == 0)
    if nodes > 1:
        job.notes.append(
            f"--nodes: is {nodes}, so the job needs a Slurm pool for the script's srun"
        )
        passed_on += [f"--nodes={nodes}"]
    elif total > 1:
        job.notes.append(f"--ntasks: is {total}, so the job needs a Slurm node that fits them all")
    if total > 1:
        passed_on += [f"--ntasks={total}", f"--ntasks-per-node={tasks}"]
        passed_on += [f"--cpus-per-task={math.ceil(cpus / tasks) or 1}"]
    return passed_on


def _notes(body: str, passed_on: list[str]) -> Iterator[str]:
    if names := dict.fromkeys(each.partition("=")[0] for each in passed_on):
        yield f"cluster.options: only a Slurm pool follows {', '.join(names)}"
    if _DIRECTIVE.search(body):
        yield "#SBATCH lines after the first command are ignored, as they are by Slurm"
    if re.search(r"^[^#\n]*\bmodule +(load|add)\b", body, re.M):
        yield "module: loads the cluster's software; on a rental, pass --image and --setup instead"
    if re.search(r"^[^#\n]*\b(sbatch|scontrol +requeue)\b", body, re.M):
        yield "gpusched does not follow a job that the script submits itself; pass --checkpoint"
