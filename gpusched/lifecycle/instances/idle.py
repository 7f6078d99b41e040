"""Keeps a cleaned machine for a next job, for as long as `keep_warm` and its budgets allow."""

from gpusched.billing.budgets import stop_due_at
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.instances import status
from gpusched.lifecycle.transitions import Transition
from gpusched.store.states import InstanceState

LONGEST_WAIT_FOR_A_MATCH_S = 5  # a match that passes it over ends it sooner


def keep_or_end(ctx: StepContext) -> Transition:
    """A match that gives it a job takes this step away."""
    instance, now = ctx.instance, ctx.now()
    until = max(instance.idle_until or 0, (instance.idle_since or 0) + LONGEST_WAIT_FOR_A_MATCH_S)
    until = min(until, stop_due_at(ctx.runtime, ctx.attempt) or until)
    if instance.changed_at or instance.absent_since:
        status.try_poll(ctx)
    if instance.reuse_key is None or instance.machine_state != "running" or now >= until:
        return Transition(InstanceState.TERMINATING)
    return ctx.again(min(until - now, ctx.settings.poll_interval))
