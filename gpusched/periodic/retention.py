"""keep_house: deletes what has expired, thins the price history, and collects late bills."""

import time

from gpusched.billing.bills import collect_bills
from gpusched.lifecycle.control import prune_job
from gpusched.periodic import abandoned_uploads
from gpusched.runtime import Runtime
from gpusched.store import coordination, jobs, markets, prices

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
    with runtime.duty("abandoned uploads", ROLL_UP_EVERY_S) as mine:
        if mine:
            abandoned_uploads.delete(runtime)
    with runtime.duty("repack", prices.DAY) as mine:
        if mine:
            with runtime.db.write() as session:
                prices.repack(session)
    with runtime.duty(f"environments on {runtime.host}", ROLL_UP_EVERY_S) as mine:
        if mine:
            prune_environments(runtime)


def prune_artifacts(runtime: Runtime) -> None:
    with runtime.db.read() as session:
        due = jobs.expired(session, runtime.now() - runtime.settings.retention, PRUNED_PER_ROUND)
    for job in due:
        prune_job(runtime, job.id)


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
