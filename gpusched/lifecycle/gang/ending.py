"""Keeps a job's nodes until all have ended, and merges their outputs."""

from contextlib import suppress

from gpusched.artifacts import merging
from gpusched.errors import ServiceError
from gpusched.lifecycle import attempts
from gpusched.lifecycle.context import StepContext, brief
from gpusched.lifecycle.instances import parking, status
from gpusched.lifecycle.transitions import Transition
from gpusched.remote.errors import RemoteError
from gpusched.store import jobs
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState


def await_commands(ctx: StepContext) -> Transition | None:
    """Before a last fetch. The others may still use this node, and decide what to fetch."""
    is_awaiting = any(_is_awaited(ctx, each) for each in ctx.peers)
    if not (is_awaiting or any(each.attempt.end_reason == EndReason.FAILED for each in ctx.peers)):
        return None
    if status.is_running(ctx) is False:
        return parking.resume_if_parked(ctx) or _blame_machine(ctx)
    return _wait(ctx) if is_awaiting else None


def _is_awaited(ctx: StepContext, peer: Order) -> bool:
    """A parked node's GPU may be taken for hours, and only its part of a last save is missed."""
    attempt = ctx.attempt
    if peer.instance.state != InstanceState.PARKED:
        return peer.attempt.end_reason is None
    wants_save = ctx.spec.checkpoint and attempt.end_reason != EndReason.COMPLETED
    is_in_time = ctx.now() - (attempt.ended_at or 0) < ctx.settings.boot_timeout
    return bool(wants_save) and is_in_time and attempt.stop_reason is None


def _blame_machine(ctx: StepContext) -> Transition | None:
    """With some launchers a node's command returns at once, while its machine is still needed."""
    attempt = ctx.attempt
    if attempt.end_reason not in (EndReason.COMPLETED, EndReason.FAILED, EndReason.PEER_ENDED):
        return None
    attempt.end_reason = EndReason.PREEMPTED if ctx.instance.kind == "spot" else EndReason.LOST
    attempt.end_detail = "the machine was lost before the job had ended"
    ctx.note("ending", attempt.end_detail)
    return Transition(InstanceState.TERMINATING)


def hold_for_last_save(ctx: StepContext) -> Transition | None:
    """Rank 0 reads it from all nodes."""
    instance, attempt, allocation = ctx.gang[0]
    is_saving = (
        bool(ctx.spec.checkpoint and ctx.attempt.rank)
        and (instance.state, allocation.state) == (InstanceState.READY, AllocationState.COLLECTING)
        and attempt.end_reason != EndReason.COMPLETED
    )
    return _wait(ctx) if is_saving and status.is_running(ctx) is not False else None


def _wait(ctx: StepContext) -> Transition:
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
