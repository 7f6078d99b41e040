"""How long a job may run."""

from gpusched.billing.budgets import budget_stop_at
from gpusched.lifecycle.engine import StepContext
from gpusched.placement import images
from gpusched.placement.budgets import OWN, max_runtime_s


def runtime_left_s(ctx: StepContext) -> float | None:
    """What is left of max_runtime for this order, counted from its start."""
    most = max_runtime_s(ctx.spec, ctx.job.created_at, rental=ctx.order.rental)
    return None if most is None else max(most - ctx.job.runtime_s, 0)


def runner_limit_s(ctx: StepContext) -> float | None:
    """The limit that the machine enforces by itself, counted from the command's start."""
    limits = [runtime_left_s(ctx)]
    if (stop_at := budget_stop_at(ctx.runtime, ctx.order)) is not None:
        limits.append(max(stop_at - (ctx.order.started_at or ctx.now()), 0))
    return min((each for each in limits if each is not None), default=None)


def boot_timeout_s(ctx: StepContext) -> float:
    if not ctx.order.rental:
        return ctx.settings.unreachable_timeout
    return max(ctx.settings.boot_timeout, 3 * (ctx.offer.boot_s or 0))


def uses_docker(ctx: StepContext) -> bool:
    return ctx.order.rental and images.uses_docker(ctx.spec, ctx.order.provider)


def ready_within_s(ctx: StepContext) -> float:
    """A virtual machine pulls the image after it has booted, and gets as long again for that."""
    return boot_timeout_s(ctx) + (ctx.settings.boot_timeout if uses_docker(ctx) else 0)


def start_within_s(ctx: StepContext) -> float:
    return ready_within_s(ctx) + ctx.spec.placement.probe_timeout_s + ctx.settings.dead_man_grace


def end_within_s(ctx: StepContext, *, extendable: bool) -> float | None:
    """For the provider's own timer, which is the last resort and so comes after all of ours."""
    order, now = ctx.order, ctx.now()
    left_s = runtime_left_s(ctx)
    if left_s is None or not order.rental:
        return left_s
    if order.started_at is None:
        left_s += ready_within_s(ctx)
    else:
        left_s -= now - order.started_at
    if order.funded_until is not None and (extendable or order.funded_by == OWN):
        left_s = min(left_s, order.funded_until - now)
    return max(left_s, 0) + ctx.spec.keep_on_failure + ctx.settings.dead_man_grace
