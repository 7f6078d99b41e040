"""What a machine has kept from its earlier jobs, and how a new job starts from that.

sh/cache.sh keeps the layers on the machine.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from shlex import quote
from typing import NamedTuple

from gpusched.artifacts.trees import Entry

FOLDER = "cache"  # beside the orders' folders
_LAYER = re.compile(r"((inputs|setup)\.[\w.-]+) (\w+) (\w+) (\w+) (fresh|resumed)", re.ASCII)
_OUTPUT = re.compile(r"outputs\.[\w.-]+/([0-9a-f]{32})", re.ASCII)


class Layer(NamedTuple):
    name: str
    is_set_up: bool
    setup: (
        str  # digests of the setup, the inputs and the names of the secrets that it was made with
    )
    inputs: str
    secrets: str
    is_resumed: bool  # it lacks the checkpoint folder, in which its job had a restored one


class Survey(NamedTuple):
    layers: Sequence[Layer] = ()
    outputs: Mapping[str, str] = {}  # the paths of kept outputs, by `output_name`


@dataclass(frozen=True, kw_only=True)
class Cache:
    """How one run uses its machine's cache."""

    setup: str  # as in `Layer`
    inputs: str
    secrets: str
    is_packed: bool
    base: Layer | None = None  # the layer that its work folder starts from
    base_manifest: Mapping[str, str] | None = None  # None if that has the run's own inputs
    outputs: Mapping[str, str] = field(default_factory=dict)
    unwanted: Sequence[str] = ()  # what to delete from the cache

    @property
    def is_set_up(self) -> bool:
        return self.base is not None and self.base.is_set_up

    def key(self, is_resumed: bool) -> str:
        return f"{self.setup} {self.inputs} {self.secrets} {'resumed' if is_resumed else 'fresh'}"


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def output_name(entry: Entry) -> str:
    return digest(entry.blob, entry.offset, entry.size)


def parse_survey(answer: bytes) -> Survey:
    """Lines that are not understood are left out."""
    lines = answer.decode(errors="replace").splitlines()
    layers = [
        Layer(found[1], found[2] == "setup", found[3], found[4], found[5], found[6] == "resumed")
        for found in map(_LAYER.fullmatch, lines)
        if found
    ]
    return Survey(layers, {found[1]: found[0] for found in map(_OUTPUT.fullmatch, lines) if found})


def manifest(entries: Sequence[Entry]) -> dict[str, str]:
    """For each path, a text that changes whenever the file does."""

    def contents(entry: Entry) -> object:
        is_hashed = entry.version and not entry.is_at_source
        return entry.version if is_hashed else (entry.blob, entry.offset, entry.version)

    return {
        entry.path: entry.kind
        if entry.kind == "folder"
        else digest(entry.size, entry.executable, entry.target, contents(entry))[:20]
        for entry in entries
    }


def setup_lines(
    cache: Cache, lines: Sequence[str], activation: str, has_setup: bool, restored: str | None
) -> Iterator[str]:
    """The job's script for its setup, which is `lines`, with the layers kept around it.

    `restored` is the checkpoint folder, if one was restored. No layer may hold it.
    """
    call, key = (
        'GPUSCHED_RUN= /bin/sh "$GPUSCHED_ORDER_DIR/run/cache.sh"',
        quote(cache.key(bool(restored))),
    )
    pattern = re.sub(r"([][*?\\])", r"\\\1", restored or "")
    without = f"{quote(restored)} {quote(pattern)}" if restored else ""
    quietly, may_keep = ">/dev/null 2>&1", restored != "."
    is_kept = cache.base is not None and cache.base_manifest is None
    if may_keep and not is_kept and not (has_setup and cache.is_packed):
        yield f"{call} keep_inputs {key} {without} {quietly} || :"
    if has_setup:
        yield f"{call} forget_setups {quietly} || :"
    if has_setup and may_keep and cache.is_packed:
        # It runs in the layer, since what it installs may hold its own path.
        layer = f"${{GPUSCHED_ORDER_DIR%/*}}/{FOLDER}/setup.${{GPUSCHED_ORDER_DIR##*/}}"
        yield f"if {call} begin_layer setup {without} {quietly}; then"
        yield f'(cd "{layer}/work" || exit'
        yield from lines
        yield f') && {call} take_setup {key} "$GPUSCHED_RUN" {without} || exit'
        yield from (activation, "else", *lines, "fi")
        return
    yield from lines
    if has_setup and may_keep:
        yield f'{call} keep_setup {key} "$GPUSCHED_RUN" {without} {quietly} || :'
