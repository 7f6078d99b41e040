"""Checks what a machine has uploaded, and copies it to its place in the store.

A machine can write only under its own order's prefix, and no pointer ever leads there. So a
machine that keeps its URLs can change nothing that was accepted.
"""

import json
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from gpusched.artifacts import trees
from gpusched.artifacts.bucket import Missing
from gpusched.artifacts.object_stores import COPIES_AT_ONCE, LEAST_PART_BYTES, Part
from gpusched.artifacts.store import Artifacts
from gpusched.artifacts.trees import MAX_FILES, Entry, joined
from gpusched.remote.agent.messages import CHECKPOINT_PARTS, LOG_STARTS, OUTPUT_PARTS, Record, Urls
from gpusched.remote.checkpoints import formats, names
from gpusched.remote.errors import InvalidResponse
from gpusched.remote.listing import MAX_LISTING_BYTES, check_size, is_safe
from gpusched.remote.outputs import PulledOutputs, excluding
from gpusched.remote.run import Output
from gpusched.remote.run_status import MAX_METRICS_BYTES
from gpusched.remote.source import discarded_on_failure

PREFIX = "uploads"
_RECORD = TypeAdapter(Record)
_MOST_RECORD_BYTES = 1 << 16
_MOST_FORMAT_CHECKS = 16
_FIELD_TYPES = tuple(map(type, Entry("", "file")))


class Report(NamedTuple):
    record: Record
    stored_at: float  # by the store's clock
    is_final: bool


class _Tree(NamedTuple):
    entries: list[Entry]
    blobs: dict[str, list[Part]]


class Inbox:
    """Its methods raise InvalidResponse for what the machine got wrong, or ServiceError."""

    def __init__(self, artifacts: Artifacts, label: str) -> None:
        self._artifacts, self._bucket = artifacts, artifacts.bucket
        self._prefix = f"{PREFIX}/{label}"

    def sign(self, lifetime_s: float, *, outputs: bool, checkpoints: bool) -> Urls:
        def urls(*keys: object) -> list[str]:
            return self._bucket.sign("PUT", (f"{self._prefix}/{key}" for key in keys), lifetime_s)

        parts = urls(*range(OUTPUT_PARTS)) if outputs else [""] * OUTPUT_PARTS
        parts += urls(*range(OUTPUT_PARTS, OUTPUT_PARTS + CHECKPOINT_PARTS * checkpoints))
        record, result, metrics = urls("record", "result", "metrics")
        return Urls(record, result, urls(*(f"log-{at}" for at in LOG_STARTS)), parts, metrics)

    def clear(self) -> None:
        self._bucket.delete_all(self._prefix)

    def result(self) -> Report | None:
        return self._read("result")

    def latest(self) -> Report | None:
        return self._read("result") or self._read("record")

    def _read(self, name: str) -> Report | None:
        try:
            key = f"{self._prefix}/{name}"
            record = _RECORD.validate_json(self._bucket.read_small(key, _MOST_RECORD_BYTES))
            return Report(record, self._bucket.stored_at(key), name == "result")
        except Missing:
            return None
        except ValidationError:
            raise InvalidResponse("its record is unreadable") from None

    def read_log(self, offset: int, record: Record, most_bytes: int) -> bytes:
        """The log from `offset`, as far as it was uploaded."""
        data = b""
        for start, limit in pairwise(LOG_STARTS):
            at, end = offset + len(data), min(limit, record.log_bytes, offset + most_bytes)
            if start <= at < end:
                key = f"{self._prefix}/log-{start}"
                try:
                    end = min(end, start + self._bucket.size(key))
                except Missing:
                    break
                data += b"".join(self._bucket.stream(key, at - start, max(end - at, 0)))
        return data

    def read_metrics(self) -> tuple[int, bytes]:
        """The end of the job's metrics file, and its offset. Nothing if it is malformed."""
        with suppress(Missing):
            stored = self._bucket.read_small(f"{self._prefix}/metrics", MAX_METRICS_BYTES + 20)
            start, _, data = stored.partition(b"\n")
            if start.isdigit() and len(start) < 16:
                return int(start), data
        return 0, b""

    def adopt_checkpoint(
        self, record: Record, job_id: str, previous: str | None
    ) -> tuple[str, int] | None:
        """The new checkpoint's pointer and size. None if the machine has overwritten it since."""
        artifacts, known = self._artifacts, {}
        if previous:
            with suppress(Missing):
                known = {entry.path: entry for entry in artifacts.read_manifest(previous)}
        pointer = artifacts.new_checkpoint(job_id, previous)
        try:
            with discarded_on_failure(artifacts, pointer):
                tree = self._tree(record.checkpoint, "checkpoint")
                if not all(is_safe(entry) and entry.path != "." for entry in tree.entries):
                    raise InvalidResponse("its checkpoint has a path that leads out of its folder")
                if all(entry.kind == "folder" for entry in tree.entries):
                    raise InvalidResponse("its checkpoint is empty")
                entries = self._copy(tree, pointer, known)
                self._check_formats([e for e in entries if e != known.get(e.path)])
                if self._is_overwritten(record):
                    raise InvalidResponse("its checkpoint changed while it was being copied")
                artifacts.commit(pointer, entries, set(known.values()) - set(entries))
        except InvalidResponse:
            if self._is_overwritten(record):
                return None
            raise
        return pointer, trees.total_bytes(entries)

    def _is_overwritten(self, record: Record) -> bool:
        latest = self.latest()
        return latest is not None and latest.record.sequence > record.sequence + 1

    def _check_formats(self, entries: Sequence[Entry]) -> None:
        weights = [e for e in entries if e.size and names.is_weights(e.path)]
        weights = [e for e in weights if names.is_state(e.path)]
        for entry in sorted(weights, key=lambda e: e.size)[-_MOST_FORMAT_CHECKS:]:
            if formats.is_whole(self._artifacts, entry) is False:
                raise InvalidResponse(f"{entry.path[:200]!r} was not written to its end")

    def adopt_outputs(self, record: Record, job_id: str, rules: Sequence[Output]) -> PulledOutputs:
        if record.outputs is None:
            return PulledOutputs(None, [rule.src for rule in rules], 0, record.outputs_refused)
        tree, artifacts = self._tree(record.outputs, "outputs"), self._artifacts
        tests = list(map(_belonging_to, rules))
        for entry in tree.entries:
            if not any(belongs(entry) for belongs in tests):
                raise InvalidResponse(f"{entry.path[:200]!r} is not among the job's outputs")
        pointer = artifacts.new_outputs(job_id)
        with discarded_on_failure(artifacts, pointer):
            artifacts.commit(pointer, self._copy(tree, pointer, {}))
        paths = {entry.path for entry in tree.entries}
        missing = [rule.src for rule in rules if paths.isdisjoint(_landings(rule))]
        size = trees.total_bytes(tree.entries)
        return PulledOutputs(pointer, missing, size, record.outputs_refused)

    def _tree(self, part: int | None, what: str) -> _Tree:
        sizes, key = self._bucket.sizes(self._prefix), f"{self._prefix}/{part}"
        if not 0 < sizes.get(key, 0) <= 2 * MAX_LISTING_BYTES:
            raise InvalidResponse(f"the manifest of its {what} is missing or too large")
        try:
            manifest = json.loads(self._bucket.read_small(key, sizes[key]))
            entries = list(map(_entry, manifest["entries"]))
            blobs = {
                blob: [(f"{self._prefix}/{int(number)}", int(size)) for number, size in parts]
                for blob, parts in manifest["blobs"].items()
            }
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
            raise InvalidResponse(f"the manifest of its {what} is malformed") from None
        if len(entries) > MAX_FILES:
            raise InvalidResponse(f"more than {MAX_FILES:,} files; pack them into an archive")
        check_size(entries, self._artifacts.max_bytes, what)
        if len({e.path for e in entries}) < len(entries) or trees.below_non_folder(entries):
            raise InvalidResponse(f"the paths of its {what} conflict")
        keys = [key for parts in blobs.values() for key, _ in parts]
        is_sound = len(set(keys)) == len(keys) and all(
            sizes.get(key) == size and (size >= LEAST_PART_BYTES or key == parts[-1][0])
            for parts in blobs.values()
            for key, size in parts
        )
        if not is_sound or sum(sizes[key] for key in keys) > 2 * self._artifacts.max_bytes:
            raise InvalidResponse(f"the uploaded parts of its {what} are not the listed sizes")
        return _Tree(entries, blobs)

    def _copy(self, tree: _Tree, pointer: str, known: Mapping[str, Entry]) -> list[Entry]:
        """Returns the entries with their places in the store. A file in `known` stays there."""
        lengths = {blob: sum(size for _, size in parts) for blob, parts in tree.blobs.items()}
        keys: dict[str, str] = {}
        entries = []
        for entry in tree.entries:
            stored = known.get(entry.path)
            if stored and stored[:6] == entry[:6]:
                entry = stored
            elif not entry.size:
                entry = entry._replace(blob="", offset=0)
            elif entry.offset + entry.size <= lengths.get(entry.blob, 0):
                entry = entry._replace(blob=keys.setdefault(entry.blob, f"{pointer}/{len(keys)}"))
            else:
                raise InvalidResponse(f"{entry.path[:200]!r} was not uploaded")
            entries.append(entry)
        with ThreadPoolExecutor(COPIES_AT_ONCE) as threads:
            list(threads.map(lambda blob: self._bucket.copy(keys[blob], tree.blobs[blob]), keys))
        copied = self._bucket.sizes(pointer) if keys else {}
        if any(copied.get(key) != lengths[blob] for blob, key in keys.items()):
            raise InvalidResponse("its uploads changed while they were being copied")
        return entries


def _entry(fields: Any) -> Entry:
    entry = Entry(*fields)
    has_its_types = tuple(map(type, entry)) == _FIELD_TYPES
    if not has_its_types or entry.kind not in ("file", "folder", "link"):
        raise ValueError(entry)
    if not all(0 <= number < 2**63 for number in (entry.size, entry.offset, entry.mtime_ns)):
        raise ValueError(entry)
    if entry.size and entry.kind != "file":
        raise ValueError(entry)
    return entry._replace(version="")


def _landings(rule: Output) -> Iterator[str]:
    """Where the output is if it is a folder, and where it is if it is a file."""
    yield (landing := rule.dst or rule.src)
    if landing == ".":
        yield posixpath.basename(rule.src)


def _belonging_to(rule: Output) -> Callable[[Entry], bool]:
    landing, excludes = rule.dst or rule.src, excluding(rule.src, rule.exclude)

    def belongs(entry: Entry) -> bool:
        if not is_safe(entry, landing):
            return False
        path = joined(rule.src, posixpath.relpath(entry.path, landing))
        return entry.path == landing or not excludes(path + "/" * (entry.kind == "folder"))

    return belongs
