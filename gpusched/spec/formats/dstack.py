"""dstack's task YAML."""

import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.formats.conversion import (
    ALIKE_NODES,
    Conversion,
    Table,
    boolean,
    install_uv,
    node_count,
    texts,
)
from gpusched.spec.formats.resources import Gpus, gigabytes, gpus, lower_bound, number
from gpusched.spec.job import DEFAULT_IMAGE
from gpusched.spec.units import shown

DEFAULT_DISK_GB = 100
_KINDS = {"spot": "spot", "on-demand": "on-demand", "auto": "any"}
_SECRET = re.compile(r"\$\{\{ *secrets\.(\w+) *\}\}", re.A)
_RUN_ARGS = re.compile(r"\$\{\{ *run\.args *\}\}")
_IGNORED = {
    **dict.fromkeys(("regions", "availability_zones"), "places are countries here; pass --regions"),
    "startup_order": "the nodes start together",
    "stop_criteria": "the job has one node",
    **dict.fromkeys(("creation_policy", "idle_duration"), "reuse and keep_warm decide that here"),
    "python": "the image decides the version; pass --image for another",
    "ports": "they would be open to everyone; use `gpusched forward`, or pass --ports",
    "retry": "a job always waits for a machine and resumes; pass --retries to repeat a failure",
    "priority": "gpusched has four priorities; pass --priority",
    "stop_duration": "the setting GPUSCHED_STOP_GRACE decides that",
    "tags": "gpusched puts its own label on a rental",
    "single_branch": "no repository is cloned",
}
_REFUSED = {
    **dict.fromkeys(("privileged", "docker"), "the markets start no privileged containers"),
    **dict.fromkeys(
        ("fleets", "instances", "reservation"), "names your own machines; pass --providers instead"
    ),
    "entrypoint": "gpusched starts a shell; take it out, and put the whole command in commands",
    "user": "a job runs as the user that logs in to its machine; take it out",
    "volumes": "gpusched mounts no volumes; use --inputs, --outputs and --checkpoint instead",
    "registry_auth": "put user:password in a secret, and pass --image-login instead",
    "instance_types": "gpusched chooses by what a job needs; give resources instead",
    "utilization_policy": "take it out, and pass --max-idle to stop an idle job",
    "schedule": "gpusched runs a job once; start it from cron instead",
    "groups": ALIKE_NODES,
}


def recognises(documents: Sequence[Any]) -> bool:
    only = documents[0] if len(documents) == 1 else None
    keys = set(only) if isinstance(only, Mapping) else set()
    return "command" not in keys and ("type" in keys or {"commands", "resources"} <= keys)


def convert(document: Mapping[str, Any], name: str) -> Conversion:
    job = Conversion()
    task = Table(document, "", job.notes)
    if (kind := task.raw("type") or "") != "task":
        raise InputError(f"type: is {shown(kind)}, and gpusched runs only dstack's `type: task`")
    job.set(nodes=task.take("nodes", node_count))
    if "nodes" in job.fields:
        task.take("stop_criteria", _check_stop_criteria)
    commands = task.take("commands", partial(_commands, task)) or []
    job.set(name=task.take("name", f.text) or name, written_for="dstack", command=commands)
    task.take("shell", _check_shell)
    task.take("env", partial(_read_env, job))
    _read_image(job, task)
    _read_resources(job, task.table("resources"))
    _read_files(job, task)
    job.set_providers("backends", task.take("backends", texts) or [])
    duration = task.take("max_duration", f.text)
    job.set(
        kind=task.take("spot_policy", _kind) or "on-demand",
        max_price=task.take("max_price", f.text),
        max_runtime=None if (duration or "").lower() in ("off", "false") else duration,
    )
    task.finish(_IGNORED, _REFUSED)
    if not commands:
        raise InputError("commands: is missing; gpusched does not run an image's own entrypoint")
    return job


def _check_stop_criteria(value: object) -> None:
    if f.text(value) != "all-done":
        raise InputError("a job ends when all its nodes have; have each node's commands end")


def _commands(task: Table, given: object) -> list[str]:
    commands = texts(given)
    if any(map(_RUN_ARGS.search, commands)):
        task.note("commands", "run.args is left empty, since gpusched passes no arguments")
    return [_plain(_RUN_ARGS.sub("", command)) for command in commands]


def _plain(text: str) -> str:
    if "${{" in text:
        raise InputError("gpusched fills in ${{ secrets.NAME }} only as a whole value in env")
    return text


def _check_shell(value: object) -> None:
    if posixpath.basename(f.text(value)) not in ("sh", "bash"):
        raise InputError(f"is {shown(value)}, and gpusched runs commands in bash")


def _kind(value: object) -> str:
    if f.text(value) not in _KINDS:
        raise InputError(f"expected one of {', '.join(_KINDS)}, not {shown(value)}")
    return _KINDS[f.text(value)]


def _read_env(job: Conversion, given: object) -> None:
    if not isinstance(given, Mapping):
        entries = texts(given)
        for name in (entry for entry in entries if "=" not in entry):
            job.need_secret(name)
        given = [entry for entry in entries if "=" in entry]
    env = {}
    for name, value in f.pairs(given).items():
        if secret := _SECRET.fullmatch(f.text(value)):
            job.need_secret(name)
            if secret[1] != name:
                job.notes.append(f"env: the secret {secret[1]} is called {name} here")
        else:
            env[name] = _plain(value)
    job.set(env=env)


def _read_image(job: Conversion, task: Table) -> None:
    image, with_compiler = task.take("image", f.text), task.take("nvcc", boolean)
    job.set(image=image or (DEFAULT_IMAGE.replace("-runtime", "-devel") if with_compiler else None))
    commands = job.fields.get("command", [])
    if not image and (setup := install_uv(*commands)):
        job.set(setup=setup[0])
        if not any("uv venv" in command for command in commands):  # dstack's image has one active
            job.set(env={"UV_SYSTEM_PYTHON": "1"} | job.fields.get("env", {}))


def _read_resources(job: Conversion, table: Table) -> None:
    def least(name: str, read: Any, inner: str = "") -> float | None:
        def parse(value: Any) -> float | None:
            if isinstance(value, Mapping) and set(value) == {inner}:
                value = value[inner]
            return lower_bound(value, read, f"resources.{name}", job.notes)

        return table.take(name, parse)

    job.set(**table.take("gpu", partial(_gpu_fields, job)) or {"gpu_count": 0})
    cpus = table.take("cpu", _without_architecture)
    job.set(cpus=cpus and lower_bound(cpus, number, "resources.cpu", job.notes))
    job.set(memory_gb=least("memory", gigabytes))
    job.set_disk(least("disk", gigabytes, "size"), DEFAULT_DISK_GB)
    table.finish({"shm_size": "each market decides the size of shared memory"})


def _without_architecture(cpu: Any) -> Any:
    parts: list[Any]
    if isinstance(cpu, Mapping):
        parts = [cpu.get("arch"), cpu.get("count")] if set(cpu) <= {"arch", "count"} else [cpu]
    else:
        parts = f.text(cpu).lower().split(":")
    counts = [part for part in parts if part not in (None, "x86")]
    if "arm" in counts or counts[1:]:
        raise InputError(f"expected a number of x86 cores, not {shown(cpu)}")
    return counts[0] if counts else None


def _gpu_fields(job: Conversion, given: object) -> dict[str, Any]:
    where, notes = "resources.gpu", job.notes
    if not isinstance(given, Mapping):
        return gpus(given, where, notes).job_fields()
    table = Table(given, where, notes)
    wanted = Gpus(
        names=table.take("name", texts) or [],
        count=table.take("count", lambda value: lower_bound(value, number, where, notes)),
        memory_gb=table.take("memory", lambda value: lower_bound(value, gigabytes, where, notes)),
        vendor=(table.take("vendor", f.text) or "nvidia").lower(),
    )
    if capability := table.take("compute_capability", f.text):
        job.set(placement={"min_compute_capability": capability})
    table.finish(refused={"total_memory": "give count, and the memory of each GPU"})
    return wanted.job_fields()


def _read_files(job: Conversion, task: Table) -> None:
    workdir = task.take("working_dir", lambda value: posixpath.normpath(f.text(value)))
    if workdir and not workdir.startswith(("/", "~/")):
        raise InputError("working_dir: must be an absolute path")

    landed: list[str] = []

    def copy(entries: object, where: str) -> None:
        for entry in f.listed(entries):
            source, target = _source_and_target(entry, where, job.notes)
            landed.append(job.place(target or ("." if where == "repos" else source), workdir))
            job.add_input(source, landed[-1])

    for where in ("repos", "files"):
        task.take(where, partial(copy, where=where))
    if workdir and set(landed) - set(job.fields.get("mounts", {}).values()):
        job.mount(workdir, ".")
    elif workdir and "command" in job.fields:  # a folder of the image, or of a mount
        word = shlex.quote(workdir) if workdir[0] == "/" else f"~/{shlex.quote(workdir[2:])}"
        job.fields["command"].insert(0, f"mkdir -p {word} && cd {word}")
        task.note("working_dir", "is outside the job's own folder, so no output can come from it")


def _source_and_target(entry: object, where: str, notes: list[str]) -> tuple[str, str | None]:
    clone = "gpusched clones no repository here; clone it, and name its folder"
    if isinstance(entry, Mapping):
        table = Table(entry, where, notes)
        source, target = table.take("local_path", f.text), table.take("path", f.text)
        table.finish(
            {"if_exists": "the folder is new"}, dict.fromkeys(("url", "branch", "hash"), clone)
        )
        if not source:
            raise InputError("an entry needs local_path")
        return source, target
    if re.match(r"\w+://|git@", f.text(entry)):
        raise InputError(clone)
    source, _, target = f.text(entry).partition(":")
    return source, target
