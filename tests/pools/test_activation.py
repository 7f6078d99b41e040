import shlex
import venv
from pathlib import Path

import pytest

from gpusched.providers.activation import activation
from gpusched.providers.local import Local
from gpusched.spec import parse_job
from tests.pools.support import AWKWARD, pool, program

# Answers as conda does: shell lines for a known environment, and an error for any other.
CONDA = f"""
[ "$1 $2" = "shell.posix activate" ] && [ "$3" = {shlex.quote(AWKWARD)} ] ||
    {{ echo "EnvironmentNameNotFound" >&2; exit 1; }}
echo 'export CONDA_PREFIX=found'
"""


@pytest.fixture(scope="module")
def path_without_conda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    for tool in Path("/usr/bin").iterdir():
        if tool.name != "conda":
            (folder / tool.name).symlink_to(tool)
    return str(folder)


@pytest.fixture
def home(bench, monkeypatch, path_without_conda):
    (home := bench.folder / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", path_without_conda)
    return home


@pytest.fixture
def run(bench, home):
    provider = Local("box", ["0"], bench.root)
    return lambda command, **cluster: bench.run(provider, command, cluster=cluster)


def test_conda_is_found_in_its_usual_folder(home, run):
    program(home / "miniconda3/bin/conda", CONDA)
    assert run("echo $CONDA_PREFIX", conda_env=AWKWARD).log == b"found\n"
    assert b"EnvironmentNameNotFound" in run("true", conda_env="other").log


def test_conda_is_found_where_only_an_interactive_shell_knows_it(home, run):
    program(home / "tools/conda", CONDA)
    (home / ".bash_profile").write_text("echo Welcome; [[ $- = *i* ]] && CONDA_EXE=~/tools/conda")
    assert run("echo $CONDA_PREFIX", conda_env=AWKWARD).log == b"found\n"


@pytest.mark.parametrize("name", ["~/envs/my env", "envs/my env", "my env"])
def test_a_venv_is_found_by_path_or_under_workon_home(home, run, name):
    venv.create(home / "envs/my env", symlinks=True)
    (home / ".bash_profile").write_text("WORKON_HOME=~/envs")
    assert run("command -v python", venv=name).log == f"{home}/envs/my env/bin/python\n".encode()


def test_modules_are_loaded_in_order_by_the_sites_own_script(home, run):
    program(home / "modules/init/sh", 'module() { export LOADED="$LOADED $1:$MODULEPATH/$2"; }')
    (home / ".bash_profile").write_text("MODULESHOME=~/modules MODULEPATH=/site")
    look = run("echo $LOADED", modules=["gcc", "$(cuda)"])
    assert look.log == b"load:/site/gcc load:/site/$(cuda)\n"


@pytest.mark.parametrize("key", ["conda_env", "venv", "modules"])
def test_a_failed_activation_fails_the_job(run, key):
    look = run("echo the command ran", **{key: "no'such`one"})
    assert (look.exit_code, look.cause) == (1, "setup")
    assert look.log.endswith(b" no'such`one\n")


def test_the_jobs_choice_wins_over_the_pools():
    campus = pool(type="slurm", conda_env="pools-env", modules="pools-module")
    lines = activation(parse_job({"command": "true", "cluster": {"venv": "jobs-env"}}), campus)
    assert "jobs-env" in lines
    assert "pools-module" in lines
    assert "pools-env" not in lines
