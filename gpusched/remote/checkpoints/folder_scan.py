"""One scan of a folder on the machine: its files, which are being written, and the time."""

import posixpath
from dataclasses import dataclass, field
from typing import Literal

from gpusched.artifacts.trees import Entry, is_within, joined
from gpusched.remote.errors import InvalidResponse
from gpusched.remote.listing import Listing, read_listings
from gpusched.remote.run_status import parse_status
from gpusched.remote.source import Source, word

# "killed" covers all that may stop a command in mid-write: a signal, or a full disk.
Command = Literal["running", "succeeded", "failed", "killed"]

# Under /proc, the link to a file that is open for writing is itself writable.
_WRITERS = """
    if [ -d /proc/self/fd ]; then
        find /proc/[0-9]*/fd -type l -perm -200 -exec stat -L -c %d:%i {} + 2>/dev/null
    fi
"""


@dataclass
class FolderScan:
    listing: Listing
    now_ns: int  # by the clock that dates the files, which may be a file server's
    open_files: set[str]  # open for writing; always empty on a cluster, whose nodes we cannot see
    command: Command
    ended_ns: int | None  # when the command failed or was killed
    # Where the scans of a job's several nodes are merged:
    nodes: int = 1
    ranks: dict[str, int] = field(default_factory=dict)  # of the paths that rank 0 does not supply
    clashes: set[str] = field(default_factory=set)  # weights that more than one node has written

    def age_s(self, path: str) -> float:
        """For how long the job has run since it last changed this path."""
        changed_ns = self.listing.changed_ns.get(path, 0)
        if self.ended_ns and changed_ns > self.ended_ns and path in self.listing.entries:
            changed_ns = self.listing.entries[path].mtime_ns  # the ctime is that of our own link
        return ((self.ended_ns or self.now_ns) - changed_ns) / 1e9


def scan_folder(source: Source, folder: str, *, settled: bool) -> FolderScan:
    """`settled` says that the command has exited with 0.

    Open files and the exit are looked for after the listing. So a writer that the listing caught
    halfway is either seen here, or has changed its file since.
    """
    order = source.folder
    script = f"""
        touch -c {order}/go; describe {order}/go; describe {word(folder)} || exit
        describe {order}/exit
        printf '\\n--\\n'; head -c 64 {order}/exit 2>/dev/null; printf '\\n'
        {"" if source.scheduled else _WRITERS}
        :
    """
    listings, found, rest = source.list_files(script).rpartition(b"\n--\n")
    if not found:
        raise InvalidResponse("the machine's list of files is malformed")
    clock, listing, exit_file = read_listings(listings, 3)
    record, _, writers = rest.partition(b"\n")
    being_written = set(writers.split())
    open_files = {path for path, inode in listing.inodes.items() if inode in being_written}
    command = "succeeded" if settled else _command(record)
    ended_ns = exit_file.changed_ns.get(".") if command in ("failed", "killed") else None
    return FolderScan(listing, clock.changed_ns.get(".", 0), open_files, command, ended_ns)


def _command(record: bytes) -> Command:
    """An exit with 0 counts once the caller knows of it."""
    status = parse_status(b"running", b"", record, b"")
    if status.phase == "running" or (status.is_clean and status.exit_code == 0):
        return "running"
    return "failed" if status.is_clean else "killed"


def relativise_links(source: Source, folder: str, listing: Listing) -> None:
    """Admit each link that leads to a place in the folder by way of an absolute path."""
    if not (names := listing.refused):
        return
    top, *targets = source.real_paths([folder, *(joined(folder, name) for name in names)])
    listing.refused = []
    for name, target in zip(names, targets, strict=True):
        link = joined(top, name)
        if top and target != link and is_within(target, top):
            relative = posixpath.relpath(target, posixpath.dirname(link))
            listing.entries[name] = Entry(
                name, "link", 0, False, listing.changed_ns[name], relative
            )
        else:
            listing.refused.append(name)
