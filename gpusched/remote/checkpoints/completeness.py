"""Deciding whether the job has finished a save, and whether that is certain."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property

from gpusched.artifacts.trees import Entry
from gpusched.remote.checkpoints import formats, names
from gpusched.remote.checkpoints.folder_scan import FolderScan
from gpusched.remote.checkpoints.layouts import ROOT, Entries, Layout, Save

LONGEST_PAUSE_S = 120  # after this, a folder that looks unfinished is taken to be all there is
_QUIET_FOR_LAST_S = 5
_SLOW_DISK_BYTES_PER_S = 20e6
_AFTER_MARKER_S = 1  # Accelerate writes a few small files after its marker


def is_same(now: Entry, stored: Entry | None) -> bool:
    if stored is None or now.kind != stored.kind:
        return False
    if now.kind != "file":
        return now.target == stored.target
    # Some tars restore whole seconds only.
    restored = (stored.mtime_ns, stored.mtime_ns // 10**9 * 10**9)
    return now.size == stored.size and now.mtime_ns in restored


class Candidate:
    """A save on the machine, beside what is stored of it and the other saves of its kind."""

    def __init__(
        self,
        save: Save,
        stored: Save | None,
        siblings: list[Save],
        known: Entries,
        scan: FolderScan,
        awaited: str | None,
    ) -> None:
        self._awaited = awaited
        self.save, self.stored, self._known, self._scan = save, stored, known, scan
        self._siblings = siblings  # itself included
        self.changed = {p: e for p, e in save.entries.items() if not is_same(e, known.get(p))}
        self.changed_state = [path for path in self.changed if path in save.state]
        self.changed_required = [path for path in self.changed if path in save.required]
        self._removed = stored.state.keys() - save.entries.keys() if stored else set()

    @property
    def name(self) -> str:
        if self.save.path != ROOT:
            return self.save.path
        return (self.save.markers or self.changed_state or ["the checkpoint folder"])[0]

    @property
    def is_new(self) -> bool:
        """A log that grows, or a folder that appears, makes no new save."""
        has_new_link = any(entry.kind == "link" for entry in self.changed.values())
        is_begun = not self.stored and not self.save.required and self.save.path != ROOT
        return bool(self.changed_required or self._removed or has_new_link or is_begun)

    def obstacle(self, quiet_s: float) -> str | None:
        """Why it is not finished, as far as the listing shows."""
        save = self.save
        if save.awaited_marker and not save.markers:
            where = "the checkpoint folder" if save.path == ROOT else save.path
            return f"{where} has no {save.awaited_marker} yet"
        # A lone file is checked once it is linked, since until then its inode may be reused.
        open_files = sorted(save.required.keys() & self._scan.open_files)
        if open_files and not save.is_file:
            return f"{open_files[0]} is still open for writing"
        if self._scan.nodes > 1 and (obstacle := self._other_nodes_obstacle(quiet_s)):
            return obstacle
        if save.markers:
            return self._marker_obstacle(quiet_s)
        if not save.state and not self.is_superseded:
            return f"{self.name} holds nothing to resume from"
        return self._unmarked_obstacle(quiet_s)

    def _other_nodes_obstacle(self, quiet_s: float) -> str | None:
        """A marker on one node says nothing of the parts on the others."""
        save, scan = self.save, self._scan
        if scan.command == "succeeded":
            return None
        if part := next(filter(self._lacks_other_parts, self.changed_state), None):
            return f"the other nodes have not yet saved the step of {part}"
        if save.is_file and not names.is_shard(save.path):
            return None
        is_quiet = self.is_superseded or self._age_s >= quiet_s
        if self._lacking and not (is_quiet and self._is_usual):
            return f"{self.name} has no {self._lacking[0]} on any node yet"
        rewritten = {names.without_numbers(p) for p in self.changed_state if p in self._known}
        for path in sorted(save.state.keys() - self.changed.keys()):
            if names.is_shard(path) and names.without_numbers(path) in rewritten:
                return f"{path} is from an earlier save than the other nodes' parts"
        if not is_quiet and (self._earlier is None or not scan.ranks.keys().isdisjoint(save.state)):
            return f"another node may still be writing {self.name}"
        return None

    def _lacks_other_parts(self, path: str) -> bool:
        """For a name with a step and a rank: whether a stored step has more files than its own."""
        is_loose = self.save.is_file or self.save.path == ROOT
        if not (is_loose and names.is_weights(path) and len(names.numbers(path)) > 1):
            return False
        form = names.without_numbers(path)

        def per_step(paths: Entries) -> Counter[int]:
            alike = (each for each in paths if names.without_numbers(each) == form)
            return Counter(max(names.numbers(each)) for each in alike)

        found = per_step(self._scan.listing.entries)[max(names.numbers(path))]
        return found < max(per_step(self._known).values(), default=0)

    def _marker_obstacle(self, quiet_s: float) -> str | None:
        save = self.save
        marker = min(save.markers, key=lambda path: save.entries[path].mtime_ns)
        late = [
            path
            for path in self.changed_state
            if path not in save.markers
            and not names.AFTER_MARKER.search(path)
            and (marker not in self.changed or self._is_later(path, marker))
        ]
        spoiling = [path for path in late if not self._may_follow_marker(path)]
        if spoiling := [*spoiling, *(() if marker in self.changed else self._removed)]:
            return f"{spoiling[0]} has changed since {marker} was written"
        is_done = self.is_superseded or self._scan.command == "succeeded"
        if not is_done and (late or self._awaited_followers) and self._age_s < quiet_s:
            return f"{self.name} is still being written"
        is_fresh = self._age_s < min(quiet_s, _AFTER_MARKER_S)
        is_empty = marker.endswith("trainer_state.json") and not save.entries[marker].size
        if not is_done and is_fresh and ("random_states_" in marker or is_empty):
            return f"{self.name} is still being written"
        if not is_done and is_empty and self._scan.command != "running":
            return f"the command ended while it was writing {marker}"
        return None

    def _is_later(self, path: str, marker: str) -> bool:
        """Two nodes' clocks cannot be compared."""
        entries, ranks = self.save.entries, self._scan.ranks
        is_one_clock = ranks.get(path) == ranks.get(marker)
        return is_one_clock and entries[path].mtime_ns > entries[marker].mtime_ns

    def _may_follow_marker(self, path: str) -> bool:
        """A callback may add files to a framework's save. Its own files may only come before."""
        save = self.save
        if names.BEFORE_MARKER.fullmatch(path.removeprefix(f"{save.path}/")):
            return save.is_numbered and self.is_superseded and path not in self._known
        is_open_ended = save.is_numbered or not save.is_declared
        return is_open_ended and (path not in self._known or path in self._stored_followers)

    @cached_property
    def _stored_followers(self) -> set[str]:
        """The files that came after the marker in the stored version of this save."""
        stored = self.stored
        if not stored or not stored.markers or stored.is_declared:
            return set()
        marked_ns = max(stored.entries[path].mtime_ns for path in stored.markers)
        return {path for path, entry in stored.state.items() if entry.mtime_ns > marked_ns}

    @property
    def _awaited_followers(self) -> set[str]:
        is_marked_anew = any(path in self.changed for path in self.save.markers)
        return self._stored_followers - self.changed.keys() if is_marked_anew else set()

    def _unmarked_obstacle(self, quiet_s: float) -> str | None:
        save, scan = self.save, self._scan
        shards = {posixpath.dirname(path) for path in save.state if path.endswith(".distcp")}
        for folder in shards - {
            posixpath.dirname(p) for p in save.state if p.endswith(".metadata")
        }:
            return f"{folder or 'the checkpoint folder'} has no .metadata yet"
        if suspicion := None if self._is_usual else self._suspicion():
            return suspicion
        if scan.command == "succeeded":
            return None
        if scan.command == "running" and self._awaits_last_ckpt(quiet_s):
            return f"{self.name} is waiting for the last.ckpt that may follow it"
        is_empty = save.is_file and not save.state[save.path].size and names.is_weights(save.path)
        if is_empty and save.path not in scan.open_files:
            return f"{self.name} is empty"
        if self.has_rested(quiet_s) or self.may_prove_itself or self.may_be_replaced:
            return None
        if scan.command == "failed" and (self._is_complete or not self._known):
            return None
        return self.unrested

    def _suspicion(self) -> str | None:
        """Why a folder with no marker looks unfinished, however quiet it is."""
        save = self.save
        is_alone = not self.is_superseded and not self._earlier
        if is_alone and save.is_numbered and f"{save.path}/training_args.bin" in save.entries:
            return f"{self.name} has no trainer_state.json yet"
        if save.is_file or self._age_s >= LONGEST_PAUSE_S or self._scan.command == "succeeded":
            return None
        if self._lacking:
            return f"{self.name} has no {self._lacking[0]} yet"
        if is_alone and names.FRAMEWORK_FOLDER.fullmatch(posixpath.basename(save.path)):
            return f"{self.name} has no file yet that marks it as finished"
        return None

    def _awaits_last_ckpt(self, quiet_s: float) -> bool:
        """Lightning writes `last.ckpt` just after its other file, and most jobs resume from it."""
        path, entries = self.save.path, self._scan.listing.entries
        if not (self.save.is_file and path.endswith(".ckpt") and "=" in posixpath.basename(path)):
            return False
        last = entries.get(posixpath.join(posixpath.dirname(path), "last.ckpt"))
        if last is None and self.is_repeated:
            return False  # this job writes none
        is_followed = last is not None and last.mtime_ns >= self.save.written_ns
        has_gone_on = self._awaited != path and "=" in (self._awaited or "")
        writing_s = min(quiet_s, _QUIET_FOR_LAST_S) + entries[path].size / _SLOW_DISK_BYTES_PER_S
        return not (is_followed or has_gone_on) and self._age_s < min(writing_s, LONGEST_PAUSE_S)

    @property
    def _is_usual(self) -> bool:
        """Whether the job has replaced a save that looked as unfinished, and kept no other."""
        awaited, own = self._awaited, self.save.path
        on_machine = self._scan.listing.entries
        return (
            awaited is not None
            and names.without_numbers(awaited) == names.without_numbers(own)
            and not any(each.path in on_machine for each in self._siblings if each.path != own)
            and awaited != own
        )

    @property
    def unrested(self) -> str:
        newest = max(
            self.changed_state, key=self._scan.listing.changed_ns.__getitem__, default=None
        )
        if self._scan.command == "running":
            return f"{newest or self.name} keeps changing"
        return f"the command ended while it may have been writing {newest or self.name}"

    def has_rested(self, quiet_s: float) -> bool:
        """Whether the job has evidently gone on to other things."""
        is_done = self._scan.command == "succeeded" or self.is_superseded
        return bool(self.save.markers) or is_done or self._age_s >= quiet_s

    @property
    def may_prove_itself(self) -> bool:
        """Whether the formats of its files could show that it is whole."""
        return self._is_complete and all(p.endswith(formats.SUFFIXES) for p in self.changed_state)

    @property
    def may_be_replaced(self) -> bool:
        """A file is finished once the job renames a later one over it."""
        return self.save.is_file and self._scan.command == "running"

    def passes_after_failure(self, stored: Mapping[str, Entry], ends_line: set[str]) -> bool:
        """A command that exits with an error may have saved first, or been cut off in mid-write."""
        if self._scan.command != "failed":
            return False
        earlier = {path: self._known.get(path) for path in self.changed_state}
        return not self._known or (
            self._is_complete
            and all(
                was
                and (stored[p].size == was.size or (stored[p].size > was.size and p in ends_line))
                for p, was in earlier.items()
            )
        )

    def is_certain(self, files_are_whole: bool) -> bool:
        """Whether it is known, and not merely likely, that the job had finished this save."""
        save = self.save
        if self._scan.command == "succeeded" or save.markers:
            return self._scan.command == "succeeded" or not self._awaited_followers
        if not save.is_file:
            is_full = not self._lacking and (self.is_superseded or bool(self._earlier))
            return is_full and (self.is_superseded or files_are_whole)
        # Until a second version appears, one file may be the first of several.
        return files_are_whole and (names.is_lightning(save.path) or self.is_repeated)

    @property
    def is_repeated(self) -> bool:
        """Whether the job has begun more than one save of this form."""
        return bool(self.stored) or len(self._siblings) > 1

    @cached_property
    def _is_written_once(self) -> bool:
        """A numbered folder is, unless the job uses its numbers as slots."""
        is_rewritten = any(path in self._known for path in self.changed_state)
        return self.save.is_numbered and not self.save.is_file and not is_rewritten

    @cached_property
    def is_superseded(self) -> bool:
        if not self._is_written_once:
            return False
        own = names.numbers(self.save.path)
        return any(names.numbers(each.path) > own for each in self._siblings)

    @cached_property
    def _earlier(self) -> Save | None:
        """The save before this one."""
        if not self._is_written_once:
            return None
        own = names.numbers(self.save.path)
        before = [each for each in self._siblings if names.numbers(each.path) < own and each.state]
        return max(before, key=lambda each: names.numbers(each.path), default=None)

    @cached_property
    def _lacking(self) -> list[str]:
        """The files that the save before this one has, and this one has not."""
        if self._earlier is None:
            return []
        theirs = {names.without_numbers(path): path for path in self._earlier.state}
        counts = Counter(map(names.without_numbers, self._earlier.state))
        counts -= Counter(map(names.without_numbers, self.save.state))
        return [posixpath.basename(theirs[kind]) for kind in counts]

    @cached_property
    def _is_complete(self) -> bool:
        """Whether it has all the files that a save of this job has."""
        save, stored = self.save, self.stored
        if save.is_file:
            return True
        if save.path != ROOT or self._scan.command == "running" or not stored or not stored.state:
            return self._earlier is not None and not self._lacking
        last = max(stored.state.values(), key=lambda entry: entry.mtime_ns).path
        is_rewritten = stored.state.keys() <= set(self.changed_state)
        return is_rewritten and save.state[last].mtime_ns >= save.written_ns

    @cached_property
    def _age_s(self) -> float:
        # A folder's own time shows deletions.
        is_own_folder = not self.save.is_file and self.save.path != ROOT
        folders = [self.save.path] if is_own_folder or self._removed else []
        return min(map(self._scan.age_s, [*self.changed_state, *folders]), default=float("inf"))


def candidates(
    layout: Layout, stored: Layout, known: Entries, scan: FolderScan, awaited: str | None
) -> list[Candidate]:
    """One for each save on the machine, the newest first.

    `awaited` is the save that the last pull found unfinished.
    """
    was = {save.path: save for save in stored.saves}

    def kind(save: Save) -> str:
        return names.family(save.path) if save.is_file else names.without_numbers(save.path)

    kinds = defaultdict(list)
    for save in (was | {save.path: save for save in layout.saves}).values():
        kinds[kind(save)].append(save)
    found = []
    for save in sorted(layout.saves, key=lambda each: each.written_ns, reverse=True):
        found.append(Candidate(save, was.get(save.path), kinds[kind(save)], known, scan, awaited))
    return found
