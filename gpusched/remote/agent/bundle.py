"""The agent as one zip file that Python can run.

It holds gpusched's own modules, so the machine judges a save by the same code as a worker.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_ROOT = Path(__file__).parents[3]
# Not `ast`, which in Python 3.11 can fail while another thread uses it.
_IMPORT = re.compile(r"^from (gpusched[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_MAIN = "from gpusched.remote.agent.main import main\nmain()\n"


@cache
def bundle(*, with_pathspec: bool) -> bytes:
    """pathspec is needed only for outputs with an `exclude`."""
    files = {str(path.relative_to(_ROOT)): path.read_bytes() for path in _modules()}
    for name in list(files):  # empty, since some would import the rest of gpusched
        files |= {f"{folder}/__init__.py": b"" for folder in Path(name).parents[:-1]}
    files["gpusched/remote/sh/listing.sh"] = (_ROOT / "gpusched/remote/sh/listing.sh").read_bytes()
    if with_pathspec and (found := find_spec("pathspec")):
        top = Path(found.origin or "").parent
        files |= {str(p.relative_to(top.parent)): p.read_bytes() for p in top.rglob("*.py")}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in {"__main__.py": _MAIN.encode(), **files}.items():
            zipped.writestr(name, content)
    return archive.getvalue()


def _modules() -> set[Path]:
    found: set[Path] = set()
    pending = set(_imported(_MAIN))
    while pending:
        found.add(path := pending.pop())
        pending |= set(_imported(path.read_text(encoding="utf-8"))) - found
    return found


def _imported(source: str) -> Iterator[Path]:
    """The files of the modules of ours that the source imports at its top level."""
    for module, names in _IMPORT.findall(source):
        for name in (module, *(f"{module}.{each}" for each in re.findall(r"\w+", names))):
            path = _ROOT / f"{name.replace('.', '/')}.py"
            if path.stem.islower() and path.is_file():  # a disk may ignore case
                yield path
