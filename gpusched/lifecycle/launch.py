"""launch_job: buy the machine, once."""

import logging
from collections.abc import Sequence

from gpusched.errors import InputError, ServiceError
from gpusched.lifecycle import disk, image_login, limits, meter, sighting
from gpusched.lifecycle.endings import End
from gpusched.lifecycle.turn import LAUNCH, MONITOR, READY, Next, Superseded, Turn
from gpusched.lifecycle.watch import came_in_time, has_image, looks_like, reopen
from gpusched.market.offer import MICRO
from gpusched.providers.base import (
    BadKey,
    Created,
    Declined,
    Machine,
    NoFunds,
    OfferGone,
    ProviderError,
    Purchase,
    QuotaSpent,
    RateLimited,
    Refused,
)
from gpusched.remote.bucket import Missing
from gpusched.settings import SECRET_PREFIX, job_secrets
from gpusched.store import orders

log = logging.getLogger(__name__)

QUOTE_LIFE_S = 15
MOST_SETBACKS_BEFORE_BUYING = 3
MOST_POLLS_BETWEEN_TRIES = 6
LONGEST_WAIT_TO_BUY_S = 120
LONGEST_PAUSE_S = 3600


def launch_job(turn: Turn) -> Next:
    order = turn.order
    if order.create_sent_at is not None:
        return _find(turn)
    if order.stop_reason:
        return turn.end_as_asked()
    if turn.spec.secrets and (unset := sorted(set(turn.spec.secrets) - job_secrets().keys())):
        return turn.end(End.INVALID, f"{SECRET_PREFIX}{unset[0]} is not set on the worker")
    if turn.origin.gcp_project not in (None, turn.settings.gcp_project):
        theirs = turn.settings.gcp_project
        return turn.end(End.INVALID, f"project_name: the workers' GPUSCHED_GCP_PROJECT is {theirs}")
    try:
        login = image_login.read(turn.spec) if order.rental else None
    except InputError as error:
        return turn.end(End.INVALID, str(error))
    try:
        return _check_stored(turn) or _confirm_price(turn) or _buy(turn, login)
    except RateLimited as error:
        return _wait_or_leave(turn, error)
    except NoFunds:
        return turn.end(End.NO_FUNDS, sighting.pause_for_funds(turn))
    except BadKey as error:
        return turn.end(End.OFFER_GONE, sighting.pause(turn, str(error)))
    except OfferGone as error:
        return turn.end(End.OFFER_GONE, str(error))
    except Refused as error:
        return turn.end(End.REFUSED, str(error))
    except ProviderError as error:
        if order.setbacks >= MOST_SETBACKS_BEFORE_BUYING:
            return turn.end(End.OFFER_GONE, str(error))
        return turn.retry(error)


def _wait_or_leave(turn: Turn, limit: RateLimited) -> Next:
    """An order that waits holds a rental slot, and keeps its job from the other markets."""
    settings, wait_s = turn.settings, limit.retry_after_s
    patience_s = min(LONGEST_WAIT_TO_BUY_S, settings.cooldown)
    waited_s = turn.now() - turn.order.created_at if turn.order.setbacks else 0
    if isinstance(limit, QuotaSpent) or waited_s + wait_s > patience_s:
        pause_s = min(max(wait_s, patience_s / 2), LONGEST_PAUSE_S)
        return turn.end(End.RATE_LIMITED, sighting.pause(turn, str(limit), pause_s))
    # Thousands may be waiting for a few turns a minute.
    return turn.retry(limit, longest_s=MOST_POLLS_BETWEEN_TRIES * settings.poll_interval)


def _check_stored(turn: Turn) -> Next | None:
    """Staging would miss the inputs or the checkpoint too, but on a machine that is billing."""
    if not turn.order.rental:
        return None
    if obstacle := disk.obstacle_to_renting(turn.runtime):
        return _wait_for_our_side(turn, obstacle)
    try:
        for pointer in filter(None, (turn.job.inputs, turn.job.checkpoint)):
            turn.runtime.artifacts.require(pointer)
    except Missing as error:
        return turn.end_unstored(error)
    except ServiceError as error:
        return turn.retry(error)
    return None


def _wait_for_our_side(turn: Turn, obstacle: str) -> Next:
    """Not for long: the job may be able to run on one of the user's own machines."""
    order = turn.order
    if order.setbacks and turn.now() - order.created_at > LONGEST_WAIT_TO_BUY_S:
        return turn.end(End.OFFER_GONE, sighting.pause(turn, obstacle))
    return turn.retry(obstacle)


def _confirm_price(turn: Turn) -> Next | None:
    """The scan may be a minute old, and most markets take no price cap."""
    order = turn.order
    if turn.now() - (order.quoted_at or 0) < min(QUOTE_LIFE_S, turn.settings.scan_interval):
        return None
    quote = turn.provider.quote(turn.offer)
    rent = quote.rent_usd_per_hour.quantize(MICRO)
    storage = quote.disk_usd_per_hour(turn.spec.disk_gb).quantize(MICRO)
    if rent + storage > order.usd_per_hour:
        rise = f"${order.usd_per_hour:.4f} to ${rent + storage:.4f}/h"
        return turn.end(End.REPRICED, f"the price rose from {rise} before buying")
    if not quote.biddable:
        order.rent_usd_per_hour, order.disk_usd_per_hour = rent, storage
    turn.offer, order.quoted_at = quote, turn.now()
    return None


def _buy(turn: Turn, login: tuple[str, str] | None) -> Next:
    order, provider = turn.order, turn.provider
    purchase = Purchase(
        label=order.label,
        offer=turn.offer,
        spec=turn.spec,
        rent_usd_per_hour=order.rent_usd_per_hour,
        public_key=turn.runtime.ssh_keys[1] if order.rental else "",
        start_within_s=limits.start_within_s(turn),
        end_within_s=limits.end_within_s(turn, extendable=provider.timer_extends),
        image_login=login,
    )
    if not provider.labels:
        listed = provider.machines()
        order.earlier_machines = [each.id for each in listed if each.offer_id == order.offer_id]
    if not provider.lists:  # taking a slot twice is harmless, so there is nothing to write ahead
        return _keep(turn, provider.create(purchase))

    with turn.commit():
        if not order.stop_reason:
            order.account, order.create_sent_at = provider.account, turn.now()
            if purchase.end_within_s is not None:
                order.timer_at = order.create_sent_at + purchase.end_within_s
    if order.stop_reason:
        return turn.end_as_asked()
    try:
        created = provider.create(purchase)
    except Declined as error:
        order.account = order.create_sent_at = None
        if isinstance(error, OfferGone) and _asks_for_more_than_is_advertised(turn):
            return turn.end(End.NO_ROOM, str(error))
        raise
    except ProviderError as error:
        turn.note("unknown", f"{error}; looking for the machine instead of asking again")
        created = Created(None)
    machine_id, following = created.machine_id, _keep(turn, created)
    try:
        turn.save()
    except Superseded:
        _hand_over(turn, machine_id)
        raise
    return following


def _asks_for_more_than_is_advertised(turn: Turn) -> bool:
    """Then a machine type that is out of stock for this job may be in stock for a smaller one."""
    spec, offer = turn.spec, turn.offer
    unadvertised = (spec.cpus and not offer.cpus) or (spec.memory_gb and not offer.memory_gb)
    return bool(unadvertised) and not offer.claims


def _keep(turn: Turn, created: Created) -> Next:
    order = turn.order
    order.create_done_at = turn.now()
    if created.machine_id is None:
        return Next(LAUNCH)
    _adopt(turn, created.machine_id, order.create_done_at)
    if created.spoiled:
        order.rent_from = None
        return turn.end(End.OFFER_GONE, created.spoiled)
    if created.machine and not order.rental:
        sighting.record(turn, created.machine)
        if created.machine.access and created.machine.access.ssh is None:
            return Next(MONITOR)  # no boot to wait for, and no network to probe
    return Next(READY)


def _adopt(turn: Turn, machine_id: str, held_from: float) -> None:
    order, offer = turn.order, turn.offer
    order.machine_id, order.absent_since = machine_id, None
    meter.start(order, turn.provider, held_from)
    if order.rental:
        what = f"{offer.gpu_count}x {offer.gpu}" if offer.gpu else "a machine"
        terms = f"{order.kind}, ${order.usd_per_hour:.3f}/h"
        turn.note("rented", f"rented {what} on {order.provider} ({terms}) as {machine_id}")


def _hand_over(turn: Turn, machine_id: str | None) -> None:
    """This worker was thought dead while it bought. Record the machine, and end it if unwanted."""
    runtime = turn.runtime
    log.warning("bought %s after losing the order", machine_id, extra={"order_id": turn.order.id})
    with runtime.db.write() as session:
        now = turn.now()
        order = orders.record_machine(session, turn.order.id, machine_id, now)
        if order.closed_at is None or machine_id is None:
            return  # whoever holds the order, or the next listing, takes it from here
        hint = reopen(session, order, turn.provider, machine_id, now, now)
    runtime.send_steps([hint])


def _find(turn: Turn) -> Next:
    """The create went out and we have no id. It is never sent again; the listing decides."""
    order, began = turn.order, turn.now()
    order.create_done_at = order.create_done_at or began
    if order.machine_id:  # handed over by the worker that bought it
        _adopt(turn, order.machine_id, order.create_done_at)
        return Next(READY)
    try:
        ours, unsure = _candidates(turn, turn.provider.machines())
    except ProviderError as error:
        if not order.live and not order.rental:
            return turn.end_as_asked()
        return turn.retry(error)
    if unsure:
        ids = ", ".join(machine.id for machine in unsure)
        trouble = f"cannot tell which of {ids} on {order.provider} is ours, if any; end it there"
        if order.alarmed_at is None:
            order.alarmed_at = began
            turn.note("stuck", trouble)
        return turn.retry(trouble)
    if ours:
        # The provider's clock may be off, or count whole seconds.
        made_at = max(ours.created_at or order.create_done_at, order.create_sent_at or 0)
        _adopt(turn, ours.id, min(made_at, turn.now()))
        sighting.record(turn, ours)
        return Next(READY)
    if not sighting.stays_missing(turn, began):
        return turn.retry(f"looking for the machine in {order.provider}'s listing")
    return turn.end(End.NOT_CREATED, f"{order.provider} never listed the machine")


def _candidates(turn: Turn, listed: Sequence[Machine]) -> tuple[Machine | None, list[Machine]]:
    """The machine that is certainly ours, or else those that may be."""
    order = turn.order
    if turn.provider.labels:
        return next((machine for machine in listed if machine.label == order.label), None), []
    alike = [m for m in listed if looks_like(order, m) and came_in_time(turn.settings, order, m)]
    with_image = [machine for machine in alike if has_image(turn.spec, machine)]
    return (with_image[0], []) if len(with_image) == 1 else (None, with_image or alike)
