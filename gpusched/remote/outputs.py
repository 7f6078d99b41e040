"""Bringing a run's outputs from its machine into the artifact store."""

import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusched.artifacts import trees
from gpusched.artifacts.trees import MAX_FILES, Entry, is_within, joined
from gpusched.remote.errors import InvalidResponse
from gpusched.remote.listing import Listing, check_size
from gpusched.remote.source import Destination, FileChanged, Source, discarded_on_failure

_TRIES = 3
_MOST_LINKS_IN_A_ROW = 8


@dataclass(frozen=True)
class PulledOutputs:
    pointer: str | None
    missing: list[str] = field(default_factory=list)
    bytes: int = 0
    refused: list[str] = field(default_factory=list)  # devices, pipes and links that lead out


class _Output(NamedTuple):
    """A declared output, or a link in one that is followed."""

    path: str
    landing: str
    excludes: Callable[[str], bool]  # is given a path in the work folder


def pull_outputs(source: Source, artifacts: Destination, job_id: str) -> PulledOutputs:
    if not source.run.outputs:
        return PulledOutputs(None)
    if source.run.workdir and not source.run.stores_outputs:
        return PulledOutputs(None, source.missing([rule.src for rule in source.run.outputs]))
    for _ in range(_TRIES - 1):
        with suppress(FileChanged):
            return _pull(source, artifacts, job_id)
    return _pull(source, artifacts, job_id)


def _pull(source: Source, artifacts: Destination, job_id: str) -> PulledOutputs:
    rules = source.run.outputs
    choice, missing = _Choice(source), []
    for rule, listing in zip(rules, source.describe([rule.src for rule in rules]), strict=True):
        if "." not in listing.entries:
            missing.append(rule.src)
            continue
        landing = rule.dst or rule.src
        if landing == "." and listing.entries["."].kind == "file":
            landing = posixpath.basename(rule.src)
        choice.add(_Output(rule.src, landing, excluding(rule.src, rule.exclude)), listing)
    if not choice.files:
        return PulledOutputs(None, missing)
    entries = [entry for _, entry in choice.files.values()]
    check_size(entries, artifacts.max_bytes, "outputs")
    if clash := trees.below_non_folder(entries):
        raise InvalidResponse(f"outputs: {clash[:200]!r} would land inside a file or link")
    pointer = artifacts.new_outputs(job_id)
    with discarded_on_failure(artifacts, pointer):
        artifacts.commit(pointer, source.fetch(pointer, [*choice.files.values()], "the outputs"))
    return PulledOutputs(pointer, missing, source.received, choice.refused)


def excluding(top: str, patterns: Sequence[str]) -> Callable[[str], bool]:
    if not patterns:
        return lambda _: False
    from pathspec import GitIgnoreSpec  # slow to import

    matches = GitIgnoreSpec.from_lines(patterns).match_file
    return lambda path: matches(path.removeprefix(f"{top}/"))


class _Choice:
    """What to fetch. A link to elsewhere in the job's folders is replaced by what it leads to."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.files: dict[str, tuple[str, Entry]] = {}  # by where they land
        self.refused: list[str] = []

    def add(self, output: _Output, listing: Listing, depth: int = 0) -> None:
        for name, entry in listing.entries.items():
            path = joined(output.path, name)
            if name == "." or not output.excludes(path + ("/" if entry.kind == "folder" else "")):
                self._choose(path, entry._replace(path=joined(output.landing, name)))
        if others := [n for n in listing.refused if not output.excludes(joined(output.path, n))]:
            self._follow(output, others, depth)

    def _choose(self, path: str, landed: Entry) -> None:
        self.files[landed.path] = path, landed
        if len(self.files) > MAX_FILES:
            raise InvalidResponse(f"more than {MAX_FILES:,} files; pack them into an archive")

    def _follow(self, output: _Output, names: Sequence[str], depth: int) -> None:
        source = self._source
        paths = [joined(output.path, name) for name in names]
        known = [output.path, ".", source.run.checkpoint or "."]
        top, work, checkpoint, *targets = source.real_paths([*known, *paths])
        followed = []
        for name, path, target in zip(names, paths, targets, strict=True):
            link, landing = joined(top, name), joined(output.landing, name)
            is_ours = any(folder and is_within(target, folder) for folder in (work, checkpoint))
            if not top or is_within(link, target) or depth >= _MOST_LINKS_IN_A_ROW:
                self.refused.append(path)  # not a link at all, or one that leads to itself
            elif is_within(target, top):
                relative = posixpath.relpath(target, posixpath.dirname(link))
                self._choose(path, Entry(landing, "link", target=relative))
            elif is_ours:
                followed.append(_Output(path, landing, output.excludes))
            else:
                self.refused.append(path)
        listings = source.describe([each.path for each in followed]) if followed else []
        for each, listing in zip(followed, listings, strict=True):
            if listing.entries:
                self.add(each, listing, depth + 1)
            else:
                self.refused.append(each.path)
