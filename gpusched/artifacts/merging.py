"""Merges the outputs of a job's nodes into one tree, and loses no file on the way."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpusched.artifacts.trees import Entry, below_non_folder


class Part(NamedTuple):
    rank: int
    entries: Sequence[Entry]
    began_at: float  # a file that is older is from an earlier attempt


def merge(parts: Sequence[Part]) -> tuple[list[Entry], list[str]]:
    """Also returns the files that were moved aside, to `node-RANK/PATH`.

    Where several nodes have a path, it goes to the lowest rank that wrote it in this attempt.
    """
    versions: dict[str, list[tuple[Part, Entry]]] = defaultdict(list)
    for part in parts:
        for entry in part.entries:
            versions[entry.path].append((part, entry))
    merged, aside = [], []
    for found in versions.values():
        found.sort(key=lambda each: (each[1].mtime_ns < each[0].began_at * 1e9, each[0].rank))
        (_, first), *others = found
        merged.append(first)
        aside += [
            _under_node(part, each) for part, each in others if not _is_copy(part, each, first)
        ]
    if below_non_folder([*merged, *aside]) or any(each.path in versions for each in aside):
        aside = [_under_node(part, entry) for part in parts for entry in part.entries]
        return aside, [f"node-{part.rank}" for part in parts]
    return merged + aside, [entry.path for entry in aside]


def _under_node(part: Part, entry: Entry) -> Entry:
    return entry._replace(path=posixpath.normpath(f"node-{part.rank}/{entry.path}"))


def _is_copy(part: Part, one: Entry, other: Entry) -> bool:
    """As of a file that was restored on every node."""
    if one.kind != other.kind or one.kind != "file":
        return (one.kind, one.target) == (other.kind, other.target)
    is_alike = (one.size, one.mtime_ns) == (other.size, other.mtime_ns)
    return is_alike and one.mtime_ns < part.began_at * 1e9
