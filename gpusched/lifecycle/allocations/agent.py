"""Keeps in touch with an allocation's agent: its status, its traffic and its URLs."""

from dataclasses import asdict
from typing import Any, NamedTuple

from gpusched.errors import ServiceError
from gpusched.lifecycle.allocations import checkpoints
from gpusched.lifecycle.context import StepContext
from gpusched.remote.agent.client import AgentClient
from gpusched.remote.agent.inbox import Inbox
from gpusched.remote.agent.messages import Instructions, Record, Status, Urls
from gpusched.store.states import EndReason, Route

_POLLS_PER_HEARTBEAT = 6
_RENEW_TEMPORARY_S = 600


class AgentState(NamedTuple):
    """Stored as `Allocation.agent`."""

    adopted: int = 0  # the sequence number of the last checkpoint that was taken in
    sent: int = 0  # the traffic that has been metered
    received: int = 0
    excused_s: float | None = None  # how much of its failing fell in an outage of the store
    is_complete: bool = False  # its result has been taken in
    files: str = ""  # a digest of what it was asked to download
    linger_s: float = 0  # as in `Uploads`


def state(ctx: StepContext) -> AgentState:
    return AgentState(**ctx.allocation.agent or {})


def update(ctx: StepContext, **changes: Any) -> None:
    ctx.allocation.agent = state(ctx)._replace(**changes)._asdict()


def is_direct(ctx: StepContext) -> bool:
    return ctx.allocation.route == Route.DIRECT


def inbox(ctx: StepContext) -> Inbox:
    return Inbox(ctx.runtime.artifacts, ctx.allocation.folder)


def heartbeat_s(ctx: StepContext) -> float:
    return _POLLS_PER_HEARTBEAT * ctx.settings.poll_interval


def relay(ctx: StepContext, why: str) -> None:
    ctx.allocation.route, ctx.allocation.progress = Route.RELAYED, None
    ctx.note("relayed", f"transfers go through the worker, since {why}")


def sign(ctx: StepContext) -> Urls:
    spec = ctx.spec
    if ctx.runtime.artifacts.bucket.has_temporary_keys:
        checkpoints.warn_once(
            ctx,
            "The bucket's keys are temporary, so the machine's URLs expire with them unless a "
            "worker is up to renew them. For long absences, use keys that do not expire",
        )
    lifetime_s = ctx.settings.url_lifetime
    urls = inbox(ctx).sign(
        lifetime_s, outputs=bool(spec.outputs), checkpoints=bool(spec.checkpoint)
    )
    ctx.allocation.urls_renewed_at = ctx.now()
    return urls


def ask(ctx: StepContext, stored_log: int, *, save_now: bool = False) -> tuple[Status | None, bool]:
    """Its status and whether it runs. `stored_log` is the log's offset as it is committed."""
    is_moving = ctx.attempt.stop_reason == EndReason.MOVED
    client = AgentClient(ctx.host)
    status, is_running = client.exchange(
        Instructions(state(ctx).adopted, stored_log, save_now, is_moving)
    )
    if status:
        take_in(ctx, status)
    if status and is_running and _needs_new_urls(ctx, status):
        renewed_at = ctx.allocation.urls_renewed_at
        try:
            client.renew(sign(ctx))
        except ServiceError:
            return status, is_running  # `problem` reports the outage
        except BaseException:
            ctx.allocation.urls_renewed_at = renewed_at
            raise
        if status.is_denied:
            words = f"the store refused the machine's URLs ({status.error}), so they were renewed"
            checkpoints.note_once(ctx, "renewed", words)
    return status, is_running


def _needs_new_urls(ctx: StepContext, status: Status) -> bool:
    age_s, every_s = (
        ctx.now() - (ctx.allocation.urls_renewed_at or 0),
        ctx.settings.url_lifetime / 10,
    )
    if status.is_denied:
        every_s = min(every_s, heartbeat_s(ctx))
    elif age_s > _RENEW_TEMPORARY_S and ctx.runtime.artifacts.bucket.has_temporary_keys:
        return True
    return age_s > every_s


def take_in(ctx: StepContext, status: Status) -> None:
    allocation, before = ctx.allocation, state(ctx)
    meter(ctx, status.record)
    progress = asdict(status.progress) if status.progress else None
    if state(ctx) != before or (progress or {}).get("bytes") != (allocation.progress or {}).get(
        "bytes"
    ):
        allocation.progress_at = ctx.now()
    allocation.progress = progress


def meter(ctx: StepContext, record: Record) -> None:
    known = state(ctx)
    sent, received = max(record.sent, known.sent), max(record.received, known.received)
    ctx.traffic.received += sent - known.sent
    ctx.traffic.sent += received - known.received
    update(ctx, sent=sent, received=received)


def stalled_s(ctx: StepContext) -> float:
    return ctx.now() - (ctx.allocation.progress_at or 0)


def is_cut_off(ctx: StepContext, status: Status, patience_s: float) -> bool:
    """Whether its uploads have failed for so long while ours work. Raises if ours fail too."""
    if status.error is None:
        update(ctx, excused_s=None)
        return False
    try:
        ctx.runtime.artifacts.check(unless_within_s=ctx.settings.poll_interval)
    except ServiceError:
        update(ctx, excused_s=None)
        raise
    excused_s = state(ctx).excused_s
    excused_s = status.failing_s if excused_s is None else min(excused_s, status.failing_s)
    update(ctx, excused_s=excused_s)
    return status.failing_s - excused_s > patience_s
