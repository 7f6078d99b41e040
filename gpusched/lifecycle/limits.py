"""How long a job may run."""

from gpusched.lifecycle.funding import budget_stop_at
from gpusched.lifecycle.turn import Turn
from gpusched.market import images
from gpusched.market.budgets import OWN, max_runtime_s


def runtime_left_s(turn: Turn) -> float | None:
    """What is left of max_runtime for this order, counted from its start."""
    most = max_runtime_s(turn.spec, turn.job.created_at, rental=turn.order.rental)
    return None if most is None else max(most - turn.job.runtime_s, 0)


def runner_limit_s(turn: Turn) -> float | None:
    """The limit that the machine enforces by itself, counted from the command's start."""
    limits = [runtime_left_s(turn)]
    if (stop_at := budget_stop_at(turn.runtime, turn.order)) is not None:
        limits.append(max(stop_at - (turn.order.started_at or turn.now()), 0))
    return min((each for each in limits if each is not None), default=None)


def boot_timeout_s(turn: Turn) -> float:
    if not turn.order.rental:
        return turn.settings.unreachable_timeout
    return max(turn.settings.boot_timeout, 3 * (turn.offer.boot_s or 0))


def uses_docker(turn: Turn) -> bool:
    return turn.order.rental and images.uses_docker(turn.spec, turn.order.provider)


def ready_within_s(turn: Turn) -> float:
    """A virtual machine pulls the image after it has booted, and gets as long again for that."""
    return boot_timeout_s(turn) + (turn.settings.boot_timeout if uses_docker(turn) else 0)


def start_within_s(turn: Turn) -> float:
    return ready_within_s(turn) + turn.spec.placement.probe_timeout_s + turn.settings.dead_man_grace


def end_within_s(turn: Turn, *, extendable: bool) -> float | None:
    """For the provider's own timer, which is the last resort and so comes after all of ours."""
    order, now = turn.order, turn.now()
    left_s = runtime_left_s(turn)
    if left_s is None or not order.rental:
        return left_s
    if order.started_at is None:
        left_s += ready_within_s(turn)
    else:
        left_s -= now - order.started_at
    if order.funded_until is not None and (extendable or order.funded_by == OWN):
        left_s = min(left_s, order.funded_until - now)
    return max(left_s, 0) + turn.spec.keep_on_failure + turn.settings.dead_man_grace
