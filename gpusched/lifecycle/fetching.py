"""Bringing checkpoints and outputs from a machine into the artifact store."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpusched.errors import ServiceError
from gpusched.lifecycle import checkpoints, runs, sighting
from gpusched.lifecycle.endings import End, is_last
from gpusched.lifecycle.turn import Next, NotSaved, Superseded, Turn, brief, open_host
from gpusched.providers.base import Declined, ProviderError
from gpusched.remote.errors import Hostile, RemoteError, Unreachable
from gpusched.remote.host import Pulled
from gpusched.remote.source import KeepTrying, Torn
from gpusched.remote.text import one_line
from gpusched.store import jobs

log = logging.getLogger(__name__)


def save_running_checkpoint(turn: Turn) -> float:
    """Returns how long to wait before the next try. Failing is no reason to stop the job."""
    try:
        pulled = _save_checkpoint(turn, settled=False)
    except (RemoteError, ServiceError) as error:
        turn.order.checkpoint_problem = brief(f"the transfer failed ({error})")
        return checkpoints.retry_s(turn)
    except (Superseded, NotSaved):
        raise
    except Exception as error:
        turn.order.checkpoint_problem = _crash(error)
        return turn.spec.checkpoint_every
    if pulled.has_more:
        return 0
    has_moved_data = pulled.pointer or pulled.was_costly
    return turn.spec.checkpoint_every if has_moved_data else checkpoints.retry_s(turn)


def _crash(error: Exception) -> str:
    """A bug in storing a save must cost neither the running job nor its outputs."""
    log.exception("storing a checkpoint crashed")
    return f"storing it crashed with {type(error).__name__}; see the worker's log"


def _save_checkpoint(turn: Turn, *, settled: bool) -> Pulled:
    order, job, artifacts, began = turn.order, turn.job, turn.runtime.artifacts, turn.now()
    keep_trying = _reconnecting(turn, turn.settings.last_fetch)
    pulled = turn.host.pull_checkpoint(
        artifacts, job.id, runs.describe(turn), job.checkpoint, settled, keep_trying
    )
    problem = pulled.problem or (None if pulled.save else checkpoints.NO_NEW_SAVE)
    order.checkpoint_problem = problem and brief(problem)
    order.awaited_save = pulled.awaited_save and one_line(pulled.awaited_save)
    checkpoints.warn_about_pull(turn, pulled)
    if pulled.pointer is None:
        return pulled
    artifacts.bucket.sync(pulled.pointer)
    work_s, details = job.saved_work_s, job.checkpoint_details
    if pulled.save:
        name, saved_at = one_line(pulled.save), began - pulled.age_s
        ran_s = min(max(saved_at - (order.started_at or began), 0), order.elapsed_s)
        work_s = max(work_s, order.base_work_s + ran_s)
        save = checkpoints.LastSave(name, saved_at, pulled.is_certain, pulled.has_other_outputs)
        details, order.progressed = save._asdict(), True
        checkpoints.expect_save(turn, turn.now())
        turn.note("checkpoint", f"checkpoint saved: {name} ({pulled.bytes / 1e6:.1f} MB moved)")
    with turn.commit(lock_queue=True) as session:
        if not order.live:
            return Pulled(None)  # the job has moved on, and its new machine owns the checkpoint
        jobs.save_checkpoint(session, job.id, pulled.pointer, work_s)
        jobs.change(session, job.id, checkpoint_details=details)
    job.previous_checkpoint, job.checkpoint = job.checkpoint, pulled.pointer
    with suppress(ServiceError):
        artifacts.prune_checkpoints(
            job.id, [p for p in (job.checkpoint, job.previous_checkpoint) if p]
        )
    return pulled


def _reconnecting(turn: Turn, patience_s: float) -> KeepTrying:
    """Decides whether to reconnect in mid-transfer. Waiting here keeps what has arrived so far."""
    failing_since = time.monotonic()

    def keep_trying(has_progressed: bool) -> bool:
        nonlocal failing_since
        is_there = _is_there(turn)
        if has_progressed or _may_be_our_link(turn, is_there):
            failing_since = time.monotonic()
        failing_s = time.monotonic() - failing_since
        if failing_s > patience_s:
            turn.order.unreachable_since = turn.now() - failing_s  # so the step waits no longer
            return False
        longest_s = turn.settings.poll_interval
        pause_s = min(0.25 + failing_s, longest_s) if is_there else longest_s
        return is_there is not False and not turn.lease.abort.wait(pause_s)

    return keep_trying


def _patience_s(turn: Turn) -> float:
    """How long the last fetch may go on failing."""
    succeeded = turn.order.end_reason == End.COMPLETED
    return turn.settings.output_grace if succeeded else turn.settings.last_fetch


def fetch_after_end(turn: Turn) -> Next | None:
    """Fetch what an ended order left behind. Returns the next try, if one is needed."""
    order, settings = turn.order, turn.settings
    if not order.fetch_pending:
        return None
    only_checks = runs.workdir(turn) is not None and not turn.spec.checkpoint
    if not only_checks and not turn.may_transfer():
        if order.stop_asked_at is None or turn.now() < order.stop_asked_at + settings.last_fetch:
            return turn.queue_transfer()
        turn.give_up_fetching("no transfer slot came free in time")
        return None
    # A fetch that moves may take long, unless a cancel or a budget asks for the machine's end.
    already_waited_s = max((order.ended_at or 0) - (order.stop_asked_at or turn.now()), 0)
    turn.lease.patience_s = already_waited_s + settings.last_fetch
    try:
        fetch_results(turn)
        order.fetch_pending = False
    except (RemoteError, ServiceError) as error:
        is_there = _is_there(turn)
        if isinstance(error, Unreachable) and _may_be_our_link(turn, is_there):
            order.unreachable_since = None
        order.unreachable_since = order.unreachable_since or turn.now()
        give_up_at = order.unreachable_since + _patience_s(turn)
        if turn.now() < give_up_at and not turn.lease.abort.is_set() and is_there is not False:
            return turn.retry(error)
        turn.give_up_fetching(error)
    return None


def is_still_there(turn: Turn) -> bool:
    return _is_there(turn) is not False


def _is_there(turn: Turn) -> bool | None:
    """Whether the machine may still be running. None if its provider cannot be reached."""
    try:
        machine = sighting.sight(turn) if turn.order.rental else None
    except ProviderError as error:
        return True if isinstance(error, Declined) else None
    return machine is None or machine.state == "running"


def _may_be_our_link(turn: Turn, is_there: bool | None) -> bool:
    """Giving up would then save nothing, since the machine could not be ended either."""
    return is_there is None and not turn.order.stop_reason


def fetch_results(turn: Turn) -> None:
    """After the command: its last checkpoint and its outputs. Raises if worth another try."""
    order, spec = turn.order, turn.spec
    with _holding_off_dead_man(turn):
        if spec.checkpoint and order.end_reason != End.COMPLETED:
            _save_last_checkpoint(turn)
        if spec.outputs and is_last(turn.job, order, spec):
            _fetch_outputs(turn)


def _save_last_checkpoint(turn: Turn) -> None:
    """Raises only if another try may succeed, since the outputs are waiting."""
    order = turn.order
    try:
        pulled = _save_checkpoint(turn, settled=order.exited_cleanly and not order.exit_code)
    except (Hostile, Torn) as error:
        turn.note("warning", f"The job's last save was not stored: {error}")
    except (RemoteError, ServiceError, Superseded, NotSaved):
        raise
    except Exception as error:
        turn.note("warning", f"The job's last save was not stored: {_crash(error)}")
    else:
        if pulled.problem and not pulled.save:
            turn.note("skipped", f"the last save was not stored: {pulled.problem}")


def _fetch_outputs(turn: Turn) -> None:
    order = turn.order
    run, keep_trying = runs.describe(turn), _reconnecting(turn, _patience_s(turn))
    try:
        fetched = turn.host.pull_outputs(turn.runtime.artifacts, order.job_id, run, keep_trying)
    except Hostile as error:
        turn.give_up_fetching(error)
        return
    if fetched.refused:
        names = ", ".join(fetched.refused[:5])
        order.end_detail = brief(f"{order.end_detail}; not fetched: {names}")
        checkpoints.warn_once(
            turn,
            "Some outputs were not fetched, because they are pipes, devices or links that lead "
            f"nowhere or out of the work folder: {names}. Have the job copy such files instead",
        )
    if fetched.missing and order.end_reason == End.COMPLETED:
        order.end_reason = End.OUTPUTS_LOST
        order.end_detail = brief(f"exit code 0, but no output {', '.join(fetched.missing)}")
    if fetched.pointer:
        turn.runtime.artifacts.bucket.sync(fetched.pointer)  # the only other copy is ended next
        turn.note("fetched", f"outputs stored ({fetched.bytes / 1e6:.1f} MB)")
        with turn.commit(lock_queue=True) as session:
            order.fetch_pending = False
            if order.live:
                jobs.change(session, order.job_id, outputs=fetched.pointer)


@contextmanager
def _holding_off_dead_man(turn: Turn) -> Iterator[None]:
    """A long fetch shows that the workers are alive, so the machine must not end itself."""
    grace_s, done = turn.settings.dead_man_grace, threading.Event()
    host = open_host(turn.runtime, turn.order)

    def postpone() -> None:
        while not done.wait(grace_s / 4):
            with suppress(RemoteError):
                host.postpone_self_destruct(grace_s)

    if turn.order.rental:
        threading.Thread(target=postpone, daemon=True).start()
    try:
        yield
    finally:
        done.set()
