"""Each `resource_to_run`, translated into a gpusched submission."""

import os
import posixpath
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import Any

from gpusched.compat import arguments
from gpusched.compat.arguments import read
from gpusched.compat.waiting import local_caller
from gpusched.errors import InputError, JobFailed
from gpusched.progress import tell
from gpusched.providers.gridengine import GridEnginePool
from gpusched.providers.local import AUTO
from gpusched.providers.pool_base import CALL_TIMEOUT_S, ssh_target
from gpusched.providers.slurm import SlurmPool
from gpusched.providers.ssh import SshPool
from gpusched.remote.errors import RemoteError
from gpusched.remote.run import path_word
from gpusched.remote.shell import Shell
from gpusched.results import Added
from gpusched.services import batches, jobs, outputs, submit_local, workers
from gpusched.services.caller import Caller
from gpusched.services.submit import Entry, Submission
from gpusched.settings import load_settings
from gpusched.spec import JobSpec, parse_job
from gpusched.spec.pools import FOLDER, MAX_SLOTS, PoolConfig

Table = Mapping[str, Any]
Fields = dict[str, Any]

# A queue's own limit is its group's. Slots are shared, so there are enough for several queues.
FEWEST_SLOTS = 100
_SET_BY_SCHEDULERS = (
    *("SLURM", "SBATCH_", "SGE_", "CUDA_VISIBLE_DEVICES"),
    *("HOSTNAME", "TMPDIR", "JOB_ID", "JOB_NAME", "NSLOTS"),
)
_VENV = ".gpusched-venv"
_CLOUD_SETUP = f"""\
python3 -m venv --system-site-packages --without-pip {_VENV} || exit
export PATH="$PWD/{_VENV}/bin:$PATH"
if [ -f requirements.txt ]; then
    python -m pip --version >/dev/null 2>&1 || python -m ensurepip || exit
    python -m pip install -r requirements.txt || exit
fi
"""


class Place(ABC):
    args: arguments.Arguments
    python = "python"
    before = ""  # shell text that goes before each command
    copies = False  # whether each run gets a copy of the working folder
    bills = False

    @cached_property
    def caller(self) -> Caller:
        return local_caller()

    @abstractmethod
    def fields(self) -> Fields: ...

    @abstractmethod
    def submission(self, spec: JobSpec, slots: int) -> Submission: ...

    def path(self, argument: str, given: str | os.PathLike[str]) -> str:
        """Translate a path of the caller's into the path that the job sees."""
        path = os.fspath(given)
        if not self.copies:
            return path
        relative = os.path.relpath(path)
        if relative.split("/")[0] == "..":
            raise InputError(f"{argument}: {path!r} is outside the working folder, which is sent")
        return relative if os.path.isabs(path) else path

    def inputs(self, files: Sequence[str], results: str | None) -> list[Any]:
        """Excludes earlier results, or each run would bring stale copies of them back."""
        pattern = "".join(f"\\{c}" if c in "\\*?[] " else c for c in results or "")
        return [{"src": ".", "exclude": [f"/{pattern}"] if results else []}, *files]

    def submit(
        self,
        name: str,
        runs: Sequence[Entry],
        files: Sequence[str],
        results: str | None,
        at_once: int | None = None,
    ) -> Added:
        """One job, or with `at_once` a group. The runs need `files` and write in `results`."""
        for run in runs:
            parse_job({"command": run.command})
        fields = self.fields() | {"name": name, "command": runs[0].command, "max_running": at_once}
        if self.copies:
            results = posixpath.normpath(results) if results else None
            fields["inputs"] = self.inputs(files, results)
            if results:
                fields["outputs"] = [results]
                fields["setup"] = f"mkdir -p ./{quote(results)}\n{fields.get('setup', '')}"
            else:
                tell("WARNING: without experiment_dir, no file that the run writes comes back")
        return self._submit(fields, runs if at_once else None, at_once or 1)

    def _submit(self, fields: Fields, batch: Sequence[Entry] | None, at_once: int) -> Added:
        submission = self.submission(parse_job(fields), min(max(at_once, FEWEST_SLOTS), MAX_SLOTS))
        return submit_local.send(self.caller, replace(submission, batch=batch), advise=False)

    def collect(self, target: str, results: str | None) -> None:
        """Bring the results of ended runs into the working folder."""
        if self.copies:
            written = Counter(outputs.fetch(self.caller.runtime, target, ".")["files"])
            if shared := [path for path, runs in written.items() if runs > 1]:
                tell(
                    f"WARNING: several runs wrote {shared[0]} ({len(shared)} in all), and the "
                    "last one's is kept; `gpusched fetch JOB FOLDER` has each run's own"
                )


class Local(Place):
    args: arguments.LocalArguments

    def __init__(self, job_arguments: Table | None) -> None:
        self.args = read(arguments.LocalArguments, "job_arguments", job_arguments)
        if not self.args.activation:
            self.python = sys.executable

    def fields(self) -> Fields:
        return {"gpu_count": self.args.num_gpus, "cluster": self.args.activation}

    def submission(self, spec: JobSpec, slots: int) -> Submission:
        runtime, count = self.caller.runtime, self.args.num_gpus
        if gpus := runtime.settings.local_gpus or ([AUTO] if count else []):
            return batches.on_local_gpus(runtime, spec, gpus, "GPUSCHED_LOCAL_GPUS")
        return batches.in_place(runtime, spec, os.environ, slots=("",) * slots)


class SshNode(Place):
    args: arguments.OwnMachineArguments

    def __init__(self, job_arguments: Table | None, ssh_settings: Table | None) -> None:
        self.args = read(arguments.OwnMachineArguments, "job_arguments", job_arguments)
        self._settings = read(arguments.SshSettings, "ssh_settings", ssh_settings)
        self.copies = self._settings.start_up_copy_dir
        if not self.copies:
            self.before = f"cd {path_word(self._settings.remote_dir)} && "

    def fields(self) -> Fields:
        return {"gpu_count": 0, "cluster": self.args.activation}

    def submission(self, spec: JobSpec, slots: int) -> Submission:
        given = self._settings
        hop = f"[{given.jump_server}]" if ":" in (given.jump_server or "") else given.jump_server
        pool = SshPool.model_validate(
            {
                "hosts": given.main_server,
                "slots": [""] * slots,
                "user": given.user_name,
                "port": given.ssh_port,
                "key_file": given.pkey_path and str(Path(given.pkey_path).expanduser().absolute()),
                "jump": hop and f"{given.user_name}@{hop}:{given.ssh_port}",
                "folder": posixpath.join(given.remote_dir, FOLDER),
                "clean_up": given.clean_up_remote_dir,
            }
        )
        # A pool would wait for a host that is down. With only one host, fail at once instead.
        shell = Shell(ssh_target(given.main_server, pool), None, f"login-{os.getpid()}", None)
        try:
            shell.run(":", timeout_s=CALL_TIMEOUT_S).checked("logging in")
        except RemoteError as error:
            raise InputError(f"ssh_settings: {given.main_server}: {error}") from None
        finally:
            shell.close()
        return batches.in_place(self.caller.runtime, spec, {}, pool)

    def collect(self, target: str, results: str | None) -> None:
        if self.copies or results is None:
            return super().collect(target, results)
        # All runs wrote in one remote folder, which an extra job fetches.
        folder = path_word(posixpath.join(self._settings.remote_dir, results))
        landing = posixpath.normpath(results)
        if landing.startswith(("/", "..")):
            landing = posixpath.basename(landing)
        fields = {
            "name": f"fetch the results of {target}",
            "command": f"if [ -d {folder} ]; then ln -s {folder} results; else mkdir results; fi",
            "gpu_count": 0,
            "outputs": [{"src": "results", "dst": landing}],
        }
        job_id = self._submit(fields, None, 1)["id"]
        with workers.embedded(self.caller):
            (job,) = jobs.wait(self.caller.runtime, [job_id])
        if job["status"] != "completed":
            raise JobFailed(job)
        outputs.fetch(self.caller.runtime, job_id, ".")


class _Cluster(Place):
    """Its nodes share the caller's files, so jobs run in place."""

    args: arguments.ClusterArguments

    def fields(self) -> Fields:
        args = self.args
        return {
            "cpus": args.num_logical_cores,
            "gpu_count": args.num_gpus,
            "memory_gb": args.memory_per_job and args.memory_per_job / 1024,
            "max_runtime": args.time_per_job,
            "cluster": args.activation,
        }

    @abstractmethod
    def pool(self, slots: int) -> PoolConfig: ...

    def submission(self, spec: JobSpec, slots: int) -> Submission:
        kept = {k: v for k, v in os.environ.items() if not k.startswith(_SET_BY_SCHEDULERS)}
        return batches.in_place(self.caller.runtime, spec, kept, self.pool(slots))


class Slurm(_Cluster):
    args: arguments.SlurmArguments

    def __init__(self, job_arguments: Table | None) -> None:
        self.args = read(arguments.SlurmArguments, "job_arguments", job_arguments)

    def pool(self, slots: int) -> PoolConfig:
        args = self.args
        return SlurmPool(
            slots=slots,
            clean_up=True,
            gpu_type=args.gpu_type,
            partition=args.partition,
            modules=args.modules_to_load,
            options=(f"--mem-per-cpu={args.memory_per_cpu}",) if args.memory_per_cpu else (),
        )


class GridEngine(_Cluster):
    args: arguments.GridEngineArguments

    def __init__(self, job_arguments: Table | None) -> None:
        self.args = read(arguments.GridEngineArguments, "job_arguments", job_arguments)

    def pool(self, slots: int) -> PoolConfig:
        args = self.args
        return GridEnginePool(
            slots=slots,
            clean_up=True,
            gpu_type=args.gpu_type,
            queue=args.queue,
            gpu_resource=args.gpu_prefix,
            include_nodes=args.include_nodes,
            exclude_nodes=args.exclude_nodes,
        )


class Cloud(Place):
    args: arguments.CloudArguments
    before = f'export PATH="$PWD/{_VENV}/bin:$PATH"; '
    copies = bills = True

    def __init__(self, job_arguments: Table | None, cloud_settings: Table | None) -> None:
        self.args = read(arguments.CloudArguments, "job_arguments", job_arguments)
        self._settings = read(arguments.CloudSettings, "cloud_settings", cloud_settings)
        ours, project = load_settings(), self._settings.project_name
        if ours.gcp_max_price is None:
            raise InputError(
                "GPUSCHED_GCP_MAX_PRICE: gcp-cloud needs it; set the most USD per hour for one VM"
            )
        if ours.gcp_project not in (None, project):
            raise InputError(
                f"cloud_settings: project_name: is {project}, but GPUSCHED_GCP_PROJECT is "
                f"{ours.gcp_project}; make them agree"
            )
        if not ours.uses("gcp"):
            raise InputError("GPUSCHED_PROVIDERS: leaves out gcp, which gcp-cloud needs")
        self._max_price = ours.gcp_max_price
        extra = self.args.extra_install_fname
        self._extra = [self.path("extra_install_fname", extra)] if extra else []

    @cached_property
    def caller(self) -> Caller:
        return local_caller(gcp_project=self._settings.project_name)

    def fields(self) -> Fields:
        args = self.args
        return {
            "providers": ["gcp"],
            "max_price": self._max_price,
            "kind": "any",
            "cpus": 2 * args.num_logical_cores,
            "gpu_count": args.num_gpus,
            "gpu": args.gpu_type if args.num_gpus else None,
            "setup": _CLOUD_SETUP + "".join(f"bash ./{quote(file)}" for file in self._extra),
        }

    def inputs(self, files: Sequence[str], results: str | None) -> list[Any]:
        given = self._settings
        folder, *named = super().inputs(files, results)
        if given.start_up_copy_dir:
            tell(f"note: files go straight to each VM and back, not by gs://{given.bucket_name}")
            return [folder, *named, *self._extra]
        return [folder | {"src": f"gs://{given.bucket_name}/{given.remote_dir}", "dst": "."}]

    def submission(self, spec: JobSpec, slots: int) -> Submission:
        project = self._settings.project_name
        return batches.in_place(self.caller.runtime, spec, {}, gcp_project=project)


def open_place(
    resource: str, job_arguments: Table | None, ssh: Table | None, cloud: Table | None
) -> Place:
    for name, given, owner in (
        ("ssh_settings", ssh, "ssh-node"),
        ("cloud_settings", cloud, "gcp-cloud"),
    ):
        if given and resource != owner:
            raise InputError(f"{name}: is for {owner}, not {resource}; leave it out")
    match resource:
        case "local":
            return Local(job_arguments)
        case "ssh-node":
            return SshNode(job_arguments, ssh)
        case "slurm-cluster":
            return Slurm(job_arguments)
        case "sge-cluster":
            return GridEngine(job_arguments)
        case "gcp-cloud":
            return Cloud(job_arguments, cloud)
    raise InputError(
        f"resource_to_run: no {resource!r}; "
        "choose from local, ssh-node, slurm-cluster, sge-cluster, gcp-cloud"
    )
