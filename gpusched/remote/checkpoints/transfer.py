"""Sending chosen saves to the store, and checking that what arrived is what the job finished."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpusched.artifacts.trees import Entry
from gpusched.remote.checkpoints import formats, names
from gpusched.remote.checkpoints.completeness import Candidate
from gpusched.remote.checkpoints.folder_scan import FolderScan
from gpusched.remote.checkpoints.layouts import Entries
from gpusched.remote.checkpoints.snapshot import Snapshot
from gpusched.remote.errors import Unreachable
from gpusched.remote.source import Destination, FileChanged, Source

_LONGEST_WAIT_S = 5
_LONGEST_LINE = 1 << 16
_LINE_FORMATS = (".csv", ".tsv", ".jsonl", ".ndjson")


class Unfinished(Exception):
    """One save has turned out not to be finished. The others may be."""

    def __init__(self, save: str, why: str) -> None:
        super().__init__(why)
        self.save = save


@dataclass
class Findings:
    """What one try at a pull has found out, for the next."""

    unfinished: dict[str, str] = field(default_factory=dict)  # saves, and why
    rewritten: set[str] = field(default_factory=set)  # files that changed as they were sent
    opaque: set[str] = field(default_factory=set)  # files that lack the format of their suffix


class Transfer:
    def __init__(
        self,
        sources: Sequence[Source],
        store: Destination,
        scan: FolderScan,
        known: Entries,
        findings: Findings,
    ) -> None:
        self._findings = findings
        self._sources, self._store, self._scan, self._known = sources, store, scan, known
        self._quiet_s = sources[0].run.checkpoint_quiet_s
        self.proven: set[Candidate] = set()  # saves each of whose files is known to be whole

    def run(
        self, pointer: str, saves: Sequence[Candidate], extras: Sequence[Entry], open_logs: set[str]
    ) -> dict[str, Entry]:
        """Returns what was stored. An optional file that changed is left out."""
        wanted = {e.path: e for e in extras} | {p: e for s in saves for p, e in s.changed.items()}
        files = [path for path, entry in wanted.items() if entry.kind == "file"]
        others = {path: entry for path, entry in wanted.items() if entry.kind != "file"}
        if not files:
            return others
        snapshot = Snapshot(self._sources, self._scan, files)
        try:
            sent = self._send(snapshot, pointer, saves, files, open_logs)
        except Unreachable:
            raise  # and so the snapshot stays, until the next one removes it
        except Exception:
            snapshot.remove()
            raise
        snapshot.remove()
        return others | sent

    def _send(
        self,
        snapshot: Snapshot,
        pointer: str,
        saves: Sequence[Candidate],
        files: Sequence[str],
        open_logs: set[str],
    ) -> dict[str, Entry]:
        state = {path for save in saves for path in save.changed_required}
        held = snapshot.survey()
        for save in saves:
            self._check_held(save, held)
        growing = {p for p in files if p not in state and (names.is_log(p) or p in open_logs)}
        growing &= held.listing.entries.keys()
        closed = held.listing.entries.keys() - held.open_files
        files = [path for path in files if path in growing or path in closed]
        copies, after_copying = self._copy(snapshot, held, files, growing)
        if self._scan.command == "running":  # a log that could not be copied would outgrow its size
            files = [path for path in files if path not in growing or path in copies]
        self._wait_if_unproven(snapshot, saves, held)

        sent = snapshot.fetch(pointer, {p: held.listing.entries[p] for p in files} | copies, copies)
        last = snapshot.survey()
        unsteady = {
            path
            for path in sent.keys() - growing
            if not _is_unchanged(path, held, after_copying if path in copies else last)
        }
        if torn := sorted(unsteady & state):
            self._findings.rewritten |= state
            raise FileChanged(f"{torn[0]} changed while it was being sent")
        for save in saves:
            self._check_sent(save, sent, held, last, snapshot.is_linked)
        return {
            path: self._in_whole_lines(entry) if path in held.open_files else entry
            for path, entry in sent.items()
            if path not in unsteady
            and (path in state or path in growing or self._is_whole(entry) is not False)
        }

    def _check_held(self, save: Candidate, held: FolderScan) -> None:
        """Any closed version of a lone file will do. Files that go together must be as listed."""
        for path in save.changed_required:
            if path in held.open_files:
                raise Unfinished(save.save.path, f"{path} is still open for writing")
            is_there = path in held.listing.entries
            if not (is_there if save.save.is_file else _is_unchanged(path, self._scan, held)):
                raise FileChanged(f"{path} changed before it could be sent")

    def _copy(
        self, snapshot: Snapshot, held: FolderScan, files: Sequence[str], growing: set[str]
    ) -> tuple[dict[str, Entry], FolderScan]:
        """Copy logs, and files whose names the job uses again. Also gives a scan from after."""
        if self._scan.command != "running":
            return {}, held
        entries = held.listing.entries
        reused = {p for p in files if p in self._known or p in self._findings.rewritten}
        for paths in (growing | reused, growing):
            if snapshot.copy({path: entries[path] for path in paths}):
                after = snapshot.survey() if paths - growing else held
                copied = snapshot.copies()
                found = ((path, copied.get(path)) for path in paths)
                return {
                    path: entries[path]._replace(size=copy.size)
                    for path, copy in found
                    if copy and (path in growing or copy.size == entries[path].size)
                }, after
        return {}, held

    def _wait_if_unproven(
        self, snapshot: Snapshot, saves: Sequence[Candidate], held: FolderScan
    ) -> None:
        """A new file of an unknown format must first stay unchanged, or be replaced."""
        later, linked = held, snapshot.is_linked
        for save in saves:
            path = save.save.path
            is_opaque = not save.may_prove_itself or path in self._findings.opaque
            if not (save.may_be_replaced and is_opaque) or self._has_rested(save, held):
                continue
            if not self._has_moved_on(save, held, later, linked):
                snapshot.wait_for_replacement(path, min(self._quiet_s, _LONGEST_WAIT_S))
                later = snapshot.survey()
            if not self._has_moved_on(save, held, later, linked):
                raise Unfinished(path, save.unrested)

    def _has_rested(self, save: Candidate, held: FolderScan) -> bool:
        as_listed = all(_is_unchanged(path, self._scan, held) for path in save.changed_state)
        return as_listed and save.has_rested(self._quiet_s)

    def _has_moved_on(
        self, save: Candidate, held: FolderScan, later: FolderScan, linked: bool
    ) -> bool:
        path = save.save.path
        if not save.may_be_replaced or not _is_unchanged(path, held, later):
            return False
        rested_s = (later.now_ns - held.now_ns) / 1e9
        is_quiet = rested_s >= self._quiet_s and later.command == "running"
        return is_quiet or (linked and later.listing.name_counts[path] == 1)

    def _check_sent(
        self, save: Candidate, sent: Entries, held: FolderScan, last: FolderScan, linked: bool
    ) -> None:
        verdicts = {path: self._is_whole(sent[path]) for path in save.changed_state}
        for path, verdict in verdicts.items():
            if verdict is False:
                raise Unfinished(save.save.path, f"{path} was not written to its end")
        for index in (p for p in verdicts if p.endswith(".metadata") and self._scan.nodes > 1):
            if shards := formats.named_shards(self._store, sent[index]) - save.save.entries.keys():
                raise Unfinished(save.save.path, f"no node has {min(shards)}")
        path = save.save.path
        is_replaced = save.save.is_file and linked and last.listing.name_counts.get(path) == 1
        if all(verdicts.values()) or (is_replaced and _is_unchanged(path, held, last)):
            self.proven.add(save)
        if self._has_rested(save, held) or (all(verdicts.values()) and save.may_prove_itself):
            return
        if self._has_moved_on(save, held, last, linked):
            return
        if save.may_be_replaced and path not in self._findings.opaque and save.may_prove_itself:
            self._findings.opaque.add(path)  # its name promised a format that it does not have
            raise FileChanged(save.unrested)
        ends_line = {
            p for p in verdicts if formats.StoredFile(self._store, sent[p]).tail(1) == b"\n"
        }
        if not save.passes_after_failure(sent, ends_line):
            raise Unfinished(path, save.unrested)

    def _is_whole(self, entry: Entry) -> bool | None:
        return formats.is_whole(self._store, entry)

    def _in_whole_lines(self, log: Entry) -> Entry:
        """The next attempt appends to it, and half a row would spoil the table."""
        if not log.path.endswith(_LINE_FORMATS):
            return log
        _, found, rest = formats.StoredFile(self._store, log).tail(_LONGEST_LINE).rpartition(b"\n")
        return log._replace(size=log.size - len(rest)) if found else log


def _is_unchanged(path: str, before: FolderScan, after: FolderScan) -> bool:
    """By size, time and inode. Linking a file changes its ctime, so that cannot be used."""
    return all(
        facts.get(path) == later.get(path)
        for facts, later in (
            (before.listing.entries, after.listing.entries),
            (before.listing.inodes, after.listing.inodes),
        )
    )
