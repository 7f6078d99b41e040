"""`reap`: lists and ends orphans, which are machines with our label and no order."""

import logging
from contextlib import suppress
from functools import partial

from gpusched import results
from gpusched.periodic import sync
from gpusched.providers.base import ProviderError
from gpusched.runtime import Runtime
from gpusched.services.provider_calls import in_parallel, retry_rate_limited
from gpusched.services.views import usd
from gpusched.store import events, instances, markets
from gpusched.store.database import NotWritable
from gpusched.store.models import Orphan

log = logging.getLogger(__name__)


def reap(runtime: Runtime, *, end: bool) -> results.Orphans:
    """List the orphans, and with `end` terminate them. One without a label is only listed."""
    with runtime.db.read() as session:
        names = sorted(
            {*runtime.markets_in_use(), *instances.providers_in_use(session)} - {"local"}
        )
    try:
        notes = list(filter(None, in_parallel(names, partial(sync.compare, runtime))))
        with runtime.db.read() as session:
            orphans = list(markets.orphans(session))
    except NotWritable as error:
        log.warning("note: %s. Nothing is recorded", error)
        notes, orphans = [], []
        for name in names:
            try:
                orphans += _unowned(runtime, name)
            except ProviderError as failure:
                notes.append(str(failure))
    found: list[results.Orphan] = []
    for orphan in orphans:
        outcome = "listed" if orphan.label else "ambiguous; check it at the provider"
        if end and orphan.label:
            outcome = _end(runtime, orphan.provider, orphan.machine_id)
        found.append(
            {
                "provider": orphan.provider,
                "machine_id": orphan.machine_id,
                "label": orphan.label,
                "usd_per_hour": usd(orphan.usd_per_hour),
                "outcome": outcome,
            }
        )
    return {"orphans": found, "notes": notes}


def _unowned(runtime: Runtime, name: str) -> list[Orphan]:
    """Machines with our label and no open order, found without a write."""
    listed = retry_rate_limited(runtime.provider(name).machines)
    with runtime.db.read() as session:  # after the listing, so that no new order is missed
        owned = {each.label for each in instances.open_at(session, name)}
    return [
        Orphan(provider=name, machine_id=each.id, label=each.label, usd_per_hour=each.usd_per_hour)
        for each in listed
        if each.state != "gone"
        and (each.label or "").startswith(runtime.label_prefix)
        and each.label not in owned
    ]


def _end(runtime: Runtime, name: str, machine_id: str) -> str:
    try:
        provider = runtime.provider(name)
        proven = provider.terminate(machine_id)
        machine = None if proven else provider.machine(machine_id)
    except ProviderError as error:
        return f"failed: {error}"
    if not proven and (machine is None or machine.state != "gone"):
        return "ending"  # it stays an orphan until the provider no longer lists it
    with suppress(NotWritable), runtime.db.write() as session:
        markets.forget_orphans(session, name, [machine_id])
        events.record(session, runtime.now(), "reaped", f"ended {name} machine {machine_id}")
    return "ended"
