import json
import os

import pytest

from gpusched.sandbox import Sandbox
from tests.queue.support import running_lab, start_workers
from tests.support.stack import Stack

# As mle-scheduler's users write them: it makes EXP_DIR/STEM/ and leaves its results there.
TRAIN = """
import json, os, pathlib, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
config = pathlib.Path(flags["-config"])
folder = pathlib.Path(flags["-exp_dir"], config.name.split(".")[0])
folder.mkdir(parents=True, exist_ok=True)
seen = {"argv": sys.argv, "cwd": os.getcwd(), "env": dict(os.environ), "python": sys.executable}
(folder / f"{flags.get('-seed')}.json").write_text(json.dumps(seen))
print("training with", config)
sys.exit(os.waitstatus_to_exitcode(os.system(config.read_text())))
"""


@pytest.fixture(scope="package")
def lab():
    with running_lab() as running:
        yield running


@pytest.fixture(scope="package")
def sandbox(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("markets"), markets=["gcp"]) as running:
        yield running


@pytest.fixture(scope="package")
def served(lab, sandbox, tmp_path_factory):
    """Running workers that know no pool and no GPU."""
    folder = tmp_path_factory.mktemp("served")
    (folder / ".ssh").mkdir()
    (folder / ".ssh/config").write_text(lab.servers.config_file.read_text())
    env = sandbox.env("gcp") | {"PATH": lab.path(), "HOME": str(folder)}
    with Stack(folder, env) as stack:
        start_workers(stack)
        yield stack


class Project:
    """A user's working folder. A config holds a shell command, whose exit code is the run's."""

    def __init__(self, folder):
        self.folder = folder
        self.write("train.py", TRAIN)
        self.write("good.v1.yaml", "true")
        self.write("bad.yaml", "exit 3")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def seen(self, stem, seed, experiment_dir="exp"):
        return json.loads((self.folder / experiment_dir / stem / f"{seed}.json").read_text())


@pytest.fixture
def project(served, tmp_path, monkeypatch):
    """This process becomes a user's script, in its folder."""
    made = Project(tmp_path / "my $(project)")
    monkeypatch.chdir(made.folder)
    for name, value in served.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MINE", os.fspath(tmp_path))
    return made
