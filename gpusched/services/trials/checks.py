"""Checks each assumption about a market against a trial's order, its log and the market's API."""

import re
import time
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, NamedTuple

from gpusched.billing import metering, shares
from gpusched.billing.bills import BILL_SETTLES_S
from gpusched.lifecycle.context import ACCESS
from gpusched.lifecycle.instances import trial
from gpusched.placement import images
from gpusched.providers.base import Provider, ProviderError
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import OFFER
from gpusched.services.provider_calls import retry_rate_limited
from gpusched.services.trials.command import CUDA_ANSWER
from gpusched.services.trials.renting import image_traffic_usd
from gpusched.spec import JobSpec
from gpusched.store.orders import Order
from gpusched.store.states import EndReason
from gpusched.text import one_line

RATE_TOLERANCE = Decimal("0.005")  # of the rate, for a market's rounding
BILL_TOLERANCE = Decimal("0.05")  # of the cost
BILL_ROUNDING_USD = Decimal("0.001")
LATER = "`gpusched doctor --report` checks again"


class Verdict(NamedTuple):
    # "not run": something got in the way. "unavailable": the market has nothing to check.
    result: Literal["ok", "failed", "not run", "unavailable", "pending"]
    detail: str


@dataclass(frozen=True)
class Evidence:
    runtime: Runtime
    provider: Provider
    spec: JobSpec
    order: Order  # one that got a machine
    answers: dict[str, str]  # what the command printed

    @property
    def found(self) -> trial.Findings:
        return trial.findings(self.order)

    def not_run(self, why: str | None = None) -> Verdict:
        attempt = self.order.attempt
        ending = attempt.end_detail if attempt.end_reason != EndReason.COMPLETED else None
        if why := why or attempt.stop_detail or ending:
            return Verdict("not run", why)
        return Verdict("not run", "the job has not reached this step")


def _label(seen: Evidence) -> Verdict:
    found, labels = seen.found, seen.provider.capabilities.labels_machines
    if found.listed is None:
        return seen.not_run(found.last_error)
    if not found.listed:
        return Verdict("failed", "the machine ran, but was missing from the account's listing")
    if found.recognised:
        how = "with its label" if labels else "with its server and image; this market has no labels"
        return Verdict("ok", f"listed {how}")
    lacks = "its label" if labels else "the server, time and image that were ordered"
    return Verdict("failed", f"listed without {lacks}, so a lost reply would leak a machine")


def _ssh(seen: Evidence) -> Verdict:
    instance, attempt, _ = seen.order
    if instance.host_key:
        return Verdict("ok", "logged in with this installation's key")
    if attempt.end_reason == EndReason.BAD_HOST:
        return Verdict("failed", attempt.end_detail or "")
    return seen.not_run()


def _environment(seen: Evidence) -> Verdict:
    instance, attempt, _ = seen.order
    if instance.host_key and images.uses_docker(seen.spec, instance.provider):
        has_container = ACCESS.validate_python(instance.access).container is not None
        if not has_container and attempt.end_reason in (
            EndReason.BAD_HOST,
            EndReason.TOO_SLOW,
            EndReason.INVALID,
        ):
            return Verdict("failed", f"the image did not start: {attempt.end_detail}")
    if "keys" not in seen.answers:
        return seen.not_run()
    missing, keys = (
        ", ".join(one_line(seen.answers.get(n, "")).split()) for n in ("missing", "keys")
    )
    faults = [f"the job lacks the image's {missing}"] if missing else []
    faults += [f"the job can read {keys}"] if keys else []
    if faults:
        return Verdict("failed", "; ".join(faults))
    return Verdict("ok", "the image's python and variables are there, and no API key is")


def _cuda(seen: Evidence) -> Verdict:
    (instance, attempt, _), answer = seen.order, seen.answers.get("cuda")
    if answer == CUDA_ANSWER:
        return Verdict("ok", "PyTorch multiplied two matrices on the GPU")
    if answer is not None:
        cause = one_line(answer) or f"see `gpusched logs {attempt.job_id}`"
        return Verdict("failed", f"PyTorch could not multiply two matrices: {cause}")
    if "keys" in seen.answers and attempt.end_reason == EndReason.TIMEOUT:
        return Verdict("failed", "the operation did not finish")
    if "python" in seen.answers.get("missing", "").split():
        return seen.not_run("the job found no python")
    was_refused = "machine" in (instance.probe or {}) and attempt.end_reason in (
        EndReason.BAD_HOST,
        EndReason.TOO_SLOW,
    )
    if was_refused and re.search("CUDA|GPU|capability", attempt.end_detail or ""):
        return Verdict("failed", attempt.end_detail or "")
    return seen.not_run()


def _rate(seen: Evidence) -> Verdict:
    instance, listed = seen.order.instance, seen.found.listed_usd_per_hour
    offer = OFFER.validate_python(instance.offer)
    matched = offer.rent_usd_per_hour + offer.disk_usd_per_hour(seen.spec.disk_gb)
    # The order's own rate falls with a lower quote, and rises with what the market charges.
    quoted = min(matched, instance.usd_per_hour)
    tolerance = quoted * RATE_TOLERANCE + metering.RATE_TOLERANCE
    if instance.usd_per_hour > quoted + tolerance:
        charged = instance.usd_per_hour
    elif listed is not None:
        charged = Decimal(listed)
    elif seen.found.listed:
        return Verdict("unavailable", f"{instance.provider} states no rate for the machine")
    else:
        return seen.not_run("the machine was not seen in a listing")
    if abs(charged - quoted) > tolerance:
        return Verdict("failed", f"charged ${charged:.4f}/h, but quoted ${quoted:.4f}/h")
    return Verdict("ok", f"${charged:.4f}/h, as quoted")


def _self_destruct(seen: Evidence) -> Verdict:
    found, provider = seen.found, seen.provider
    if not trial.can_end_itself(provider):
        return Verdict(
            "unavailable",
            f"a machine on {provider.name} cannot end itself, and its timer counts whole hours",
        )
    if found.ended_itself is None:
        return seen.not_run(found.last_error)
    means = "its dead-man switch" if provider.self_destruct else f"{provider.name}'s timer"
    after = f"{found.ended_after_s or 0:.0f} s"
    if not found.ended_itself:
        return Verdict("failed", f"{means} had not ended the machine after {after}")
    if found.disk_still_billed:
        return Verdict("ok", f"{means} stopped it in {after}; its disk bills until it is deleted")
    return Verdict("ok", f"{means} ended it in {after}")


def _gone(seen: Evidence) -> Verdict:
    instance, runtime = seen.order.instance, seen.runtime
    by_hand = f"machine {instance.machine_id} may still bill, so end it at {instance.provider}"
    if instance.closed_at is None:
        if instance.alarmed_at is None:
            return seen.not_run("the rental has not ended yet")
        return Verdict("failed", f"{instance.last_error}; {by_hand}")
    while any(
        machine.state != "gone"
        and (machine.id == instance.machine_id or machine.label == instance.label)
        for machine in retry_rate_limited(seen.provider.machines)
    ):
        if runtime.now() > instance.closed_at + runtime.settings.listing_grace:
            return Verdict("failed", f"reported as gone, but still listed; {by_hand}")
        time.sleep(runtime.settings.poll_interval)
    return Verdict("ok", "confirmed gone, and no longer listed")


def _bill(seen: Evidence) -> Verdict:
    (instance, attempt, _), provider, now = seen.order, seen.provider, seen.runtime.now()
    if type(provider).billed is Provider.billed:
        return Verdict("unavailable", f"{provider.name} shows bills only in its console")
    if instance.closed_at is None:
        return seen.not_run("the rental has not ended yet")
    machine_id, booked = instance.machine_id or "", shares.cost(seen.order, now).total
    bills = retry_rate_limited(lambda: provider.billed([machine_id], instance.created_at))
    if (billed := bills.get(machine_id)) is None:
        return Verdict("pending", f"booked ${booked:.4f}, and no bill is shown yet; {LATER}")
    # A rental's start and end are known to within a poll, and a self-destruct's to within its wait.
    unsure_s = 2 * seen.runtime.settings.poll_interval
    unsure_s += (seen.found.ended_after_s or 0) if seen.found.ended_itself else 0
    unsure_usd = instance.usd_per_hour * Decimal(unsure_s) / 3600
    tolerance = booked * BILL_TOLERANCE + BILL_ROUNDING_USD + unsure_usd
    both = f"billed ${billed:.4f}, booked ${booked:.4f}"
    if abs(billed - booked) <= tolerance:
        return Verdict("ok", both)
    if booked < billed <= booked + tolerance + image_traffic_usd(attempt.placement):
        return Verdict("ok", f"{both}; the rest is no more than the image's download costs")
    if billed < booked and now - instance.closed_at < BILL_SETTLES_S:
        return Verdict("pending", f"{both}, and the bill may still grow; {LATER}")
    return Verdict("failed", both)


CHECKS = {
    "label": _label,
    "ssh": _ssh,
    "environment": _environment,
    "cuda": _cuda,
    "rate": _rate,
    "self-destruct": _self_destruct,
    "gone": _gone,
    "bill": _bill,
}


def judge(seen: Evidence) -> dict[str, Verdict]:
    verdicts = {}
    for name, check in CHECKS.items():
        try:
            verdicts[name] = check(seen)
        except ProviderError as error:
            verdicts[name] = Verdict("not run", f"{error}; {LATER}")
    return verdicts
