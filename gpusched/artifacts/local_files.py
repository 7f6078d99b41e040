"""The files of a local folder, less those that git ignores or would ignore."""

import os
import stat
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

from gpusched.artifacts import gitignore
from gpusched.text import one_line

_ANY_NAME = "gpusched-any-name"

Unwanted = Callable[[Path, bool], bool]  # of a path, and whether it is a folder


class _Rules(Protocol):
    def ignored(self, paths: Sequence[Path]) -> set[Path]: ...


class _Git:
    """One work tree. Raises OSError if git cannot be asked about it."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._tracked: set[str] = set()  # with the folders that hold them
        for name in self._ask("ls-files", "-z"):
            while name and name not in self._tracked:
                self._tracked.add(name)
                name = name.rpartition("/")[0]

    def ignored(self, paths: Sequence[Path]) -> set[Path]:
        names = (below(self._top, path) for path in paths)
        # The dot keeps a name that begins with a colon from being read as a pathspec's options.
        untracked = "".join(f"./{name}\0" for name in names if name not in self._tracked)
        if not untracked:
            return set()
        found = self._ask("check-ignore", "--no-index", "-z", "--stdin", given=untracked)
        return {self._top / name for name in found}

    def _ask(self, *arguments: str, given: str = "") -> list[str]:
        # A hook's GIT_DIR or GIT_INDEX_FILE would name another repository.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith("GIT_CONFIG")
        }
        # These commands run a repository's own programs in two cases only: as its file system
        # monitor, and to fetch what a partial clone lacks.
        done = subprocess.run(
            ["git", "-C", self._top, "--work-tree=.", "-c", "core.fsmonitor=", *arguments],
            input=os.fsencode(given),
            env=environment | {"GIT_ALLOW_PROTOCOL": "none"},
            capture_output=True,
        )
        if done.returncode not in (0, 1):  # 1 is "none is ignored"
            raise OSError(one_line(done.stderr.partition(b"\n")[0]))
        return os.fsdecode(done.stdout).split("\0")[:-1]


class _IgnoreFiles:
    """The .gitignore files in `top` and below it."""

    def __init__(self, top: Path, *, with_its_own: bool = True) -> None:
        self._top, self._with_its_own = top, with_its_own
        self._patterns = cache(gitignore.read)

    def ignored(self, paths: Sequence[Path]) -> set[Path]:
        @cache
        def folders_of(folder: Path) -> tuple[Path, ...]:
            if folder == self._top:
                return (folder,) if self._with_its_own else ()
            return folder, *folders_of(folder.parent)

        @cache
        def is_ignored(path: Path) -> bool:
            if path == self._top:
                return False
            if is_ignored(path.parent):
                return True
            is_folder = path.is_dir() and not path.is_symlink()
            for folder in folders_of(path.parent):
                verdict = self._patterns(folder).verdict(below(folder, path), is_folder)
                if verdict is not None:
                    return verdict
            return False

        return set(filter(is_ignored, paths))


def below(folder: Path, path: Path) -> str:
    return str(path).removeprefix(str(folder)).lstrip("/")


def _is_work_tree(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def _rules_of_work_tree(top: Path, notes: list[str]) -> _Rules:
    try:
        return _Git(top)
    except OSError as error:
        why = "it is not installed" if isinstance(error, FileNotFoundError) else error
        notes.append(
            f"inputs: git cannot list {str(top)!r} ({why}), so only .gitignore files decide"
            " what is left out"
        )
        return _IgnoreFiles(top)


def _rules_for(source: Path, base: Path, notes: list[str]) -> _Rules:
    """Naming a folder overrides the patterns that hide it, such as `data/` or `data/*`."""
    rules: _Rules
    if top := next(filter(_is_work_tree, (source, *source.parents)), None):
        rules = _rules_of_work_tree(top, notes)
    else:
        rules = _IgnoreFiles(top := base if source.is_relative_to(base) else source)
    if source in (base, top):
        is_hidden = source != top and source in rules.ignored([source])
        return _IgnoreFiles(source) if is_hidden else rules
    beside, within = source.parent / _ANY_NAME, source / _ANY_NAME
    ignored = rules.ignored([source, beside, within])
    if source in ignored or (within in ignored and beside not in ignored):
        hides_itself = gitignore.read(source).verdict(_ANY_NAME, True)
        return _IgnoreFiles(source, with_its_own=not hides_itself)
    return rules


def walk(
    source: Path, base: Path, unwanted: Unwanted, notes: list[str]
) -> Iterator[tuple[Path, os.stat_result]]:
    """All below `source`, without following links. `base` is the job's own folder.

    In a work tree these are the files of `git ls-files --cached --others --exclude-standard`,
    those of its submodules and nested repositories, and the folders that are not ignored.
    """
    pending = [([source], _rules_for(source, base, notes))]
    while pending:
        folders, rules = pending.pop()  # a whole level at once, to start git seldom
        paths = [path for folder in folders for path in folder.iterdir() if path.name != ".git"]
        ignored, deeper = rules.ignored(paths), []
        for path in sorted(set(paths) - ignored):
            status = path.lstat()
            is_folder = stat.S_ISDIR(status.st_mode)
            if unwanted(path, is_folder):
                continue
            yield path, status
            if is_folder and _is_work_tree(path):
                pending.append(([path], _rules_of_work_tree(path, notes)))
            elif is_folder:
                deeper.append(path)
        if deeper:
            pending.append((deeper, rules))
