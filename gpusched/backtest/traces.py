"""Reads the two trace formats: spot availability, and prices."""

import csv
import gzip
import zlib
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from gpusched.backtest.scene import PriceTrace, SpotTrace
from gpusched.errors import InputError

MAX_TICKS = 1_000_000


class _Stretch(BaseModel):
    trace: str
    gpu: str = ""
    gpu_count: str = ""
    tick_s: int = Field(gt=0)
    start_s: int = Field(ge=0)
    end_s: int
    instances: int = Field(ge=0)


class _Price(BaseModel):
    time: datetime
    provider: str
    gpu: str
    kind: Literal["on_demand", "spot"]
    gpu_count: int = Field(default=1, gt=0)
    usd_per_hour: Annotated[float, Field(gt=0, le=1e6)] | None = None
    available: bool = True


Row = TypeVar("Row", _Stretch, _Price)


def read_traces(path: Path) -> list[SpotTrace] | list[PriceTrace]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file)
            columns = reader.fieldnames or ()
            if "instances" in columns:
                return _spot_traces(path, _rows(path, reader, _Stretch))
            if "usd_per_hour" in columns:
                return _price_traces(path, _rows(path, reader, _Price))
    except (OSError, EOFError, zlib.error, UnicodeDecodeError, csv.Error) as error:
        why = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: {why}; give a UTF-8 CSV file, named .gz if gzipped") from error
    raise InputError(
        f"{path}: not a trace; it needs the columns trace, tick_s, start_s, end_s and instances,"
        " or time, provider, gpu, kind and usd_per_hour"
    )


def _rows(path: Path, reader: "csv.DictReader[str]", model: type[Row]) -> Iterator[tuple[str, Row]]:
    """Each row with its place, for error messages. An empty cell means not recorded."""
    for cells in reader:
        place = f"{path}, line {reader.line_num}"
        try:
            yield place, model.model_validate({k: v for k, v in cells.items() if k and v})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{place}: {first['loc'][0]}: {first['msg']}") from error


def _spot_traces(path: Path, rows: Iterator[tuple[str, _Stretch]]) -> list[SpotTrace]:
    traces: dict[str, SpotTrace] = {}
    for place, row in rows:
        if row.trace not in traces:
            group = f"{_stem(path)}/{row.gpu}x{row.gpu_count}"
            traces[row.trace] = SpotTrace(f"{_stem(path)}/{row.trace}", group, row.tick_s, [])
        trace = traces[row.trace]
        reached_s = len(trace.in_stock) * trace.tick_s
        if row.tick_s != trace.tick_s:
            raise InputError(f"{place}: tick_s must be {trace.tick_s} all through this trace")
        if row.start_s != reached_s:
            raise InputError(f"{place}: start_s must be {reached_s}, leaving no gap or overlap")
        if row.end_s <= row.start_s or row.end_s % row.tick_s:
            raise InputError(f"{place}: end_s must be a multiple of tick_s, after start_s")
        if row.end_s > MAX_TICKS * row.tick_s:
            raise InputError(f"{place}: end_s is past the limit of {MAX_TICKS:,} ticks")
        trace.in_stock.extend([row.instances > 0] * ((row.end_s - row.start_s) // row.tick_s))
    if not traces:
        raise InputError(f"{path}: there are no rows under the header")
    return list(traces.values())


def _price_traces(path: Path, rows: Iterator[tuple[str, _Price]]) -> list[PriceTrace]:
    """Per provider and GPU, the lowest on-demand price of one GPU at each poll."""
    polls: dict[str, dict[float, float]] = defaultdict(dict)
    end = 0.0
    for _, row in rows:
        time = row.time.replace(tzinfo=row.time.tzinfo or UTC).timestamp()
        end = max(end, time)
        if row.kind == "on_demand" and row.available and row.usd_per_hour is not None:
            lowest = polls[f"{_stem(path)}/{row.provider}/{row.gpu}"]
            price = row.usd_per_hour / row.gpu_count
            lowest[time] = min(price, lowest.get(time, price))
    if not polls:
        raise InputError(f"{path}: no row has an on_demand price that was available")
    return [PriceTrace(name, sorted(lowest.items()), end) for name, lowest in sorted(polls.items())]


def _stem(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".csv")
