"""Ends machines whose order is closed, and reports those that have no order at all."""

import logging
from collections.abc import Sequence
from typing import Any

from gpusched.lifecycle.instances import teardown
from gpusched.lifecycle.instances.identify import came_in_time, has_image, looks_like
from gpusched.providers.base import Machine, Provider
from gpusched.runtime import Runtime
from gpusched.spec import JobSpec
from gpusched.store import Session, events, instances, jobs, markets, orders
from gpusched.store.models import Instance, Orphan
from gpusched.store.states import STEPS, Step

log = logging.getLogger(__name__)

Leak = tuple[str, Machine]  # with the id of its instance


def find_leaks(
    runtime: Runtime,
    session: Session,
    provider: Provider,
    open_instances: Sequence[Any],
    listed: Sequence[Machine],
) -> list[Leak]:
    """The listed machines that belong to closed instances. Orphans are recorded on the way."""
    ids, labels = {row.machine_id for row in open_instances}, {row.label for row in open_instances}
    being_found = {row.offer_id for row in open_instances if STEPS.get(row.state) == Step.LAUNCH}
    strays = [m for m in listed if m.id not in ids and m.label not in labels]
    leaks, orphans = [], []
    for machine in strays:
        if provider.capabilities.labels_machines:
            if not (machine.label or "").startswith(runtime.label_prefix):
                continue
            owner = instances.by_label(session, machine.label or "")
        elif not (owner := instances.by_machine(session, provider.name, machine.id)):
            if machine.offer_id in being_found or not (
                suspects := _suspects(session, provider, machine)
            ):
                continue
            if sum(other.offer_id == machine.offer_id for other in strays) == 1:
                owner = _buyer(runtime, suspects, machine)
        if owner:
            leaks.append((owner.id, machine))
        else:
            orphans.append(machine)
    _report(session, provider, orphans, runtime.now())
    return leaks


def _suspects(
    session: Session, provider: Provider, machine: Machine
) -> list[tuple[Instance, JobSpec]]:
    unconfirmed = orders.unconfirmed(session, provider.name, machine.offer_id or "")
    return [
        (order.instance, JobSpec.model_validate(job.spec))
        for order, job in unconfirmed
        if looks_like(order.instance, machine)
    ]


def _buyer(
    runtime: Runtime, suspects: Sequence[tuple[Instance, JobSpec]], machine: Machine
) -> Instance | None:
    for instance, spec in suspects:
        if came_in_time(runtime.settings, instance, machine) and has_image(spec, machine):
            return instance
    return None


def reap(runtime: Runtime, provider: Provider, leaks: Sequence[Leak], listed_at: float) -> None:
    """End a machine only if its instance closed before the listing began."""
    for instance_id, machine in leaks:
        with runtime.db.write() as session:
            jobs.lock_queue(session)
            # An instance that has only just found its machine is open, and may be packed.
            order, *_ = orders.lock_on_instances(session, [instance_id])
            if order.instance.closed_at is None or order.instance.closed_at >= listed_at:
                continue
            now = runtime.now()
            message = teardown.reopen(session, order, provider, machine.id, machine.created_at, now)
        runtime.send_steps([message])


def _report(session: Session, provider: Provider, orphans: Sequence[Machine], now: float) -> None:
    known = {orphan.machine_id for orphan in markets.orphans(session, provider.name)}
    if gone := known - {machine.id for machine in orphans}:
        markets.forget_orphans(session, provider.name, gone)
    for machine in orphans:
        if machine.id in known:
            continue
        orphan = Orphan(
            provider=provider.name,
            machine_id=machine.id,
            label=machine.label if provider.capabilities.labels_machines else None,
            usd_per_hour=machine.usd_per_hour,
        )
        session.add(orphan)
        log.error(orphan_warning(orphan))
        events.record(session, now, "orphan", orphan_warning(orphan))


def orphan_warning(orphan: Orphan) -> str:
    machine = f"{orphan.provider} machine {orphan.machine_id}"
    cost = f", and bills ${orphan.usd_per_hour:.3f}/h" if orphan.usd_per_hour else ""
    if orphan.label is None:
        return f"{machine} may be ours{cost}; check it at the provider, and see `gpusched reap`"
    return (
        f"{machine} has our label and no order{cost}. Nothing is bought there until it is gone:"
        " see `gpusched reap`"
    )
