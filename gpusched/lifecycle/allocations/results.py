"""Makes a stored checkpoint or set of outputs the job's own, whichever route it came by."""

from contextlib import suppress

from gpusched.errors import ServiceError
from gpusched.lifecycle import attempts
from gpusched.lifecycle.allocations import checkpoints
from gpusched.lifecycle.context import StepContext, brief
from gpusched.remote.host import PulledCheckpoint, PulledOutputs
from gpusched.store import jobs
from gpusched.store.states import AllocationState, EndReason
from gpusched.text import one_line


def keep_checkpoint(ctx: StepContext, pulled: PulledCheckpoint, ran_s: float) -> None:
    """`ran_s` is how long the command had run when it wrote `pulled.save`."""
    attempt, job, artifacts = ctx.attempt, ctx.job, ctx.runtime.artifacts
    checkpoints.warn_about_pull(ctx, pulled)
    if pulled.pointer is None:
        return
    artifacts.bucket.sync(pulled.pointer)
    work_s, details = job.saved_work_s, job.checkpoint_details
    if pulled.save:
        name, saved_at = one_line(pulled.save), (ctx.allocation.started_at or 0) + ran_s
        work_s = max(work_s, attempt.base_work_s + ran_s)
        facts = pulled.is_certain, pulled.has_other_outputs, pulled.total_bytes
        details, attempt.progressed = checkpoints.LastSave(name, saved_at, *facts)._asdict(), True
        checkpoints.expect_save(ctx, ctx.now())
        ctx.note("checkpoint", f"checkpoint saved: {name} ({pulled.bytes / 1e6:.1f} MB moved)")
    with ctx.commit(lock_queue=True) as session:
        if not attempt.live:
            return  # the job's next attempt owns the checkpoint
        jobs.save_checkpoint(session, job.id, pulled.pointer, work_s)
        jobs.change(session, job.id, checkpoint_details=details)
    job.previous_checkpoint, job.checkpoint = job.checkpoint, pulled.pointer
    job.saved_work_s, job.checkpoint_details = work_s, details
    with suppress(ServiceError):
        kept = [each for each in (job.checkpoint, job.previous_checkpoint) if each]
        artifacts.prune_checkpoints(job.id, kept)


def keep_outputs(ctx: StepContext, fetched: PulledOutputs) -> None:
    attempt = ctx.attempt
    if fetched.refused:
        names = ", ".join(fetched.refused[:5])
        attempt.end_detail = brief(f"{attempt.end_detail}; not fetched: {names}")
        checkpoints.warn_once(
            ctx,
            "Some outputs were not fetched, because they are pipes, devices or links that lead "
            f"nowhere or out of the work folder: {names}. Have the job copy such files instead",
        )
    if ctx.peers:
        ctx.allocation.outputs = {"pointer": fetched.pointer, "missing": fetched.missing}
    elif fetched.missing and attempt.end_reason == EndReason.COMPLETED:
        attempt.end_reason = EndReason.OUTPUTS_LOST
        attempt.end_detail = brief(f"exit code 0, but no output {', '.join(fetched.missing)}")
    if fetched.pointer:
        ctx.runtime.artifacts.bucket.sync(fetched.pointer)  # the only other copy is ended next
        ctx.note("fetched", f"outputs stored ({fetched.bytes / 1e6:.1f} MB)")
        with ctx.commit(lock_queue=True) as session:
            if ctx.allocation.state == AllocationState.COLLECTING:
                ctx.allocation.state = AllocationState.HELD
            if attempt.live and not ctx.peers:
                jobs.change(session, attempt.job_id, outputs=fetched.pointer)
        if not ctx.peers:
            ctx.job.outputs = fetched.pointer


def give_up(ctx: StepContext, cause: Exception | str) -> None:
    """Stop fetching. A job that would count as completed has then lost its outputs."""
    ctx.allocation.state = AllocationState.HELD
    if not attempts.lose_outputs(ctx.attempt, ctx.spec, brief(str(cause))):
        ctx.note("warning", f"the last fetch was given up: {cause}")
