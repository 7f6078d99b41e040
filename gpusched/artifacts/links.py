"""Which links among a job's inputs will lead nowhere, or elsewhere, on its machine."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from gpusched.artifacts.trees import Entry

_MOST_HOPS = 40  # as on Linux


def leading_out(entries: Sequence[Entry]) -> Iterator[Entry]:
    """The links whose targets are not among the entries."""
    targets = {entry.path: entry.target for entry in entries if entry.kind == "link"}
    paths = {entry.path for entry in entries} if targets else set()
    paths |= {str(at) for path in {p.rpartition("/")[0] for p in paths} for at in _upward(path)}

    def arrives(path: str) -> bool:
        at: list[str] = []
        ahead, hops = path.split("/"), 0
        while ahead:
            name = ahead.pop(0)
            here = "/".join([*at, name])
            if name == "..":
                if not at:
                    return False
                at.pop()
            elif here in targets:
                if targets[here].startswith("/") or (hops := hops + 1) > _MOST_HOPS:
                    return False
                ahead[:0] = targets[here].split("/")
            elif name not in ("", "."):
                if here not in paths:
                    return False
                at.append(name)
        return True

    return (entry for entry in entries if entry.kind == "link" and not arrives(entry.path))


def _upward(folder: str) -> tuple[PurePosixPath, ...]:
    return PurePosixPath(folder), *PurePosixPath(folder).parents
