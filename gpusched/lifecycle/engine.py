"""One step of one order: claim it, work outside any transaction, write back under the token."""

import logging
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import TypeAdapter

from gpusched.billing import metering
from gpusched.errors import ServiceError
from gpusched.lifecycle.endings import EndReason, is_last
from gpusched.lifecycle.instances import transcripts
from gpusched.lifecycle.leases import Lease
from gpusched.placement.memory import Observation, What
from gpusched.placement.offer import Offer
from gpusched.providers.base import Declined, Provider, RateLimited
from gpusched.remote.access import Access
from gpusched.remote.channel import Traffic
from gpusched.remote.host import Host
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import OFFER
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.spec import JobSpec
from gpusched.store import Session, events, jobs, markets, orders
from gpusched.store.models import Job, Order
from gpusched.text import one_line

log = logging.getLogger(__name__)

LAUNCH, READY, PROBE = "launch_job", "await_ready", "probe_network"
MONITOR, SETTLE = "monitor_order", "settle_cost"
ACCESS = TypeAdapter(Access)
MOST_CRASHES = 5
CRASHED = "crashed with"
LONGEST_REASON = 1000
LONGEST_COUNTDOWN_S = 60


class Superseded(Exception):
    """Another worker has taken this order over."""


class NotSaved(Exception):
    """The database failed in a commit. No step can go on, since its row is no longer known."""


class WrongAccount(Declined):
    pass


@dataclass(frozen=True)
class Transition:
    step: str
    delay_s: float = 0
    transfer: bool = False
    trouble: str | None = None


def brief(text: str) -> str:
    return one_line(text[:LONGEST_REASON], LONGEST_REASON)


def open_host(
    runtime: Runtime, order: Order, lease: Lease | None = None, traffic: Traffic | None = None
) -> Host:
    access = ACCESS.validate_python(order.access)
    identity = runtime.ssh_keys[0] if order.rental else None
    abort = lease.abort if lease else None
    return Host(access, order.label, identity, order.host_key, abort, traffic)


def provider_of(runtime: Runtime, order: Order) -> Provider:
    provider = runtime.provider(order.provider)
    if order.account not in (None, provider.account):
        raise WrongAccount(
            f"{provider.name} is set up with another key than the one that made this order, "
            "and does not list its machine; put that key back"
        )
    return provider


class StepContext:
    """`order` may be changed freely; `job` is a snapshot."""

    def __init__(
        self, runtime: Runtime, order: Order, job: Job, lease: Lease, stack: ExitStack
    ) -> None:
        self.runtime, self.order, self.job, self.lease = runtime, order, job, lease
        self.settings, self.now = runtime.settings, runtime.now
        self.traffic = Traffic()  # not yet added to the order
        self._stack = stack
        self._events: list[tuple[float, str, str]] = []
        self._observations: list[Observation] = []

    @cached_property
    def spec(self) -> JobSpec:
        return JobSpec.model_validate(self.job.spec)

    @cached_property
    def origin(self) -> SubmitContext:
        return SubmitContext.model_validate(self.job.origin)

    @cached_property
    def offer(self) -> Offer:
        return OFFER.validate_python(self.order.offer)

    @cached_property
    def host(self) -> Host:
        return open_host(self.runtime, self.order, self.lease, self.traffic)

    @property
    def access(self) -> Access:
        return ACCESS.validate_python(self.order.access)

    @property
    def provider(self) -> Provider:
        return provider_of(self.runtime, self.order)

    def note(self, kind: str, message: str) -> None:
        """Add an event to the job's history, with the next commit."""
        self._events.append((self.now(), kind, brief(message)))

    def remember(self, what: What, value: float, subject: str = "") -> None:
        offer = self.offer
        self._observations.append(
            Observation(
                offer.provider, offer.host_id, offer.country, what, value, self.now(), subject
            )
        )

    @contextmanager
    def commit(self, *, lock_queue: bool = False) -> Iterator[Session]:
        order = self.order
        moved = replace(self.traffic)
        try:
            with self.runtime.db.write() as session:
                if lock_queue:
                    jobs.lock_queue(session)
                if not orders.fence(session, order):
                    raise Superseded
                metering.add_traffic(order, moved)
                for at, kind, message in self._events:
                    events.record(session, at, kind, message, order.job_id, order.id)
                markets.remember(session, self._observations)
                yield session
        except ServiceError as error:
            raise NotSaved(error) from None
        self.traffic.sent -= moved.sent
        self.traffic.received -= moved.received
        for _, kind, message in self._events:
            level = logging.ERROR if kind == "stuck" else logging.INFO
            log.log(level, "%s: %s", kind, message, extra=_ids(order))
        self._events, self._observations = [], []

    def save(self) -> None:
        with self.commit():
            pass

    def may_transfer(self) -> bool:
        """Take one of this worker's transfer slots for the rest of the turn."""
        on_its_queue = self.order.transfer or self.order.worker_host is not None
        if not on_its_queue or not self.runtime.transfer_slots.acquire(blocking=False):
            return False
        self._stack.callback(self.runtime.transfer_slots.release)
        return True

    def queue_transfer(self) -> Transition:
        return Transition(self.order.step, 1 if self.order.transfer else 0, transfer=True)

    def retry(self, trouble: Exception | str, *, longest_s: float | None = None) -> Transition:
        """The same step again, later with each setback in a row."""
        longest_s = longest_s or self.settings.poll_interval
        delay_s = min(0.25 * 2 ** min(self.order.setbacks, 12), longest_s)
        if isinstance(trouble, RateLimited):
            # Spread out, or all that were refused together come back together.
            delay_s = trouble.retry_after_s + random.uniform(0, delay_s)
        order = self.order
        is_staging = order.step == MONITOR and order.started_at is None
        transfer = order.transfer and (is_staging or order.fetch_pending)
        return Transition(order.step, delay_s, transfer, brief(str(trouble)))

    def end(self, reason: EndReason | str, detail: str, *, reachable: bool = True) -> Transition:
        """Every way out leads to settle_cost."""
        order = self.order
        if order.end_reason is None:
            order.end_reason, order.end_detail = reason, brief(detail)
            order.ended_at = self.now()
            order.fetch_pending = reachable and order.started_at is not None and self._has_results()
            self.note(
                reason if reason in (EndReason.PREEMPTED, EndReason.BUDGET) else "ending", detail
            )
        return Transition(SETTLE, transfer=order.fetch_pending)

    def _has_results(self) -> bool:
        order, spec = self.order, self.spec
        saves = spec.checkpoint and order.end_reason != EndReason.COMPLETED
        return bool(saves or (spec.outputs and is_last(self.job, order, spec)))

    def give_up_fetching(self, cause: Exception | str) -> None:
        order = self.order
        order.fetch_pending = False
        if order.end_reason == EndReason.COMPLETED:
            order.end_reason = EndReason.OUTPUTS_LOST
            order.end_detail = brief(f"outputs lost: the command succeeded, but {cause}")
        else:
            self.note("warning", f"the last fetch was given up: {cause}")

    def end_unstored(self, missing: Exception) -> Transition:
        return self.end(EndReason.INVALID, f"{missing}; do all share one GPUSCHED_STORAGE_URL?")

    def end_as_asked(self, *, reachable: bool = True) -> Transition:
        order = self.order
        return self.end(order.stop_reason or "", order.stop_detail or "", reachable=reachable)


Step = Callable[[StepContext], Transition | None]  # None: the step has closed the order


def run_step(runtime: Runtime, name: str, step: Step, order_id: str, token: int) -> None:
    with runtime.db.write() as session:
        order = orders.claim(session, order_id, name, token, runtime.now(), runtime.settings.lease)
        if order is None:
            return
        job = jobs.get(session, order.job_id)
    if runtime.now() - order.next_run_at > runtime.settings.unreachable_timeout:
        order.unreachable_since = None  # a time in which nobody looked says nothing of the host
    token, ids = order.token, _ids(order)
    with ExitStack() as stack:
        lease = stack.enter_context(runtime.leases.hold(order_id, token))
        ctx = StepContext(runtime, order, job, lease, stack)
        try:
            stack.enter_context(transcripts.recorded(runtime, job))
            apply_transition(ctx, step(ctx))
        except Superseded:
            log.warning("%s was taken over by another worker", name, extra=ids)
        except (NotSaved, ServiceError) as error:
            log.warning("%s: %s", name, error, extra=ids)  # it runs again when its lease ends
        except Exception as error:
            log.exception("%s crashed", name, extra=ids)
            with suppress(Superseded, NotSaved):
                fresh = StepContext(runtime, _reread(runtime, order_id, token), job, lease, stack)
                fresh.traffic = ctx.traffic
                _recover(fresh, error)
        if ctx.traffic.sent or ctx.traffic.received:  # moved by a step that could not commit
            with suppress(ServiceError), runtime.db.write() as session:
                metering.add_traffic(orders.locked(session, order_id), ctx.traffic)


def _reread(runtime: Runtime, order_id: str, token: int) -> Order:
    with runtime.db.write() as session:
        order = orders.locked(session, order_id)
    if order.token != token:
        raise Superseded
    return order


def _recover(ctx: StepContext, error: Exception) -> None:
    """A bug must not keep a machine billing: after a few tries, go on to the teardown."""
    order = ctx.order
    if order.closed_at is not None:
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Not the error's own text, which may quote a job's `env` or a provider's reply.
    what = (isinstance(error, OSError) and error.strerror) or f"in {frames[-1].f_code.co_name}"
    trouble = f"{order.step} {CRASHED} {type(error).__name__} ({what}); see the worker's log"
    if CRASHED not in (order.trouble or ""):
        order.setbacks = 0
    in_adapter = any(isinstance(frame.f_locals.get("self"), Provider) for frame in frames)
    if order.step == LAUNCH and in_adapter:
        _pause_provider(ctx, trouble)
    if order.setbacks >= MOST_CRASHES and order.step != SETTLE:
        nothing_bought = order.step == LAUNCH and order.create_sent_at is None
        end = EndReason.ERROR if in_adapter and nothing_bought else EndReason.CRASHED
        apply_transition(ctx, ctx.end(order.stop_reason or end, trouble))
        return
    if order.setbacks >= MOST_CRASHES and order.fetch_pending:
        ctx.give_up_fetching(trouble)
    elif order.setbacks >= MOST_CRASHES and order.alarmed_at is None:
        order.alarmed_at = ctx.now()
        ctx.note("stuck", f"teardown of {order.machine_id} is stuck: {trouble}")
    # On the same queue, or a crash in a transfer would never come twice in a row.
    apply_transition(ctx, replace(ctx.retry(trouble), transfer=order.transfer))


def _pause_provider(ctx: StepContext, reason: str) -> None:
    """Until after a create can be known to have failed, so that the job then tries the others."""
    settings = ctx.settings
    pause_s = settings.cooldown + 2 * (settings.listing_grace + settings.poll_interval)
    with ctx.commit() as session:
        state = markets.state(session, ctx.order.provider)
        state.paused_until, state.pause_reason = ctx.now() + pause_s, reason


def apply_transition(ctx: StepContext, following: Transition | None) -> None:
    if following is None:
        return
    order = ctx.order
    with ctx.commit():
        now = ctx.now()
        delay_s = 0 if order.woken else max(following.delay_s, 0)
        # Longer waits are left to reconcile, so that workers hold no pile of timers.
        by_countdown = delay_s <= min(ctx.settings.poll_interval, LONGEST_COUNTDOWN_S)
        order.step, order.transfer, order.lease_until = following.step, following.transfer, 0
        order.next_run_at = now + delay_s
        order.hinted_at = order.next_run_at if by_countdown else 0
        order.trouble = following.trouble
        order.setbacks = order.setbacks + 1 if following.trouble else 0
    if by_countdown:
        ctx.runtime.send_steps([orders.hint(order)])


def _ids(order: Order) -> dict[str, str]:
    return {"job_id": order.job_id, "order_id": order.id}
