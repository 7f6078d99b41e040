"""Ways to break the product from outside, which show that the checks can fail."""

from contextlib import suppress

from gpusched.lifecycle.engine import LAUNCH, Transition
from gpusched.lifecycle.instances import launch, teardown
from gpusched.providers.base import ProviderError
from gpusched.store import orders


def _fence_ignoring_the_token(session, order):
    session.add(order)
    return True


def _create_again(turn):
    turn.order.create_sent_at = None
    return Transition(LAUNCH)


def _tear_down_unconfirmed(turn):
    with suppress(ProviderError):
        turn.provider.terminate(turn.order.machine_id)
    return True


# The arguments for a `setattr`.
GUARDS = {
    "fence": (orders, "fence", _fence_ignoring_the_token),
    "create-once": (launch, "_find", _create_again),
    "confirm-teardown": (teardown, "_tear_down", _tear_down_unconfirmed),
    "quote": (launch, "_confirm_price", lambda turn: None),
}


def break_guard(name):
    module, function, broken = GUARDS[name]
    getattr(module, function)  # a guard that was renamed must not stay whole in silence
    setattr(module, function, broken)
