"""Charts of metrics, for one job or for the runs of a sweep together."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from gpusched.results import Curve
from gpusched.web.charts import Frame

COLOURED = 6  # further runs are grey


class Line(NamedTuple):
    path: str
    label: str
    style: str


class Chart(NamedTuple):
    name: str
    axis: str
    frame: Frame
    lines: list[Line]


def charts(curves: Sequence[Curve], names: Sequence[str], labels: Mapping[str, str]) -> list[Chart]:
    """One for each name that has a value. `labels` are by job."""
    found = (_chart([each for each in curves if each["name"] == name], labels) for name in names)
    return [chart for chart in found if chart]


def _chart(curves: Sequence[Curve], labels: Mapping[str, str]) -> Chart | None:
    curves = [each for each in curves if each["axis"] == curves[0]["axis"]]
    values = [[value for _, value in each["points"] if value is not None] for each in curves]
    if not (ranges := [(min(each), max(each)) for each in values if each]):
        return None
    lows, highs = zip(*ranges, strict=True)
    # One run that has diverged would flatten all the others.
    low, high = min(lows), max(highs)
    if len(ranges) > 2 and (usual := median(highs) - low) > 0:
        high = min(high, low + 3 * usual)
    steps = [each["points"][end][0] for each in curves for end in (0, -1)]
    frame = Frame.around_values(min(steps), max(steps), low, high)
    lines = [
        Line(
            frame.line(each["points"]), labels[each["job_id"]], f"c{n}" if n < COLOURED else "other"
        )
        for n, each in enumerate(curves)
    ]
    return Chart(curves[0]["name"], curves[0]["axis"], frame, lines)
