"""How long a job may run."""

from gpusched.billing.budgets import stop_due_at
from gpusched.lifecycle.context import StepContext
from gpusched.placement import images
from gpusched.placement.budgets import OWN, max_runtime_s


def runtime_left_s(ctx: StepContext) -> float | None:
    """What is left of max_runtime for this order, counted from its start."""
    most = max_runtime_s(ctx.spec, ctx.job.created_at, rental=ctx.instance.rental)
    return None if most is None else max(most - ctx.job.runtime_s, 0)


def runner_limit_s(ctx: StepContext) -> float | None:
    """The limit that the machine enforces by itself, counted from the command's start."""
    limits = [runtime_left_s(ctx)]
    if (stop_at := stop_due_at(ctx.runtime, ctx.attempt)) is not None:
        limits.append(max(stop_at - (ctx.allocation.started_at or ctx.now()), 0))
    return min((each for each in limits if each is not None), default=None)


def boot_timeout_s(ctx: StepContext) -> float:
    if not ctx.instance.rental:
        return ctx.settings.unreachable_timeout
    return max(ctx.settings.boot_timeout, 3 * (ctx.offer.boot_s or 0))


def uses_docker(ctx: StepContext) -> bool:
    return ctx.instance.rental and images.uses_docker(ctx.spec, ctx.instance.provider)


def ready_within_s(ctx: StepContext) -> float:
    """A virtual machine pulls the image after it has booted, and gets as long again for that."""
    return boot_timeout_s(ctx) + (ctx.settings.boot_timeout if uses_docker(ctx) else 0)


def start_within_s(ctx: StepContext) -> float:
    return ready_within_s(ctx) + ctx.spec.placement.probe_timeout_s + ctx.settings.dead_man_grace


def end_within_s(ctx: StepContext, *, extendable: bool) -> float | None:
    """For the provider's own timer, which is the last resort and so comes after all of ours."""
    attempt, allocation, now = ctx.attempt, ctx.allocation, ctx.now()
    left_s = runtime_left_s(ctx)
    if left_s is None or not ctx.instance.rental:
        return left_s
    if allocation.started_at is None:
        left_s += ready_within_s(ctx)
    else:
        left_s -= now - allocation.started_at
    if attempt.funded_until is not None and (extendable or attempt.funded_by == OWN):
        left_s = min(left_s, attempt.funded_until - now)
    return max(left_s, 0) + waiting_for_a_worker_s(ctx)


def bought_for_s(ctx: StepContext) -> float | None:
    """A timer that cannot be moved leaves room for the other jobs of a group or of the machine."""
    is_extendable = ctx.provider.capabilities.extends_timer
    within_s = end_within_s(ctx, extendable=is_extendable)
    if within_s is None or is_extendable or ctx.instance.reuse_key is None:
        return within_s
    if ctx.order.is_packed:  # the others may have more time and money left than this one
        return 2 * (within_s + (max_runtime_s(ctx.spec, ctx.job.created_at, rental=True) or 0))
    return within_s * (2 if ctx.job.group_id else 1)


def waiting_for_a_worker_s(ctx: StepContext) -> float:
    """How long after its command a rental stays, unless a worker ends it."""
    return ctx.spec.keep_on_failure + ctx.spec.keep_warm + ctx.settings.dead_man_grace
