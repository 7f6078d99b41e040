"""The parts of a job's page and of a group's: the log, the timeline, the curves and the results."""

from collections.abc import Sequence
from typing import Any

from gpusched.errors import ServiceError
from gpusched.results import Event, JobDetails, Run
from gpusched.runtime import Runtime
from gpusched.services import dashboard, logs, sweeps
from gpusched.text import printable
from gpusched.web import curve_charts
from gpusched.web.arguments import ROWS_A_PAGE, choice, page_of
from gpusched.wording import columns

LOG_READ_BYTES, LOG_SHOWN_CHARACTERS = 2_000_000, 64_000
MOST_EVENTS = 200
MOST_SWEEP_CHARTS = 3


def log_tail(runtime: Runtime, job: JobDetails) -> dict[str, Any]:
    if dashboard.is_pruned(runtime, job["id"]):
        return {"log_trouble": "The log was deleted when GPUSCHED_RETENTION ran out."}
    try:
        by_attempt, is_cut = logs.tail_by_attempt(runtime, job["id"], LOG_READ_BYTES)
    except ServiceError as error:
        return {"log_trouble": str(error)}
    texts = {number: _as_on_a_terminal(data) for number, data in by_attempt.items()}
    if any(number > 1 for number in texts):
        log = "".join(f"--- attempt {n} ---\n{text.rstrip()}\n" for n, text in texts.items())
    else:
        log = "".join(texts.values())
    is_cut |= len(log) > LOG_SHOWN_CHARACTERS
    log = log[-LOG_SHOWN_CHARACTERS:]
    return {"log": (is_cut and log.partition("\n")[2].lstrip("\n")) or log, "log_is_cut": is_cut}


def _as_on_a_terminal(log: bytes) -> str:
    """A progress bar redraws its line, of which only the last state is kept."""
    return printable(
        b"\n".join(line.rstrip(b"\r").rpartition(b"\r")[2] for line in log.split(b"\n"))
    )


def timeline(events: Sequence[Event]) -> dict[str, Any]:
    """Of a stretch of events of one kind, such as checkpoints, the first and the last."""
    kinds = [None, *(event["kind"] for event in events), None]
    shown = [
        event
        for index, event in enumerate(events)
        if len(events) <= MOST_EVENTS // 10 or len(set(kinds[index : index + 3])) > 1
    ][-MOST_EVENTS:]
    return {"events": shown, "events_left_out": len(events) - len(shown)}


def job_curves(runtime: Runtime, job: JobDetails) -> list[curve_charts.Chart]:
    curves = sweeps.curves_of(runtime, [job["id"]]) if job["metrics"] else []
    return curve_charts.charts(curves, list(job["metrics"]), {job["id"]: job["name"]})


def results(runtime: Runtime, group_id: str) -> dict[str, Any]:
    """Nothing for a group whose jobs report no metrics."""
    if not dashboard.has_metrics(runtime, group_id):
        return {}
    view = sweeps.results(runtime, group_id)
    params, metrics = columns(view)
    keys = ["cost", *(f"param:{name}" for name in params), *(f"metric:{name}" for name in metrics)]
    sort = choice("sort", [*keys, *(f"-{key}" for key in keys)]) or ""
    page = page_of(ROWS_A_PAGE, len(view["jobs"]), "runs")
    runs = (_sorted(view["jobs"], sort) if sort else view["jobs"])[page.offset :][: page.size]
    labels = {
        run["id"]: " ".join(f"{k}={v}" for k, v in run["params"].items()) or run["name"]
        for run in runs
    }
    charted = metrics[:MOST_SWEEP_CHARTS]
    curves = [each for name in charted for each in sweeps.curves_of(runtime, list(labels), name)]
    return {
        "results": view,
        "runs": runs,
        "runs_page": page,
        "params": params,
        "metrics": metrics,
        "sort": sort,
        "curve_charts": curve_charts.charts(curves, charted, labels),
    }


def _sorted(runs: Sequence[Run], sort: str) -> list[Run]:
    """Numbers go by their value, however they were written. Runs without one come last."""
    kind, _, name = sort.lstrip("-").partition(":")

    def cell(run: Run) -> Any:
        cells = {"param": run["params"], "metric": run["metrics"], "cost": {"": run["cost_usd"]}}
        return cells[kind].get(name)

    def key(run: Run) -> tuple[bool, float, str]:
        try:
            return False, float(cell(run)), ""
        except ValueError:
            return True, 0, str(cell(run))

    filled = sorted((r for r in runs if cell(r) is not None), key=key, reverse=sort[0] == "-")
    return filled + [run for run in runs if cell(run) is None]
