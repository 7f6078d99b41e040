"""watch_provider: compares a provider's listing with its instances, and wakes those that differ."""

import logging
from collections.abc import Sequence
from typing import Any

from gpusched.billing import metering
from gpusched.lifecycle.instances import status
from gpusched.periodic import reaper
from gpusched.providers import registry
from gpusched.providers.base import PART, Machine, Provider, ProviderError, RateLimited
from gpusched.runtime import Runtime
from gpusched.store import Session, instances, markets, orders, steps
from gpusched.store.states import InstanceState

log = logging.getLogger(__name__)


def watch_provider(runtime: Runtime, name: str) -> None:
    with runtime.duty(f"watch {name}", runtime.settings.poll_interval / 2) as mine:
        if mine:
            compare(runtime, name)


def compare(runtime: Runtime, name: str) -> str | None:
    """Returns why there was no listing, if there was none. That never counts as an empty one."""
    began = runtime.now()
    try:
        provider = runtime.provider(name)
        if not provider.capabilities.lists_machines:
            return None
        listed = [machine for machine in provider.machines() if machine.state != "gone"]
    except ProviderError as error:
        if not isinstance(error, RateLimited):
            log.warning("listing %s failed: %s", name, error)
        with runtime.db.write() as session:
            state = markets.state(session, name)
            state.list_note, state.errors = registry.explained(name, error), state.errors + 1
        return str(error)
    # Orders are read after the listing, so each listed machine's order is already committed.
    with runtime.db.write() as session:
        state, now = markets.state(session, name), runtime.now()
        if (state.listed_at or 0) > began:
            return None
        poll_s = runtime.settings.poll_interval
        last_listed_at, state.listed_at, state.list_note = state.listed_at or 0, began, None
        open_instances = instances.open_at(session, name)
        differing = _changed(session, provider, open_instances, listed, began)
        changed = [
            order
            for order in orders.lock_on_instances(session, differing)
            # The steps after an attempt's end ask for themselves.
            if order.attempt.end_reason is None or order.instance.state == InstanceState.IDLE
        ]
        for instance, _, _ in changed:
            last_seen = max(last_listed_at, instance.seen_at or 0)
            instance.changed_at = min(metering.moment_of_change(last_seen, now, poll_s), now)
        messages = steps.wake(changed, now)
        leaks = reaper.find_leaks(runtime, session, provider, open_instances, listed)
    runtime.send_steps(messages)
    reaper.reap(runtime, provider, leaks, began)
    return None


def _changed(
    session: Session,
    provider: Provider,
    open_instances: Sequence[Any],
    listed: Sequence[Machine],
    began: float,
) -> list[str]:
    """The ids of the instances that differ from the listing. Running bills are stored too."""
    by_id = {machine.id: machine for machine in listed}
    changed, bills, renamed = [], [], set()
    for row in open_instances:
        machine = by_id.get(row.machine_id) or by_id.get((row.machine_id or "").partition(PART)[0])
        if row.account not in (None, provider.account):
            # A new key that lists our machine is of the same account; else nothing is proven.
            if machine and machine.label in (None, row.label) and row.account not in renamed:
                renamed.add(row.account)
                instances.rename_account(session, provider.name, row.account, provider.account)
            continue
        if not status.is_synced(row.state) or row.changed_at or (row.seen_at or began) >= began:
            continue
        rate = row.rent_usd_per_hour + row.disk_usd_per_hour + metering.RATE_TOLERANCE
        if not machine or machine.state != row.machine_state or (machine.usd_per_hour or 0) > rate:
            changed.append(row.id)
        elif machine.billed_usd is not None and machine.billed_usd != row.billed_usd:
            bills.append((row.id, machine.billed_usd))
    instances.set_running_bills(session, bills)
    return changed
