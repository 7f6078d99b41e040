"""settle_cost: fetch, tear down, confirm, book the cost, and free the job."""

from contextlib import suppress

from gpusched.billing import metering
from gpusched.lifecycle import endings
from gpusched.lifecycle.allocations import collect
from gpusched.lifecycle.endings import EndReason
from gpusched.lifecycle.engine import SETTLE, StepContext, Transition, WrongAccount
from gpusched.lifecycle.instances import status, trial
from gpusched.placement.memory import run_subject
from gpusched.providers.base import Declined, ProviderError, RateLimited
from gpusched.remote.errors import RemoteError
from gpusched.scheduler.match import match_jobs

STUCK_REMINDER_S = 3600


def settle_cost(ctx: StepContext) -> Transition | None:
    order = ctx.order
    for before_teardown in (collect.fetch_after_end, trial.check_machine, _keep_for_inspection):
        if order.live and (following := before_teardown(ctx)):
            return following
    if order.machine_id is not None:
        order.teardown_began_at = order.teardown_began_at or ctx.now()
        try:
            if not _tear_down(ctx):
                return _not_gone_yet(ctx, f"{order.provider} still lists the machine")
        except ProviderError as error:
            if not _needs_no_proof(ctx, error):
                return _not_gone_yet(ctx, error)
    _close(ctx)
    match_jobs(ctx.runtime)
    return None


def _keep_for_inspection(ctx: StepContext) -> Transition | None:
    order = ctx.order
    failed = (
        order.end_reason in (EndReason.FAILED, EndReason.OUTPUTS_LOST)
        and order.started_at is not None
    )
    left_s = (order.ended_at or 0) + ctx.spec.keep_on_failure - ctx.now()
    if not failed or left_s <= 0 or order.stop_reason or order.teardown_began_at:
        return None
    if not endings.is_last(ctx.job, order, ctx.spec) or not collect.is_still_there(ctx):
        return None
    if order.trouble is None:
        ctx.note("kept", f"the machine is kept for {left_s:.0f} s: gpusched ssh {order.job_id}")
    look_s = min(left_s, ctx.settings.max_look_interval)
    return Transition(SETTLE, look_s, trouble="kept for inspection; cancel ends it")


def _tear_down(ctx: StepContext) -> bool:
    """Whether the provider has confirmed that the machine is gone."""
    order, provider = ctx.order, ctx.provider
    assert order.machine_id is not None
    if not provider.lists:
        return provider.terminate(order.machine_id)
    if order.held_from is None:  # handed over by a worker that had lost the order
        metering.start_unseen(order, order.create_done_at or order.create_sent_at or ctx.now())
    # An earlier try may have worked; and the state and running total are lost with the machine.
    is_unknown = order.rent_from is None or order.billed_usd is not None
    if order.rental and (order.terminate_sent_at or is_unknown):
        with suppress(Exception):  # not even a bug in the look may hold the teardown up
            if _is_gone(ctx):
                return True
    earlier = order.terminate_sent_at
    with ctx.commit():
        order.terminate_sent_at = ctx.now()
    try:
        proven = provider.terminate(order.machine_id)
    except Declined:
        order.terminate_sent_at = earlier
        raise
    # Finding nothing means that the earlier try worked. Else this one, after waiting its turn.
    order.terminate_sent_at = earlier if proven and earlier else ctx.now()
    return proven or _is_gone(ctx)


def _is_gone(ctx: StepContext) -> bool:
    machine = status.sight(ctx)
    return machine is not None and machine.state == "gone"


def _needs_no_proof(ctx: StepContext, error: ProviderError) -> bool:
    order = ctx.order
    if isinstance(error, WrongAccount):
        return not order.live  # the user has forced the cancel, and so vouches for it
    # Nothing can be running in a slot where nothing was started or submitted.
    return not order.rental and order.create_sent_at is None and order.started_at is None


def _not_gone_yet(ctx: StepContext, cause: ProviderError | str) -> Transition:
    """Retried for ever, loudly. Only a pool's job is let go, since nothing bills there."""
    order, settings, now = ctx.order, ctx.settings, ctx.now()
    trying_s = now - (order.teardown_began_at or now)
    is_overdue = trying_s > settings.teardown_alarm or isinstance(cause, WrongAccount)
    if is_overdue and now - (order.alarmed_at or 0) > STUCK_REMINDER_S:
        order.alarmed_at = now
        billing = f", billing up to ${order.usd_per_hour:.3f}/h" if order.rental else ""
        ctx.note("stuck", f"teardown of {order.machine_id} is stuck{billing}: {cause}")
    if not order.rental and order.live and trying_s > settings.unreachable_timeout:
        ctx.note("abandoned", f"{order.provider} cannot confirm the end; the job goes on")
        with ctx.commit(lock_queue=True) as session:
            if order.live:
                endings.release(session, order, now, settings.max_losses)
        ctx.runtime.ask_for_match()
    trouble = cause if isinstance(cause, RateLimited) else f"ending the machine: {cause}"
    return ctx.retry(trouble, longest_s=settings.poll_interval * (1 if order.live else 6))


def _close(ctx: StepContext) -> None:
    order = ctx.order
    if order.rental and order.access:
        with suppress(RemoteError, OSError):
            ctx.host.close()
    order.held_until = order.held_until or order.terminate_sent_at
    if order.live:
        _learn(ctx)
    with ctx.commit(lock_queue=True) as session, session.no_autoflush:
        now = ctx.now()
        if order.live:
            endings.release(session, order, now, ctx.settings.max_losses)
        metering.book(order, now)
        order.lease_until, order.trouble = 0, None


def _learn(ctx: StepContext) -> None:
    order = ctx.order
    if order.started_at is not None and order.exit_code is None and order.rental:
        # The last look may be long past, and max_runtime must count what came after it.
        known_end = order.rent_until if order.end_reason == EndReason.PREEMPTED else None
        ran_s = (known_end or order.ended_at or 0) - order.started_at
        order.elapsed_s = max(order.elapsed_s, ran_s)
    if order.rental and order.end_reason in (EndReason.COMPLETED, EndReason.FAILED):
        ctx.remember("worked", 1)
    if order.end_reason == EndReason.COMPLETED and ctx.offer.gpu:
        work_s = order.base_work_s + order.elapsed_s
        ctx.remember("run_s", work_s, run_subject(ctx.spec, ctx.offer.gpu))
    if order.held_from is not None and order.rental:
        ctx.note("settled", f"the machine is gone; ${metering.cost(order, ctx.now()).total:.4f}")
