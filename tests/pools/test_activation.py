import shlex
import venv
from pathlib import Path

import pytest

from gpusched.plugin.testing import finish
from gpusched.providers.activation import activation, on_rental, prompt_tools
from gpusched.providers.local.adapter import Local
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


def as_typed(bench, command, setup=None, **cluster):
    """As the lifecycle runs it on a rental."""
    spec = parse_job({"command": command, "setup": setup, "cluster": cluster})
    held = bench.buy(Local("box", ["0"], bench.root))
    lines = {"prelude": prompt_tools(spec), "activation": on_rental(spec)}
    return finish(bench.start(held, command, setup=setup, **lines))


def test_conda_activate_works_as_the_profile_defines_it(bench, home):
    (home / ".bash_profile").write_text(
        "[[ $- = *i* ]] || return; echo Welcome; export CONDA_EXE=/their/conda\n"
        '__conda_activate() { export CONDA_PREFIX="$CONDA_EXE/$2"; }\n'
        'conda() { __conda_activate "$@"; }\n'
    )
    look = as_typed(bench, "conda activate ml && printenv CONDA_PREFIX")
    assert look.log == b"/their/conda/ml\n"


def test_conda_activate_works_with_a_conda_that_the_setup_installs(bench, home):
    program(home / "download/bin/conda", CONDA)
    command = f"conda activate {shlex.quote(AWKWARD)} && printenv CONDA_PREFIX"
    assert as_typed(bench, command, "mv ~/download ~/miniforge3").log == b"found\n"


def test_a_missing_conda_is_named(bench, home):
    look = as_typed(bench, "conda activate ml")
    assert (look.exit_code, b"conda: command not found" in look.log) == (127, True)


def test_module_load_works_in_a_command(bench, home):
    program(home / "modules/init/sh", 'module() { echo "$@"; }')
    (home / ".bash_profile").write_text("MODULESHOME=~/modules")
    assert as_typed(bench, "module load cuda").log == b"load cuda\n"


def test_a_rental_activates_before_the_setup_and_loads_no_modules(bench, home):
    program(home / "miniconda3/bin/conda", CONDA)
    show = "echo $CONDA_PREFIX"
    assert as_typed(bench, show, show, conda_env=AWKWARD, modules="gcc").log == b"found\nfound\n"


def test_a_rental_activates_what_the_setup_makes(bench, home):
    setup = "mkdir -p env/bin && echo ACTIVE=yes >env/bin/activate"
    assert as_typed(bench, "echo $ACTIVE", setup, venv="env").log == b"yes\n"


def test_a_rental_fails_an_environment_that_nothing_makes(bench, home):
    look = as_typed(bench, "echo ran", "true", venv="env")
    assert (look.cause, look.log) == ("setup", b"gpusched: cannot find venv env\n")
