"""Runs the chosen policies over traces and sums up what they cost."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from gpusched.backtest import prices, spot
from gpusched.backtest.optimum import price_optimum, spot_optimum
from gpusched.backtest.scene import (
    LAUNCH_S,
    WITH_MARGIN,
    Job,
    Outcome,
    PriceTrace,
    SpotTrace,
    index_at,
)
from gpusched.backtest.traces import MAX_TICKS, read_traces
from gpusched.errors import InputError
from gpusched.placement.timing import History
from gpusched.placement.timing.history import HOUR
from gpusched.results import Backtest, PolicyResult, TraceResult

SPOT_POLICIES = ("on_demand", "greedy", "uniform_progress", "optimum", "gpusched")
PRICE_POLICIES = ("now", "limit", "optimum", "gpusched")
HISTORY_TICK_S = 600
MAX_JOB_TICKS = 20_000
MAX_PRICE_DAYS = 1100

# Per trace: what renting at once costs on average, and each policy's outcomes.
Results = list[tuple[str, float, dict[str, list[Outcome]]]]


def run_files(
    paths: Iterable[str | Path],
    policies: Sequence[str] | None = None,
    together: bool = False,
    work_h: float | None = None,
    deadline_h: float | None = None,
) -> Backtest:
    """Replays trace files of one format. With `together`, a file's like traces are open at once."""
    traces = [trace for path in paths for trace in read_traces(Path(path))]
    spots = [trace for trace in traces if isinstance(trace, SpotTrace)]
    series = [trace for trace in traces if isinstance(trace, PriceTrace)]
    if not traces or (spots and series):
        raise InputError("files: give availability traces or price traces, one kind at a time")
    if spots:
        return _run_spot(spots, policies, together, _job(spot.DEFAULT_JOB, work_h, deadline_h))
    return _run_prices(series, policies, together, _job(prices.DEFAULT_JOB, work_h, deadline_h))


def run_history(
    series: Mapping[str, History],
    policies: Sequence[str] | None = None,
    together: bool = False,
    work_h: float | None = None,
    deadline_h: float | None = None,
    *,
    availability: bool = False,
    end: float | None = None,
) -> Backtest:
    """Replays stored series up to `end` (the last change), as prices or as spot `availability`."""
    known = {
        name: history
        for name, history in series.items()
        if any(price is not None for _, price in history)
    }
    if not known:
        raise InputError(
            "history: no prices are stored yet; let the scans run, or give trace files"
        )
    if end is None:
        end = max(history[-1][0] for history in known.values())
    if not availability:
        traces = [
            PriceTrace(name, [(time, usd) for time, usd in history if usd is not None], end)
            for name, history in known.items()
        ]
        return _run_prices(traces, policies, together, _job(prices.DEFAULT_JOB, work_h, deadline_h))
    earliest = min(history[0][0] for history in known.values())
    spots = [
        SpotTrace(
            name,
            "history",
            HISTORY_TICK_S,
            _stock(history, earliest if together else history[0][0], end),
        )
        for name, history in known.items()
    ]
    return _run_spot(spots, policies, together, _job(spot.DEFAULT_JOB, work_h, deadline_h))


def _stock(history: History, start: float, end: float) -> list[bool]:
    times = range(math.ceil(start), int(end), HISTORY_TICK_S)[-MAX_TICKS:]
    indexes = (index_at(history, time) for time in times)
    return [index >= 0 and history[index][1] is not None for index in indexes]


def _job(default: Job, work_h: float | None, deadline_h: float | None) -> Job:
    for name, hours in (("work", work_h), ("deadline", deadline_h)):
        if hours is not None and not 0.01 <= hours <= 1000:
            raise InputError(f"{name}: give from 0.01 to 1000 hours, not {hours:g}")
    work_s = default.work_s if work_h is None else round(work_h * HOUR)
    deadline_s = default.deadline_s if deadline_h is None else round(deadline_h * HOUR)
    if deadline_s < work_s + LAUNCH_S:
        least_h = (work_s + LAUNCH_S) / HOUR
        raise InputError(f"deadline: give at least {least_h:g} hours, for the work and one launch")
    return Job(work_s, deadline_s)


def _chosen(policies: Sequence[str] | None, offered: Sequence[str]) -> list[str]:
    if not policies:
        return list(offered)
    offered = [*offered, WITH_MARGIN]
    for name in policies:
        if name not in offered:
            raise InputError(f"policy: these traces have no {name!r}; use {', '.join(offered)}")
    return [name for name in offered if name in policies]


def _run_spot(
    traces: list[SpotTrace], policies: Sequence[str] | None, together: bool, job: Job
) -> Backtest:
    names = _chosen(policies, SPOT_POLICIES)
    groups: dict[object, list[SpotTrace]] = defaultdict(list)
    for position, trace in enumerate(traces):
        groups[(trace.group, trace.tick_s) if together else position].append(trace)
    results: Results = []
    short = []
    for group in groups.values():
        label = group[0].group if together else group[0].name
        markets = spot.Markets(group)
        if markets.ticks < markets.ticks_for(job):
            short.append(label)
            continue
        if markets.ticks_for(job) > MAX_JOB_TICKS:
            raise InputError(f"deadline: over {MAX_JOB_TICKS:,} ticks of {label}; shorten it")
        starts = markets.starts(job)
        outcomes = {
            name: spot_optimum(markets, job, starts)
            if name == "optimum"
            else [spot.replay(spot.POLICIES[name], markets, job, start) for start in starts]
            for name in names
        }
        results.append((label, spot.ON_DEMAND_USD * (job.work_s + LAUNCH_S) / HOUR, outcomes))
    return _report("availability", job, results, short, job.deadline_s)


def _run_prices(
    traces: list[PriceTrace], policies: Sequence[str] | None, together: bool, job: Job
) -> Backtest:
    if together:
        raise InputError(
            "together: only availability traces can be replayed together; leave it out"
        )
    names = _chosen(policies, PRICE_POLICIES)
    results: Results = []
    short = []
    for trace in traces:
        if trace.end - trace.changes[0][0] > MAX_PRICE_DAYS * 24 * HOUR:
            raise InputError(f"time: {trace.name} spans over {MAX_PRICE_DAYS} days; shorten it")
        series = prices.Prices(trace)
        if not (starts := series.starts(job)):
            short.append(trace.name)
            continue
        outcomes = {
            name: price_optimum(series, job, starts)
            if name == "optimum"
            else [prices.POLICIES[name](series, job, start) for start in starts]
            for name in names
        }
        at_once = fmean(prices.now(series, job, start).cost_usd for start in starts)
        results.append((trace.name, at_once, outcomes))
    needed_s = job.deadline_s + prices.WARM_UP_STEPS * prices.STEP_S
    return _report("prices", job, results, short, needed_s)


def _report(kind: str, job: Job, results: Results, short: list[str], needed_s: int) -> Backtest:
    """`saving` is the share saved against renting on-demand at once. Traces weigh the same."""
    too_short = f"shorter than the {needed_s / HOUR:g} hours that one job needs"
    if not results:
        raise InputError(f"every trace is {too_short}; record more, or shorten the deadline")
    rows: list[TraceResult] = [
        {
            "trace": label,
            "jobs": len(next(iter(outcomes.values()))),
            "policies": {name: _summary(jobs, at_once) for name, jobs in outcomes.items()},
        }
        for label, at_once, outcomes in results
    ]
    totals: dict[str, PolicyResult] = {
        name: {
            "mean_cost_usd": fmean(row["policies"][name]["mean_cost_usd"] for row in rows),
            "missed_deadlines": sum(row["policies"][name]["missed_deadlines"] for row in rows),
            "saving": fmean(row["policies"][name]["saving"] for row in rows),
        }
        for name in rows[0]["policies"]
    }
    return {
        "kind": kind,
        "work_h": job.work_s / HOUR,
        "deadline_h": job.deadline_s / HOUR,
        "jobs": sum(row["jobs"] for row in rows),
        "policies": totals,
        "traces": rows,
        "notes": [f"{label} is left out: it is {too_short}" for label in short],
    }


def _summary(outcomes: list[Outcome], at_once_usd: float) -> PolicyResult:
    mean_usd = fmean(outcome.cost_usd for outcome in outcomes)
    return {
        "mean_cost_usd": mean_usd,
        "missed_deadlines": sum(outcome.missed for outcome in outcomes),
        "saving": round(1 - mean_usd / at_once_usd, 9) + 0.0 if at_once_usd else 0.0,
    }
