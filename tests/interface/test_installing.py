"""An installed copy works from a folder outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree as it is, committed or not."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q", "--bare", folder], check=True)
    git += [f"--git-dir={folder}", f"--work-tree={ROOT}"]
    subprocess.run([*git, "add", "-A"], check=True)
    subprocess.run([*git, "commit", "-qm", "All"], check=True)
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_sandbox_job(source, tmp_path, make_stack):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # The dependencies are this environment's, so nothing is downloaded; its own gpusched is not.
    packages = next(venv.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    install = [venv / "bin/python", "-m", "pip", "install", *offline, source(tmp_path / "source")]
    subprocess.run(install, check=True, cwd=tmp_path)
    stack = make_stack()
    shutil.copytree(ROOT / "examples/spirals", stack.work, dirs_exist_ok=True)
    shutil.rmtree(stack.work / "out", ignore_errors=True)
    (stack.work / "workers.py").write_text("raise SystemExit('the user has one of their own')")

    brief = ["--command", "python3 train.py --epochs 2", "--kind", "on-demand"]
    run = stack.spawn(venv / "bin/gpusched", "run", "job.toml", "--sandbox", *brief)

    assert run.wait() == 0, stack.logs()
    assert (stack.work / "out/weights.json").exists()
    where = [venv / "bin/python", "-c", "import gpusched; print(gpusched.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(venv))
