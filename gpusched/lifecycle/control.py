"""What users do to jobs and machines that exist, apart from retrying them."""

from collections.abc import Sequence

from gpusched.errors import InputError
from gpusched.lifecycle import attempts
from gpusched.lifecycle.instances import sharing
from gpusched.runtime import Runtime
from gpusched.scheduler import queue
from gpusched.store import curves, events, jobs, orders, steps
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState, JobStatus
from gpusched.store.steps import StepMessage


def cancel(runtime: Runtime, target: str, *, force: bool) -> list[str]:
    """A running job stays `running` until its machine is gone, unless forced."""
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        now, reason = runtime.now(), runtime.actor.signed("cancelled")
        cancelled = list(jobs.cancel_childless(session, [target], reason, now))
        events.record_for_each(session, now, "cancelled", reason, cancelled)
        for job in jobs.members(session, [target], "pending"):
            queue.finish(session, job, JobStatus.CANCELLED, reason, now)
            cancelled.append(job.id)
        unclosed, most = orders.lock_unclosed(session, [target]), runtime.settings.max_losses
        live = [order for order in unclosed if order.attempt.live]
        stopping = [order.attempt.job_id for order in live]
        asked = runtime.actor.signed("asked to cancel")
        events.record_for_each(session, now, "cancelling", asked, stopping)
        messages = _end_idle([o for o in unclosed if o.instance.state == InstanceState.IDLE], now)
        for order in live:
            is_waiting = order.allocation.state == AllocationState.PENDING
            if is_waiting and order.instance.holder_id != order.id:  # for a boot that others need
                order.attempt.end_reason, order.attempt.ended_at = EndReason.CANCELLED, now
                sharing.close_early(session, order, now, most)
            elif force:
                detail = "cancelled by force; the teardown goes on"
                messages += attempts.abandon(session, order, EndReason.CANCELLED, detail, now, most)
            else:
                messages += steps.ask_to_stop([order], EndReason.CANCELLED, "cancelled", now)
    runtime.send_steps(messages)
    return cancelled + stopping


def _end_idle(idle: Sequence[Order], now: float) -> list[StepMessage]:
    for order in idle:
        order.instance.reuse_key = None
    return steps.wake(idle, now)


def end_machine(runtime: Runtime, instance_id: str) -> list[str]:
    """End a rental. Its jobs are stopped and wait for another. Returns their ids."""
    with runtime.db.write() as session:
        on_it, now = orders.lock_on_instances(session, [instance_id]), runtime.now()
        live = [order for order in on_it if order.attempt.live]
        if live and live[0].instance.state == InstanceState.PARKED:
            raise InputError(
                f"{instance_id} holds the results of {live[0].attempt.job_id}; to give them up,"
                " cancel that job"
            )
        messages = _end_idle(on_it, now) if not live else []
        for order in live:
            order.instance.reuse_key = None
            # A command that has ended is left to deliver its results.
            is_over = order.attempt.end_reason and order.allocation.state != AllocationState.HELD
            if order.attempt.stop_reason is None and not is_over:
                why = f"moving: its machine was ended by {runtime.actor.called}"
                messages += steps.ask_to_stop([order], EndReason.MOVED, why, now)
    runtime.send_steps(messages)
    return [order.attempt.job_id for order in live]


def remove(runtime: Runtime, target: str) -> list[str]:
    """Hide jobs and delete their artifacts. Their orders stay, and with them their costs."""
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        if live := orders.unclosed(session, [target]):
            raise InputError(f"{live[0].attempt.job_id} still has a machine; cancel it first")
        inside = {job.id for job in jobs.members(session, [target])}
        for job_id in jobs.with_awaited_outputs(session, [target]):
            readers = [each.id for each in jobs.unfinished_children(session, job_id)]
            if outside := [each for each in readers if each not in inside]:
                raise InputError(
                    f"{outside[0]} still needs the outputs of {job_id}; cancel it first"
                )
        removed, now = jobs.members(session, [target]), runtime.now()
        for job in removed:
            queue.finish(session, job, JobStatus.CANCELLED, "removed", now)
        for job in removed:
            job.removed = True
            events.forget_job(session, job.id)
            curves.forget(session, job.id)
        if runtime.actor.is_user:
            events.record(session, now, "removed", runtime.actor.signed(f"{target} was removed"))
    for job in removed:
        prune_job(runtime, job.id)
    return [job.id for job in removed]


def prune_job(runtime: Runtime, job_id: str) -> None:
    """Delete an ended job's artifacts, and its inputs if no other job uses them."""
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        job = jobs.get(session, job_id)
        if job.status not in jobs.ENDED or jobs.with_awaited_outputs(session, [job_id]):
            return  # retried or named as an input meanwhile
        job.pruned, job.checkpoint, job.previous_checkpoint, job.outputs = True, None, None, None
        session.flush()
        inputs = job.inputs if job.inputs and not jobs.inputs_in_use(session, job.inputs) else None
    runtime.artifacts.remove_job(job_id)
    if inputs:
        runtime.artifacts.remove(inputs)
