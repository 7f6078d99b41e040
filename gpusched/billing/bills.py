"""Collects what providers have billed for instances that are gone."""

import logging
from collections import defaultdict
from decimal import Decimal

from gpusched.billing import booking
from gpusched.providers.base import ProviderError
from gpusched.runtime import Runtime
from gpusched.store import instances, jobs, orders
from gpusched.store.models import Instance

log = logging.getLogger(__name__)

BILL_SETTLES_S = 3 * 3600  # a bill that appears early may still grow
BILL_PATIENCE_S = 3 * 86400


def collect_bills(runtime: Runtime) -> None:
    now = runtime.now()
    awaiting: dict[str, list[Instance]] = defaultdict(list)
    with runtime.db.read() as session:
        for instance in instances.awaiting_bills(session, now - BILL_PATIENCE_S):
            awaiting[instance.provider].append(instance)
    for name, closed in awaiting.items():
        ids = [each.machine_id or "" for each in closed]
        try:
            billed = runtime.provider(name).billed(ids, min(each.created_at for each in closed))
        except ProviderError as error:
            log.info("no bills from %s: %s", name, error)
            continue
        changed = {}
        for instance in closed:
            usd = billed.get(instance.machine_id or "", instance.billed_usd)
            is_final = now - (instance.closed_at or now) > BILL_SETTLES_S
            if usd is not None and (usd != instance.billed_usd or is_final):
                changed[instance.id] = usd, is_final
        if changed:
            _store(runtime, changed)


def _store(runtime: Runtime, bills: dict[str, tuple[Decimal, bool]]) -> None:
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        for order in orders.lock_on_instances(session, bills):
            instance = order.instance
            if instance.closed_at is not None:  # or the reaper has reopened it meanwhile
                instance.billed_usd, instance.bill_final = bills[instance.id]
                booking.settle(session, order, runtime.now())
