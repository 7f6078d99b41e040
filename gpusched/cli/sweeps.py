"""A sweep's results, and the curves of metrics in the terminal."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gpusched.cli import display
from gpusched.cli.common import (
    backend,
    dollars,
    id_argument,
    json_option,
    report,
    say,
    table,
    write_csv,
)
from gpusched.wording import columns

if TYPE_CHECKING:
    from gpusched.results import Curve, Results, Run

MARKERS = "*o+x#@"
CHART_ROWS = 16


def draw(curves: Sequence[Curve], labels: Sequence[str] = ()) -> None:
    """One chart, of curves of the same metric."""
    import plotext

    plotext.clear_figure()
    drawn = [[(x, y) for x, y in each["points"] if y is not None] for each in curves]
    if not any(points[1:] for points in drawn):
        return
    for points, marker in reversed(list(zip(drawn, MARKERS, strict=False))):  # the first on top
        if points:
            plotext.plot(*zip(*points, strict=True), marker=marker)
    plotext.theme("clear")
    plotext.plotsize(min(shutil.get_terminal_size().columns, 100), CHART_ROWS)
    say(f"\n{curves[0]['name']} by {curves[0]['axis']}")
    say(plotext.build().rstrip())
    for marker, label in zip(MARKERS, labels, strict=False):
        say(f"  {marker} {label}")


def _status(run: Run) -> str:
    return "stopped early" if run["stopped_early"] else run["status"]


@click.command()
@id_argument
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def results(id: str, as_csv: bool, as_json: bool) -> None:
    """List a group's parameters, metrics and costs, best first, and draw its best runs."""
    ours = backend()
    found = ours.sweep_results(id)
    params, metrics = columns(found)

    def as_table(view: Results) -> None:
        def row(run: Run) -> list[object]:
            values = [
                display.number(run["metrics"][n]) if n in run["metrics"] else None for n in metrics
            ]
            settings = (
                [run["params"].get(name) for name in params]
                if run["params"]
                else [run["name"], *[None] * (len(params) - 1)]
            )
            return [run["id"], *settings, *values, _status(run), dollars(run["cost_usd"])]

        table(("ID", *(params or ["NAME"]), *metrics, "STATUS", "COST"), map(row, view["jobs"]))
        if best := display.best_run(view):
            say(best)
        if metrics:
            runs = [run for run in view["jobs"] if metrics[0] in run["metrics"]][: len(MARKERS)]
            curves = [each for run in runs for each in ours.curves(run["id"], metrics[0])["curves"]]
            draw(curves, [run["name"] for run in runs])

    def as_rows(view: Results) -> None:
        write_csv(
            ("id", "name", "status", "stopped_early", *params, *metrics, "cost_usd"),
            (
                [
                    *(run["id"], run["name"], run["status"], str(run["stopped_early"]).lower()),
                    *map(run["params"].get, params),
                    *map(run["metrics"].get, metrics),
                    f"{run['cost_usd']:.6f}",
                ]
                for run in view["jobs"]
            ),
        )

    report(found, as_json, as_rows if as_csv else as_table)


COMMANDS = (results,)
