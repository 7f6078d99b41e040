"""The services that one process shares among its threads."""

from __future__ import annotations

import copy
import logging
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from gpusched.actor import Actor
from gpusched.artifacts.store import Artifacts
from gpusched.errors import InputError, ServiceError
from gpusched.messaging import broker
from gpusched.messaging.debounce import Coalescer, Debouncer
from gpusched.messaging.rate_limiter import SharedRateLimiter
from gpusched.providers import registry
from gpusched.providers.base import AuthError, Provider
from gpusched.remote import identity
from gpusched.settings import MARKETS, Settings
from gpusched.settings.providers import Pool
from gpusched.store import coordination, jobs, markets, outdated_workers, schema
from gpusched.store.database import Database
from gpusched.store.leases import Leases
from gpusched.store.steps import StepMessage

if TYPE_CHECKING:
    from celery import Celery

log = logging.getLogger(__name__)


class Runtime:
    def __init__(self, settings: Settings) -> None:
        try:
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"GPUSCHED_HOME: {settings.home}: {error.strerror}") from None
        self.settings = settings
        self.actor = Actor()
        self.host = socket.gethostname()
        self.db = Database(settings.database, lease_s=settings.lease)
        self.now = self.db.now
        self.arrived_at = 0.0  # when this process began to work, if it is a worker
        self.leases = Leases(self.db, settings.lease)
        self.submissions, self.matches = Debouncer(), Coalescer()
        # Half the threads stay free for teardowns, however many transfers are due.
        self.transfer_slots = threading.BoundedSemaphore(settings.threads // 2)
        self.balances: dict[str, tuple[float, Decimal | None]] = {}  # and when each was asked for
        self.last_renewed_id = ""  # where the next round of reservation checks begins
        # Takes a task's name, queue and arguments, and may start it without the broker.
        self.run_here: Callable[[str, str, dict[str, Any]], bool] | None = None
        self._rate_limiter = SharedRateLimiter(self.db, settings.rate_limit_scale)
        self._providers: dict[str, Provider] = {}

    def acting_as(self, actor: Actor) -> Runtime:
        """A view with the same connections, through which the services act for that person."""
        _ = self.celery, self.artifacts  # made now, or each view would make its own
        view = copy.copy(self)
        view.actor = actor
        return view

    def require_schema(self) -> None:
        outdated_workers.end(schema.require_current(self.db))

    @cached_property
    def celery(self) -> Celery:
        return broker.make_app(self.settings)

    @cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.settings.storage, int(self.settings.max_transfer_gb * 1e9))

    @cached_property
    def label_prefix(self) -> str:
        with self.db.read() as session:
            return f"gs-{jobs.installation(session).id}-"

    @cached_property
    def ssh_keys(self) -> tuple[identity.Identity, str]:
        """The installation's one identity, and its public key."""
        with self.db.write() as session:
            row = jobs.lock_queue(session)
            if not row.ssh_private_key or not row.ssh_public_key:
                row.ssh_private_key, row.ssh_public_key = identity.generate()
            private, public = row.ssh_private_key, row.ssh_public_key
        return identity.Identity(private, self.settings.home / "ssh"), public

    @property
    def wind_down_s(self) -> float:
        """Time to stop a command, save its checkpoint and end its machine."""
        return self.settings.stop_grace + 3 * self.settings.poll_interval

    def markets_in_use(self) -> list[str]:
        settings = self.settings
        return [m for m in MARKETS if settings.uses(m) and registry.has_credentials(settings, m)]

    def pools_in_use(self) -> list[str]:
        return [name for name in self.settings.pools if self.settings.uses(name)]

    def provider(self, name: str) -> Provider:
        if name not in self._providers:
            provider = registry.open_provider(name, self.settings, self._rate_limiter)
            self._providers[name] = provider or self._private_pool(name)
        return self._providers[name]

    def _private_pool(self, name: str) -> Provider:
        from gpusched.providers.registry import open_pool

        if name in MARKETS:
            raise AuthError(f"{registry.credential_name(name)} is not set on {self.host}")
        with self.db.read() as session:
            state = markets.find_state(session, name)
        if state is None or state.private_pool is None:
            raise AuthError(f"config.toml on {self.host} has no pool {name}")
        return open_pool(name, TypeAdapter(Pool).validate_python(state.private_pool))

    def send(self, task: str, queue: str = broker.QUEUE, delay_s: float = 0, **ids: Any) -> bool:
        """Publish a message, and return whether the broker took it. Reconcile resends lost ones."""
        if delay_s <= 0.01 and self.run_here and self.run_here(task, queue, ids):
            return True
        try:
            self.celery.send_task(
                f"gpusched.{task}",
                kwargs=ids,
                queue=queue,
                countdown=delay_s if delay_s > 0.01 else None,
                ignore_result=True,
            )
        except Exception as error:
            if not broker.is_outage(error):
                raise
            log.warning("the broker is not available (%s); %s will be sent again", error, task)
            return False
        return True

    def send_steps(self, messages: Iterable[StepMessage]) -> None:
        for message in messages:
            queue = broker.TRANSFER_QUEUE if message.transfer else broker.QUEUE
            if not self.send(
                message.step,
                broker.host_queue(message.worker_host) if message.worker_host else queue,
                message.due_at - self.now(),
                job_id=message.job_id,
                order_id=message.row_id,
                token=message.token,
            ):
                return

    def ask_for_match(self, delay_s: float = 0) -> None:
        self.send("match_jobs", delay_s=delay_s, asked_at=self.now() + delay_s)

    @contextmanager
    def duty(self, name: str, gap_s: float) -> Iterator[bool]:
        """A lock across workers. Yields False if it is held, or was taken within `gap_s`."""
        with self.db.write() as session:
            now = self.now()
            mine = coordination.begin_duty(session, name, now, gap_s, self.settings.lease)
        if not mine:
            yield False
            return
        done = threading.Event()
        threading.Thread(target=self._keep_duty, args=(name, now, done), daemon=True).start()
        try:
            yield True
        finally:
            done.set()
            with self.db.write() as session:
                coordination.end_duty(session, name, now)

    def _keep_duty(self, name: str, began: float, done: threading.Event) -> None:
        while not done.wait(self.settings.lease / 4):
            with suppress(ServiceError), self.db.write() as session:
                coordination.renew_duty(session, name, began, self.now() + self.settings.lease)
