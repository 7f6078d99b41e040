"""One listing per provider, held against all orders: wakes those that changed, reaps the rest."""

import logging
from collections.abc import Sequence
from typing import Any

from gpusched.billing import metering
from gpusched.lifecycle.engine import LAUNCH, MONITOR, READY, SETTLE
from gpusched.providers.base import Machine, Provider, ProviderError, RateLimited
from gpusched.runtime import Runtime
from gpusched.settings import Settings
from gpusched.spec import JobSpec
from gpusched.store import Session, events, jobs, markets, orders
from gpusched.store.models import Order, Orphan
from gpusched.store.orders import StepMessage
from gpusched.text import one_line

log = logging.getLogger(__name__)

CLOCK_SKEW_S = 120  # between the provider's clock and ours


def watch_provider(runtime: Runtime, name: str) -> None:
    with runtime.duty(f"watch {name}", runtime.settings.poll_interval / 2) as mine:
        if mine:
            compare(runtime, name)


def compare(runtime: Runtime, name: str) -> str | None:
    """Returns why there was no listing, if there was none. That never counts as an empty one."""
    began = runtime.now()
    try:
        provider = runtime.provider(name)
        if not provider.lists:
            return None
        listed = [machine for machine in provider.machines() if machine.state != "gone"]
    except ProviderError as error:
        if not isinstance(error, RateLimited):
            log.warning("listing %s failed: %s", name, error)
        with runtime.db.write() as session:
            state = markets.state(session, name)
            state.list_note, state.errors = one_line(str(error)), state.errors + 1
        return str(error)
    # Orders are read after the listing, so each listed machine's order is already committed.
    with runtime.db.write() as session:
        state, now = markets.state(session, name), runtime.now()
        if (state.listed_at or 0) > began:
            return None
        poll_s = runtime.settings.poll_interval
        last_listed_at, state.listed_at, state.list_note = state.listed_at or 0, began, None
        open_orders = orders.watched(session, name)
        hints = []
        for row in _changed(session, provider, open_orders, listed, began):
            changed_at = metering.moment_of_change(
                max(last_listed_at, row.seen_at or 0), now, poll_s
            )
            hints += orders.wake(session, [row.id], now, changed_at=min(changed_at, now))
        hints += _reap(runtime, session, provider, open_orders, listed, began)
    runtime.send_steps(hints)
    return None


def _changed(
    session: Session,
    provider: Provider,
    open_orders: Sequence[Any],
    listed: Sequence[Machine],
    began: float,
) -> list[Any]:
    by_id = {machine.id: machine for machine in listed}
    changed, renamed = [], set()
    for row in open_orders:
        machine = by_id.get(row.machine_id)
        if row.account not in (None, provider.account):
            # A new key that lists our machine is of the same account; else nothing is proven.
            if machine and machine.label in (None, row.label) and row.account not in renamed:
                renamed.add(row.account)
                orders.rename_account(session, provider.name, row.account, provider.account)
            continue
        if row.step not in (READY, MONITOR) or row.changed_at or (row.seen_at or began) >= began:
            continue
        rate = row.rent_usd_per_hour + row.disk_usd_per_hour + metering.RATE_TOLERANCE
        if not machine or machine.state != row.machine_state or (machine.usd_per_hour or 0) > rate:
            changed.append(row)
        elif machine.billed_usd is not None and machine.billed_usd != row.billed_usd:
            orders.change(session, row.id, billed_usd=machine.billed_usd)
    return changed


def _reap(
    runtime: Runtime,
    session: Session,
    provider: Provider,
    open_orders: Sequence[Any],
    listed: Sequence[Machine],
    began: float,
) -> list[StepMessage]:
    """End a machine unasked only where its order exists, and closed before this listing began."""
    ids, labels = {row.machine_id for row in open_orders}, {row.label for row in open_orders}
    being_found = {row.offer_id for row in open_orders if row.step == LAUNCH}
    strays = [m for m in listed if m.id not in ids and m.label not in labels]
    hints, orphans, now = [], [], runtime.now()
    for machine in strays:
        if provider.labels:
            if not (machine.label or "").startswith(runtime.label_prefix):
                continue
            owners = [order] if (order := orders.by_label(session, machine.label or "")) else []
        elif order := orders.by_machine(session, provider.name, machine.id):
            owners = [order]
        elif machine.offer_id in being_found:
            continue
        else:
            suspects = _suspects(session, provider, machine)
            if not suspects:
                continue
            is_alone = sum(other.offer_id == machine.offer_id for other in strays) == 1
            owners = [
                order
                for order in suspects
                if is_alone
                and came_in_time(runtime.settings, order, machine)
                and has_image(JobSpec.model_validate(jobs.get(session, order.job_id).spec), machine)
            ]
        if not owners:
            orphans.append(machine)
        elif (closed_at := owners[0].closed_at) is not None and closed_at < began:
            order = orders.locked(session, owners[0].id)
            hints.append(reopen(session, order, provider, machine.id, machine.created_at, now))
    _report(session, provider, orphans, now)
    return hints


def _suspects(session: Session, provider: Provider, machine: Machine) -> list[Order]:
    tombstones = orders.tombstones(session, provider.name, machine.offer_id or "")
    return [order for order in tombstones if looks_like(order, machine)]


def looks_like(order: Order, machine: Machine) -> bool:
    """Without labels: on that server, and new since our create went out."""
    sent_at = order.create_sent_at or 0
    return (
        machine.state != "gone"
        and machine.offer_id == order.offer_id
        and machine.id not in (order.earlier_machines or ())
        and (machine.created_at or sent_at) >= sent_at - CLOCK_SKEW_S
    )


def has_image(spec: JobSpec, machine: Machine) -> bool:
    """One with another is reported and not claimed, though the provider may just spell it so."""
    return machine.image is None or _short_name(machine.image) == _short_name(spec.image)


def _short_name(image: str) -> str:
    return image.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")


def came_in_time(settings: Settings, order: Order, machine: Machine) -> bool:
    """One made much later may be the user's own, so it is reported and not claimed."""
    done_at = order.create_done_at or order.create_sent_at or 0
    return (machine.created_at or 0) <= done_at + settings.listing_grace + CLOCK_SKEW_S


def reopen(
    session: Session,
    order: Order,
    provider: Provider,
    machine_id: str,
    created_at: float | None,
    now: float,
) -> StepMessage:
    """Send a closed order back to its teardown, since it has a machine after all."""
    if order.held_from is None:
        metering.start_unseen(order, created_at or order.create_sent_at or now)
    if order.machine_state in (None, "gone", "running"):
        order.rent_until = None
    order.machine_id, order.account, order.seen_at = machine_id, provider.account, now
    order.closed_at = order.held_until = order.absent_since = order.changed_at = None
    order.terminate_sent_at = order.teardown_began_at = None
    order.step, order.transfer, order.bill_final = SETTLE, False, False
    order.reserved_usd = metering.spent(order, now)
    order.token, order.lease_until, order.next_run_at, order.hinted_at = (
        order.token + 1,
        0,
        now,
        now,
    )
    message = f"{provider.name} has machine {machine_id} for a closed order; ending it"
    events.record(session, now, "reaped", message, order.job_id, order.id)
    return orders.hint(order)


def _report(session: Session, provider: Provider, orphans: Sequence[Machine], now: float) -> None:
    known = {orphan.machine_id for orphan in markets.orphans(session, provider.name)}
    if gone := known - {machine.id for machine in orphans}:
        markets.forget_orphans(session, provider.name, gone)
    for machine in orphans:
        if machine.id in known:
            continue
        session.add(
            Orphan(
                provider=provider.name,
                machine_id=machine.id,
                label=machine.label if provider.labels else None,
                usd_per_hour=machine.usd_per_hour,
            )
        )
        message = (
            f"{provider.name} machine {machine.id} has our label and no order. Nothing is bought "
            "there until it is gone: see `gpusched reap`"
            if provider.labels
            else f"{provider.name} machine {machine.id} may be ours; check it at the provider"
        )
        log.error(message)
        events.record(session, now, "orphan", message)
