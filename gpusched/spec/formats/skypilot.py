"""SkyPilot's task YAML, and its pipelines of several documents."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.formats import skypilot_resources
from gpusched.spec.formats.conversion import Conversion, Table, install_uv, node_count, texts
from gpusched.spec.job import JobSpec
from gpusched.spec.stages import MAX_STAGES
from gpusched.spec.units import shown

WORKDIR = "~/sky_workdir"
_ONLY_THEIRS = {"resources", "envs", "file_mounts", "num_nodes", "service", "pool"}
_IN_BOTH = {"name", "setup", "secrets"}
_READABLE = ("s3://", "gs://", "hf://", "https://")
_IGNORED = dict.fromkeys(("config", "experimental"), "it sets up SkyPilot itself")
_REFUSED = {
    **dict.fromkeys(("service", "pool"), "gpusched runs batch jobs, not services or worker pools"),
    "volumes": "gpusched mounts no volumes; use --inputs, --outputs and --checkpoint instead",
}
_ABOUT_THE_BUCKET = dict.fromkeys(("store", "persistent", "config"), "no bucket is made or mounted")


def recognises(documents: Sequence[Any]) -> bool:
    """One of our own files with `run` in place of `command` is not SkyPilot's."""
    keys = {key for each in documents if isinstance(each, Mapping) for key in each}
    ours = (keys - _IN_BOTH) & set(JobSpec.model_fields)
    return "command" not in keys and bool(keys & _ONLY_THEIRS or ("run" in keys and not ours))


def convert(documents: Sequence[Any], name: str, given_env: Mapping[str, Any]) -> Conversion:
    """`given_env` holds the variables that were given beside the file."""
    first, *later = documents
    if later and isinstance(first, Mapping) and set(first) <= {"name", "execution"}:
        if first.get("execution") not in (None, "serial"):
            raise InputError("execution: gpusched cannot run tasks that talk to each other")
        name, documents = f.text(first.get("name") or name), later
    if len(documents) > MAX_STAGES:
        raise InputError(f"holds over {MAX_STAGES} tasks; split it")
    if len(documents) == 1:
        return _Task(documents[0], name, given_env, {}).convert()
    whole, buckets = Conversion({"name": name, "stages": {}}), dict[str, dict[str, str]]()
    stages = whole.fields["stages"]
    for position, document in enumerate(documents, 1):
        title = document.get("name") if isinstance(document, Mapping) else None
        stage = re.sub(r"[^\w-]+", "-", str(title or ""), flags=re.A).strip("-")[:50] or "task"
        stage += f"-{position}" * (stage in stages or not title)
        try:
            job = _Task(
                {**document, "name": stage} if title else document, stage, given_env, buckets
            ).convert()
        except InputError as error:
            raise InputError(f"{stage}: {error}") from None
        job.set(after=list(stages)[-1:])
        stages[stage] = job.fields
        whole.notes += job.notes
    return whole


class _Task:
    def __init__(
        self,
        document: object,
        name: str,
        given_env: Mapping[str, Any],
        buckets: dict[str, dict[str, str]],  # by name or source: who last wrote to it
    ) -> None:
        self._job, self._name = Conversion(), name
        self._task = Table(document, "", self._job.notes)
        self._given_env, self._buckets = given_env, buckets
        self._env: dict[str, str] = {}
        self._preparation: list[str] = []

    def convert(self) -> Conversion:
        job, task = self._job, self._task
        self._name = task.take("name", f.text) or self._name
        run, setup = task.take("run", f.text), task.take("setup", f.text) or ""
        job.set(name=self._name, written_for="skypilot", command=run)
        job.set(nodes=task.take("num_nodes", node_count))
        skypilot_resources.convert(job, task.raw("resources"))
        task.take("envs", self._read_envs)
        task.take("secrets", self._read_secrets)
        task.take("workdir", self._read_workdir)
        task.take("file_mounts", self._read_mounts)
        task.finish(_IGNORED, _REFUSED)
        if run is None:
            raise InputError("run: is missing, so there is no job to run")
        if "sky_workdir" in " ".join([run, setup, *self._env.values()]):
            job.mount(WORKDIR, ".")
        if "image" not in job.fields:
            self._preparation += install_uv(run, setup)
        steps = [*self._preparation, setup] if setup else self._preparation
        job.set(setup=steps[0] if len(steps) == 1 else steps, env=self._env)
        return job

    def _read_envs(self, given: object) -> None:
        for name, value in f.pairs(given).items():
            if value is None:
                self._job.need_secret(name)
            else:
                self._env[name] = f.text(value)

    def _read_secrets(self, given: object) -> None:
        values = given if isinstance(given, Mapping) else dict.fromkeys(texts(given))
        for name, value in values.items():
            self._job.need_secret(name)
            if value:
                self._task.note("secrets", f"the value of {name} is ignored, so it is not stored")

    def _expanded(self, value: object) -> str:
        template = Template(f.text(value))
        for name in template.get_identifiers():
            # `retry --update` reads the file again, and would not know the flag.
            if name not in self._env or self._given_env.get(name) not in (None, self._env[name]):
                raise InputError(f"a path uses ${name}; give it its value under envs in the file")
        return template.safe_substitute(self._env)

    def _read_workdir(self, given: object) -> None:
        if isinstance(given, Mapping):
            return self._clone(Table(given, "workdir", self._job.notes))
        folder = self._expanded(given)
        ignore_file = Path(os.path.expanduser(folder), ".skyignore")
        lines = ignore_file.read_text("utf-8-sig").splitlines() if ignore_file.is_file() else []
        patterns = [line for line in lines if line.strip() and not line.startswith("#")]
        self._job.add_input(folder, ".", **({"exclude": patterns} if patterns else {}))

    def _clone(self, repository: Table) -> None:
        url, ref = repository.take("url", self._expanded), repository.take("ref", self._expanded)
        repository.finish()
        if not url:
            raise InputError("needs a url")
        self._preparation += [
            "command -v git >/dev/null || { apt-get update -qq && apt-get install -y -qq git; }",
            f"git init -q && git fetch -q --depth 1 -- {shlex.join([url, ref or 'HEAD'])}",
            "git checkout -q FETCH_HEAD",
        ]
        self._job.mount(WORKDIR, ".")  # so it is never checked out over the caller's own folder

    def _read_mounts(self, given: object) -> None:
        for target, source in f.pairs(given).items():
            inside = self._job.place(self._expanded(target), WORKDIR)
            if isinstance(source, Mapping):
                self._read_bucket(Table(source, f"file_mounts.{target}", self._job.notes), inside)
            else:
                self._copy(self._expanded(source), inside)

    def _copy(self, source: str, inside: str) -> None:
        if "://" in source and not source.startswith(_READABLE):
            raise InputError(f"{shown(source)} cannot be read; use one of {', '.join(_READABLE)}")
        if (writer := self._buckets.get(source, {}).get("job", self._name)) != self._name:
            raise InputError(
                f"what {writer} writes to {shown(source)} would not arrive here; give that bucket"
                " a name in place of its source, in both tasks"
            )
        self._job.add_input(source, inside)

    def _read_bucket(self, bucket: Table, inside: str) -> None:
        job, name, source = self._job, bucket.take("name", f.text), bucket.raw("source")
        is_mounted = (bucket.take("mode", f.text) or "MOUNT").upper() != "COPY"
        bucket.finish(_ABOUT_THE_BUCKET)
        if source:
            for each in map(self._expanded, f.listed(source)):
                if is_mounted and "://" in each:
                    self._buckets.setdefault(each, {"job": self._name})
                self._copy(
                    each, f"{inside}/{Path(each).name}" if isinstance(source, list) else inside
                )
            if is_mounted:
                bucket.note(
                    "source", f"is copied, so what the job writes there needs --outputs {inside}"
                )
            return
        if not name:
            raise InputError("a bucket needs a name or a source")
        name = Template(name).safe_substitute(self._env | dict(self._given_env))
        if earlier := self._buckets.get(name):
            job.add("inputs", earlier | {"dst": inside})
        else:
            bucket.note("name", f"that bucket is not read; the job gets the empty folder {inside}")
        if is_mounted:
            job.add("outputs", inside)
            self._buckets[name] = {"job": self._name, "src": inside}
            if job.fields["kind"] != "on-demand" and not (earlier or "checkpoint" in job.fields):
                job.set(checkpoint=inside)
