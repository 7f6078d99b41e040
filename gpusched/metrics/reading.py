"""Finds metrics in the lines of a log, and in JSON lines."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from gpusched.spec.fields import MAX_METRIC_NAME
from gpusched.text import printable

LONGEST_LINE = 4000
_LARGEST = 1e100  # beyond it a run has diverged, and a chart's arithmetic would overflow
_STEP_KEYS = ("step", "global_step", "iter", "iteration")
# The name may be quoted, and the value quoted or wrapped, as in `tensor(0.31)`.
_THEN = r"""["']? ?[=: ] {0,20}["']?(?:[\w.]{1,20}\(\[?)?"""
_NUMBER = r"([-+]?(?:\d{1,30}(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf|infinity)\b)"
_ENDS = r"(?![a-z_]*\d|[a-z]{3}|\.\d)"
_BEGINS = r"(?<![\w/.-])"
_OF_ANOTHER_SET = "".join(
    f"(?<!{word} )" for word in ("val", "valid", "validation", "test", "eval", "best")
)
_STEP = re.compile(rf"{_BEGINS}(?:{'|'.join(_STEP_KEYS)})[\"']? ?[=: ] *[\"'\[]?(\d{{1,15}})", re.I)
_EPOCH = re.compile(rf"""{_BEGINS}epoch["']? ?[=: ] *["'\[]?(\d{{1,9}}(?:\.\d+)?)""", re.I)
# Such as tqdm's `|####| 90/200 [`, rich's bar, or the start of one of Keras's lines.
_BAR = re.compile(r"(?:^ *|[|\u2501\u2578] +)(\d{1,12})/(\d{1,12}) ", re.A)
_KERAS_EPOCH = re.compile(r"Epoch \d+/\d+")


class Reading(NamedTuple):
    name: str
    value: float | None  # None: not a finite number
    step: float | None  # these two are the latest that the job has reported
    epoch: float | None
    has_step: bool  # on its own line
    share: float  # how far into the text it was found, from 0 to 1


@dataclass
class Position:
    """What is carried from one piece of text to the next."""

    step: float | None = None
    epoch: float | None = None
    unfinished: str = ""


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) and abs(number) < _LARGEST else None


def _lines(position: Position, data: bytes, is_last: bool) -> Iterator[tuple[str, float]]:
    lines = re.split(r"[\r\n]", position.unfinished + data.decode(errors="replace"))
    position.unfinished = "" if is_last else lines.pop()[: LONGEST_LINE + 1]
    for number, line in enumerate(lines, 1):
        if 0 < len(line) <= LONGEST_LINE:
            yield line, number / len(lines)


@lru_cache(maxsize=64)
def _patterns(names: tuple[str, ...]) -> tuple[re.Pattern[str], list[re.Pattern[str]]]:
    any_word = "|".join(map(re.escape, (*names, "step", "iter", "epoch")))
    each = (f"{_BEGINS}{_OF_ANOTHER_SET}{re.escape(n)}{_THEN}{_NUMBER}{_ENDS}" for n in names)
    return re.compile(any_word, re.I), [re.compile(pattern, re.I | re.A) for pattern in each]


def from_log(
    position: Position, data: bytes, names: Sequence[str], *, is_last: bool
) -> Iterator[Reading]:
    """Reads `loss=0.31`, `loss: 0.31`, `'loss': 0.31` and `loss 0.31`, the first on each line."""
    any_word, patterns = _patterns(tuple(names))
    for raw, share in _lines(position, data, is_last):
        if not any_word.search(raw):
            continue
        line = printable(raw)
        step, epoch, bar = _STEP.search(line), _EPOCH.search(line), _BAR.search(line)
        if epoch:
            position.epoch = float(epoch[1]) - bool(_KERAS_EPOCH.fullmatch(line))
        now_epoch, has_step = position.epoch, bool(step)
        if step:
            position.step = float(step[1])
        elif bar and not 0 < int(bar[1]) <= int(bar[2]):
            continue  # a bar that has not moved yet shows the values of the epoch before
        elif bar and now_epoch is not None:
            now_epoch += int(bar[1]) / int(bar[2])
        elif bar:
            position.step, has_step = float(bar[1]), True
        for name, pattern in zip(names, patterns, strict=True):
            if found := pattern.search(line):
                value = _finite(float(found[1]))
                yield Reading(name, value, position.step, now_epoch, has_step, share)


def from_file(position: Position, data: bytes, *, is_last: bool) -> Iterator[Reading]:
    """Reads every number of each JSON object. Whatever else is there is passed over."""
    for line, share in _lines(position, data, is_last):
        try:
            record = json.loads(line, parse_int=float)
        except (ValueError, RecursionError):
            continue
        if not isinstance(record, dict):
            continue
        numbers = {name: value for name, value in record.items() if isinstance(value, float)}
        steps = [_finite(numbers.pop(key)) for key in _STEP_KEYS if key in numbers]
        has_step = bool(steps) and steps[0] is not None
        if has_step:
            position.step = steps[0]
        if "epoch" in numbers:
            position.epoch = _finite(numbers.pop("epoch"))
        for name, value in numbers.items():
            if 0 < len(name) <= MAX_METRIC_NAME and name.isprintable():
                yield Reading(name, _finite(value), position.step, position.epoch, has_step, share)
