"""monitor_order: upload, start, watch and checkpoint, until the run ends one way or another."""

from contextlib import suppress
from functools import partial

from gpusched.errors import ServiceError
from gpusched.lifecycle import checkpoints, fetching, limits, masking, review, runs, sighting
from gpusched.lifecycle.endings import End
from gpusched.lifecycle.funding import budget_reached
from gpusched.lifecycle.runtime import Runtime
from gpusched.lifecycle.turn import MONITOR, Next, Turn
from gpusched.providers.base import Declined, Machine, ProviderError
from gpusched.remote.bucket import Missing
from gpusched.remote.checkpoints.survey import SIGNALLED
from gpusched.remote.errors import Aborted, DiskFull, Hostile, HostKeyChanged, RemoteError
from gpusched.remote.host import Look
from gpusched.settings import SECRET_PREFIX, job_secrets
from gpusched.store import orders

LOOK_EVERY = 0.02  # of a run's age, which bounds what a finished machine wastes before we see it
PAST_ANY_LOG = 1 << 50


def monitor_order(turn: Turn) -> Next:
    order = turn.order
    is_queued = order.machine_state == "queued" and order.started_at is not None
    machine = _ask_provider(turn) if order.changed_at or order.absent_since or is_queued else None
    # A pool keeps the order's folder, so there the exit code is read before any verdict.
    needs_folder = not order.rental and order.started_at is not None
    if machine and not needs_folder and (ending := sighting.verdict(turn, machine)):
        return ending
    try:
        following = _start(turn) if order.started_at is None else _watch(turn, machine)
    except Aborted as error:
        return turn.retry(error)
    except HostKeyChanged as error:
        return _ask_for_verdict(turn) or sighting.bad_host(turn, str(error))
    except (DiskFull, Hostile) as error:
        return turn.end(
            End.FAILED, f"disk full: {error}" if isinstance(error, DiskFull) else str(error)
        )
    except RemoteError as error:
        return _unreachable(turn, error)
    if order.started_at is not None:  # before that, waiting for a transfer slot proves nothing
        order.unreachable_since = None
    return following


def _ask_provider(turn: Turn) -> Machine | None:
    with suppress(ProviderError):
        return sighting.sight(turn)
    return None


def _ask_for_verdict(turn: Turn) -> Next | None:
    machine = _ask_provider(turn)
    return sighting.verdict(turn, machine) if machine else None


def _unreachable(turn: Turn, error: RemoteError) -> Next:
    """Unknown, for a bounded time: the job may be running well behind a broken link."""
    order = turn.order
    try:
        machine = sighting.sight(turn)
    except ProviderError as failure:
        machine = None
        if order.rental and not order.stop_reason and not isinstance(failure, Declined):
            # The broken link may be ours, and giving up would save nothing without the provider.
            order.unreachable_since = None
            return turn.retry(error)
    if machine and (ending := sighting.verdict(turn, machine)):
        return ending
    order.unreachable_since = order.unreachable_since or turn.now()
    if order.stop_reason:
        return turn.end_as_asked(reachable=False)
    silent_s = turn.now() - order.unreachable_since
    if silent_s > turn.settings.unreachable_timeout:
        return sighting.bad_host(turn, f"unreachable for {silent_s:.0f} s: {error}", End.LOST)
    return turn.retry(error)


def _start(turn: Turn) -> Next:
    order, job, runtime = turn.order, turn.job, turn.runtime
    if order.stop_reason:
        return turn.end_as_asked()
    try:
        run = runs.prepare(turn)
    except KeyError as name:
        return turn.end(End.INVALID, f"{SECRET_PREFIX}{name.args[0]} is not set on the worker")
    except OSError as error:
        return turn.end(End.INVALID, f"cannot read {error.filename}: {error.strerror}")
    if (job.checkpoint or (job.inputs and not run.workdir)) and not turn.may_transfer():
        return turn.queue_transfer()
    turn.lease.patience_s = 0
    try:
        turn.host.stage(run, runtime.artifacts, job.inputs, job.checkpoint)
    except Missing as error:
        return turn.end_unstored(error)
    except ServiceError as error:
        if turn.now() - (order.held_from or order.created_at) > limits.boot_timeout_s(turn):
            return turn.end(End.ERROR, str(error))
        return turn.retry(error)

    # Committed first: no command starts for an order that is cancelled or no longer ours.
    with turn.commit():
        if not order.stop_reason:
            order.started_at, order.base_work_s = turn.now(), job.saved_work_s
            order.checkpoint_due_at = order.started_at + turn.spec.checkpoint_every
    if order.stop_reason:
        return turn.end_as_asked()
    turn.host.start(partial(_wake, runtime, order.id))
    if turn.access.scheduled:
        turn.note("submitted", f"waiting in the queue of {order.provider}")
    else:
        _note_start(turn)
    if turn.order.provider == "local" and order.followed_until < turn.now():
        return Next(MONITOR, 2 * turn.settings.poll_interval)  # its exit wakes it
    # A first look comes soon, since most broken commands fail at once.
    return Next(MONITOR, min(1, turn.settings.poll_interval))


def _note_start(turn: Turn) -> None:
    resumed = ", from its checkpoint" if turn.job.checkpoint else ""
    turn.note("started", f"attempt {turn.order.attempt} started on {turn.order.provider}{resumed}")
    checkpoints.warn_about_resume(turn)


def _wake(runtime: Runtime, order_id: str) -> None:
    with suppress(ServiceError):  # the next look sees the exit anyway
        with runtime.db.write() as session:
            hints = orders.wake(session, [order_id], runtime.now())
        runtime.send_steps(hints)


def _watch(turn: Turn, machine: Machine | None) -> Next:
    order = turn.order
    look = turn.host.look(order.log_offset, limits.runner_limit_s(turn))
    more_log = _store_log(turn, look)
    if turn.access.scheduled and look.phase in ("running", "exited") and not order.elapsed_s:
        order.started_at = turn.now() - look.elapsed_s  # the wait in the queue was no run time
        _note_start(turn)
    if look.phase in ("running", "exited"):
        order.elapsed_s = max(order.elapsed_s, look.elapsed_s, 0.001)

    if look.phase == "exited":
        return Next(MONITOR) if more_log else _exited(turn, look)
    if machine and (ending := sighting.verdict(turn, machine)):
        return ending
    if look.phase == "lost" and turn.access.scheduled and not order.stop_reason:
        # The batch job ends with its runner, and only then does the cluster say why.
        return _ask_for_verdict(turn) or turn.retry("waiting for the cluster's word")
    if look.phase == "lost" or (look.phase == "new" and order.elapsed_s):  # or its disk was wiped
        return _ask_for_verdict(turn) or turn.end(
            End.LOST, "the command died and left no exit code"
        )
    if order.stop_reason:
        return _stop(turn) if look.phase == "running" else turn.end_as_asked(reachable=False)
    if look.phase == "new":
        turn.host.start(partial(_wake, turn.runtime, order.id))
    elif look.phase == "running" and (following := _tend(turn)):
        return following
    held_by = machine.detail if machine and machine.state == "queued" else None
    return Next(MONITOR, 0 if more_log else _next_look_s(turn), trouble=held_by)


def _store_log(turn: Turn, look: Look) -> bool:
    """Whether more is to be read at once."""
    order, most = turn.order, turn.settings.max_log_gb * 1e9
    if not look.log or order.log_offset >= PAST_ANY_LOG:
        return False
    log = look.log
    if turn.spec.secrets:
        values = [value for name, value in job_secrets().items() if name in turn.spec.secrets]
        log = masking.mask(log, values, is_last=look.phase != "running" and not look.more_log)
    is_full = order.log_offset + len(log) >= most
    notice = b"\n[gpusched: the log passed GPUSCHED_MAX_LOG_GB; the rest is not kept]\n"
    try:
        text = log + notice if is_full else log
        turn.runtime.artifacts.append_log(order.job_id, order.attempt, order.log_offset, text)
    except ServiceError:
        return False  # read again next time; a log is no reason to keep a machine
    order.log_offset = PAST_ANY_LOG if is_full else order.log_offset + len(log)
    return look.more_log and not is_full


def _exited(turn: Turn, look: Look) -> Next:
    order, code = turn.order, look.exit_code
    order.exit_code = code
    # A command that a signal or a full disk cut short may have left its files half written.
    cut_short = look.killed or look.cause == "disk full" or code is None or code >= SIGNALLED
    order.exited_cleanly = not cut_short
    if look.cause == "stopped":
        if order.stop_reason:
            return turn.end_as_asked()
        return turn.end(End.LOST, "the command was stopped on the machine")
    if look.cause == "time":
        return _out_of_time(turn)
    if look.cause == "deleted":
        return turn.end(End.FAILED, "the command deleted gpusched's own folder on the machine")
    if code == 0 and look.cause != "setup":
        return turn.end(End.COMPLETED, "exit code 0")
    if look.cause == "disk full":
        return turn.end(End.FAILED, "disk full; raise disk_gb")
    what = "setup" if look.cause == "setup" else "the command"
    return turn.end(End.FAILED, f"{what} exited with code {code}")


def _out_of_time(turn: Turn) -> Next:
    order, left_s = turn.order, limits.runtime_left_s(turn)
    if order.funded_by and (left_s is None or order.elapsed_s < left_s - 1):
        return turn.end(End.BUDGET, budget_reached(order))
    return turn.end(End.TIMEOUT, "stopped at max_runtime")


def _stop(turn: Turn) -> Next:
    """SIGTERM and a grace period, so that the command can write a last checkpoint."""
    order, settings = turn.order, turn.settings
    if order.stop_sent_at is None:
        # A command that SIGTERM simply kills leaves files that cannot be trusted afterwards.
        worth_saving = turn.spec.checkpoint and order.stop_reason != End.CANCELLED
        if worth_saving and turn.now() < (order.stop_asked_at or 0) + settings.last_fetch / 2:
            if not turn.may_transfer():
                return turn.queue_transfer()
            turn.lease.patience_s = settings.last_fetch / 2
            fetching.save_running_checkpoint(turn)
            turn.lease.patience_s = float("inf")
            turn.lease.abort.clear()
        turn.host.stop()
        order.stop_sent_at = turn.now()
    waited_s = turn.now() - order.stop_sent_at
    if waited_s > settings.stop_grace + 10:
        return turn.end_as_asked()
    return Next(MONITOR, min(max(waited_s, 0.3), 3))


def _tend(turn: Turn) -> Next | None:
    """What a running job needs besides being looked at."""
    order, now = turn.order, turn.now()
    limit_s = limits.runner_limit_s(turn)
    limit_at = None if limit_s is None else (order.started_at or now) + limit_s
    # The runner enforces the limit, but it runs on a stranger's machine.
    if limit_at is not None and now > limit_at + turn.runtime.wind_down_s:
        order.elapsed_s = max(order.elapsed_s, limit_s or 0)
        return _out_of_time(turn)
    if turn.spec.checkpoint and order.checkpoint_overdue_at is None:
        checkpoints.expect_save(turn, now)
    if turn.spec.checkpoint and now >= (order.checkpoint_due_at or 0):
        if not turn.may_transfer():
            return turn.queue_transfer()
        turn.lease.patience_s = 0
        wait_s = fetching.save_running_checkpoint(turn)
        order.checkpoint_due_at = turn.now() + wait_s
        if order.rental and order.machine_state != "running":
            return _ask_for_verdict(turn)  # it was lost in mid-transfer
    if turn.spec.checkpoint and limit_at is not None and limit_s:
        last_chance_at = limit_at - min(turn.runtime.wind_down_s, limit_s / 4)
        if now < last_chance_at:
            order.checkpoint_due_at = min(order.checkpoint_due_at or now, last_chance_at)
    if order.rental:
        review.review(turn)
    return None


def _next_look_s(turn: Turn) -> float:
    order, settings, now = turn.order, turn.settings, turn.now()
    age_s = now - (order.started_at or now)
    if order.followed_until > now or order.changed_at or order.absent_since:
        return min(settings.poll_interval, 1 if order.followed_until > now else 3)
    waits = [max(settings.poll_interval, min(age_s * LOOK_EVERY, settings.max_look_interval))]
    if turn.spec.checkpoint and order.elapsed_s:
        waits.append((order.checkpoint_due_at or now) - now)
    if review.is_wanted(turn):
        waits.append(settings.scan_interval)
    if (limit_s := limits.runner_limit_s(turn)) is not None and order.elapsed_s:
        # Halving the wait passes a renewed limit on before the runner acts on the old one.
        waits.append(max((limit_s - age_s) / 2, 1))
    return max(min(waits), 0.2)
