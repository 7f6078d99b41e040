"""The Celery application's configuration, shared by producers and workers."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, urlsplit

from gpusched.errors import InputError
from gpusched.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

QUEUE = "gpusched"
TRANSFER_QUEUE = "gpusched.transfer"


def host_queue(host: str) -> str:
    return f"gpusched.host.{re.sub(r'[^A-Za-z0-9._-]', '_', host)}"


def make_app(settings: Settings) -> Celery:
    """Nothing of the application's settings goes in, since Flower shows this configuration."""
    from celery import Celery  # commands that only read never need it

    app = Celery("gpusched", set_as_current=False, fixups=[])
    app.conf.update(
        # CELERY_BROKER_URL would override broker_url, and may be set for a producer's own app.
        broker_read_url=settings.broker,
        broker_write_url=settings.broker,
        broker_url=settings.broker,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_default_queue=QUEUE,
        task_serializer="json",
        accept_content=["json"],
        task_ignore_result=True,
        result_backend_thread_safe=True,  # there is none, and each thread would look for it anew
        task_send_sent_event=True,
        worker_send_task_events=True,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        control_exchange="gpusched",
        beat_scheduler="celery.beat:Scheduler",  # ticks are idempotent, so none is remembered
        **_transport(settings),
    )
    return app


def is_outage(error: Exception) -> bool:
    """Whether an error from publishing a message means that the broker is not available."""
    from kombu.exceptions import OperationalError

    # Kombu reads `connection.client` on a channel that another thread has just closed.
    is_closed = isinstance(error, AttributeError) and (error.obj, error.name) == (None, "client")
    return is_closed or isinstance(error, OperationalError | OSError)


def split_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018  (raises if it is no number)
    except ValueError:
        raise InputError("GPUSCHED_BROKER_URL is not a URL; percent-encode its password") from None
    return parts


def _transport(settings: Settings) -> dict[str, Any]:
    if settings.broker.startswith("filesystem://"):
        from gpusched.messaging import folder_broker

        return {
            "broker_transport": f"{folder_broker.__name__}:Transport",
            "broker_transport_options": folder_broker.transport_options(settings.home / "broker"),
            "worker_prefetch_multiplier": 0,  # a limit stalls the pool on this transport
        }
    if split_url(settings.broker).scheme not in ("redis", "rediss", "redis+socket"):
        raise InputError("GPUSCHED_BROKER_URL must start with redis:// or rediss://")
    return {
        "worker_prefetch_multiplier": 1,  # a dead worker strands less
        "broker_transport_options": {
            "visibility_timeout": 900,  # must exceed any countdown, or messages multiply
            "unacked_restore_throttle": 1,
            "socket_connect_timeout": 5,
            "socket_timeout": 20,
        },
    }
