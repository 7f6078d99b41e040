"""Current prices, their history, and backtests of the timing policies."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpusched import results
from gpusched.errors import InputError
from gpusched.placement import gpus
from gpusched.providers import registry
from gpusched.providers.base import OfferQuery
from gpusched.runtime import Runtime
from gpusched.scheduler import scan
from gpusched.scheduler.offer_queries import current_wants, unfinished_specs
from gpusched.services.provider_calls import in_parallel
from gpusched.services.submit import check
from gpusched.services.views import moment, usd
from gpusched.settings import MARKETS
from gpusched.spec import parse_job
from gpusched.spec.units import named_duration
from gpusched.store import Session, markets, prices
from gpusched.store.models import PriceSeries


def report(runtime: Runtime, gpu: str | None, history: object) -> results.Prices:
    """`history` is a duration, or None for current prices only."""
    span_s = None if history is None else named_duration("history", history)
    spec = parse_job({"command": ":", "gpu": gpu, "max_price": 1})
    listed = _current(runtime, gpu)
    check(runtime, spec)  # after the scan, which may have seen a new GPU
    if span_s is not None:
        listed["history"] = _history(runtime, gpu, span_s)
    return listed


def keyless_notes(runtime: Runtime, wanted: Sequence[str]) -> list[str]:
    return [
        f"{market}: skipped, since {registry.credential_name(market)} is not set"
        for market in MARKETS
        if market in wanted
        and runtime.settings.uses(market)
        and market not in runtime.markets_in_use()
    ]


def steps_since(
    session: Session, series: PriceSeries, since: float
) -> list[tuple[float, float | None]]:
    return [(at, usd(price)) for at, price in prices.history(session, series.id, since)]


def product_of(series: PriceSeries) -> results.Product:
    return {"provider": series.provider, "gpu": series.gpu, "gpu_count": series.gpu_count}


def _current(runtime: Runtime, gpu: str | None) -> results.Prices:
    """Scans the markets whose stored prices are stale, or did not cover this GPU."""

    def of_this_gpu(session: Session) -> list[PriceSeries]:
        return [s for s in prices.series(session) if gpu is None or gpus.matches(gpu, s.gpu)]

    settings, now = runtime.settings, runtime.now()
    recent = now - 2 * max(settings.scan_interval, settings.poll_interval) - 5
    with runtime.db.read() as session:
        covered = {series.provider for series in of_this_gpu(session) if series.seen_at > recent}
        # On a market with a search quota, scans see only the cheapest offers that jobs could use.
        covered -= {state.name for state in markets.states(session) if state.searches}
        specs = unfinished_specs(session)
        wants = {
            market: current_wants(session, specs, market)
            for market in runtime.markets_in_use()
            if market not in covered
        }
    asked = OfferQuery(gpus=(gpu,) if gpu else ())
    in_parallel(list(wants), lambda market: scan.refresh(runtime, market, wants[market], asked))

    rows: dict[tuple[str, int, str], results.Price] = {}
    with runtime.db.read() as session:
        for series in of_this_gpu(session):
            blank: results.Price = {
                **product_of(series),
                "spot_usd_per_hour": None,
                "on_demand_usd_per_hour": None,
                "spot_stock": 0,
                "on_demand_stock": 0,
                "seen_at": "",
            }
            row = rows.setdefault((series.gpu, series.gpu_count, series.provider), blank)
            price = usd(series.usd_per_hour)
            if series.kind == "spot":
                row["spot_usd_per_hour"], row["spot_stock"] = price, series.stock
            else:
                row["on_demand_usd_per_hour"], row["on_demand_stock"] = price, series.stock
            # The older, so that neither price looks newer than it is.
            row["seen_at"] = min(filter(None, (row["seen_at"], moment(series.seen_at))))
        notes = [s.scan_note for s in markets.states(session) if s.scan_note and s.name in MARKETS]
    return {
        "prices": [rows[key] for key in sorted(rows)],
        "notes": notes + keyless_notes(runtime, MARKETS),
    }


def _history(runtime: Runtime, gpu: str | None, span_s: float) -> list[results.PriceHistory]:
    with runtime.db.read() as session:
        return [
            {
                **product_of(series),
                "kind": series.kind,
                "points": steps_since(session, series, runtime.now() - span_s),
                "seen_until": series.seen_at,
            }
            for series in prices.series(session)
            if gpu is None or gpus.matches(gpu, series.gpu)
        ]


def backtest(
    runtime: Runtime | None,
    files: Sequence[str | os.PathLike[str]],
    policies: Sequence[str],
    together: bool,
    work_h: float | None,
    deadline_h: float | None,
    availability: bool,
) -> results.Backtest:
    """Replay the timing policies on trace files, or with none on the stored prices."""
    from gpusched.backtest import run_files, run_history  # loads NumPy

    options = (policies or None, together, work_h, deadline_h)
    if files and availability:
        raise InputError("availability: is for the stored history; a file has its own kind")
    if files or runtime is None:
        return run_files([Path(file) for file in files], *options)
    stored = _history(runtime, None, prices.KEPT_S)
    series = {
        "{gpu_count}x {gpu} {kind} on {provider}".format(**each): each["points"]
        for each in stored
        if each["kind"] == "spot" or not availability
    }
    end = max((each["seen_until"] for each in stored), default=None)
    return run_history(series, *options, availability=availability, end=end)
