"""Takes in what a machine has uploaded to the bucket: its checkpoints, its log and its results."""

from contextlib import suppress
from dataclasses import replace

from gpusched.billing import metering
from gpusched.errors import ServiceError
from gpusched.lifecycle.allocations import (
    activity,
    agent,
    checkpoints,
    logs,
    metrics,
    results,
    runs,
)
from gpusched.lifecycle.context import StepContext, brief
from gpusched.lifecycle.transitions import Transition
from gpusched.remote.agent.client import AgentClient
from gpusched.remote.agent.inbox import Report
from gpusched.remote.agent.messages import Record, Status
from gpusched.remote.errors import InvalidResponse, RemoteError
from gpusched.remote.host import PulledCheckpoint, PulledOutputs
from gpusched.remote.run_status import MAX_LOG_BYTES, RunStatus, parse_activity, parse_status
from gpusched.store.states import EndReason

_SELF_DESTRUCT_S = 1.5  # from the result's date, which has whole seconds, to the machine's end


def follow(ctx: StepContext, stored_log: int) -> Transition | None:
    """While the command runs. A failure is no reason to stop the job, so it is only recorded."""
    allocation = ctx.allocation
    status, is_running = agent.ask(ctx, stored_log)
    has_news = status is None or status.record.sequence > agent.state(ctx).adopted
    if (has_news or not is_running) and not ctx.take_transfer_slot():
        return ctx.queue_transfer()
    problem = status.record.problem if status else None
    allocation.checkpoint_due_at = ctx.now() + checkpoints.retry_s(ctx)
    try:
        if status and status.error:
            problem = f"the transfer failed ({status.error})"
        if why := _why_given_up(ctx, status, is_running, ctx.settings.unreachable_timeout):
            _fall_back(ctx, why)
            return None
        if has_news:
            _adopt_latest_or_fall_back(ctx)
    except ServiceError as error:
        problem = f"the transfer failed ({error})"
    allocation.checkpoint_problem = brief(problem) if problem else None
    return None


def _why_given_up(
    ctx: StepContext, status: Status | None, is_running: bool, patience_s: float
) -> str | None:
    if status is None or not is_running:
        return "the machine's uploader is no longer running"
    if agent.is_cut_off(ctx, status, patience_s):
        return f"the machine's uploads keep failing ({status.error})"
    return None


def _adopt_latest_or_fall_back(ctx: StepContext) -> None:
    try:
        if report := agent.inbox(ctx).latest():
            _adopt_checkpoint(ctx, report.record)
    except InvalidResponse as error:
        _refuse(ctx, error)
        AgentClient(ctx.host).stop()
        agent.relay(ctx, "the machine's upload was refused")


def _refuse(ctx: StepContext, error: InvalidResponse) -> None:
    words = f"An upload from the machine was refused, because {error}. What was stored is kept"
    checkpoints.warn_once(ctx, words)


def _fall_back(ctx: StepContext, why: str) -> None:
    AgentClient(ctx.host).stop()
    _adopt_latest_or_fall_back(ctx)
    if agent.is_direct(ctx):
        agent.relay(ctx, why)
    ctx.allocation.checkpoint_due_at = ctx.now()


def _adopt_checkpoint(ctx: StepContext, record: Record) -> None:
    adopted, save, job = agent.state(ctx).adopted, record.save, ctx.job
    if not (ctx.spec.checkpoint and ctx.attempt.live and record.sequence > adopted):
        return
    if (found := agent.inbox(ctx).adopt_checkpoint(record, job.id, job.checkpoint)) is None:
        return
    pulled = PulledCheckpoint(found[0], record.moved_bytes, refused=record.refused)
    pulled, ran_s = replace(pulled, total_bytes=found[1]), 0.0
    if save and save.sequence > adopted:
        ran_s = min(save.ran_s, ctx.now() - (ctx.allocation.started_at or 0))
        pulled = replace(pulled, save=save.name, has_other_outputs=save.has_other_outputs)
        pulled = replace(pulled, is_certain=save.is_certain, is_first_file=save.is_first_file)
    agent.update(ctx, adopted=record.sequence)
    results.keep_checkpoint(ctx, pulled, ran_s)


def _adopt_log(ctx: StepContext, record: Record) -> None:
    allocation, inbox = ctx.allocation, agent.inbox(ctx)
    while log := inbox.read_log(offset := allocation.log_offset, record, MAX_LOG_BYTES):
        more = len(log) == MAX_LOG_BYTES and offset + len(log) < record.log_bytes
        logs.append(ctx, RunStatus("exited", elapsed_s=record.elapsed_s, log=log, more_log=more))
        if allocation.log_offset == offset:
            return


def _take_in(ctx: StepContext, record: Record) -> RunStatus:
    """Returns how the command ended, as far as the record knows."""
    allocation = ctx.allocation
    agent.meter(ctx, record)
    sampled = parse_activity(record.activity.encode(errors="replace"))
    report = RunStatus("exited", elapsed_s=record.elapsed_s, activity=sampled)
    if record.metrics_bytes > metrics.Cursor.of(ctx).file_offset:
        metrics.take_file(ctx, *agent.inbox(ctx).read_metrics(), report)
    _adopt_log(ctx, record)
    activity.record(ctx, report)
    elapsed_s = min(record.elapsed_s, ctx.now() - (allocation.started_at or 0))
    allocation.elapsed_s = max(allocation.elapsed_s, elapsed_s, 0.001)
    return _exit_of(record)


def _exit_of(record: Record) -> RunStatus:
    return parse_status(b"lost", b"", record.exit.encode(errors="replace"), b"")


def delivered_exit(ctx: StepContext) -> RunStatus | None:
    """How the command ended, if the machine has delivered its results. Raises ServiceError."""
    if not agent.is_direct(ctx) or ctx.allocation.started_at is None:
        return None
    with suppress(InvalidResponse):  # reported when the order closes
        report = agent.inbox(ctx).result()
        if report and _exit_of(report.record).phase == "exited":
            return _take_in(ctx, report.record)
    return None


def has_reported_exit(ctx: StepContext) -> bool:
    with suppress(InvalidResponse):
        return bool((report := agent.inbox(ctx).latest()) and report.record.exit)
    return False


def collect(ctx: StepContext) -> bool:
    """After the command. True once the results are stored, or are for the worker to fetch."""
    inbox, failure = agent.inbox(ctx), None
    status, is_running = None, False
    try:
        status, is_running = agent.ask(ctx, ctx.allocation.log_offset)
    except RemoteError as error:
        failure = error  # it ends itself once it has delivered, so the bucket is read after this
    try:
        if report := inbox.result():
            if _adopt_result(ctx, report.record):
                agent.update(ctx, is_complete=True)
                ctx.allocation.progress = None
            else:
                agent.relay(ctx, "the machine did not upload the outputs")
            return True
    except InvalidResponse as error:
        _refuse(ctx, error)
        agent.relay(ctx, f"the machine's upload was refused: {error}")
        return True
    if failure:
        raise failure
    if why := _why_given_up(ctx, status, is_running, ctx.settings.last_fetch / 2):
        _fall_back(ctx, why)
    elif agent.stalled_s(ctx) > ctx.settings.output_grace and not (status and status.error):
        _fall_back(ctx, "the machine's upload has stalled")
    return not agent.is_direct(ctx)


def _adopt_result(ctx: StepContext, record: Record) -> bool:
    """Returns whether it has all that is wanted."""
    agent.meter(ctx, record)
    _adopt_checkpoint(ctx, record)
    if not (ctx.spec.outputs and ctx.is_last_attempt()):
        return True
    if record.outputs_problem:
        results.give_up(ctx, record.outputs_problem)
    elif record.has_looked_for_outputs:
        results.keep_outputs(ctx, _adopt_outputs(ctx, record))
    return record.has_looked_for_outputs


def _adopt_outputs(ctx: StepContext, record: Record) -> PulledOutputs:
    return agent.inbox(ctx).adopt_outputs(record, ctx.job.id, runs.describe(ctx).outputs)


def take_leftovers(ctx: StepContext) -> None:
    """Once the machine is gone, for whatever reason. Raises ServiceError."""
    attempt, allocation = ctx.attempt, ctx.allocation
    if not agent.is_direct(ctx) or allocation.started_at is None:
        return
    try:
        if (report := agent.inbox(ctx).latest()) is None:
            return
        _correct_cost(ctx, report)
        if agent.state(ctx).is_complete:
            return
        ended = _take_in(ctx, report.record)
        _adopt_checkpoint(ctx, report.record)
        may_succeed = attempt.end_reason not in (EndReason.COMPLETED, EndReason.CANCELLED)
        if report.is_final and ended.has_succeeded and may_succeed:
            _complete(ctx, report.record)
    except InvalidResponse as error:
        _refuse(ctx, error)
    agent.update(ctx, is_complete=True)


def _complete(ctx: StepContext, record: Record) -> None:
    """The attempt was ended before anyone knew that it had delivered."""
    if record.outputs_problem:
        return
    outputs = _adopt_outputs(ctx, record) if ctx.spec.outputs else PulledOutputs(None)
    ctx.attempt.end_reason, ctx.attempt.end_detail = EndReason.COMPLETED, "exit code 0"
    ctx.allocation.exit_code, ctx.allocation.exited_cleanly = 0, True
    results.keep_outputs(ctx, outputs)


def _correct_cost(ctx: StepContext, report: Report) -> None:
    """The date of its last upload shows about when a machine ended while no worker watched."""
    instance, allocation = ctx.instance, ctx.allocation
    if instance.estimated_stop_at is None or ctx.order.is_packed:  # another job may have run on
        return
    if not report.is_final:
        after_s = agent.heartbeat_s(ctx) / 2
    elif not ctx.provider.self_destruct:
        return
    elif ctx.spec.keep_on_failure and ctx.attempt.end_reason != EndReason.COMPLETED:
        after_s = runs.describe(ctx).self_destruct_after_s
    else:
        after_s = _SELF_DESTRUCT_S + agent.state(ctx).linger_s
    last_up_at = (allocation.started_at or 0) + max(allocation.elapsed_s, report.record.elapsed_s)
    metering.correct_stop(instance, max(report.stored_at + after_s, last_up_at))
