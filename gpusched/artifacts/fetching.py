"""Lays out a job's or a group's outputs in the user's folder, wherever they come from."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from gpusched.errors import InputError, Unreadable
from gpusched.results import Fetched, FetchPlan
from gpusched.spec.fields import inside
from gpusched.text import one_line

MOST_NOTES = 20
BEST = "best"


def fetch(
    plan: FetchPlan, to: str | os.PathLike[str], write: Callable[[str, Path], Sequence[Path]]
) -> Fetched:
    """`write` puts one job's files in a folder, and returns them."""
    destination, notes = Path(to).absolute() / inside(plan["folder"]), list(plan["notes"])
    fetched: list[Path] = []
    try:
        for job in plan["jobs"]:
            try:
                fetched += write(job["id"], destination / inside(job["folder"]))
            except Unreadable as error:
                if not plan["is_group"]:
                    raise InputError(
                        f"{error}" + "; see `gpusched wait`" * job["is_unfinished"]
                    ) from None
                notes.append(str(error))
            else:
                if job["is_unfinished"]:
                    notes.append(f"{job['id']} is still running, so its files may be unfinished")
        for folder in plan["best"]:
            notes += _link_best(destination / inside(folder))
    except shutil.Error as error:  # lists what `copytree` could not copy
        raise InputError(f"cannot copy all the outputs: {one_line(str(error))}") from None
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
    files = list(map(str, fetched))
    return {"folder": str(destination), "files": files, "notes": notes[:MOST_NOTES]}


def _link_best(folder: Path) -> list[str]:
    """Returns notes."""
    link = folder.with_name(BEST)
    if link.exists() and not link.is_symlink():
        return [f"the best run is {folder}; {link} is not a link, so it was left alone"]
    if folder.is_dir():
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name)
    return []
