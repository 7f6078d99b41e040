"""One process that is worker and beat, and that leaves once nobody needs it."""

import os
import sys
import threading
import time
from contextlib import suppress

from celery.beat import EmbeddedService

from gpusched.errors import ServiceError
from gpusched.lifecycle import notify
from gpusched.store import jobs
from gpusched.supervisor import ATTACHED_LOCK, is_held
from workers.app import app, runtime, settings


def serve() -> None:
    """Without Celery's command line, which takes long to load."""
    # Events cost more than a short step does. A Flower that joins turns them on again.
    app.conf.update(worker_send_task_events=False, task_send_sent_event=False)
    EmbeddedService(app, thread=True).start()
    threading.Thread(target=_leave_when_idle, daemon=True).start()
    name = f"gpusched-{os.getpid()}@{runtime.host}"
    worker = app.Worker(hostname=name, quiet=True, without_mingle=True, without_gossip=True)
    worker.start()
    sys.exit(worker.exitcode)


def _has_work() -> bool:
    with runtime.db.read() as session:
        return jobs.anything_to_do(session)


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
    if settings.notify_urls:
        notify.notify(runtime)
    # Holding the queue's lock to the end, so that no order can be made and left without a worker.
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        if not jobs.anything_to_do(session):
            os._exit(0)
