"""Collects a running job's log into the artifact store."""

from gpusched.errors import ServiceError
from gpusched.lifecycle import job_secrets
from gpusched.lifecycle.allocations import masking, metrics
from gpusched.lifecycle.context import StepContext
from gpusched.remote.host import RunStatus

PAST_ANY_LOG = 1 << 50  # the offset of a log that has reached its limit


def store(ctx: StepContext, report: RunStatus) -> bool:
    """Store the part of the log that a poll has read. Returns whether more is waiting."""
    try:
        return append(ctx, report)
    except ServiceError:
        return False  # read again next time; a log is no reason to keep a machine


def append(ctx: StepContext, report: RunStatus) -> bool:
    """As `store`, but raises ServiceError."""
    attempt, allocation, most = ctx.attempt, ctx.allocation, ctx.settings.max_log_gb * 1e9
    if not report.log or allocation.log_offset >= PAST_ANY_LOG:
        if report.phase == "exited":
            metrics.read_log(ctx, b"", report)  # the last line may have no line break
        return False
    log = report.log
    if ctx.spec.secrets:
        values = job_secrets.to_mask(ctx.runtime, ctx.job.owner, ctx.spec.secrets)
        log = masking.mask(log, values, is_last=report.phase != "running" and not report.more_log)
    is_full = allocation.log_offset + len(log) >= most
    notice = b"\n[gpusched: the log passed GPUSCHED_MAX_LOG_GB; the rest is not kept]\n"
    text = log + notice if is_full else log
    ctx.runtime.artifacts.append_log(
        attempt.job_id, attempt.number, allocation.log_offset, text, attempt.rank
    )
    allocation.log_offset = PAST_ANY_LOG if is_full else allocation.log_offset + len(log)
    metrics.read_log(ctx, log, report)
    return report.more_log and not is_full
