"""Viewing the checkpoint folders of a job's several nodes as one.

A sharded save has a part on each node, and none loads alone. So the union is judged and stored
as one save, and is restored on every node.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpusched.remote.checkpoints import names
from gpusched.remote.checkpoints.folder_scan import FolderScan, relativise_links, scan_folder
from gpusched.remote.checkpoints.layouts import ancestors
from gpusched.remote.listing import Listing, read_listings
from gpusched.remote.source import Source

_WORST_FIRST = ("killed", "failed", "running", "succeeded")


def scan_nodes(sources: Sequence[Source], folder: str, *, settled: bool) -> FolderScan:
    """Rank 0 is scanned first, so a marker found there is older than the others' listings.

    Where several nodes have a path, it is that of the lowest rank that wrote it in this attempt.
    """
    scans = []
    for source in sources:
        scans.append(scan_folder(source, folder, settled=settled))
        relativise_links(source, folder, scans[-1].listing)
    if len(scans) == 1:
        return scans[0]
    is_deleted = _deleted_by(scans[0].listing)
    holders, writers = defaultdict(list), defaultdict(list)
    for rank, (source, scan) in enumerate(zip(sources, scans, strict=True)):
        began_ns = _began_ns(source)
        for path, entry in scan.listing.entries.items():
            if not (rank and is_deleted(path)):
                holders[path].append(rank)
                if entry.kind != "folder" and entry.mtime_ns >= began_ns:
                    writers[path].append(rank)
    ranks = {path: rank for path in holders if (rank := (writers[path] or holders[path])[0])}
    clashes = {path for path, each in writers.items() if each[1:] and names.is_weights(path)}
    return replace(merged(scans, ranks), clashes=clashes)


def merged(scans: Sequence[FolderScan], ranks: dict[str, int]) -> FolderScan:
    """Each path as the node in `ranks` has it, or else rank 0. Ages are by that node's clock."""
    first, listing, open_files = scans[0], Listing(), set()
    if len(scans) == 1:
        return first
    for rank, scan in enumerate(scans):
        its = scan.listing
        listing.refused += its.refused
        for path in (each for each in its.entries if ranks.get(each, 0) == rank):
            age_ns = round(max(scan.age_s(path), 0) * 1e9)
            listing.entries[path] = its.entries[path]
            listing.changed_ns[path] = (first.ended_ns or first.now_ns) - age_ns
            if path in its.inodes:
                listing.inodes[path] = its.inodes[path]
                listing.name_counts[path] = its.name_counts[path]
            if path in scan.open_files:
                open_files.add(path)
    command = min((scan.command for scan in scans), key=_WORST_FIRST.index)
    return FolderScan(listing, first.now_ns, open_files, command, first.ended_ns, len(scans), ranks)


def _began_ns(source: Source) -> int:
    (claim,) = read_listings(source.list_files(f"describe {source.folder}/claim"), 1)
    return claim.entries["."].mtime_ns if claim.entries else 0


def _deleted_by(first: Listing) -> Callable[[str], bool]:
    """A test for the old saves that rank 0 has deleted. The others may have kept their parts."""

    def kind(path: str) -> tuple[str, str]:
        return posixpath.dirname(path), names.without_numbers(posixpath.basename(path))

    kept = defaultdict(list)
    for path in filter(names.is_numbered, first.entries):
        kept[kind(path)].append(names.numbers(path))

    def is_old(path: str) -> bool:
        # A file that rank 0 lacks may be another node's part of a save that rank 0 still has.
        limit = min if names.is_weights(path) else max
        return names.is_numbered(path) and names.numbers(path) < limit(kept[kind(path)], default=[])

    return lambda path: any(
        each not in first.entries and is_old(each) for each in (path, *ancestors(path))
    )
