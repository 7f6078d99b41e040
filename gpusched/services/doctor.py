"""`doctor` and `reap`: looking at accounts, servers and tools."""

import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from gpusched.artifacts.bucket import without_credentials
from gpusched.errors import GpuschedError, ServiceError
from gpusched.periodic import heartbeat, sync
from gpusched.providers import registry
from gpusched.providers.base import ProviderError, RateLimited
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.services.offers import at_once
from gpusched.services.views import View, usd
from gpusched.settings import MARKETS
from gpusched.store import events, markets, orders
from gpusched.store.database import NotWritable
from gpusched.store.models import Orphan

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")
PATIENCE_S = 15


def doctor(runtime: Runtime) -> View:
    settings = runtime.settings
    checks: dict[str, Callable[[], str]] = {
        "database": partial(_database, runtime),
        "broker": partial(_broker, runtime),
        "artifact store": partial(_artifacts, runtime),
        **{tool: partial(_tool, tool) for tool in ("ssh", "sh", "tar")},
    }
    local = ["local"] if settings.local_gpus else []
    for name in (*runtime.markets_in_use(), *local, *runtime.pools_in_use()):
        checks[name] = partial(_provider, runtime, name)
    if settings.notify_urls:
        checks["notifications"] = partial(_notify_urls, runtime)

    def run(name: str) -> View:
        try:
            return {"name": name, "result": "ok", "detail": checks[name]()}
        except (GpuschedError, ProviderError) as error:
            return {"name": name, "result": "failed", "detail": str(error)}

    # The first check may create the database, which the others use.
    results = [run("database"), *at_once(list(checks)[1:], run)]
    results += [
        {"name": m, "result": "skipped", "detail": f"{registry.credential_name(m)} is not set"}
        for m in MARKETS
        if settings.uses(m) and m not in checks
    ]
    return {"ok": all(each["result"] != "failed" for each in results), "checks": results}


def _database(runtime: Runtime) -> str:
    runtime.require_schema()
    with runtime.db.read() as session:
        workers = (
            "workers are up" if heartbeat.workers_are_up(runtime, session) else "no worker is up"
        )
    where = f"sqlite in {runtime.db.file}" if runtime.db.file else "postgresql"
    return f"{where}, schema is current; {workers}"


def _broker(runtime: Runtime) -> str:
    from kombu.exceptions import OperationalError

    try:
        with runtime.celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            return str(connection.transport.driver_type)
    except OperationalError as error:
        raise ServiceError(f"the broker is not available: {error}") from None


def _artifacts(runtime: Runtime) -> str:
    if full := disk_space.full_disk(runtime):
        raise ServiceError(full)
    runtime.artifacts.check()
    return f"{without_credentials(runtime.settings.storage)} can be written and read"


def _tool(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise ServiceError(f"{name} is not on PATH; install it")


def patiently(call: Callable[[], Answer]) -> Answer:
    """Workers draw on the same rate limit, and a short wait for a turn is no fault."""
    give_up_at = time.monotonic() + PATIENCE_S
    while True:
        try:
            return call()
        except RateLimited as error:
            if time.monotonic() + error.retry_after_s > give_up_at:
                raise
            time.sleep(max(error.retry_after_s, 1))


def _provider(runtime: Runtime, name: str) -> str:
    provider = runtime.provider(name)
    machines, scan = patiently(provider.machines), patiently(partial(provider.offers, []))
    facts = [f"{len(scan.offers)} {'offers' if provider.rents else 'slots'}", *scan.notes]
    if provider.rents:
        facts.append(f"{len(machines)} machines in the account")
        if (balance := patiently(provider.balance)) is not None:
            if balance <= 0:
                raise ServiceError("the key works, but the balance is empty; add funds")
            facts.append(f"balance ${balance:.2f}")
    return "; ".join([*facts, *patiently(provider.check)])


def _notify_urls(runtime: Runtime) -> str:
    import apprise

    for number, url in enumerate(runtime.settings.notify_urls, 1):
        if not apprise.Apprise().add(url):
            raise ServiceError(f"entry {number} of GPUSCHED_NOTIFY_URLS is not an Apprise URL")
    return "every URL is understood; nothing was sent"


def reap(runtime: Runtime, *, end: bool) -> View:
    """Machines with our label and no order. Ambiguous ones are listed and never ended."""
    with runtime.db.read() as session:
        names = sorted({*runtime.markets_in_use(), *orders.providers_in_use(session)} - {"local"})
    try:
        notes = list(filter(None, at_once(names, partial(sync.compare, runtime))))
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
    found = []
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
    listed = patiently(runtime.provider(name).machines)
    with runtime.db.read() as session:  # after the listing, so that no new order is missed
        owned = {order.label for order in orders.watched(session, name)}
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
        return "ending"  # stays an orphan until a listing lacks it
    with suppress(NotWritable), runtime.db.write() as session:
        markets.forget_orphans(session, name, [machine_id])
        events.record(session, runtime.now(), "reaped", f"ended {name} machine {machine_id}")
    return "ended"
