"""What is not urgent: collecting bills, and deleting what has expired."""

import logging
import time
from collections import defaultdict

from gpusched.providers.base import ProviderError
from gpusched.runtime import Runtime
from gpusched.store import coordination, jobs, markets, orders, prices
from gpusched.store.models import Order

log = logging.getLogger(__name__)

BILL_SETTLES_S = 3 * 3600  # a bill that appears early may still grow
BILL_PATIENCE_S = 3 * 86400
ROLL_UP_EVERY_S = 3600
PRUNED_PER_ROUND = 200


def keep_house(runtime: Runtime) -> None:
    with runtime.duty("housekeeping", 0) as mine:
        if mine:
            collect_bills(runtime)
            prune_artifacts(runtime)
    with runtime.duty("roll up", ROLL_UP_EVERY_S) as mine:
        if mine:
            _thin_history(runtime)
    with runtime.duty("repack", prices.DAY) as mine:
        if mine:
            with runtime.db.write() as session:
                prices.repack(session)
    with runtime.duty(f"environments on {runtime.host}", ROLL_UP_EVERY_S) as mine:
        if mine:
            prune_environments(runtime)


def collect_bills(runtime: Runtime) -> None:
    now = runtime.now()
    awaiting: dict[str, list[Order]] = defaultdict(list)
    with runtime.db.read() as session:
        for order in orders.awaiting_bills(session, now - BILL_PATIENCE_S):
            awaiting[order.provider].append(order)
    for name, closed in awaiting.items():
        ids = [order.machine_id or "" for order in closed]
        try:
            billed = runtime.provider(name).billed(ids, min(order.created_at for order in closed))
        except ProviderError as error:
            log.info("no bills from %s: %s", name, error)
            continue
        with runtime.db.write() as session:
            for order in closed:
                usd = billed.get(order.machine_id or "", order.billed_usd)
                final = usd is not None and now - (order.closed_at or now) > BILL_SETTLES_S
                if usd != order.billed_usd or final:
                    orders.change(session, order.id, billed_usd=usd, bill_final=final)


def prune_artifacts(runtime: Runtime) -> None:
    with runtime.db.read() as session:
        due = jobs.expired(session, runtime.now() - runtime.settings.retention, PRUNED_PER_ROUND)
    for job in due:
        prune_job(runtime, job.id)


def prune_job(runtime: Runtime, job_id: str) -> None:
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        job = jobs.get(session, job_id)
        if job.status not in jobs.ENDED:
            return  # retried meanwhile
        job.pruned, job.checkpoint, job.previous_checkpoint, job.outputs = True, None, None, None
        session.flush()
        inputs = job.inputs if job.inputs and not jobs.inputs_in_use(session, job.inputs) else None
    runtime.artifacts.remove_job(job_id)
    if inputs:
        runtime.artifacts.remove(inputs)


def prune_environments(runtime: Runtime) -> None:
    """Callers' environments may hold their tokens, so they go with the last job that used them."""
    unused_since = time.time() - runtime.settings.retention
    stored = (runtime.settings.home / "environments").glob("*")
    if old := [path for path in stored if path.stat().st_mtime < unused_since]:
        with runtime.db.read() as session:
            in_use = jobs.environments_in_use(session)
        for path in old:
            if str(path) not in in_use:
                path.unlink(missing_ok=True)


def _thin_history(runtime: Runtime) -> None:
    now = runtime.now()
    with runtime.db.write() as session:
        markets.forget_observations(session)
        coordination.forget_workers(session, now - runtime.settings.retention)
        all_series = prices.series(session)
    for series in all_series:
        with runtime.db.write() as session:
            prices.roll_up(session, series.id, now)
