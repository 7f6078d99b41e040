"""One installation for a test: its home, its settings, its client and its real processes."""

import fcntl
import json
import os
import secrets
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from functools import cache, cached_property
from pathlib import Path

import psutil

from gpusched import Client
from gpusched.settings import MARKETS, is_ours
from gpusched.store import schema
from gpusched.store.database import Database
from gpusched.supervisor import ATTACHED_LOCK, module_command
from tests.support.forkserver import Forked
from tests.support.waiting import until

NOWHERE = "http://127.0.0.1:9"
QUICK = {
    "scan_interval": 1,
    "poll_interval": 0.5,
    "lease": 4,
    "provider_timeout": 3,
    "rate_limit_scale": 0,
    "listing_grace": 1.5,
    "stop_grace": 2,
    "checkpoint_quiet": 0.2,
}
COMMAND_S = 150
READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "TMPDIR")
MARK = "TEST_STACK_FOLDER"
# A local job gets its caller's variables, and these would do for it what the product must do.
CHANGE_A_JOB = ("PYTHON", "CUDA_", "NVIDIA_", "CONDA_", "MAMBA_", "VIRTUAL_ENV", "BASH_")


def isolated_environment():
    kept = ("GPUSCHED_REFERENCE_DIR", "GPUSCHED_TEST_")
    return {
        **{
            name: value
            for name, value in os.environ.items()
            if name.startswith(kept) or not (is_ours(name) or name.startswith(CHANGE_A_JOB))
        },
        "PYTHONDONTWRITEBYTECODE": "",  # or each of the many processes compiles the package
        **{f"GPUSCHED_{market.upper()}_URL": NOWHERE for market in (*MARKETS, "gcp_billing")},
        "GPUSCHED_ENV_FILE": os.devnull,
        "GPUSCHED_KEEP_AWAKE": "false",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_ENDPOINT": NOWHERE,
        # Google's libraries would otherwise ask the metadata server where they are.
        "FSSPEC_GS": json.dumps({"token": "anon", "endpoint_url": NOWHERE}),
        "NO_GCE_CHECK": "true",
        "DO_NOT_TRACK": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "NO_PROXY": "127.0.0.1,localhost",
    }


@cache
def _empty_database():
    """A migrated SQLite file's contents, since a copy is much quicker than the migrations."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "db")
        database = Database(f"sqlite:///{file}")
        schema.migrate(database)
        database.engine.dispose()
        return file.read_bytes()


def _create_database(file):
    file.touch(0o600)
    file.write_bytes(_empty_database())
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE installation SET id = ?", [secrets.token_hex(5)])


class Stack:
    fork_server = None  # the test session sets it; benchmarks start their workers from nothing

    def __init__(self, folder, env=None, **settings):
        """`env` is as from `Sandbox.env()`; a setting of None keeps the product's default."""
        self.folder, self.home, self.work = folder, folder / "home", folder / "work"
        self.work.mkdir(parents=True, exist_ok=True)
        self.home.mkdir(mode=0o700, exist_ok=True)
        chosen = {"home": self.home, **QUICK, **settings}
        self.own_env = (env or {}) | {
            f"GPUSCHED_{name.upper()}": str(value)
            for name, value in chosen.items()
            if value is not None
        }
        self.env = isolated_environment() | self.own_env | {MARK: str(folder)}
        self.processes = []
        self._attached = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @cached_property
    def client(self):
        client = Client(
            **{
                name.removeprefix("GPUSCHED_").lower(): value
                for name, value in self.own_env.items()
                if is_ours(name) and not name.startswith(("GPUSCHED_SECRET_", "FLOWER_"))
            }
        )
        file = self.home / "gpusched.db"
        is_default = "GPUSCHED_DATABASE_URL" not in self.own_env
        # Another process that is running may be creating it too.
        if is_default and not file.exists() and not self.processes:
            _create_database(file)
        else:
            client.migrate()
        return client

    def cli(self, *arguments, code=0, **options):
        """Run a command to its end, and check its exit code unless that is None."""
        argv = ["gpusched", *map(str, arguments)]
        if options or not self._can_fork():
            options = {"env": self.env, "cwd": self.work, "timeout": COMMAND_S, **options}
            done = subprocess.run(argv, **options, capture_output=True, text=True)
        else:
            done = self._run_forked(argv)
        assert code in (None, done.returncode), f"{done.stdout}{done.stderr}{self.logs()}"
        return done

    def _can_fork(self, env=None):
        """Some variables take effect only when Python starts."""
        ours, usual = self.env | (env or {}), isolated_environment()
        changed = (name for name, _ in ours.items() ^ usual.items())
        return self.fork_server and not any(name.startswith(READ_AT_START) for name in changed)

    def _run_forked(self, argv):
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = self.fork_server.fork(argv, self.env, self.work, stdout, stderr)
            try:
                process.wait(COMMAND_S)
            finally:
                process.kill()
            stdout.seek(0), stderr.seek(0)
            return subprocess.CompletedProcess(argv, process.wait(), stdout.read(), stderr.read())

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def spawn(self, *argv, env=None, **options):
        """Any command, in the background. Its output goes to `process.log`."""
        with self._new_log() as log:
            process = subprocess.Popen(
                list(map(str, argv)),
                **{"cwd": self.work, "stdout": log, "stderr": log, **options},
                env=self.env | (env or {}),
                start_new_session=True,
            )
        return self._keep(process, log)

    def _new_log(self):
        return (self.folder / f"process{len(self.processes)}.log").open("ab")

    def _keep(self, process, log):
        process.log = Path(log.name)
        self.processes.append(process)
        return process

    def fork(self, *argv, env=None):
        """As `spawn`, for `python -m ...`, and much quicker where it can be."""
        if not self._can_fork(env):
            return self.spawn(*module_command(*argv), env=env)
        with self._new_log() as log:
            process = self.fork_server.fork(argv, self.env | (env or {}), self.work, log, log)
        return self._keep(process, log)

    def _start_role(self, role, env=None):
        self.client  # noqa: B018  (migrates)
        return self.fork("workers", role, env=env)

    def worker(self, env=None):
        return self._start_role("worker", env)

    def beat(self):
        return self._start_role("beat")

    def start(self, env=None):
        """Worker and beat in one process, which stays until `close`."""
        if self._attached is None:
            self._attached = (self.home / ATTACHED_LOCK).open("a")
            fcntl.flock(self._attached, fcntl.LOCK_SH)
        return self._start_role("embedded", env)

    def add(self, command="true", **fields):
        """Paths in `fields` start from `self.work`."""
        file = self.work / ".job.json"
        file.write_text(json.dumps({"command": command, **fields}))
        return self.client.add(file)["id"]

    def until(self, job_id, condition, timeout=60):
        """What `show` gives, once it meets the condition."""
        return until(
            lambda: (job := self.client.show(job_id)) and condition(job) and job,
            timeout,
            lambda: f"{json.dumps(self.client.show(job_id), indent=1)}\n{self.logs()}",
        )

    def event(self, job_id, kind, count=1, timeout=60):
        def happened(job):
            return sum(event["kind"] == kind for event in job["events"]) >= count

        return self.until(job_id, happened, timeout)

    def ended(self, job_id, timeout=60):
        return self.until(job_id, lambda job: job["status"] not in ("pending", "running"), timeout)

    def log(self, job_id):
        return "".join(self.client.logs(job_id))

    def logs(self):
        paths = [*sorted(self.folder.glob("process*.log")), *self.home.glob("workers.log")]
        return "".join(f"\n--- {p.name}\n{p.read_text(errors='replace')[-6000:]}" for p in paths)

    def running(self):
        """All that this stack's commands started, detached or not, known by their environment."""
        # The system shows a forked worker with the fork server's environment.
        forked = {p.pid for p in self.processes if isinstance(p, Forked) and p.poll() is None}
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                variables = process.environ()
                if (
                    process.pid in forked
                    or variables.get(MARK) == str(self.folder)
                    or variables.get("GPUSCHED_SLOT_ROOT") == str(self.home / "runs")
                ):
                    found.append(process)
        return found

    def close(self):
        def kill_all():
            left = self.running()
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            return not left

        until(kill_all, what="the stack's processes to die")
        for process in self.processes:
            process.kill()
            process.wait()
        if self._attached:
            self._attached.close()
        if "client" in self.__dict__ and "GPUSCHED_API_URL" not in self.own_env:
            self.client._backend.local("a test").unchecked.db.engine.dispose()
