"""Keeping a job's secrets out of its stored log."""

import re
from collections.abc import Iterable

SHORTEST = 4  # masking less would spoil ordinary words
SHORTEST_PIECE = 8


def mask(log: bytes, secrets: Iterable[str], *, is_last: bool) -> bytes:
    """The log with stars in place of each secret, byte for byte, so that offsets still hold.

    Unless `is_last`, an ending that may be the start of a secret is left off, to be read again.
    """
    words = _spellings(secrets)
    if not words:
        return log
    longest_first = sorted(words, key=len, reverse=True)
    pattern = re.compile(b"|".join(map(re.escape, longest_first)))
    keep = len(log) if is_last else _start_of_unfinished(log, words)
    for found in pattern.finditer(log):
        if found.start() < keep < found.end():
            keep = found.start()
    return pattern.sub(lambda found: b"*" * len(found[0]), log[:keep])


def _spellings(secrets: Iterable[str]) -> set[bytes]:
    """`set -x` and `repr` break a value up at its quotes and line ends, so its pieces count too."""
    values = {secret.encode(errors="surrogateescape") for secret in secrets}
    pieces = {piece for value in values for piece in re.split(rb"""['"\\\x00-\x1f]""", value)}
    return {value for value in values if len(value) >= SHORTEST} | {
        piece for piece in pieces if len(piece) >= SHORTEST_PIECE
    }


def _start_of_unfinished(log: bytes, words: set[bytes]) -> int:
    starts = (
        len(log) - size
        for word in words
        for size in range(1, min(len(word), len(log) + 1))
        if log.endswith(word[:size])
    )
    return min(starts, default=len(log))
