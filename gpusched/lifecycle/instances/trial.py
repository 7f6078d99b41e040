"""What a job of `doctor --rent` tries on its machine, between its command and the teardown.

The findings are stored with the order, so they do not depend on `doctor` staying up.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

from gpusched.lifecycle.context import StepContext, brief
from gpusched.lifecycle.instances import status
from gpusched.lifecycle.instances.identify import has_image, looks_like
from gpusched.lifecycle.transitions import Transition
from gpusched.providers.base import Machine, Provider, ProviderError
from gpusched.remote.errors import RemoteError
from gpusched.store.orders import Order

TIMER_POLLS = 3  # how far ahead a provider's timer is set


@dataclass(frozen=True)
class Findings:
    """None is what was not found out."""

    listed: bool | None = None
    recognised: bool | None = None  # from the listing alone, as after a lost reply
    listed_usd_per_hour: str | None = None
    asked_to_end_at: float | None = None
    ended_itself: bool | None = None
    ended_after_s: float | None = None
    disk_still_billed: bool = False
    last_error: str | None = None


def findings(order: Order) -> Findings:
    return Findings(**(order.instance.probe or {}).get("trial", {}))


def can_end_itself(provider: Provider) -> bool:
    """Within minutes, that is. A timer that is fixed at the purchase does not count."""
    return bool(provider.self_destruct) or provider.capabilities.extends_timer


def check_machine(ctx: StepContext) -> Transition | None:
    """None once the teardown may begin, which a cancel or the job's budget brings about at once."""
    instance = ctx.instance
    if not ctx.job.origin.get("trial") or instance.machine_id is None:
        return None
    # However these checks go wrong, they must not keep the machine billing.
    is_overdue = _since_end_s(ctx) > ctx.settings.dead_man_grace
    if ctx.attempt.stop_reason or instance.teardown_began_at or is_overdue:
        return None
    return _find_in_listing(ctx) or _let_end_itself(ctx)


def _since_end_s(ctx: StepContext) -> float:
    return ctx.now() - (ctx.attempt.ended_at or 0)


def _patience_s(ctx: StepContext) -> float:
    return TIMER_POLLS * ctx.settings.poll_interval + ctx.settings.teardown_alarm


def _record(ctx: StepContext, **found: Any) -> None:
    instance = ctx.instance
    instance.probe = {
        **(instance.probe or {}),
        "trial": asdict(replace(findings(ctx.order), **found)),
    }


def _find_in_listing(ctx: StepContext) -> Transition | None:
    instance = ctx.instance
    known = findings(ctx.order)
    if known.listed is not None or known.asked_to_end_at or instance.machine_state == "gone":
        return None
    # A machine that never got as far as the command is not kept for a second listing.
    ran = ctx.allocation.started_at is not None
    may_wait = ran and _since_end_s(ctx) < ctx.settings.listing_grace
    try:
        machine = next((m for m in ctx.provider.machines() if m.id == instance.machine_id), None)
    except ProviderError as error:
        _record(ctx, last_error=brief(str(error)))
        return ctx.retry(error) if may_wait else None
    if machine is not None:
        rate = None if machine.usd_per_hour is None else str(machine.usd_per_hour)
        _record(ctx, listed=True, recognised=_is_ours(ctx, machine), listed_usd_per_hour=rate)
    elif may_wait:
        return ctx.retry(f"looking for the machine in {instance.provider}'s listing")
    elif ran:
        _record(ctx, listed=False)
    return None


def _is_ours(ctx: StepContext, machine: Machine) -> bool:
    if ctx.provider.capabilities.labels_machines:
        return machine.label == ctx.instance.label
    return looks_like(ctx.instance, machine) and has_image(ctx.spec, machine)


def _let_end_itself(ctx: StepContext) -> Transition | None:
    asked_at = findings(ctx.order).asked_to_end_at
    try:
        # The dead-man switch is armed only once the command has exited.
        if ctx.allocation.exit_code is None or not can_end_itself(ctx.provider):
            return None
        machine = status.poll(ctx)
        if machine and machine.state in ("stopped", "gone") and machine.billing != "full":
            if asked_at is not None:
                after_s, disk = ctx.now() - asked_at, machine.billing == "disk"
                _record(ctx, ended_itself=True, ended_after_s=after_s, disk_still_billed=disk)
            return None
        if asked_at is None:
            _ask_to_end(ctx)
        elif ctx.now() - asked_at > _patience_s(ctx):
            _record(ctx, ended_itself=False, ended_after_s=ctx.now() - asked_at)
            return None
    except (ProviderError, RemoteError) as error:
        _record(ctx, last_error=brief(str(error)))
        is_late = ctx.now() - (asked_at or ctx.attempt.ended_at or 0) > _patience_s(ctx)
        return None if is_late else ctx.retry(error)
    return ctx.again(ctx.settings.poll_interval / 2)


def _ask_to_end(ctx: StepContext) -> None:
    provider = ctx.provider
    if provider.self_destruct:
        ctx.host.self_destruct_now()
    else:
        provider.extend(ctx.instance.machine_id or "", TIMER_POLLS * ctx.settings.poll_interval)
    _record(ctx, asked_to_end_at=ctx.now())
    ctx.note("self-destruct", "waiting for the machine to end itself")
