"""Adds what a job has reported to its curves, which are stored together with the log's offset."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from gpusched.lifecycle.context import StepContext
from gpusched.metrics import reading
from gpusched.metrics.curves import Series
from gpusched.metrics.reading import Position, Reading
from gpusched.remote.run_status import MAX_METRICS_BYTES, RunStatus
from gpusched.spec.job import MAX_METRICS
from gpusched.store import curves
from gpusched.store.models import Curve

_NODE = re.compile(r"(@\d+)$")


@dataclass
class Cursor:
    """Stored as `Allocation.metrics_cursor`."""

    log: Position = field(default_factory=Position)
    file: Position = field(default_factory=Position)
    file_offset: int = 0
    epochs: dict[str, float | None] = field(default_factory=dict)  # of each curve's last point
    judged_step: float | None = None  # when early stopping last looked at the run

    @classmethod
    def of(cls, ctx: StepContext) -> "Cursor":
        stored: Any = ctx.allocation.metrics_cursor or {}
        return cls(**stored | {name: Position(**stored.get(name, {})) for name in ("log", "file")})

    def keep(self, ctx: StepContext) -> None:
        ctx.allocation.metrics_cursor = asdict(self)


def read_log(ctx: StepContext, log: bytes, report: RunStatus) -> None:
    if names := ctx.spec.logged_metrics:
        cursor, is_last = Cursor.of(ctx), report.phase != "running" and not report.more_log
        found = reading.from_log(cursor.log, log, names, is_last=is_last)
        _add(ctx, cursor, found, report, from_file=False)


def read_file(ctx: StepContext, report: RunStatus) -> None:
    """Fetch what is new in the file on the machine."""
    size, offset = report.metrics_bytes, Cursor.of(ctx).file_offset
    start = max(offset if offset <= size else 0, size - MAX_METRICS_BYTES)
    if start < size or (size and report.phase != "running"):
        take_file(ctx, start, ctx.host.read_metrics(start, size) if start < size else b"", report)


def take_file(ctx: StepContext, start: int, data: bytes, report: RunStatus) -> None:
    """`data` is the file from `start` to its end."""
    cursor, end = Cursor.of(ctx), start + len(data)
    if start <= cursor.file_offset <= end:
        data = data[cursor.file_offset - start :]
    else:  # the job has written the file anew, or too much of it
        cursor.file.unfinished = ""
    cursor.file_offset = end
    found = reading.from_file(cursor.file, data, is_last=report.phase != "running")
    _add(ctx, cursor, found, report, from_file=True)


def _loaded(ctx: StepContext) -> dict[str, Curve]:
    """This node's curves, with this step's changes, by the names that the job gives them."""
    with ctx.runtime.db.read() as session:
        found = curves.of_job(session, ctx.job.id) | ctx.curves
    if not ctx.peers:
        return found
    split = ((_NODE.split(name), curve) for name, curve in found.items())
    return {name: curve for (name, *rest), curve in split if "".join(rest) == _suffix(ctx)}


def _suffix(ctx: StepContext) -> str:
    return f"@{ctx.attempt.rank}" if ctx.attempt.rank else ""


def _add(
    ctx: StepContext, cursor: Cursor, found: Iterable[Reading], report: RunStatus, from_file: bool
) -> None:
    attempt, since_s = ctx.attempt, ctx.allocation.elapsed_s
    stored: dict[str, Curve] | None = None
    growing: dict[str, Series] = {}
    for each in found:
        if each.name not in growing:
            stored = _loaded(ctx) if stored is None else stored
            if (series := _opened(ctx, stored, growing, each, from_file)) is None:
                continue
            growing[each.name], series.epoch = series, cursor.epochs.get(each.name)
        ran_s = since_s + max(report.elapsed_s - since_s, 0) * each.share
        growing[each.name].add(each, attempt.base_work_s + ran_s)
    for name, series in growing.items():
        cursor.epochs[name] = series.epoch
        if series.points and attempt.live:
            ctx.curves[name + _suffix(ctx)] = Curve(
                job_id=ctx.job.id,
                name=name + _suffix(ctx),
                attempt_id=attempt.id,
                from_file=from_file,
                axis=series.axis,
                last_step=series.points[-1][0],
                last_value=series.points[-1][1],
                points=series.points,
            )
    cursor.keep(ctx)


def _opened(
    ctx: StepContext,
    stored: dict[str, Curve],
    growing: dict[str, Series],
    first: Reading,
    from_file: bool,
) -> Series | None:
    """None if the reading is not wanted. A name that the file reports is not read from the log."""
    if (curve := stored.get(first.name)) is None:
        declared = ctx.spec.logged_metrics
        has_room = first.name in declared or len({*declared, *stored, *growing}) < MAX_METRICS
        return Series.starting_with(first) if has_room else None
    if curve.from_file != from_file:
        return Series.starting_with(first) if from_file else None
    series = Series(curve.axis, list(curve.points))
    if curve.attempt_id != ctx.attempt.id:
        series.resume(ctx.attempt.base_work_s)
    return series if series.points else Series.starting_with(first)
