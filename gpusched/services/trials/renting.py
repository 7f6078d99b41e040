"""Choosing a machine on each market, queueing the trials and waiting for them."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from gpusched.errors import InputError, ServiceError
from gpusched.lifecycle import control
from gpusched.lifecycle.instances import transcripts
from gpusched.placement.offer import MICRO
from gpusched.providers import recording, registry
from gpusched.results import AdmittedOffer
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import offers, submit
from gpusched.services.trials.command import COMMAND
from gpusched.services.views import show
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec, parse_job
from gpusched.spec.job import DEFAULT_IMAGE
from gpusched.store import events, jobs, orders
from gpusched.wording import NO_WORKER, WAITING_ITS_TURN

LEAST_PAID_S = 600  # the limit must pay for a machine for this long
PRICE_MARGIN = Decimal("1.5")  # for when the cheapest offer is taken before we buy
LEAST_QUEUE_PATIENCE_S = 60.0


@dataclass
class Trial:
    market: str
    spec: JobSpec | None = None  # None: there is nothing to rent, for the reason in `problem`
    problem: str = ""
    offer: AdmittedOffer | None = None  # the cheapest
    calls: list[transcripts.Call] = field(default_factory=list)  # those not stored with the job
    job_id: str | None = None


def chosen_markets(runtime: Runtime, names: Sequence[str]) -> list[str]:
    """Those named, or with no names all that have a key."""
    for name in names:
        if name not in MARKETS:
            raise InputError(
                f"providers: {name!r} is not a market; choose from {', '.join(MARKETS)}"
            )
        if not runtime.settings.uses(name):
            raise InputError(f"providers: GPUSCHED_PROVIDERS leaves out {name}")
        if name not in runtime.markets_in_use():
            raise InputError(f"providers: set {registry.credential_name(name)} to use {name}")
    if not (chosen := list(dict.fromkeys(names)) or runtime.markets_in_use()):
        variables = ", ".join(map(registry.credential_name, MARKETS))
        raise InputError(f"no market is set up; set one of {variables}")
    return chosen


def plan(runtime: Runtime, market: str, max_cost: Decimal) -> Trial:
    """Asks the market for its offers, and buys nothing."""
    trial, highest_rate = Trial(market), max_cost * 3600 / LEAST_PAID_S
    heard: list[recording.Exchange] = []
    with recording.listening(heard.append):
        found = offers.dry_run(runtime, _spec(market, highest_rate, max_cost), Path())
    trial.calls = [transcripts.redacted(runtime, exchange) for exchange in heard]
    if not found["admitted"]:
        trial.problem = f"nothing to rent for ${max_cost}: {'; '.join(found['notes'])}"
        return trial
    trial.offer = offer = found["admitted"][0]
    if (expected := offer["estimate"]["score_usd"]) > max_cost:
        trial.problem = f"the cheapest rental would cost about ${expected:.4f}; raise --max-cost"
        return trial
    max_price = min(Decimal(str(offer["usd_per_hour"])) * PRICE_MARGIN, highest_rate)
    trial.spec = _spec(market, max_price, max_cost - image_traffic_usd(offer["estimate"]))
    return trial


def image_traffic_usd(estimate: Mapping[str, Any]) -> Decimal:
    """What pulling the image may cost. The market bills it, but gpusched cannot meter it."""
    parts = estimate.get("parts", ())
    return Decimal(str(sum(part["usd"] for part in parts if part["name"] == "traffic")))


def _spec(market: str, max_price: Decimal, max_cost: Decimal) -> JobSpec:
    return parse_job(
        {
            "name": f"doctor {market}",
            "command": COMMAND,
            "image": DEFAULT_IMAGE,  # named, so that virtual machines run it too
            "providers": [market],
            "kind": "on-demand",  # a preemption would look like a machine that ended itself
            "max_price": max_price.quantize(MICRO),
            "max_cost": max_cost.quantize(MICRO),
            "max_runtime": "5m",
            "placement": {"objective": "cost", "compute_s": 60},
        }
    )


def queue(runtime: Runtime, trial: Trial) -> None:
    if trial.spec is not None:
        submission = submit.Submission(trial.spec, SubmitContext(host=runtime.host, trial=True))
        transcripts.store(runtime, submission.id, trial.calls)
        trial.job_id, trial.calls = submission.id, []  # set first, so that Ctrl-C can cancel it
        submit.submit(runtime, submission)


def cancel(runtime: Runtime, trials: Sequence[Trial]) -> None:
    for trial in trials:
        if trial.job_id:
            control.cancel(runtime, trial.job_id, force=False)


class Monitor:
    """Reports the trials' events as they happen."""

    def __init__(self, runtime: Runtime, trials: Sequence[Trial], tell: Callable[[str], None]):
        self._runtime, self._trials, self._tell = runtime, trials, tell
        self._told: set[object] = set()
        self._busy_at = time.monotonic()

    def wait(self) -> None:
        """Block until each trial has ended or is stuck. Cancels one that finds no machine."""
        while True:
            with suppress(ServiceError):  # the jobs outlast a restart of the database
                if not self._poll():
                    return
            time.sleep(0.5)

    def _poll(self) -> bool:
        """Whether there is more to wait for."""
        runtime, waiting, is_busy = self._runtime, [], False
        with runtime.db.read() as session:
            for trial in self._trials:
                if trial.job_id is None or not jobs.holder_of_id(session, trial.job_id):
                    continue
                job = show(runtime, session, trial.job_id)
                for event in events.after(session, 0, trial.job_id):
                    self._tell_once(event.id, f"{trial.market}: {event.message}")
                if job["status"] == "pending":
                    waiting.append((trial, job["reason"]))
                unclosed = orders.unclosed(session, [trial.job_id])
                is_busy |= any(order.instance.alarmed_at is None for order in unclosed)
        if is_busy:  # the others may be waiting for this one's place
            self._busy_at = time.monotonic()
        patience_s = max(LEAST_QUEUE_PATIENCE_S, 3 * runtime.settings.scan_interval)
        for trial, reason in waiting:
            if reason not in (NO_WORKER, WAITING_ITS_TURN):
                self._tell_once((trial.market, reason), f"{trial.market}: waiting: {reason}")
            if time.monotonic() - self._busy_at > patience_s:
                trial.problem = f"gave up after waiting {patience_s:.0f} s: {reason}"
                cancel(runtime, [trial])
        return is_busy or bool(waiting)

    def _tell_once(self, key: object, text: str) -> None:
        if key not in self._told:
            self._told.add(key)
            self._tell(text)
