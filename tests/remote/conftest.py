import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gpusched.artifacts.inputs import snapshot as take_snapshot
from gpusched.artifacts.store import Artifacts
from gpusched.remote.access import Access
from gpusched.remote.errors import RemoteError
from gpusched.remote.host import Host, Run
from tests.support.needs import need
from tests.support.sshd import ssh_servers
from tests.support.waiting import until

AWKWARD_NAMES = [
    "two words",
    "-rf",
    "new\nline",
    "quote'\"$(touch pwned)`x`",
    "back\\slash*?",
    "café-模型",
    os.fsdecode(b"latin-\xe9"),
    "long" * 60,
]


class Order:
    """A host with the steps that most tests repeat."""

    def __init__(self, access, identity, artifacts):
        self.label = f"test-{secrets.token_hex(6)}"
        self.host = Host(access, self.label, identity, None)
        self.artifacts = artifacts
        self.folder = Path(access.root, self.label)
        self.work = self.folder / "run/work"

    def stage(self, command="true", inputs=None, restore=None, **fields):
        self.run = Run(command=command, **fields)
        return self.host.stage(self.run, self.artifacts, inputs, restore)

    def start(self, command="true", **fields):
        self.stage(command, **fields)
        self.host.start()
        return self

    def wait_for(self, text):
        until(lambda: text in self.host.poll(0).log, what=lambda: self.host.poll(0))
        return self

    def finish(self):
        def ended():
            look = self.host.poll(0)
            return look.phase in ("exited", "lost") and look

        return until(ended, 30, lambda: self.host.poll(0))

    def checkpoint(self, previous=None, settled=False):
        return self.host.pull_checkpoint(self.artifacts, "job", self.run, previous, settled)

    def outputs(self):
        return self.host.pull_outputs(self.artifacts, "job", self.run)

    @property
    def runner(self):
        return psutil.Process(int((self.folder / "claim").read_text().split()[0]))

    def processes(self):
        """Found by their folder, which is not how the runner finds them."""
        return [
            process
            for process in psutil.process_iter(["cwd"])
            if process.info["cwd"] and self.label in process.info["cwd"]
        ]


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def snapshot(artifacts, base, *rules):
    """Store inputs as a submission from `base` would, with gpusched's home inside it."""
    return take_snapshot(
        artifacts.bucket,
        base,
        rules,
        Path(base or artifacts.bucket.folder, "home"),
        artifacts.max_bytes,
    )


def program(folder, name, script):
    (folder / name).unlink(missing_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.fixture(scope="package")
def servers():
    with ssh_servers() as running:
        yield running


@pytest.fixture
def artifacts(tmp_path):
    return Artifacts(str(tmp_path / "store"), 10**9)


@pytest.fixture(params=["folder", "s3"])
def any_artifacts(request, artifacts):
    if request.param == "folder":
        return artifacts
    return Artifacts(request.getfixturevalue("s3").url, 10**9)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A folder whose programs a local machine finds first."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


@pytest.fixture(scope="package")
def busybox_servers(tmp_path_factory):
    """A machine that has nothing but BusyBox."""
    busybox, folder = need("busybox"), tmp_path_factory.mktemp("busybox")
    applets = "sh tar cat head tail stat find readlink touch mkdir rm rmdir mv cp sleep grep awk"
    applets += " ls tr od uname"
    for applet in [*applets.split(), "setsid", "mkfifo", "ln", "env", "chmod", "df", "nproc"]:
        (folder / applet).symlink_to(busybox)
    with ssh_servers(env={"PATH": folder}) as running:
        yield running


@pytest.fixture
def orders(request, tmp_path, artifacts):
    made = []

    def make(where="local", store=artifacts, **fields):
        target = identity = None
        if where != "local":
            machine = request.getfixturevalue("servers" if where == "ssh" else "busybox_servers")
            target, identity = machine.rental(), machine.identity
        fields.setdefault("root", str(tmp_path / "the 'root' $HOME"))
        made.append(Order(Access(ssh=target, **fields), identity, store))
        return made[-1]

    yield make
    for order in made:
        for process in order.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(RemoteError):
            order.host.close()
        shutil.rmtree(order.folder, ignore_errors=True)


@pytest.fixture(params=["local", "ssh", "busybox"])
def order(request, orders):
    return orders(request.param)
