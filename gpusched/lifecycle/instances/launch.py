"""launch_job: buy the machine, once."""

import logging
from collections.abc import Sequence

from gpusched.artifacts import sources
from gpusched.artifacts.bucket import Missing
from gpusched.billing import metering
from gpusched.errors import InputError, ServiceError
from gpusched.lifecycle import job_secrets, time_limits
from gpusched.lifecycle.allocations import job_inputs
from gpusched.lifecycle.context import StepContext, Superseded
from gpusched.lifecycle.gang import starting
from gpusched.lifecycle.instances import image_login, preemption, status, teardown
from gpusched.lifecycle.instances.identify import came_in_time, has_image, looks_like
from gpusched.lifecycle.transitions import Transition
from gpusched.placement.offer import MICRO
from gpusched.providers import registry
from gpusched.providers.base import (
    AuthError,
    CreateResult,
    Declined,
    InsufficientFunds,
    InvalidRequest,
    Machine,
    OfferUnavailable,
    Provider,
    ProviderError,
    Purchase,
    QuotaExceeded,
    RateLimited,
)
from gpusched.scheduler import disk_space
from gpusched.store import jobs, orders
from gpusched.store.states import AllocationState, EndReason, InstanceState

log = logging.getLogger(__name__)

QUOTE_LIFE_S = 15
MOST_RETRIES_BEFORE_BUYING = 3
MOST_POLLS_BETWEEN_TRIES = 6
LONGEST_WAIT_TO_BUY_S = 120
LONGEST_PAUSE_S = 3600


def launch_job(ctx: StepContext) -> Transition:
    instance = ctx.instance
    if instance.state != InstanceState.REQUESTED:
        return _find(ctx)
    if ctx.attempt.stop_reason:
        return ctx.end_as_asked()
    if waiting := starting.await_first_node(ctx):
        return waiting
    if ctx.origin.gcp_project not in (None, ctx.settings.gcp_project):
        theirs = ctx.settings.gcp_project
        return ctx.end(
            EndReason.INVALID, f"project_name: the workers' GPUSCHED_GCP_PROJECT is {theirs}"
        )
    try:
        job_secrets.read(ctx.runtime, ctx.job.owner, ctx.spec.secrets)
        login = image_login.read(ctx.runtime, ctx.job.owner, ctx.spec) if instance.rental else None
    except InputError as error:
        return ctx.end(EndReason.INVALID, str(error))
    try:
        return _check_stored(ctx) or _confirm_price(ctx) or _buy(ctx, login)
    except RateLimited as error:
        return _wait_or_leave(ctx, error)
    except InsufficientFunds:
        return ctx.end(EndReason.NO_FUNDS, preemption.pause_for_funds(ctx))
    except AuthError as error:
        refusal = registry.explained(ctx.instance.provider, error)
        return ctx.end(EndReason.OFFER_GONE, ctx.pause_provider(refusal))
    except OfferUnavailable as error:
        return ctx.end(EndReason.OFFER_GONE, str(error))
    except InvalidRequest as error:
        return ctx.end(EndReason.REFUSED, str(error))
    except ProviderError as error:
        if ctx.row.retry_count >= MOST_RETRIES_BEFORE_BUYING:
            return ctx.end(EndReason.OFFER_GONE, str(error))
        return ctx.retry(error)


def _wait_or_leave(ctx: StepContext, limit: RateLimited) -> Transition:
    """An order that waits holds a rental slot, and keeps its job from the other markets."""
    settings, wait_s = ctx.settings, limit.retry_after_s
    patience_s = min(LONGEST_WAIT_TO_BUY_S, settings.cooldown)
    waited_s = ctx.now() - ctx.instance.created_at if ctx.row.retry_count else 0
    if isinstance(limit, QuotaExceeded) or waited_s + wait_s > patience_s:
        pause_s = min(max(wait_s, patience_s / 2), LONGEST_PAUSE_S)
        return ctx.end(EndReason.RATE_LIMITED, ctx.pause_provider(str(limit), pause_s))
    # Thousands may be waiting for a few calls a minute.
    return ctx.retry(limit, longest_s=MOST_POLLS_BETWEEN_TRIES * settings.poll_interval)


def _check_stored(ctx: StepContext) -> Transition | None:
    """Staging would miss the inputs or the checkpoint too, but on a machine that is billing."""
    if not ctx.instance.rental:
        return None
    if obstacle := disk_space.obstacle_to_renting(ctx.runtime):
        return _wait_for_our_side(ctx, obstacle)
    artifacts, inputs = ctx.runtime.artifacts, ctx.job.inputs
    try:
        if artifacts.bucket.folder is None:
            artifacts.check(unless_within_s=ctx.settings.scan_interval)
        for pointer in filter(None, (inputs, ctx.job.checkpoint)):
            artifacts.require(pointer)
        job_inputs.entries(ctx)
        if inputs and (urls := [rule.src for rule in ctx.spec.inputs if "://" in rule.src]):
            sources.check_unchanged(urls, artifacts.read_manifest(inputs))
    except InputError as error:
        return ctx.end(EndReason.INVALID, str(error))
    except Missing as error:
        return ctx.end_unstored(error)
    except ServiceError as error:
        return ctx.retry(error, longest_s=MOST_POLLS_BETWEEN_TRIES * ctx.settings.poll_interval)
    return None


def _wait_for_our_side(ctx: StepContext, obstacle: str) -> Transition:
    """Not for long: the job may be able to run on one of the user's own machines."""
    if ctx.row.retry_count and ctx.now() - ctx.instance.created_at > LONGEST_WAIT_TO_BUY_S:
        return ctx.end(EndReason.OFFER_GONE, ctx.pause_provider(obstacle))
    return ctx.retry(obstacle)


def _confirm_price(ctx: StepContext) -> Transition | None:
    """The scan may be a minute old, and most markets take no price cap."""
    instance = ctx.instance
    if ctx.now() - (instance.quoted_at or 0) < min(QUOTE_LIFE_S, ctx.settings.scan_interval):
        return None
    quote = ctx.provider.quote(ctx.offer)
    rent = quote.rent_usd_per_hour.quantize(MICRO)
    storage = quote.disk_usd_per_hour(ctx.machine_spec.disk_gb).quantize(MICRO)
    if rent + storage > instance.usd_per_hour:
        rise = f"${instance.usd_per_hour:.4f} to ${rent + storage:.4f}/h"
        return ctx.end(EndReason.REPRICED, f"the price rose from {rise} before buying")
    if not quote.biddable:
        instance.rent_usd_per_hour, instance.disk_usd_per_hour = rent, storage
    ctx.offer, instance.quoted_at = quote, ctx.now()
    return None


def _buy(ctx: StepContext, login: tuple[str, str] | None) -> Transition:
    instance, attempt, provider = ctx.instance, ctx.attempt, ctx.provider
    purchase = Purchase(
        label=instance.label,
        offer=ctx.offer,
        spec=ctx.machine_spec,
        rent_usd_per_hour=instance.rent_usd_per_hour,
        public_key=ctx.runtime.ssh_keys[1] if instance.rental else "",
        start_within_s=time_limits.start_within_s(ctx),
        end_within_s=time_limits.bought_for_s(ctx),
        image_login=login,
        gang=starting.for_purchase(ctx),
    )
    if not provider.capabilities.labels_machines:
        listed = provider.machines()
        instance.earlier_machines = [
            each.id for each in listed if each.offer_id == instance.offer_id
        ]
    if (
        not provider.capabilities.lists_machines
    ):  # taking a slot twice is harmless, so there is nothing to write ahead
        return _keep(ctx, provider.create(purchase))

    with ctx.commit():
        if not attempt.stop_reason:
            instance.state = InstanceState.CREATING
            instance.account, instance.create_sent_at = provider.account, ctx.now()
            if purchase.end_within_s is not None:
                instance.timer_at = instance.create_sent_at + purchase.end_within_s
    if attempt.stop_reason:
        return ctx.end_as_asked()
    try:
        created = provider.create(purchase)
    except Declined as error:
        instance.state = InstanceState.REQUESTED
        instance.account = instance.create_sent_at = None
        if isinstance(error, OfferUnavailable) and _asks_for_more_than_is_advertised(ctx):
            return ctx.end(EndReason.NO_ROOM, str(error))
        raise
    except ProviderError as error:
        ctx.note("unknown", f"{error}; looking for the machine instead of asking again")
        created = CreateResult(None)
    machine_id, transition = created.machine_id, _keep(ctx, created)
    try:
        ctx.save()
    except Superseded:
        _hand_over(ctx, provider, machine_id)
        raise
    return transition


def _asks_for_more_than_is_advertised(ctx: StepContext) -> bool:
    """Then a machine type that is out of stock for this job may be in stock for a smaller one."""
    spec, offer = ctx.machine_spec, ctx.offer
    unadvertised = (spec.cpus and not offer.cpus) or (spec.memory_gb and not offer.memory_gb)
    return bool(unadvertised) and not offer.claims


def _keep(ctx: StepContext, created: CreateResult) -> Transition:
    instance = ctx.instance
    instance.create_done_at = ctx.now()
    if created.machine_id is None:
        return Transition(InstanceState.UNCONFIRMED)
    _adopt(ctx, created.machine_id, instance.create_done_at)
    if created.unusable:
        instance.rent_from = None
        return ctx.end(EndReason.OFFER_GONE, created.unusable)
    if created.machine and not instance.rental:
        status.record(ctx, created.machine)
        # The worker's own machine has no boot to wait for, and no network to probe.
        if created.machine.access and created.machine.access.is_local:
            return Transition(AllocationState.STAGING)
    return Transition(InstanceState.BOOTING)


def _adopt(ctx: StepContext, machine_id: str, held_from: float) -> None:
    instance, offer = ctx.instance, ctx.offer
    instance.machine_id, instance.absent_since = machine_id, None
    metering.start(instance, ctx.provider, held_from)
    if instance.rental:
        what = f"{offer.gpu_count}x {offer.gpu}" if offer.gpu else "a machine"
        terms = f"{instance.kind}, ${instance.usd_per_hour:.3f}/h"
        ctx.note("rented", f"rented {what} on {instance.provider} ({terms}) as {machine_id}")


def _hand_over(ctx: StepContext, provider: Provider, machine_id: str | None) -> None:
    """This worker was thought dead while it bought. Record the machine, and end it if unwanted."""
    runtime = ctx.runtime
    log.warning("bought %s after losing the order", machine_id, extra=ctx.log_ids)
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        (order,) = orders.lock(session, [ctx.log_ids["order_id"]])
        instance, now = order.instance, ctx.now()
        instance.machine_id, instance.create_done_at = instance.machine_id or machine_id, now
        if instance.closed_at is None or machine_id is None:
            return  # whoever holds the order, or the next listing, takes it from here
        message = teardown.reopen(session, order, provider, machine_id, now, now)
    runtime.send_steps([message])


def _find(ctx: StepContext) -> Transition:
    """The create went out and we have no id. It is never sent again; the listing decides."""
    instance, began = ctx.instance, ctx.now()
    instance.state = InstanceState.UNCONFIRMED
    instance.create_done_at = instance.create_done_at or began
    if instance.machine_id:  # handed over by the worker that bought it
        _adopt(ctx, instance.machine_id, instance.create_done_at)
        return Transition(InstanceState.BOOTING)
    try:
        ours, unsure = _candidates(ctx, ctx.provider.machines())
    except ProviderError as error:
        if not ctx.attempt.live and not instance.rental:
            return ctx.end_as_asked()
        return ctx.retry(error)
    if unsure:
        ids = ", ".join(machine.id for machine in unsure)
        problem = f"cannot tell which of {ids} on {instance.provider} is ours, if any; end it there"
        if instance.alarmed_at is None:
            instance.alarmed_at = began
            ctx.note("stuck", problem)
        return ctx.retry(problem)
    if ours:
        # The provider's clock may be off, or count whole seconds.
        made_at = max(ours.created_at or instance.create_done_at, instance.create_sent_at or 0)
        _adopt(ctx, ours.id, min(made_at, ctx.now()))
        status.record(ctx, ours)
        return Transition(InstanceState.BOOTING)
    if not status.stays_missing(ctx, began):
        return ctx.retry(f"looking for the machine in {instance.provider}'s listing")
    return ctx.end(EndReason.NOT_CREATED, f"{instance.provider} never listed the machine")


def _candidates(
    ctx: StepContext, listed: Sequence[Machine]
) -> tuple[Machine | None, list[Machine]]:
    """The machine that is certainly ours, or else those that may be."""
    instance = ctx.instance
    if ctx.provider.capabilities.labels_machines:
        return next((machine for machine in listed if machine.label == instance.label), None), []
    alike = [
        m for m in listed if looks_like(instance, m) and came_in_time(ctx.settings, instance, m)
    ]
    with_image = [machine for machine in alike if has_image(ctx.spec, machine)]
    return (with_image[0], []) if len(with_image) == 1 else (None, with_image or alike)
