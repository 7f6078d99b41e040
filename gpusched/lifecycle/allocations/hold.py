"""Keeps the machine of a failed job for inspection, as `keep_on_failure` asks."""

from gpusched.lifecycle import attempts
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.gang import ending
from gpusched.lifecycle.instances import status
from gpusched.lifecycle.transitions import Transition
from gpusched.store.states import EndReason, InstanceState

KEPT = "kept for inspection; cancel ends it"


def keep_or_release(ctx: StepContext) -> Transition:
    if waiting := ending.hold_for_last_save(ctx):
        return waiting
    attempt = ctx.attempt
    left_s = (attempt.ended_at or 0) + ctx.spec.keep_on_failure - ctx.now()
    end = attempts.deciding(ctx.gang).attempt.end_reason
    has_failed = end in (EndReason.FAILED, EndReason.OUTPUTS_LOST)
    is_wanted = has_failed and left_s > 0 and not attempt.stop_reason and ctx.is_last_attempt()
    if not is_wanted or status.is_running(ctx) is False:
        return Transition(InstanceState.TERMINATING)
    if ctx.row.last_error != KEPT:
        ctx.note("kept", f"the machine is kept for {left_s:.0f} s: gpusched ssh {attempt.job_id}")
    return ctx.again(min(left_s, ctx.settings.max_look_interval), error=KEPT)
