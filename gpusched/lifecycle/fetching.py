"""Bringing checkpoints and outputs from a machine into the artifact store."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpusched.errors import ServiceError
from gpusched.lifecycle import runs, sighting
from gpusched.lifecycle.endings import End, is_last
from gpusched.lifecycle.turn import Next, Turn, brief, open_host
from gpusched.providers.base import ProviderError
from gpusched.remote.errors import Hostile, RemoteError
from gpusched.store import jobs


def save_running_checkpoint(turn: Turn) -> bool:
    """Whether the store now has the folder's state. Failing is no reason to stop the job."""
    try:
        return _save_checkpoint(turn, settled=False)
    except (RemoteError, ServiceError) as error:
        turn.note("warning", f"the checkpoint was not saved: {error}")
        return False


def _save_checkpoint(turn: Turn, *, settled: bool) -> bool:
    order, job, artifacts = turn.order, turn.job, turn.runtime.artifacts
    pulled = turn.host.pull_checkpoint(
        artifacts, job.id, runs.describe(turn), job.checkpoint, settled
    )
    if pulled.pointer is None:
        return not pulled.busy
    artifacts.bucket.sync(pulled.pointer)
    order.progressed = True
    turn.note("checkpoint", f"checkpoint saved ({pulled.bytes / 1e6:.1f} MB moved)")
    with turn.commit(lock_queue=True) as session:
        if not order.live:
            return False  # the job has moved on, and its new machine owns the checkpoint
        jobs.save_checkpoint(session, job.id, pulled.pointer, order.base_work_s + order.elapsed_s)
    job.previous_checkpoint, job.checkpoint = job.checkpoint, pulled.pointer
    with suppress(ServiceError):
        artifacts.prune_checkpoints(
            job.id, [p for p in (job.checkpoint, job.previous_checkpoint) if p]
        )
    return True


def fetch_after_end(turn: Turn) -> Next | None:
    order, settings = turn.order, turn.settings
    if not order.fetch_pending:
        return None
    succeeded = order.end_reason == End.COMPLETED
    give_up_at = (order.ended_at or 0) + (
        settings.output_grace if succeeded else settings.last_fetch
    )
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
        if turn.now() < give_up_at and not turn.lease.abort.is_set() and is_still_there(turn):
            return turn.retry(error)
        turn.give_up_fetching(error)
    return None


def is_still_there(turn: Turn) -> bool:
    with suppress(ProviderError):
        machine = sighting.sight(turn) if turn.order.rental else None
        return machine is None or machine.state == "running"
    return True


def fetch_results(turn: Turn) -> None:
    """After the command: its last checkpoint and its outputs. Raises if worth another try."""
    order, spec = turn.order, turn.spec
    can_be_trusted = order.exited_cleanly or spec.checkpoint_marker
    with _holding_off_dead_man(turn):
        if spec.checkpoint and order.end_reason != End.COMPLETED and can_be_trusted:
            with suppress(Hostile):
                _save_checkpoint(turn, settled=order.exited_cleanly)
        if spec.outputs and is_last(turn.job, order, spec):
            _fetch_outputs(turn)


def _fetch_outputs(turn: Turn) -> None:
    order = turn.order
    try:
        fetched = turn.host.pull_outputs(turn.runtime.artifacts, order.job_id, runs.describe(turn))
    except Hostile as error:
        turn.give_up_fetching(error)
        return
    if fetched.refused:
        left = f"not fetched, being links out of the folder or devices: {fetched.refused[:5]}"
        order.end_detail = brief(f"{order.end_detail}; {left}")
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
