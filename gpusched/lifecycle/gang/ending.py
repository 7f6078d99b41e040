"""Keeps a job's nodes until all have ended, and merges their outputs."""

from contextlib import suppress

from gpusched.artifacts import merging
from gpusched.errors import ServiceError
from gpusched.lifecycle import attempts
from gpusched.lifecycle.context import StepContext, brief
from gpusched.lifecycle.instances import status
from gpusched.lifecycle.transitions import Transition
from gpusched.remote.errors import RemoteError
from gpusched.store import jobs
from gpusched.store.states import AllocationState, EndReason, InstanceState


def await_commands(ctx: StepContext) -> Transition | None:
    """Before a last fetch. What is worth fetching depends on how the other nodes end."""
    if ctx.attempt.end_reason != EndReason.COMPLETED and _others_are_running(ctx):
        return Transition(AllocationState.COLLECTING, ctx.settings.poll_interval, transfer=True)
    return None


def _others_are_running(ctx: StepContext) -> bool:
    """A parked node's command is over, and its GPU may be taken for hours."""
    return any(
        each.attempt.end_reason is None and each.instance.state != InstanceState.PARKED
        for each in ctx.peers
    )


def hold_for_peers(ctx: StepContext) -> Transition | None:
    """On a cluster the nodes end together, and rank 0 reads the last save from all of them."""
    instance, attempt, allocation = ctx.gang[0]
    is_saving = (
        bool(ctx.spec.checkpoint and ctx.attempt.rank)
        and (instance.state, allocation.state) == (InstanceState.READY, AllocationState.COLLECTING)
        and attempt.end_reason != EndReason.COMPLETED
    )
    if not (_others_are_running(ctx) or is_saving) or status.is_running(ctx) is False:
        return None
    grace_s = ctx.settings.dead_man_grace
    if ctx.instance.rental:
        with suppress(RemoteError):
            ctx.host.postpone_self_destruct(grace_s)
    wait_s = min(ctx.settings.poll_interval, grace_s / 4)
    return ctx.again(wait_s, error="waiting for the other nodes")


def conclude(ctx: StepContext) -> Transition | None:
    """For rank 0, once its machine is gone: wait for the others', and store the job's outputs."""
    if ctx.attempt.rank or not ctx.peers:
        return None
    if live := [str(each.attempt.rank) for each in ctx.peers if each.attempt.live]:
        return ctx.again(ctx.settings.poll_interval, f"waiting for node {', '.join(live)} to end")
    if not (ctx.spec.outputs and ctx.is_last_attempt()) or ctx.job.outputs:
        return None
    try:
        _merge_outputs(ctx)
    except ServiceError as error:
        if ctx.attempt.stop_reason != EndReason.CANCELLED:
            return ctx.retry(error)
        attempts.lose_outputs(ctx.attempt, ctx.spec, brief(str(error)))
    return None


def _merge_outputs(ctx: StepContext) -> None:
    """An output is missing only if no node has it."""
    attempt, artifacts = ctx.attempt, ctx.runtime.artifacts
    fetched = [(each, found) for each in ctx.gang if (found := each.allocation.outputs)]
    missing = [r.src for r in ctx.spec.outputs if all(r.src in f["missing"] for _, f in fetched)]
    if missing and attempts.deciding(ctx.gang).attempt.end_reason == EndReason.COMPLETED:
        attempt.end_reason = EndReason.OUTPUTS_LOST
        attempt.end_detail = brief(f"exit code 0, but no node has the output {', '.join(missing)}")
    parts = [
        merging.Part(o.attempt.rank, artifacts.read_manifest(at), o.attempt.created_at)
        for o, found in fetched
        if (at := found["pointer"])
    ]
    if not parts:
        return
    entries, moved = merging.merge(parts)
    pointer = artifacts.new_outputs(ctx.job.id)
    artifacts.commit(pointer, entries)
    artifacts.bucket.sync(pointer)
    if moved:
        ctx.note("merged", f"several nodes wrote the same outputs; see {', '.join(moved[:5])}")
    with ctx.commit(lock_queue=True) as session:
        if attempt.live:
            jobs.change(session, attempt.job_id, outputs=pointer)
    ctx.job.outputs = pointer
