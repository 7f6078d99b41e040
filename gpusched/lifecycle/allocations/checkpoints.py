"""What is known about a job's checkpoint, and telling the user when it does not protect the job."""

from typing import NamedTuple

from gpusched.lifecycle.context import StepContext, brief
from gpusched.remote.checkpoints.pull import NO_NEW_SAVE, PulledCheckpoint
from gpusched.runtime import Runtime
from gpusched.store import checkpoints, events
from gpusched.store.models import Allocation, Job
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState

_USE_A_MARKER = (
    "Have the job write one file last in each save, and name that file in checkpoint_marker"
)


class LastSave(NamedTuple):
    """The newest save in a job's checkpoint. Stored as `Job.checkpoint_details`."""

    name: str
    saved_at: float  # when the job wrote it
    is_certain: bool
    has_other_outputs: bool
    total_bytes: int = 0  # of the whole checkpoint


def last_save(job: Job) -> LastSave | None:
    return LastSave(**job.checkpoint_details) if job.checkpoint and job.checkpoint_details else None


def retry_s(ctx: StepContext) -> float:
    """How soon to try again after finding nothing to store."""
    every_s = ctx.spec.checkpoint_every
    return min(every_s, max(every_s / 10, ctx.settings.poll_interval))


def expect_save(ctx: StepContext, since: float) -> None:
    """Allow two intervals, and the time to notice a save that comes at their very end."""
    noticing_s = retry_s(ctx) + ctx.settings.poll_interval + ctx.settings.checkpoint_quiet
    ctx.allocation.checkpoint_overdue_at = since + 2 * ctx.spec.checkpoint_every + noticing_s


def work_at_risk_s(job: Job, order: Order, now: float) -> float | None:
    """The running time that a preemption would lose now. None unless the command is running."""
    _, attempt, allocation = order
    is_running = allocation.state in (AllocationState.RUNNING, AllocationState.STOPPING)
    if not (is_running and attempt.live and allocation.started_at and allocation.elapsed_s):
        return None
    return max(attempt.base_work_s + now - allocation.started_at - job.saved_work_s, 0)


def unsaved_warning(job: Job, order: Order, now: float) -> str | None:
    overdue_at, at_risk_s = order.allocation.checkpoint_overdue_at, work_at_risk_s(job, order, now)
    if overdue_at is None or now < overdue_at or at_risk_s is None:
        return None
    return (
        f"This job is not being saved: {_cause(order.allocation, now)}. "
        f"A preemption now would lose {duration_in_words(at_risk_s)} of work"
    )


def _cause(allocation: Allocation, now: float) -> str:
    is_late = now > (allocation.checkpoint_due_at or now) + 60
    if is_late or allocation.checkpoint_problem is None:
        waiting = "its checkpoint is still being transferred, or waits for a worker"
        return allocation.last_error or waiting
    return allocation.checkpoint_problem


def duration_in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def warn_of_unsaved(runtime: Runtime) -> None:
    """Record one event for each stretch without a save. It runs apart from any transfer."""
    now = runtime.now()
    with runtime.db.read() as session:
        # A job that simply saves seldom is told so once, not after each of its saves.
        overdue = checkpoints.newly_overdue(session, now, warn_once_of=NO_NEW_SAVE)
    for order, job in overdue:
        if warning := unsaved_warning(job, order, now):
            with runtime.db.write() as session:
                checkpoints.mark_warned(session, order.id, now)
                events.record(session, now, "unsaved", brief(warning), job.id, order.id)


def note_once(ctx: StepContext, kind: str, message: str) -> None:
    with ctx.runtime.db.read() as session:
        is_new = ctx.as_noted(message) not in events.messages(session, ctx.job.id, kind)
    if is_new and not ctx.has_noted(kind, message):
        ctx.note(kind, message)


def warn_once(ctx: StepContext, message: str) -> None:
    note_once(ctx, "warning", message)


def warn_about_pull(ctx: StepContext, pulled: PulledCheckpoint) -> None:
    if pulled.refused:
        warn_once(
            ctx,
            f"{pulled.refused[0]} is left out of the checkpoint, because it is a pipe, a device or "
            "a link that leads out of the checkpoint folder. Put the file itself there",
        )
    if pulled.clash:
        warn_once(
            ctx,
            "Several nodes write the same file in their checkpoint folders, and only that of the "
            "lowest rank is stored. If they differ, put the rank in the file's name",
        )
    if pulled.may_mix_steps:
        warn_once(
            ctx,
            "The nodes do not save to a folder that is named for the step, so a checkpoint may mix "
            "parts of different steps. Have them save to a new folder each time, such as step-100",
        )
    if pulled.save and not pulled.is_certain and not pulled.is_first_file:
        warn_once(
            ctx,
            "gpusched cannot tell when this job has finished a save, so it stores the files once "
            f"they stop changing, and may store half a save. {_USE_A_MARKER}",
        )


def warn_about_resume(ctx: StepContext) -> None:
    if (save := last_save(ctx.job)) is None:
        return
    if not save.is_certain:
        warn_once(
            ctx,
            f"The job resumes from {save.name}, and gpusched cannot tell whether that save was "
            f"finished. {_USE_A_MARKER}",
        )
    if save.has_other_outputs:
        warn_once(
            ctx,
            "Outputs that an earlier attempt wrote outside the checkpoint folder, such as "
            "TensorBoard logs, were lost with its machine. To keep them, have the job write them "
            f"inside {ctx.spec.checkpoint}/ and list that path in outputs",
        )
