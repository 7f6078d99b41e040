"""settle_cost: fetch, tear down, confirm, book the cost, and free the job."""

from contextlib import suppress

from gpusched.lifecycle import endings, fetching, meter, sighting, trial
from gpusched.lifecycle.endings import End
from gpusched.lifecycle.match import match_jobs
from gpusched.lifecycle.turn import SETTLE, Next, Turn, WrongAccount
from gpusched.market.memory import run_subject
from gpusched.providers.base import Declined, ProviderError, RateLimited
from gpusched.remote.errors import RemoteError

STUCK_REMINDER_S = 3600


def settle_cost(turn: Turn) -> Next | None:
    order = turn.order
    for before_teardown in (fetching.fetch_after_end, trial.check_machine, _keep_for_inspection):
        if order.live and (following := before_teardown(turn)):
            return following
    if order.machine_id is not None:
        order.teardown_began_at = order.teardown_began_at or turn.now()
        try:
            if not _tear_down(turn):
                return _not_gone_yet(turn, f"{order.provider} still lists the machine")
        except ProviderError as error:
            if not _needs_no_proof(turn, error):
                return _not_gone_yet(turn, error)
    _close(turn)
    match_jobs(turn.runtime)
    return None


def _keep_for_inspection(turn: Turn) -> Next | None:
    order = turn.order
    failed = order.end_reason in (End.FAILED, End.OUTPUTS_LOST) and order.started_at is not None
    left_s = (order.ended_at or 0) + turn.spec.keep_on_failure - turn.now()
    if not failed or left_s <= 0 or order.stop_reason or order.teardown_began_at:
        return None
    if not endings.is_last(turn.job, order, turn.spec) or not fetching.is_still_there(turn):
        return None
    if order.trouble is None:
        turn.note("kept", f"the machine is kept for {left_s:.0f} s: gpusched ssh {order.job_id}")
    look_s = min(left_s, turn.settings.max_look_interval)
    return Next(SETTLE, look_s, trouble="kept for inspection; cancel ends it")


def _tear_down(turn: Turn) -> bool:
    """Whether the provider has confirmed that the machine is gone."""
    order, provider = turn.order, turn.provider
    assert order.machine_id is not None
    if not provider.lists:
        return provider.terminate(order.machine_id)
    if order.held_from is None:  # handed over by a worker that had lost the order
        meter.start_unseen(order, order.create_done_at or order.create_sent_at or turn.now())
    # An earlier try may have worked; and the state and running total are lost with the machine.
    is_unknown = order.rent_from is None or order.billed_usd is not None
    if order.rental and (order.terminate_sent_at or is_unknown):
        with suppress(Exception):  # not even a bug in the look may hold the teardown up
            if _is_gone(turn):
                return True
    earlier = order.terminate_sent_at
    with turn.commit():
        order.terminate_sent_at = turn.now()
    try:
        proven = provider.terminate(order.machine_id)
    except Declined:
        order.terminate_sent_at = earlier
        raise
    # Finding nothing means that the earlier try worked. Else this one, after waiting its turn.
    order.terminate_sent_at = earlier if proven and earlier else turn.now()
    return proven or _is_gone(turn)


def _is_gone(turn: Turn) -> bool:
    machine = sighting.sight(turn)
    return machine is not None and machine.state == "gone"


def _needs_no_proof(turn: Turn, error: ProviderError) -> bool:
    order = turn.order
    if isinstance(error, WrongAccount):
        return not order.live  # the user has forced the cancel, and so vouches for it
    # Nothing can be running in a slot where nothing was started or submitted.
    return not order.rental and order.create_sent_at is None and order.started_at is None


def _not_gone_yet(turn: Turn, cause: ProviderError | str) -> Next:
    """Retried for ever, loudly. Only a pool's job is let go, since nothing bills there."""
    order, settings, now = turn.order, turn.settings, turn.now()
    trying_s = now - (order.teardown_began_at or now)
    is_overdue = trying_s > settings.teardown_alarm or isinstance(cause, WrongAccount)
    if is_overdue and now - (order.alarmed_at or 0) > STUCK_REMINDER_S:
        order.alarmed_at = now
        billing = f", billing up to ${order.usd_per_hour:.3f}/h" if order.rental else ""
        turn.note("stuck", f"teardown of {order.machine_id} is stuck{billing}: {cause}")
    if not order.rental and order.live and trying_s > settings.unreachable_timeout:
        turn.note("abandoned", f"{order.provider} cannot confirm the end; the job goes on")
        with turn.commit(lock_queue=True) as session:
            if order.live:
                endings.release(session, order, now, settings.max_losses)
        turn.runtime.ask_for_match()
    trouble = cause if isinstance(cause, RateLimited) else f"ending the machine: {cause}"
    return turn.retry(trouble, longest_s=settings.poll_interval * (1 if order.live else 6))


def _close(turn: Turn) -> None:
    order = turn.order
    if order.rental and order.access:
        with suppress(RemoteError, OSError):
            turn.host.close()
    order.held_until = order.held_until or order.terminate_sent_at
    if order.live:
        _learn(turn)
    with turn.commit(lock_queue=True) as session, session.no_autoflush:
        now = turn.now()
        if order.live:
            endings.release(session, order, now, turn.settings.max_losses)
        meter.book(order, now)
        order.lease_until, order.trouble = 0, None


def _learn(turn: Turn) -> None:
    order = turn.order
    if order.started_at is not None and order.exit_code is None and order.rental:
        # The last look may be long past, and max_runtime must count what came after it.
        known_end = order.rent_until if order.end_reason == End.PREEMPTED else None
        ran_s = (known_end or order.ended_at or 0) - order.started_at
        order.elapsed_s = max(order.elapsed_s, ran_s)
    if order.rental and order.end_reason in (End.COMPLETED, End.FAILED):
        turn.remember("worked", 1)
    if order.end_reason == End.COMPLETED and turn.offer.gpu:
        work_s = order.base_work_s + order.elapsed_s
        turn.remember("run_s", work_s, run_subject(turn.spec, turn.offer.gpu))
    if order.held_from is not None and order.rental:
        turn.note("settled", f"the machine is gone; ${meter.cost(order, turn.now()).total:.4f}")
