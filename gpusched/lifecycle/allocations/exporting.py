"""Copies outputs to the buckets that the job names, once its machine no longer bills."""

from functools import partial

from gpusched.artifacts import exports, url_grants
from gpusched.errors import Forbidden, GpuschedError
from gpusched.lifecycle.context import StepContext, brief
from gpusched.lifecycle.transitions import Transition
from gpusched.store import users
from gpusched.store.states import EndReason


def export_outputs(ctx: StepContext) -> Transition | None:
    """Returns the next try, if one is needed. A job whose outputs do not arrive has failed."""
    attempt, allocation, pointer = ctx.attempt, ctx.allocation, ctx.job.outputs
    if not (pointer and ctx.spec.exports) or attempt.rank:
        return None
    if not ctx.take_transfer_slot():
        return ctx.queue_transfer()
    subfolder, tracker = ctx.origin.subfolder or "", ctx.traffic.tracker
    if ctx.origin.stage:  # only the runs of a sweep need to be kept apart
        subfolder = subfolder.partition("/")[2]
    with ctx.runtime.db.read() as session:
        owner = users.as_actor(session, ctx.job.owner)
    may_write = partial(url_grants.allows, owner, ctx.settings.storage)
    try:
        for rule in ctx.spec.exports:
            exports.export(ctx.runtime.artifacts, pointer, rule, subfolder, tracker, may_write)
    except GpuschedError as error:
        allocation.unreachable_since = allocation.unreachable_since or ctx.now()
        is_in_time = ctx.now() - allocation.unreachable_since < ctx.settings.output_grace
        may_pass = is_in_time and not isinstance(error, Forbidden)
        if may_pass and attempt.stop_reason != EndReason.CANCELLED:
            return ctx.retry(error)
        problem = f"the outputs are stored for `gpusched fetch`, but were not copied: {error}"
        if attempt.end_reason in (EndReason.COMPLETED, EndReason.STOPPED_EARLY):
            attempt.end_reason, attempt.end_detail = EndReason.OUTPUTS_LOST, brief(problem)
        else:
            ctx.note("warning", problem)
    else:
        places = ", ".join(rule.dst or "" for rule in ctx.spec.exports)
        ctx.note("exported", f"outputs copied to {places}")
    return None
