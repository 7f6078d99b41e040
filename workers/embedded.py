"""One process that is worker and beat, and that leaves once nobody needs it."""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from celery.beat import EmbeddedService

from gpusched.errors import ServiceError
from gpusched.messaging.broker import host_queue
from gpusched.periodic import notifications
from gpusched.periodic.heartbeat import served_from_elsewhere, shared_queues_are_served
from gpusched.store import jobs
from gpusched.supervisor import ATTACHED_LOCK, is_held
from workers.app import app, heartbeat, runtime, settings

log = logging.getLogger(__name__)

_restarting = threading.Event()


def serve() -> None:
    """Without Celery's command line, which takes long to load."""
    # Events cost more than a short step does. A Flower that joins turns them on again.
    app.conf.update(worker_send_task_events=False, task_send_sent_event=False)
    with runtime.db.read() as session:
        heartbeat.is_guest = served_from_elsewhere(runtime, session)
    if heartbeat.is_guest:  # this caller's keys and budget must not decide for a team
        log.info("other hosts serve the shared queues, so this worker serves %s only", runtime.host)
        app.select_queues([host_queue(runtime.host)])
        threading.Thread(target=_restart_once_deserted, daemon=True).start()
    else:
        schedule = str(settings.home / "celerybeat-schedule")  # not in the current folder
        EmbeddedService(app, thread=True, schedule_filename=schedule).start()
    threading.Thread(target=_leave_when_idle, daemon=True).start()
    name = f"gpusched-{os.getpid()}@{runtime.host}"
    worker = app.Worker(hostname=name, quiet=True, without_mingle=True, without_gossip=True)
    runtime.run_here = partial(_run_here, worker)
    worker.start()
    sys.exit(os.EX_TEMPFAIL if _restarting.is_set() else worker.exitcode)


def _run_here(worker: Any, task: str, queue: str, ids: dict[str, Any]) -> bool:
    """Hand a task straight to this worker's threads, since a message costs more than a short job.

    Only for matches and this host's own queue, and not while Flower wants to see each task.
    """
    is_ours = queue == host_queue(runtime.host) or (task == "match_jobs" and not heartbeat.is_guest)
    events = worker.consumer.event_dispatcher
    if not is_ours or events is None or "task" in events.groups:
        return False

    def run() -> None:
        try:
            app.tasks[f"gpusched.{task}"].run(**ids)
        except Exception:
            log.exception("%s crashed", task)

    try:
        worker.pool.executor.submit(run)
    except RuntimeError:  # the worker is shutting down
        return False
    return True


def _has_work() -> bool:
    with runtime.db.read() as session:
        return jobs.anything_to_do(session)


def _is_deserted() -> bool:
    with runtime.db.read() as session:
        return not shared_queues_are_served(runtime, session)


def _restart_once_deserted() -> None:
    """To serve all queues, or rentals would go on billing behind workers that have gone."""
    while True:
        time.sleep(settings.poll_interval)
        with suppress(ServiceError):
            # After an outage of the broker or the database, the others first get time to answer.
            if _is_deserted() and runtime.send("reconcile"):
                time.sleep(2 * settings.lease)
                if _is_deserted():
                    break
    log.warning("nobody serves the shared queues any more; restarting to do so")
    _restarting.set()
    os.kill(os.getpid(), signal.SIGTERM)


def _leave_when_idle() -> None:
    while settings.home.exists():
        with suppress(ServiceError, FileNotFoundError):
            if is_held(settings.home / ATTACHED_LOCK):
                time.sleep(0.1)
                continue
            if not _has_work():
                _leave()
        time.sleep(1)
    os._exit(0)


def _leave() -> None:
    if settings.notify_urls and not heartbeat.is_guest:
        notifications.notify(runtime)
    # Holding the queue's lock to the end, so that no order can be made and left without a worker.
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        if not jobs.anything_to_do(session):
            os._exit(0)
