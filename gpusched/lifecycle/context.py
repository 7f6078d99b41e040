"""What a step works with: its order, its machine, its provider, and commits under its lease."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property

from pydantic import TypeAdapter

from gpusched.billing import metering
from gpusched.errors import ServiceError
from gpusched.lifecycle import attempts, backoff, progress
from gpusched.lifecycle.transitions import Transition
from gpusched.placement.memory import Observation, What
from gpusched.placement.offer import Offer
from gpusched.providers.base import Declined, Provider
from gpusched.remote.access import Access
from gpusched.remote.channel import Traffic
from gpusched.remote.host import Host
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import OFFER
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.spec import JobSpec
from gpusched.store import Session, curves, events, jobs, markets, orders, steps
from gpusched.store.leases import Lease
from gpusched.store.models import Curve, Instance, Job
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState
from gpusched.text import one_line

log = logging.getLogger(__name__)

ACCESS = TypeAdapter(Access)
LONGEST_REASON = 1000


class Superseded(Exception):
    """Another worker has taken this order over."""


class NotSaved(Exception):
    """The database failed in a commit. The step must stop, since its rows are no longer known."""


class WrongAccount(Declined):
    """The provider's key belongs to another account than the one that bought the instance."""


def brief(text: str) -> str:
    return one_line(text[:LONGEST_REASON], LONGEST_REASON)


def open_host(
    runtime: Runtime,
    order: Order,
    lease: Lease | None = None,
    traffic: Traffic | None = None,
    connection: str | None = None,
) -> Host:
    instance = order.instance
    access = ACCESS.validate_python(instance.access)
    identity = runtime.ssh_keys[0] if instance.rental else None
    abort = lease.abort if lease else None
    return Host(
        access,
        order.allocation.folder,
        identity,
        instance.host_key,
        abort,
        traffic,
        connection or instance.label,
    )


def provider_of(runtime: Runtime, instance: Instance) -> Provider:
    provider = runtime.provider(instance.provider)
    if instance.account not in (None, provider.account):
        raise WrongAccount(
            f"{provider.name} is set up with another key than the one that made this order, "
            "and does not list its machine; put that key back"
        )
    return provider


class StepContext:
    """A step may change its instance, attempt and allocation freely. `job` is a snapshot."""

    def __init__(
        self, runtime: Runtime, order: Order, job: Job, lease: Lease, stack: ExitStack
    ) -> None:
        self.runtime, self.order, self.job, self.lease = runtime, order, job, lease
        self.instance, self.attempt, self.allocation = order
        self.row = order.active  # the one whose lease this step holds
        self.settings, self.now = runtime.settings, runtime.now
        self.traffic = Traffic()  # not yet added to the instance
        self.curves: dict[str, Curve] = {}  # those that the next commit stores
        self.log_ids = {"job_id": job.id, "order_id": order.id}
        self._stack, self._has_slot = stack, False
        self._events: list[tuple[float, str, str]] = []
        self._observations: list[Observation] = []

    @cached_property
    def spec(self) -> JobSpec:
        return JobSpec.model_validate(self.job.spec)

    @cached_property
    def machine_spec(self) -> JobSpec:
        """The needs of all the jobs that were to share the machine when this one was placed."""
        return self.spec.packed(self.attempt.placement.get("shared_by", 1))

    @cached_property
    def gang(self) -> list[Order]:
        """The orders of all the job's nodes, by rank. The others are a snapshot."""
        if self.attempt.gang_id is None:
            return [self.order]
        with self.runtime.db.read() as session:
            return orders.gang_of(session, self.order)

    @property
    def peers(self) -> list[Order]:
        return [each for each in self.gang if each.id != self.order.id]

    @property
    def stores_checkpoint(self) -> bool:
        """Rank 0 does so for all nodes."""
        return bool(self.spec.checkpoint) and not self.attempt.rank

    @cached_property
    def origin(self) -> SubmitContext:
        return SubmitContext.model_validate(self.job.origin)

    @cached_property
    def offer(self) -> Offer:
        return OFFER.validate_python(self.instance.offer)

    @cached_property
    def host(self) -> Host:
        return open_host(self.runtime, self.order, self.lease, self.traffic)

    @property
    def access(self) -> Access:
        return ACCESS.validate_python(self.instance.access)

    @property
    def provider(self) -> Provider:
        return provider_of(self.runtime, self.instance)

    def note(self, kind: str, message: str) -> None:
        """Add an event to the job's history, with the next commit."""
        self._events.append((self.now(), kind, self.as_noted(message)))

    def as_noted(self, message: str) -> str:
        return brief(f"node {self.attempt.rank}: {message}" if self.attempt.rank else message)

    def has_noted(self, kind: str, message: str) -> bool:
        """Since the last commit."""
        return (kind, self.as_noted(message)) in (event[1:] for event in self._events)

    def remember(self, what: What, value: float, subject: str = "") -> None:
        """Record a measurement of this host for later rankings, with the next commit."""
        offer = self.offer
        self._observations.append(
            Observation(
                offer.provider, offer.host_id, offer.country, what, value, self.now(), subject
            )
        )

    @contextmanager
    def commit(self, *, lock_queue: bool = False) -> Iterator[Session]:
        """A transaction that stores the step's changes so far. Raises Superseded or NotSaved."""
        moved = replace(self.traffic)
        try:
            with self.runtime.db.write() as session:
                if lock_queue:
                    jobs.lock_queue(session)
                if not steps.fence(session, self.order, self.row):
                    raise Superseded
                metering.add_traffic(self.instance, moved)
                for at, kind, message in self._events:
                    events.record(session, at, kind, message, self.job.id, self.order.id)
                markets.remember(session, self._observations)
                curves.save(session, self.curves.values() if self.attempt.live else ())
                yield session
        except ServiceError as error:
            raise NotSaved(error) from None
        self.traffic.sent -= moved.sent
        self.traffic.received -= moved.received
        for _, kind, message in self._events:
            level = logging.ERROR if kind == "stuck" else logging.INFO
            log.log(level, "%s: %s", kind, message, extra=self.log_ids)
        self._events, self._observations, self.curves = [], [], {}

    def save(self) -> None:
        with self.commit():
            pass

    def ask_to_stop(self, reason: EndReason, detail: str) -> None:
        """Commit a stop request for its own attempt, unless another has come first."""
        attempt = self.attempt
        with self.commit():
            if attempt.stop_reason is None:
                attempt.stop_reason, attempt.stop_detail = reason, detail
                attempt.stop_asked_at = self.now()

    def withdraw_stop(self, reason: str | None) -> None:
        """Commit, and drop the stop request if it is still for this reason."""
        attempt = self.attempt
        with self.commit():
            if attempt.stop_reason == reason:
                attempt.stop_reason = attempt.stop_detail = attempt.stop_asked_at = None

    def take_transfer_slot(self) -> bool:
        """Take one of this worker's transfer slots until the step ends. False if there is none."""
        if self._has_slot:
            return True
        on_its_queue = self.row.transfer or self.instance.worker_host is not None
        if not on_its_queue or not self.runtime.transfer_slots.acquire(blocking=False):
            return False
        self._stack.callback(self.runtime.transfer_slots.release)
        self._stack.enter_context(
            progress.reported(self.runtime, self.order.id, self.traffic.tracker)
        )
        self._has_slot = True
        return True

    def again(self, delay_s: float = 0, error: str | None = None) -> Transition:
        """Stay in the current state."""
        return Transition(self.row.state, delay_s, error=error)

    def queue_transfer(self) -> Transition:
        return Transition(self.row.state, 1 if self.row.transfer else 0, transfer=True)

    def retry(self, error: Exception | str, *, longest_s: float | None = None) -> Transition:
        """Stay in the current state after a failed try, with backoff."""
        row, longest_s = self.row, longest_s or self.settings.poll_interval
        delay_s = backoff.retry_delay_s(row.retry_count, longest_s, error)
        moves_data = row.state in (AllocationState.STAGING, AllocationState.COLLECTING)
        return Transition(row.state, delay_s, row.transfer and moves_data, brief(str(error)))

    def pause_provider(self, reason: str, seconds: float | None = None) -> str:
        """Buy nothing there for so long, or else for the cooldown. Returns the reason."""
        until = self.now() + (seconds or self.settings.cooldown)
        with self.runtime.db.write() as session:
            backoff.pause_provider(session, self.instance.provider, reason, until)
        return reason

    def end(self, reason: EndReason | str, detail: str, *, reachable: bool = True) -> Transition:
        """End the attempt. Its results are collected first, if the machine can be reached."""
        attempt, allocation = self.attempt, self.allocation
        if attempt.end_reason is None:
            attempt.end_reason, attempt.end_detail = reason, brief(detail)
            attempt.ended_at = self.now()
            is_notified = reason in (EndReason.PREEMPTED, EndReason.BUDGET)
            self.note(reason if is_notified else "ending", detail)
            has_started = allocation.started_at is not None
            if has_started and reachable and (self.peers or self._has_results()):
                allocation.state = AllocationState.COLLECTING
            elif has_started and self.spec.keep_on_failure:
                allocation.state = AllocationState.HELD
        if allocation.state in (AllocationState.COLLECTING, AllocationState.HELD):
            is_collecting = allocation.state == AllocationState.COLLECTING
            return Transition(allocation.state, transfer=is_collecting)
        return Transition(InstanceState.TERMINATING)

    def _has_results(self) -> bool:
        saves = self.spec.checkpoint and self.attempt.end_reason != EndReason.COMPLETED
        return bool(saves or (self.spec.outputs and self.is_last_attempt()))

    def is_last_attempt(self) -> bool:
        return attempts.is_last(self.job, attempts.deciding(self.gang), self.spec)

    def end_unstored(self, missing: Exception) -> Transition:
        return self.end(EndReason.INVALID, f"{missing}; do all share one GPUSCHED_STORAGE_URL?")

    def end_as_asked(self, *, reachable: bool = True) -> Transition:
        attempt = self.attempt
        return self.end(attempt.stop_reason or "", attempt.stop_detail or "", reachable=reachable)
