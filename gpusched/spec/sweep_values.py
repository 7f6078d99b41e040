"""What a sweep's table may hold, and the configurations that it stands for."""

import bisect
import itertools
import math
import random
import re
from collections.abc import Collection, Iterator, Mapping, Sized
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from gpusched.errors import InputError
from gpusched.spec import fields
from gpusched.spec.units import parse_number, shown

MAX_JOBS = 100_000
RANGE, UNIFORM, LOG_UNIFORM = FORMS = ("range", "uniform", "log_uniform")
_MOST_KEY_PARTS = 8
_KEY = re.compile(r"[A-Za-z_][\w-]*(?:\.[\w-]+)*", re.A)
# A quote opens only where a value can begin, so that an apostrophe is a letter like any other.
_GROUPING = re.compile(r"""(?:^|(?<=[,:=(\[{]))\s*+("[^"]*+"?|'[^']*+'?)|[,()\[\]{}]""")

Table = dict[str, list[Any]]
Configuration = dict[str, Any]


class Distribution(NamedTuple):
    low: float
    high: float
    is_log: bool

    def draw(self, source: random.Random) -> str:
        low, high = map(math.log, self[:2]) if self.is_log else self[:2]
        value = source.uniform(low, high)
        # Four digits of the range's own width, so that a narrow range keeps distinct values.
        width = abs(self.high - self.low) / max(abs(self.low), abs(self.high))
        digits = min(4 - math.floor(math.log10(min(width, 1))), 17)
        rounded = float(f"{math.exp(value) if self.is_log else value:.{digits}g}")
        return repr(min(max(rounded, self.low), self.high))


Grid = dict[str, list[Any] | Distribution]


def _value(value: object) -> object:
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return fields.text(value)


def _values(key: str, text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    values, start, depth, open_quote = [], 0, 0, False
    for token in _GROUPING.finditer(text):
        if quoted := token[1]:
            open_quote = quoted.count(quoted[0]) == 1
        elif token[0] != ",":
            depth = depth + 1 if token[0] in "([{" else max(depth - 1, 0)
        elif not depth:
            values.append(text[start : token.start()].strip())
            start = token.end()
    last = text[start:].strip()
    if "," in last and (depth or open_quote):
        raise InputError(
            f"{shown(key)} has a bracket or quote that is not closed; close it, or list the"
            " values in a job file"
        )
    if "," in last and not values and last.startswith("["):
        raise InputError(
            f"{shown(key)} could be one value or several; leave out the outer brackets for"
            " several, or list the one value in a job file"
        )
    return [*values, last]


def _flattened(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `optim.lr = [...]` as a table in a table."""
    for key, value in table.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and name.count(".") < _MOST_KEY_PARTS:
            yield from _flattened(value, f"{name}.")
        else:
            yield name, value


def sweep_lists(given: object) -> Table:
    table = fields.pairs(given)
    if table is not given:
        table = {key.strip(): _values(key.strip(), text) for key, text in table.items()}
    lists: Table = {}
    for key, values in _flattened(table):
        size = len(values) if isinstance(values, Sized) and not isinstance(values, str) else 1
        if not _KEY.fullmatch(key):
            raise InputError(f"{shown(key)} is not a key; use letters, digits, _, - and dots")
        if key in lists:
            raise InputError(f"{shown(key)} is given twice; keep one")
        if size == 0 or (values == [""] and table is not given):
            raise InputError(f"{shown(key)} has no values; give at least one")
        if size > MAX_JOBS:
            raise InputError(f"makes over {MAX_JOBS:,} jobs; split it")
        lists[key] = fields.listed(values)
    return lists


def is_list_of_tables(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def _checked(table: Table) -> Table:
    checked = {}
    for key, values in table.items():
        try:
            checked[key] = list(map(_value, values))
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    return checked


def _sweep(given: Any) -> Table | list[Table]:
    if not is_list_of_tables(given):
        return _checked(sweep_lists(given))
    if len(given) > MAX_JOBS:
        raise InputError(f"makes over {MAX_JOBS:,} jobs; split it")
    return [_checked(sweep_lists(each)) for each in given]


Sweep = Annotated[Table | list[Table], BeforeValidator(_sweep)]


def tables_of(sweep: Table | list[Table]) -> list[Table]:
    return sweep if isinstance(sweep, list) else [sweep]


def grids_of(sweep: Table | list[Table], plain_keys: Collection[str]) -> list[Grid]:
    """With ranges and distributions read. A key in `plain_keys` is neither, whatever its name."""
    grids = []
    for table in tables_of(sweep):
        grid: Grid = {}
        for key, values in table.items():
            name, _, form = key.rpartition(".")
            if not name or form not in FORMS or key in plain_keys:
                name, form = key, ""
            if name in grid:
                raise InputError(f"sweep: {shown(name)} is given twice; keep one")
            try:
                grid[name] = _read(form, values)
            except InputError as error:
                raise InputError(f"sweep: {key}: {error}") from None
        grids.append(grid)
        if odd := sorted(grid.keys() ^ grids[0].keys()):
            raise InputError(f"sweep: only some configurations have {odd[0]}; give it in all")
    return grids


def _read(form: str, values: list[Any]) -> list[Any] | Distribution:
    if form == RANGE:
        return _range(values)
    if not form:
        return values
    if len(values) != 2 or (low := parse_number(values[0])) >= (high := parse_number(values[1])):
        raise InputError("give the lowest value and then the highest")
    if form == LOG_UNIFORM and low <= 0:
        raise InputError("both values must be above 0")
    return Distribution(low, high, form == LOG_UNIFORM)


def _range(values: list[Any]) -> list[Any]:
    """Like Python's, it leaves out its end."""
    if len(values) not in (2, 3):
        raise InputError("give a start, an end, and a step if it is not 1")
    start, end, step = (Decimal(repr(parse_number(each))) for each in [*values, 1][:3])
    count = math.ceil((end - start) / step) if step else 0
    if not 0 < count <= MAX_JOBS:
        raise InputError(f"makes over {MAX_JOBS:,} jobs" if count > 0 else "holds no value")
    is_whole = start % 1 == step % 1 == 0
    numbers = (start + index * step for index in range(count))
    return [int(each) if is_whole else f"{each.normalize():f}" for each in numbers]


def _size(grid: Grid) -> int:
    return math.prod(len(values) for values in grid.values() if isinstance(values, list))


def _drawn_keys(grids: list[Grid]) -> list[str]:
    return [k for grid in grids for k, values in grid.items() if isinstance(values, Distribution)]


def count(grids: list[Grid], samples: int | None) -> int:
    drawn, combinations = _drawn_keys(grids), sum(map(_size, grids))
    if drawn and samples is None:
        raise InputError(f"sweep: {drawn[0]} is random, so sweep_samples must say how many to run")
    jobs = samples if samples and drawn else min(samples or combinations, combinations)
    if jobs > MAX_JOBS:
        raise InputError(f"sweep: makes over {MAX_JOBS:,} jobs; split it")
    return jobs


def configurations(grids: list[Grid], samples: int | None, seed: int) -> Iterator[Configuration]:
    """The last key varies fastest. Samples of lists alone never repeat a combination."""
    is_random, total = bool(_drawn_keys(grids)), sum(map(_size, grids))
    if samples is None or (samples >= total and not is_random):
        for grid in grids:
            for choice in itertools.product(*grid.values()):
                yield dict(zip(grid, choice, strict=True))
        return
    source, seen = random.Random(seed), set[int]()
    ends = list(itertools.accumulate(map(_size, grids)))
    for _ in range(samples):
        while (index := source.randrange(total)) in seen and not is_random:
            pass
        seen.add(index)
        grid, chosen = grids[bisect.bisect_right(ends, index)], {}
        for key, values in grid.items():
            if isinstance(values, Distribution):
                chosen[key] = values.draw(source)
            else:
                index, place = divmod(index, len(values))
                chosen[key] = values[place]
        yield chosen
