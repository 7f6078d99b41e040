"""Storing the saves that a job has finished, each by itself, as its next checkpoint."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from gpusched.artifacts import trees
from gpusched.artifacts.bucket import Missing
from gpusched.artifacts.trees import Entry, joined
from gpusched.remote.checkpoints import names
from gpusched.remote.checkpoints.completeness import Candidate, candidates, is_same
from gpusched.remote.checkpoints.layouts import Entries, Layout, ancestors, find_layout
from gpusched.remote.checkpoints.nodes import scan_nodes
from gpusched.remote.checkpoints.transfer import Findings, Transfer, Unfinished
from gpusched.remote.listing import check_size
from gpusched.remote.source import Destination, FileChanged, Source, discarded_on_failure, word

NO_NEW_SAVE = "the job has written no new save to its checkpoint folder"
_TRIES = 4
_DRAFT_LIFE_S = 600
_SMALL_BYTES = 32 << 20  # cheap to send along with another save, or to send again


@dataclass(frozen=True)
class PulledCheckpoint:
    pointer: str | None
    bytes: int = 0
    problem: str | None = None  # why the job's newest work is not stored
    awaited_save: str | None = None  # the unfinished save that is that problem
    save: str | None = None  # the name of a newer save than any before; None if only logs moved
    age_s: float = 0  # of that save, when the pull began
    is_certain: bool = True  # False if that save may be only part of one
    is_first_file: bool = False  # uncertain only until the job has saved a second time
    has_more: bool = False  # older finished saves are still to be stored
    refused: list[str] = field(default_factory=list)  # devices, pipes and links that lead out
    has_other_outputs: bool = False  # the job has written outputs that no checkpoint holds
    total_bytes: int = 0  # of the whole checkpoint, which a restore must move
    clash: bool = False  # several nodes have written weights under one name
    may_mix_steps: bool = False  # several nodes have saved parts, and not to a folder for the step

    @property
    def was_costly(self) -> bool:
        return self.bytes > _SMALL_BYTES

    @property
    def why_unsaved(self) -> str | None:
        return self.problem or (None if self.save else NO_NEW_SAVE)

    def next_pull_s(self, every_s: float, retry_s: float) -> float:
        """How long to wait before the next pull."""
        return 0 if self.has_more else every_s if self.pointer or self.was_costly else retry_s


def pull_checkpoint(
    source: Source,
    artifacts: Destination,
    job_id: str,
    previous: str | None,
    settled: bool,
    peers: Sequence[Source] = (),
) -> PulledCheckpoint:
    """`settled` says that the command has exited with 0, so that nothing is half written.

    `peers` are the job's other nodes, by rank.
    """
    sources = [source, *peers]
    if not source.run.checkpoint:
        return PulledCheckpoint(None)
    known: dict[str, Entry] = {}
    if previous:
        with suppress(Missing):  # then everything is sent afresh
            known = {e.path: e for e in artifacts.read_manifest(previous)}
    findings, problem, large_failures = Findings(), None, 0
    for tries_left in reversed(range(_TRIES)):
        pointer = artifacts.new_checkpoint(job_id, previous)
        try:
            with discarded_on_failure(artifacts, pointer):
                return _Pull(sources, artifacts, known, settled, findings).run(pointer)
        except Unfinished as error:
            findings.unfinished[error.save] = problem = str(error)
        except FileChanged as error:
            if settled and not tries_left:
                raise  # nothing is writing, so waiting will not fix it
            problem = str(error)
            large_failures += _received(sources) > _SMALL_BYTES
            if not settled and large_failures > 1:  # the second try was from a copy
                break
    return PulledCheckpoint(None, _received(sources), problem)


def _received(sources: Sequence[Source]) -> int:
    return sum(each.received for each in sources)


class _Pull:
    """One try, from a listing to a manifest."""

    def __init__(
        self,
        sources: Sequence[Source],
        artifacts: Destination,
        known: Entries,
        settled: bool,
        findings: Findings,
    ) -> None:
        source, run = sources[0], sources[0].run
        self._sources, self._artifacts, self._known = sources, artifacts, known
        self._findings = findings
        self._scan = scan = scan_nodes(sources, run.checkpoint or ".", settled=settled)
        listed = {path: entry for path, entry in scan.listing.entries.items() if path != "."}
        self._marker = marker = _marker(source, listed)
        marks = (e.mtime_ns for path, e in listed.items() if marker and fnmatchcase(path, marker))
        marked_ns = max(marks, default=-1)
        self._entries = {
            path: entry
            for path, entry in listed.items()
            if entry.mtime_ns <= marked_ns or not self._is_draft(entry)
        }
        self._open_logs = self._find_open_logs()
        self._stored = self._find_layout(known, Layout())
        self._layout = self._find_layout(self._entries, self._stored)
        self._all = candidates(self._layout, self._stored, known, scan, run.awaited_save)
        self._obstacles = {
            each: findings.unfinished.get(each.save.path) or each.obstacle(run.checkpoint_quiet_s)
            for each in self._all
            if each.is_new
        }
        self._finished = [each for each, obstacle in self._obstacles.items() if not obstacle]
        self._taken = dict.fromkeys(_first_batch(self._finished))  # an ordered set
        self._left = [each for each in self._obstacles if each not in self._taken]
        have = [*self._stored.saves, *(each.save for each in self._taken)]
        self._newest_ns = max((save.written_ns for save in have), default=0)

    def run(self, pointer: str) -> PulledCheckpoint:
        pulled = self._store(pointer) or PulledCheckpoint(None)
        waiting = (
            each for each in self._left if self._obstacles[each] and not self._is_behind(each)
        )
        awaited = next(waiting, None)
        return replace(
            pulled,
            bytes=_received(self._sources),
            problem=self._obstacles[awaited] if awaited else None if pulled.save else self._lack(),
            awaited_save=awaited.save.path if awaited else None,
            refused=self._scan.listing.refused,
            clash=bool(self._scan.clashes),
            may_mix_steps=any(map(self._may_mix_steps, self._taken)),
        )

    def _store(self, pointer: str) -> PulledCheckpoint | None:
        sources, artifacts, extras = self._sources, self._artifacts, self._extras_to_send()
        if not self._taken and not extras:
            return None
        check_size(self._entries.values(), artifacts.max_bytes, "checkpoint")
        transfer = Transfer(sources, artifacts, self._scan, self._known, self._findings)
        sent = transfer.run(pointer, list(self._taken), extras, self._open_logs)
        manifest = self._manifest(sent)
        if manifest == self._known or all(entry.kind == "folder" for entry in manifest.values()):
            artifacts.discard(pointer)
            return None
        dropped = [entry for path, entry in self._known.items() if manifest.get(path) != entry]
        artifacts.commit(pointer, [*manifest.values()], dropped)

        pulled = PulledCheckpoint(
            pointer,
            total_bytes=trees.total_bytes(manifest.values()),
            has_more=len(self._finished) > len(self._taken),
        )
        if newest := next(filter(self._is_progress, self._taken), None):
            is_whole = newest in transfer.proven
            return replace(
                pulled,
                save=newest.name,
                age_s=max((self._scan.now_ns - newest.save.written_ns) / 1e9, 0),
                is_certain=newest.is_certain(is_whole),
                is_first_file=is_whole and newest.save.is_file and not newest.is_repeated,
                has_other_outputs=_has_other_outputs(sources[0]),
            )
        return replace(pulled, save=next(filter(self._is_its_results, sent), None))

    def _may_mix_steps(self, taken: Candidate) -> bool:
        save, ranks = taken.save, self._scan.ranks
        is_for_one_step = save.is_numbered and not save.is_file and save.path not in ranks
        return not is_for_one_step and not ranks.keys().isdisjoint(taken.changed_state)

    def _find_layout(self, entries: Entries, stored: Layout) -> Layout:
        others = {path: entry for path, entry in entries.items() if path not in self._open_logs}
        layout = find_layout(others, self._marker, stored)
        layout.extras |= {path: entries[path] for path in self._open_logs & entries.keys()}
        return layout

    def _find_open_logs(self) -> set[str]:
        """Text that the job keeps open and adds to, beside its real saves, whatever its name."""
        if not self._marker and not any(map(names.is_weights, self._entries)):
            return set()
        return {
            path
            for path in self._scan.open_files & self._entries.keys()
            if path.endswith(".txt") and path != self._marker
            if self._entries[path].size
            >= max(self._known[path].size if path in self._known else 1, 1)
        }

    def _is_its_results(self, path: str) -> bool:
        """A job with no weights may save by appending its results to a file."""
        has_weights = self._marker or any(map(names.is_weights, self._entries))
        return names.is_records(path) and not has_weights

    def _is_draft(self, entry: Entry) -> bool:
        """A file with a temporary name is stored only once the job has clearly left it there."""
        path, scan = entry.path, self._scan
        # A folder's name is judged by what would lie in it.
        if not names.is_temporary(f"{path}/." if entry.kind == "folder" else path):
            return False
        is_left = scan.age_s(path) > _DRAFT_LIFE_S and path not in scan.open_files
        return not (is_left or scan.command == "succeeded" or is_same(entry, self._known.get(path)))

    def _is_progress(self, taken: Candidate) -> bool:
        """An older save that is stored late saves no more work."""
        written_ns = taken.save.written_ns
        others = [each.save for each in self._all if not each.is_new]
        is_newest = all(each.written_ns <= written_ns for each in others)
        return is_newest and bool(taken.changed_state)

    def _lack(self) -> str | None:
        """What is wrong, if the job has never made a save."""
        if self._taken or any(save.state for save in self._stored.saves):
            return None
        if any(map(self._is_its_results, self._entries)):
            return None
        if self._marker:
            return f"nothing in the checkpoint folder matches {self._marker} yet"
        files = list(self._scan.listing.inodes)
        return (
            f"the checkpoint folder holds no save, only files such as {files[0]}" if files else None
        )

    def _is_behind(self, left: Candidate) -> bool:
        return (left.save.written_ns or left.save.begun_ns) < self._newest_ns

    def _extras_to_send(self) -> list[Entry]:
        """Logs go along with a save, and by themselves only while there is none."""
        extras = self._layout.extras
        changed = [e for p, e in extras.items() if not is_same(e, self._known.get(p))]
        wanted = [each for each in changed if each.kind != "folder" and self._may_send(each)]
        if self._taken:
            return wanted
        has_saves = any(save.state for save in self._stored.saves)
        if not has_saves and (self._obstacles or self._marker):
            return []
        is_due = not has_saves or self._scan.command != "running"
        is_due = is_due or any(
            not self._is_log(e.path) or self._is_its_results(e.path) for e in wanted
        )
        return wanted if is_due else []

    def _is_log(self, path: str) -> bool:
        return names.is_log(path) or path in self._open_logs

    def _may_send(self, extra: Entry) -> bool:
        path, scan = extra.path, self._scan
        if extra.kind == "link" or self._is_log(path):
            return True
        if path in scan.open_files:
            return False
        # A file such as `latest` may name a save that this checkpoint does not hold.
        unsent = (each.save for each in self._left if each.save.state and not self._is_behind(each))
        return not names.is_state(path) or all(extra.mtime_ns < save.begun_ns for save in unsent)

    def _manifest(self, sent: Entries) -> dict[str, Entry]:
        known = self._known
        manifest: dict[str, Entry] = {}
        for each in self._all:
            if each in self._taken:
                manifest |= {p: e for p in each.save.entries if (e := sent.get(p) or known.get(p))}
            elif each.stored:
                manifest |= each.stored.entries
            else:  # its files may have been stored as parts of another save
                manifest |= {path: known[path] for path in each.save.entries if path in known}
        extras = self._layout.extras
        manifest |= {p: e for p in extras if (e := sent.get(p) or known.get(p))}
        manifest |= self._vanished_but_needed(sent)
        self._mend_links(manifest)
        for path in list(manifest):
            for folder in ancestors(path):
                if folder not in manifest:
                    manifest[folder] = known.get(folder) or self._scan.listing.entries[folder]
        for path in extras.keys() - manifest.keys():  # empty folders
            parent = posixpath.dirname(path)
            if extras[path].kind == "folder" and not parent and not names.is_temporary(path):
                manifest[path] = extras[path]
        if clash := trees.below_non_folder([*manifest.values()]):
            raise FileChanged(f"{clash} conflicts with a stored file")
        return manifest

    def _vanished_but_needed(self, sent: Entries) -> dict[str, Entry]:
        """What the job has deleted stays stored until a newer save takes its place."""
        stale = (p for p, e in self._layout.extras.items() if e.kind == "file" and p not in sent)
        names_old_save = any(
            names.is_state(path) and path in self._known
            for path in stale
            if not is_same(self._entries[path], self._known.get(path))
        )
        replaced_ns = max((each.save.written_ns for each in self._taken), default=-1)
        present = {each.save.path for each in self._all}
        kept: dict[str, Entry] = {} if self._taken else dict(self._stored.extras)
        for save in self._stored.saves:
            if save.path not in present and (names_old_save or save.written_ns >= replaced_ns):
                kept |= save.entries
        return {path: entry for path, entry in kept.items() if path not in self._entries}

    def _mend_links(self, manifest: dict[str, Entry]) -> None:
        """A link to a save that is not stored yet keeps its earlier target."""

        def target(link: Entry) -> str:
            return joined(posixpath.dirname(link.path) or ".", link.target)

        folders = {folder for path in manifest for folder in ancestors(path)}
        for path, link in list(manifest.items()):
            if link.kind != "link" or target(link) not in self._entries:
                continue
            if target(link) in manifest or target(link) in folders:
                continue
            del manifest[path]
            earlier = self._known.get(path)
            if earlier and earlier.kind == "link":
                inside = {
                    p: e for p, e in self._known.items() if trees.is_within(p, target(earlier))
                }
                manifest |= {p: e for p, e in inside.items() if p not in manifest} | {path: earlier}


def _first_batch(finished: list[Candidate]) -> list[Candidate]:
    """The newest save does not wait for earlier ones of its series, unless they are small."""
    batch, series, size = [], set(), 0
    for each in finished:
        kind = names.without_numbers(each.save.path)
        if is_earlier := each.save.is_numbered and kind in series:
            size += trees.total_bytes(each.changed.values())
        if not is_earlier or size <= _SMALL_BYTES:
            batch.append(each)
        series.add(kind)
    return batch


def _marker(source: Source, entries: Entries) -> str | None:
    """People name the marker from the checkpoint folder or from the work folder."""
    marker = source.run.checkpoint_marker
    if marker is None or marker in entries:
        return marker
    return marker.removeprefix(f"{source.run.checkpoint}/")


def _has_other_outputs(source: Source) -> bool:
    """Whether the job has written outputs that would be lost with its machine."""
    run = source.run
    folder = run.checkpoint or "."
    paths = [rule.src for rule in run.outputs if not trees.is_within(rule.src, folder)]
    if run.workdir or not paths:
        return False
    script = f"""
        find {" ".join("." if path == "." else word(path) for path in paths)} \\
            -path {word(folder)} -prune -o -type f -newer {source.folder}/claim -print |
            head -c 1
    """
    return bool(source.call(script, "look for outputs"))
