"""reconcile: the tick that makes lost messages and dead workers harmless."""

from gpusched.billing import reservations
from gpusched.lifecycle import attempts
from gpusched.lifecycle.allocations import checkpoints
from gpusched.messaging import broker
from gpusched.runtime import Runtime
from gpusched.store import coordination, events, instances, jobs, markets, orders, steps
from gpusched.store.states import EndReason


def reconcile(runtime: Runtime) -> None:
    settings = runtime.settings
    with runtime.duty("reconcile", settings.poll_interval / 2) as mine:
        if not mine:
            return
        _list_machines(runtime)
        with runtime.db.write() as session:
            overdue = steps.take_overdue(
                session, runtime.now(), min(settings.poll_interval, 60), settings.lease
            )
            if not settings.notify_urls:
                events.discard_unsent(session)
            must_notify = events.any_unsent(session)
            has_waiting = jobs.any_pending(session)
            keep_house = coordination.begin_duty(
                session, "ask for housekeeping", runtime.now(), settings.scan_interval * 2, 0
            )
        runtime.send_steps(overdue)
        reservations.renew(runtime)
        _abandon_stranded(runtime)
        checkpoints.warn_of_unsaved(runtime)
    if has_waiting:
        runtime.ask_for_match()
    if must_notify:
        runtime.send("notify")
    if keep_house:
        runtime.send("keep_house")


def _list_machines(runtime: Runtime) -> None:
    """Markets are listed even when nothing runs there, since that is how orphans are found."""
    with runtime.db.read() as session:
        in_use = instances.providers_in_use(session)
        hosts = {state.name: state.worker_host for state in markets.states(session)}
    for name in sorted({*in_use, *runtime.markets_in_use()} - {"local"}):
        queue = broker.host_queue(host) if (host := hosts.get(name)) else broker.QUEUE
        runtime.send("watch_provider", queue, provider=name)


def _abandon_stranded(runtime: Runtime) -> None:
    """A host whose worker is gone can confirm nothing, so after a while its jobs are freed."""
    settings, now = runtime.settings, runtime.now()
    long_ago = now - settings.unreachable_timeout
    with runtime.db.read() as session:
        served = {runtime.host, *(each.host for each in coordination.workers(session, long_ago))}
        stranded = orders.stranded(session, long_ago, served)
    for order in stranded:
        with runtime.db.write() as session:
            jobs.lock_queue(session)
            (locked,) = orders.lock(session, [order.id])
            detail = (
                f"no worker has run on {locked.instance.worker_host} for {now - long_ago:.0f} s"
            )
            gang = orders.lock(session, [each.id for each in orders.gang_of(session, locked)])
            for node in sorted(gang, key=lambda each: -each.attempt.rank):
                attempts.abandon(session, node, EndReason.LOST, detail, now, settings.max_losses)
