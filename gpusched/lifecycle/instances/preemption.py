"""What it means for an attempt when its machine is preempted, lost, broken or overpriced."""

from gpusched.billing import metering
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.instances import status
from gpusched.lifecycle.transitions import Transition
from gpusched.providers.base import Machine, ProviderError, StopCause
from gpusched.store.states import EndReason


def check(ctx: StepContext) -> Transition | None:
    """Ask the provider, and end the attempt if its answer calls for that."""
    machine = status.try_poll(ctx)
    return ending_for(ctx, machine) if machine else None


def ending_for(ctx: StepContext, machine: Machine) -> Transition | None:
    """End the attempt if the machine's state calls for that."""
    if machine.state in ("booting", "queued", "running"):
        return end_if_overpriced(ctx)
    instance, provider = ctx.instance, ctx.instance.provider
    words = f" ({machine.detail})" if machine.detail else ""
    reachable = not instance.rental  # a pool keeps the run's folder
    if machine.stop_cause == StopCause.JOB_FAULT:
        return ctx.end(EndReason.FAILED, f"{provider} ended the job{words}", reachable=reachable)
    if instance.rental and _is_out_of_funds(ctx):
        return ctx.end(EndReason.NO_FUNDS, pause_for_funds(ctx), reachable=False)
    if machine.state == "stopped" or machine.stop_cause == StopCause.PREEMPTED:
        _remember_lifetime(ctx)
        return ctx.end(EndReason.PREEMPTED, f"preempted on {provider}{words}", reachable=reachable)
    if machine.state == "failed":
        return end_bad_host(ctx, f"{provider} says that the machine failed{words}")
    return ctx.end(EndReason.LOST, f"the machine is gone{words}", reachable=reachable)


def end_on_notice(ctx: StepContext) -> Transition:
    """The runner has stopped the command, and the machine is there for a little longer."""
    # Another node may have failed first, because this one's command had stopped.
    if ctx.attempt.stop_reason not in (None, EndReason.PEER_ENDED):
        return ctx.end_as_asked()
    _remember_lifetime(ctx)
    return ctx.end(EndReason.PREEMPTED, f"preempted on {ctx.instance.provider}, with notice")


def _remember_lifetime(ctx: StepContext) -> None:
    instance = ctx.instance
    if instance.rental and instance.kind == "spot" and instance.rent_from is not None:
        ctx.remember("preempted", (instance.rent_until or ctx.now()) - instance.rent_from)


def end_if_overpriced(ctx: StepContext) -> Transition | None:
    instance, limit = ctx.instance, ctx.machine_spec.price_limit
    rate = instance.usd_per_hour
    if not instance.rental or limit is None or rate <= limit + metering.RATE_TOLERANCE:
        return None
    detail = f"{instance.provider} bills ${rate:.4f}/h, over the limit ${limit}"
    return ctx.end(EndReason.OVERPRICED, detail)


def end_bad_host(ctx: StepContext, detail: str, end: EndReason = EndReason.BAD_HOST) -> Transition:
    if ctx.instance.rental:
        ctx.remember("broken", 1)
    return ctx.end(end, detail, reachable=False)


def _is_out_of_funds(ctx: StepContext) -> bool:
    """The balance is cached for one poll interval, since machines are often lost together."""
    name, answers = ctx.instance.provider, ctx.runtime.balances
    if name not in answers or ctx.now() - answers[name][0] >= ctx.settings.poll_interval:
        try:
            answers[name] = ctx.now(), ctx.provider.balance()
        except ProviderError:
            return False
    balance = answers[name][1]
    return balance is not None and balance <= 0


def pause_for_funds(ctx: StepContext) -> str:
    return ctx.pause_provider(f"the balance at {ctx.instance.provider} is empty; add funds")
