"""The results of trials, and their transcript."""

import re
from collections.abc import Collection, Sequence
from importlib.metadata import version
from typing import Any

from gpusched import results
from gpusched.billing import shares
from gpusched.errors import InputError
from gpusched.lifecycle.instances import transcripts
from gpusched.runtime import Runtime
from gpusched.services.provider_calls import in_parallel
from gpusched.services.trials.checks import CHECKS, Evidence, Verdict, judge
from gpusched.services.trials.command import read_answers
from gpusched.services.trials.renting import Trial
from gpusched.spec import JobSpec
from gpusched.store import jobs, orders, trials
from gpusched.store.models import Job
from gpusched.store.orders import Order
from gpusched.text import printable

Transcript = dict[str, Any]  # mostly the markets' own JSON; its format is not public

MOST_LOG_BYTES = 1 << 16
MOST_ROWS = 200  # of one catalogue, besides those about the offer that was rented
# The fields in which markets list an account's machines and charges.
_ACCOUNT_LISTS = ("Reservations", "instances", "pods", "orders", "results", "records")


def latest_trials(runtime: Runtime, markets: Sequence[str]) -> list[Trial]:
    with runtime.db.read() as session:
        found = [Trial(m, job_id=job.id) for m in markets if (job := trials.latest(session, m))]
    if not found:
        raise InputError(f"no rental on {' or '.join(markets)} to report on; use `doctor --rent`")
    return found


def report(runtime: Runtime, tried: Sequence[Trial]) -> tuple[results.Trials, Transcript]:
    """The results and the transcript. Asks each market for its listing and its bill."""
    by_market = {trial.market: trial for trial in tried}
    parts = in_parallel(list(by_market), lambda market: _report_on(runtime, by_market[market]))
    found = [result for result, _ in parts]
    outcomes = {check["result"] for result in found for check in result["checks"]}
    return (
        {
            "ok": not outcomes & {"failed", "not run"},
            "cost_usd": round(sum(result["cost_usd"] for result in found), 6),
            "markets": found,
            "transcript": None,
        },
        {"gpusched": version("gpusched"), "markets": [transcript for _, transcript in parts]},
    )


def _report_on(runtime: Runtime, trial: Trial) -> tuple[results.Trial, Transcript]:
    job, placed = None, []
    if trial.job_id:
        with runtime.db.read() as session:
            job, placed = jobs.get(session, trial.job_id), orders.of_jobs(session, [trial.job_id])
    order = placed[-1] if placed else None
    if job and order and order.instance.machine_id:
        with transcripts.recorded(runtime, job):
            verdicts = {"rental": _rented(order), **judge(_evidence(runtime, job, order))}
    else:
        verdicts = {"rental": _not_rented(trial, job, order)}
        verdicts |= dict.fromkeys(CHECKS, Verdict("not run", "there was no machine"))
    result: results.Trial = {
        "provider": trial.market,
        "job_id": trial.job_id,
        "cost_usd": float(sum(shares.cost(each, runtime.now()).total for each in placed)),
        "checks": [
            {"name": n, "result": v.result, "detail": v.detail} for n, v in verdicts.items()
        ],
    }
    calls = transcripts.read(runtime, job.id) if job else trial.calls
    return result, _transcript(trial.market, order, verdicts, calls)


def _evidence(runtime: Runtime, job: Job, order: Order) -> Evidence:
    answers = read_answers(printable(runtime.artifacts.tail_log(job.id, MOST_LOG_BYTES)))
    spec = JobSpec.model_validate(job.spec)
    return Evidence(runtime, runtime.provider(order.instance.provider), spec, order, answers)


def _rented(order: Order) -> Verdict:
    machine = f"{order.instance.offer['gpu_count']}x {order.instance.offer['gpu']}"
    return Verdict(
        "ok", f"{machine}, machine {order.instance.machine_id}, job {order.attempt.job_id}"
    )


def _not_rented(trial: Trial, job: Job | None, order: Order | None) -> Verdict:
    reason = trial.problem or (job.reason if job else None)
    last_try = (order.attempt.end_detail or order.active.last_error) if order else None
    causes = dict.fromkeys(filter(None, [reason, last_try]))
    if not causes:
        return Verdict("not run", f"job {trial.job_id} has no machine yet")
    return Verdict("failed", "; ".join(causes))


def _transcript(
    market: str, order: Order | None, verdicts: dict[str, Verdict], calls: list[transcripts.Call]
) -> Transcript:
    """Without the checks' details, which may quote an address."""
    return {
        "provider": market,
        "offer_id": order and order.instance.offer_id,
        "label": order and order.instance.label,
        "machine_id": order and order.instance.machine_id,
        "checks": {name: verdict.result for name, verdict in verdicts.items()},
        "calls": [_narrowed(call, order) for call in calls],
    }


def _narrowed(data: Any, order: Order | None, field: str = "") -> Any:
    """Without the account's other machines, and with long catalogues cut short."""
    if isinstance(data, dict):
        return {name: _narrowed(value, order, name) for name, value in data.items()}
    if not isinstance(data, list):
        return data
    if field in _ACCOUNT_LISTS:
        return [row for row in data if order and _is_about(row, order)]
    words = _offer_words(order)
    return [row for n, row in enumerate(data) if n < MOST_ROWS or _mentions(row, words)]


def _is_about(row: Any, order: Order) -> bool:
    if not isinstance(row, dict):
        return False
    ours = {
        order.instance.label,
        order.instance.machine_id,
        f"instance-{order.instance.machine_id}",
    }
    names = {str(row.get(field)) for field in ("id", "podId", "source", "name", "label")}
    if _mentions(row, {order.instance.label}):
        return True
    # Clore gives no id at the purchase, so until one is found only the server can tell.
    return bool(names & ours) or (
        order.instance.machine_id is None and str(row.get("si")) == order.instance.offer_id
    )


def _offer_words(order: Order | None) -> set[str]:
    """The words that identify the rented offer in a catalogue: its id, type and region."""
    if order is None:
        return set()
    details = order.instance.offer.get("details", {})
    region = details.get("zone", "").rpartition("-")[0]
    types = (
        details.get(name, "") for name in ("machine_type", "instance_type", "shade_instance_type")
    )
    return {order.instance.offer_id, region, *types} - {""}


def _mentions(row: Any, words: Collection[str]) -> bool:
    return any(word in words for word in re.findall(r"[\w.-]+", str(row)))
