"""Clears an ended order off its machine, which stays for other jobs."""

from gpusched.errors import ServiceError
from gpusched.lifecycle import attempts, transitions
from gpusched.lifecycle.allocations import closing, job_inputs
from gpusched.lifecycle.context import StepContext, brief
from gpusched.lifecycle.instances import sharing, status
from gpusched.lifecycle.transitions import Transition
from gpusched.remote import probes
from gpusched.remote.errors import RemoteError
from gpusched.remote.host import Vacating
from gpusched.store import orders, steps
from gpusched.store.states import EndReason, InstanceState

MOST_RETRIES = 2


def clean_and_leave(ctx: StepContext) -> Transition | None:
    """A machine that cannot be cleaned is ended, as soon as no other job is at work on it."""
    instance = ctx.instance
    with ctx.runtime.db.read() as session:
        is_last = not orders.beside(session, ctx.order)
    if instance.changed_at or instance.absent_since or ctx.row.retry_count:
        status.try_poll(ctx)
    if instance.machine_state != "running":
        return _give_up(ctx, "its machine has stopped")
    if is_last and instance.reuse_key is None:
        return Transition(InstanceState.TERMINATING)
    try:
        problem = ctx.host.vacate(_vacating(ctx, is_last)) or (is_last and _broken(ctx))
    except RemoteError as error:
        return ctx.retry(error) if ctx.row.retry_count < MOST_RETRIES else _give_up(ctx, error)
    if problem:
        _bar_reuse(ctx, problem)
    if ctx.attempt.live and (waiting := closing.finish_results(ctx)):
        return Transition(InstanceState.TERMINATING) if is_last and waiting.error else waiting
    return _leave(ctx)


def _vacating(ctx: StepContext, is_last: bool) -> Vacating:
    spec, job = ctx.spec, ctx.job
    try:
        outputs = job_inputs.worth_keeping(ctx)
    except ServiceError:
        outputs = []
    return Vacating(
        gpus=ctx.allocation.gpus,
        checks_gpus=bool(spec.gpu_count and spec.placement.probe_gpu),
        idle_s=spec.keep_warm + ctx.settings.dead_man_grace if is_last else None,
        outputs=outputs,
        outputs_for=job.group_id or job.id,
    )


def _broken(ctx: StepContext) -> str | None:
    """The machine may be why the command failed."""
    if ctx.attempt.end_reason != EndReason.FAILED:
        return None
    report = probes.probe_machine(ctx.host, ctx.spec, ctx.offer, ctx.spec.placement.probe_timeout_s)
    if report.broken:
        ctx.remember("broken", 1)
    return report.broken


def _bar_reuse(ctx: StepContext, why: Exception | str) -> None:
    if ctx.instance.reuse_key is not None:
        ctx.note("not reused", f"the machine takes no further job: {why}")
        with ctx.commit():
            ctx.instance.reuse_key = None


def _give_up(ctx: StepContext, why: Exception | str) -> Transition:
    _bar_reuse(ctx, why)
    return Transition(
        InstanceState.TERMINATING, error=brief(f"its processes are not proven gone: {why}")
    )


def _leave(ctx: StepContext) -> Transition | None:
    instance, attempt, _ = ctx.order
    most, messages = ctx.settings.max_losses, []
    if attempt.live:
        closing.learn(ctx)
    with ctx.commit(lock_queue=True) as session:
        now = ctx.now()
        if orders.lock_beside(session, ctx.order):
            sharing.close_early(session, ctx.order, now, most, _needed_until(ctx))
        else:
            is_kept = instance.reuse_key is not None
            if is_kept and attempt.live:
                attempts.release(session, ctx.order, now, most)
            if is_kept:
                instance.idle_since, instance.idle_until = now, now + ctx.spec.keep_warm
            first_look_at = now + min(1, ctx.settings.poll_interval) * is_kept
            state = InstanceState.IDLE if is_kept else InstanceState.TERMINATING
            transitions.enter(ctx.order, state, first_look_at)
            messages.append(steps.message(ctx.order))
    ctx.runtime.ask_for_match()
    ctx.runtime.send_steps(messages)
    if not attempt.live:
        closing.clear_inbox(ctx)
    return None


def _needed_until(ctx: StepContext) -> float | None:
    """A job that ended while no worker was up does not pay for the time that the others ran on."""
    allocation = ctx.allocation
    exited_at = (allocation.started_at or 0) + allocation.elapsed_s
    unseen_s = (ctx.attempt.ended_at or 0) - exited_at
    is_late = allocation.exit_code is not None and unseen_s > ctx.settings.poll_interval
    return ctx.now() - unseen_s if is_late else None
