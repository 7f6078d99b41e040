"""`doctor`: read-only checks, and with --rent one real rental on each market."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpusched.cli.common import (
    backend,
    client,
    dollars,
    json_option,
    rate,
    remark,
    report,
    say,
    table,
)
from gpusched.errors import InputError

if TYPE_CHECKING:
    from gpusched import results
    from gpusched.services.caller import Caller
    from gpusched.services.trials.renting import Trial

DEFAULT_MAX_COST = "0.25"


@click.command()
@click.option("--rent", is_flag=True, help="Test each market with one real rental.")
@click.option("--yes", is_flag=True, help="Rent without asking.")
@click.option(
    "--max-cost", metavar="USD", help=f"The limit for each market.  [default: {DEFAULT_MAX_COST}]"
)
@click.option("--providers", multiple=True, metavar="NAMES", help="Only these markets.")
@click.option("--report", "again", is_flag=True, help="Check the last rentals and bills again.")
@click.option(
    "--transcript",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="The file for the markets' replies.  [default: gpusched-doctor-TIME.json]",
)
@json_option
def doctor(
    rent: bool,
    yes: bool,
    max_cost: str | None,
    providers: tuple[str, ...],
    again: bool,
    transcript: Path | None,
    as_json: bool,
) -> int:
    """Check keys, balances, servers and tools. Buys nothing without --rent."""
    if rent and again:
        raise InputError("give --rent or --report, not both")
    if not rent and (yes or max_cost is not None):
        raise InputError("--yes and --max-cost need --rent")
    if not rent and not again:
        if providers or transcript:
            raise InputError("--providers and --transcript need --rent or --report")
        return _check_without_renting(as_json)

    from gpusched.services.trials.renting import chosen_markets
    from gpusched.services.trials.report import latest_trials

    limit = _limit(DEFAULT_MAX_COST if max_cost is None else max_cost)
    if rent and not yes and not sys.stdin.isatty():
        raise InputError("--rent spends money, and there is no terminal to ask on; add --yes")
    path = transcript or Path(time.strftime("gpusched-doctor-%Y%m%d-%H%M%S.json"))
    if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"transcript: cannot write in {path.parent}; name another --transcript")
    names = " ".join(providers).replace(",", " ").lower().split()
    if providers and not names:
        raise InputError("providers: is empty; name a market, or leave it out for all")
    caller = backend().local("doctor")
    markets = chosen_markets(caller.runtime, names)
    trials = _rent(caller, markets, limit, yes) if rent else latest_trials(caller.runtime, markets)
    return _report(caller, trials, path, as_json)


def _check_without_renting(as_json: bool) -> int:
    found = client().doctor()
    rows = [(check["name"], check["result"], check["detail"]) for check in found["checks"]]
    report(found, as_json, lambda _: table(("CHECK", "RESULT", "DETAIL"), rows))
    return int(not found["ok"])


def _limit(text: str) -> Decimal:
    from gpusched.spec.units import parse_money

    try:
        limit = parse_money(text, hourly=False)
    except InputError as error:
        raise InputError(f"max_cost: {error}") from None
    if not Decimal("0.001") <= limit <= 100:
        raise InputError(f"max_cost: give from 0.001 to 100 US dollars, not {limit}")
    return limit


def _rent(caller: Caller, markets: Sequence[str], limit: Decimal, yes: bool) -> list[Trial]:
    from gpusched.services import workers
    from gpusched.services.provider_calls import in_parallel
    from gpusched.services.trials import renting

    runtime = caller.runtime
    caller.require_shared_stores()
    trials = in_parallel(markets, lambda market: renting.plan(runtime, market, limit))
    for trial in trials:
        remark(f"{trial.market}: {trial.problem or (trial.offer and _describe(trial.offer))}")
    if not (count := sum(trial.spec is not None for trial in trials)):
        return trials
    remark(f"The limit is ${limit} for each market, and so ${limit * count} in all.")
    if not yes and not click.confirm("Rent?", err=True):
        remark("Nothing was rented.")
        raise click.exceptions.Exit(1)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    watch = renting.Monitor(runtime, trials, lambda text: remark(f"[{time.strftime('%T')}] {text}"))
    # The workers come first, so that no crash can leave a job queued with nobody to run it.
    with workers.embedded(caller):
        try:
            for trial in trials:
                renting.queue(runtime, trial)
            watch.wait()
        except BaseException:
            renting.cancel(runtime, trials)
            with suppress(OSError):  # the terminal may be gone
                remark("\nEnding the rentals. The workers finish that even if you stop waiting.")
                watch.wait()
            raise
    return trials


def _describe(offer: results.AdmittedOffer) -> str:
    expected = dollars(offer["estimate"]["score_usd"])
    return (
        f"{offer['gpu_count']}x {offer['gpu']} at {rate(offer['usd_per_hour'])}, about {expected}"
    )


def _report(caller: Caller, trials: Sequence[Trial], path: Path, as_json: bool) -> int:
    from gpusched.services.trials import report as reporting

    found, transcript = reporting.report(caller.runtime, trials)
    try:
        path.write_text(json.dumps(transcript, indent=1) + "\n", encoding="utf-8")
        found["transcript"] = str(path.absolute())
    except OSError as error:  # the results were paid for, so they are shown all the same
        remark(f"gpusched: cannot write {path}: {error.strerror}; `doctor --report` tries again")
    report(found, as_json, _show)
    return int(not (found["ok"] and found["transcript"]))


def _show(found: results.Trials) -> None:
    table(
        ("MARKET", "CHECK", "RESULT", "DETAIL"),
        (
            (market["provider"], check["name"], check["result"], check["detail"])
            for market in found["markets"]
            for check in market["checks"]
        ),
    )
    say(f"cost: {dollars(found['cost_usd'])}")
    if found["transcript"]:
        say(f"transcript: {found['transcript']}")
