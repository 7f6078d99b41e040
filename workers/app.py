"""The Celery application, for `celery -A workers.app` as well as for our own commands."""

import ctypes
import platform
import threading
import time
from datetime import UTC, datetime
from typing import Any

from celery import signals
from celery.schedules import schedule
from celery.worker import control

from gpusched import logs
from gpusched.messaging.broker import QUEUE, TRANSFER_QUEUE, host_queue
from gpusched.periodic import keep_awake, safeguard
from gpusched.periodic.heartbeat import Heartbeat
from gpusched.runtime import Runtime
from gpusched.settings import load_settings

M_ARENA_MAX = -8  # from glibc's malloc.h

settings = load_settings()
runtime = Runtime(settings)
heartbeat = Heartbeat(runtime)


def _steady_now() -> datetime:
    """For beat, which would else wait for as long as the clock is set back."""
    return datetime.fromtimestamp(time.monotonic(), UTC)


app = runtime.celery
app.events.dispatcher_cls = "workers.events:Dispatcher"
app.conf.update(
    imports=["workers.tasks"],
    task_queues={name: {} for name in (QUEUE, TRANSFER_QUEUE, host_queue(runtime.host))},
    worker_pool="threads",
    worker_concurrency=settings.threads,
    beat_schedule={
        task: {"task": f"gpusched.{task}", "schedule": schedule(every_s, nowfun=_steady_now)}
        for task, every_s in (
            ("scan_market", settings.scan_interval),
            ("reconcile", settings.poll_interval),
        )
    },
)


def _conf_without_urls(state: Any, **options: Any) -> dict[str, Any]:
    """For Flower's page of a worker. Celery masks the password in one of the broker's URLs only."""
    shown = control.conf(state, **options)
    return {name: value for name, value in shown.items() if not name.endswith("_url")}


control.inspect_command(name="conf")(_conf_without_urls)


def _set_up_logging(**_: Any) -> None:
    logs.configure(as_json=settings.log_json)


def _share_heaps(**_: Any) -> None:
    """glibc gives each thread a heap, and each keeps the room of the longest listing it read."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 2)


def _arrive(**_: Any) -> None:
    heartbeat.arrive()
    if not heartbeat.is_guest:
        threading.Thread(target=safeguard.keep_watch, args=[runtime], daemon=True).start()
    if settings.keep_awake and settings.broker_url is None:  # no other computer can take over
        threading.Thread(target=keep_awake.keep_awake, args=[runtime], daemon=True).start()


def _leave(**_: Any) -> None:
    heartbeat.leave()


signals.setup_logging.connect(_set_up_logging)
signals.worker_init.connect(_share_heaps)
signals.worker_ready.connect(_arrive)
signals.worker_shutdown.connect(_leave)
