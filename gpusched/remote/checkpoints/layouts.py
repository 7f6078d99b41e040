"""Dividing a checkpoint folder into saves, each of which can be stored by itself."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from gpusched.artifacts.trees import Entry
from gpusched.remote.checkpoints import names

Entries = Mapping[str, Entry]
ROOT = "."


@dataclass(eq=False)
class Save:
    """A folder, one file, or all the loose files together (whose path is ROOT)."""

    path: str
    entries: dict[str, Entry] = field(default_factory=dict)
    markers: list[str] = field(default_factory=list)  # those that are there
    awaited_marker: str | None = None  # set if it is not finished without one
    is_file: bool = False
    is_declared: bool = False  # its marker is the job's own, and not one that we recognised

    @cached_property
    def state(self) -> dict[str, Entry]:
        """The files that change from one save to the next."""
        return self._files(names.is_state)

    @cached_property
    def required(self) -> dict[str, Entry]:
        """Those and its settings: all that a resume may need."""
        return self._files(lambda name: not (names.is_log(name) or names.is_temporary(name)))

    def _files(self, is_wanted: Callable[[str], bool]) -> dict[str, Entry]:
        return {
            path: entry
            for path, entry in self.entries.items()
            if entry.kind == "file"
            and (path in self.markers or is_wanted(path.removeprefix(f"{self.path}/")))
        }

    @cached_property
    def written_ns(self) -> int:
        return max((entry.mtime_ns for entry in self.state.values()), default=0)

    @cached_property
    def begun_ns(self) -> int:
        return min(entry.mtime_ns for entry in self.entries.values())

    @property
    def is_numbered(self) -> bool:
        return names.is_numbered(self.path)


@dataclass
class Layout:
    saves: list[Save] = field(default_factory=list)
    # Logs, links, settings and the like, which belong to no save.
    extras: dict[str, Entry] = field(default_factory=dict)


def find_layout(entries: Entries, marker: str | None, stored: Layout) -> Layout:
    """`marker` is the job's `checkpoint_marker`.

    `stored` is the layout of the last checkpoint, by which a half-rewritten save is still known.
    """
    if marker is None:
        return _recognised(entries, stored)
    if "/" in marker and _is_pattern(posixpath.dirname(marker)) and marker not in entries:
        return _folders_by_pattern(entries, marker)
    return _one_marked_save(entries, marker, {p for save in stored.saves for p in save.entries})


def _is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def ancestors(path: str) -> Iterator[str]:
    """From the innermost folder outwards, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def _outermost(folders: Collection[str]) -> set[str]:
    return {each for each in folders if not any(above in folders for above in ancestors(each))}


def _grouped(entries: Entries, folders: Collection[str]) -> Layout:
    saves = {folder: Save(folder) for folder in folders}
    loose = {}
    for path, entry in entries.items():
        if owner := next((each for each in (path, *ancestors(path)) if each in saves), None):
            saves[owner].entries[path] = entry
        else:
            loose[path] = entry
    return Layout(list(saves.values()), loose)


def _folders_by_pattern(entries: Entries, pattern: str) -> Layout:
    markers = {path for path in entries if fnmatchcase(path, pattern)}
    marked = {posixpath.dirname(path) for path in markers}
    holding = {above for folder in marked for above in ancestors(folder)}
    with_state = {above for path in entries if names.is_state(path) for above in ancestors(path)}
    begun = {
        path
        for path, entry in entries.items()
        if entry.kind == "folder"
        and fnmatchcase(path, posixpath.dirname(pattern))
        and path not in holding
        and (path in with_state or names.numbers(path))
    }
    layout = _grouped(entries, _outermost(marked | begun))
    for save in layout.saves:
        save.markers = [path for path in save.entries if path in markers]
        save.awaited_marker, save.is_declared = posixpath.basename(pattern), True
    return layout


def _one_marked_save(entries: Entries, marker: str, stored: Collection[str]) -> Layout:
    """All is one save, except for a next save that has begun under new names."""
    found = [path for path in entries if path == marker or fnmatchcase(path, marker)]
    markers = sorted(found, key=lambda path: entries[path].mtime_ns)[-1:]
    begun: set[str] = set()
    if markers:
        marked_ns = entries[markers[0]].mtime_ns
        late = {p for p, e in entries.items() if e.mtime_ns > marked_ns and not names.is_log(p)}
        late |= {above for path in late for above in ancestors(path)}
        newest: dict[str, list[int]] = {}
        for path in filter(names.is_numbered, entries.keys() - late):
            kind = names.without_numbers(path)
            newest[kind] = max(newest.get(kind, []), names.numbers(path))
        begun = {
            path
            for path in late
            if path not in stored
            and (earlier := newest.get(names.without_numbers(path)))
            and names.numbers(path) > earlier
        }
    rest = _grouped(entries, _outermost(begun)).extras
    extras = {
        path: entry
        for path, entry in rest.items()
        if path not in markers and (names.is_log(path) or names.is_temporary(path))
    }
    inside = {path: entry for path, entry in rest.items() if path not in extras}
    return Layout([Save(ROOT, inside, markers, marker, is_declared=True)], extras)


def _recognised(entries: Entries, stored: Layout) -> Layout:
    markers = defaultdict(list)
    for path, entry in entries.items():
        folder, name = posixpath.split(path)
        if entry.kind == "file" and names.MARKER.fullmatch(name):
            markers[folder or ROOT].append(path)
    numbered = _numbered_folders(entries)
    named = _outermost(numbered | markers.keys() - {ROOT}) - numbered
    named = {folder for folder in named if not names.is_temporary(folder)}
    if len(set(map(names.family, named))) > 1 and not numbered:
        named = set()  # such as `model` and `optimizer`, which are parts of one save
    named |= {save.path for save in stored.saves if save.markers and save.path in entries}
    layout = _grouped(entries, _outermost(numbered | named))
    marked_kinds = {
        names.without_numbers(folder): posixpath.basename(found[0])
        for folder, found in [
            *((save.path, save.markers) for save in stored.saves),
            *markers.items(),
        ]
        if found
    }
    for save in layout.saves:
        save.markers = markers.get(save.path, [])
        save.awaited_marker = marked_kinds.get(names.without_numbers(save.path))
    if not any(save.awaited_marker for save in layout.saves):
        were_together = any(save.path == ROOT for save in stored.saves)
        _add_loose_saves(layout, markers.get(ROOT, []), marked_kinds.get(ROOT), were_together)
    return layout


def _numbered_folders(entries: Entries) -> set[str]:
    """Those that are one save each. A run's folder may have a number too, and hold many."""

    def is_frameworks(path: str) -> bool:
        return bool(names.FRAMEWORK_FOLDER.fullmatch(posixpath.basename(path)))

    inner = {posixpath.dirname(path) for path in entries if names.is_lightning(path)}
    inner |= set(filter(is_frameworks, entries))
    holding = {above for path in inner for above in ancestors(path) if not is_frameworks(above)}
    return {
        path
        for path, entry in entries.items()
        if entry.kind == "folder"
        and names.is_numbered(path)
        and path not in holding
        and not names.is_temporary(path)
    }


def _add_loose_saves(
    layout: Layout, markers: list[str], awaited_marker: str | None, were_together: bool
) -> None:
    files = [path for path, entry in layout.extras.items() if entry.kind == "file"]
    state = list(filter(names.is_state, files))
    is_lightning = any(map(names.is_lightning, state))
    lightning = [path for path in state if is_lightning and path.endswith(".ckpt")]
    if not markers and (lightning or any(save.state for save in layout.saves)):
        state = list(filter(names.is_weights, state))  # the rest only describes the saves
    if not state:
        return
    taken = {path: layout.extras.pop(path) for path in state}
    is_one_kind = len(set(map(names.family, state))) == 1 and not state[0].endswith(".distcp")
    if not (markers or were_together) and (state == lightning or is_one_kind):
        layout.saves += [Save(path, {path: entry}, is_file=True) for path, entry in taken.items()]
    else:
        layout.saves.append(Save(ROOT, taken, markers, awaited_marker))
