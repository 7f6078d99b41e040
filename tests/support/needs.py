import glob
import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".venv-tools/bin"


def need(program, package=None):
    """The program's path. A missing one skips the test, or fails it in CI."""
    folders = [str(TOOLS), os.environ["PATH"], "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    if path := shutil.which(program, path=os.pathsep.join(folders)):
        return path
    lacking(f"{program} is missing: install {package or program}")


def lacking(message):
    if os.environ.get("CI") == "true":
        pytest.fail(message)
    pytest.skip(message)


def reference(relative):
    """A recording, API spec or trace. These are other people's data, kept outside the project."""
    folder = os.environ.get("GPUSCHED_REFERENCE_DIR")
    if not folder or not (path := Path(folder, relative)).exists():
        pytest.skip(f"{relative} is missing: set GPUSCHED_REFERENCE_DIR to the reference data")
    return path
