"""Ways to break the product from outside, which show that the checks can fail."""

from contextlib import suppress

from sqlalchemy.orm.attributes import set_committed_value

from gpusched.lifecycle.instances import launch, teardown
from gpusched.lifecycle.transitions import Transition
from gpusched.providers.base import ProviderError
from gpusched.store import steps
from gpusched.store.states import InstanceState


def _fence_ignoring_the_token(session, order, row):
    session.add_all(order)
    return True


def _create_again(ctx):
    ctx.instance.create_sent_at = None
    set_committed_value(ctx.instance, "state", InstanceState.CREATING)  # past the table's check
    return Transition(InstanceState.REQUESTED)


def _tear_down_unconfirmed(ctx):
    with suppress(ProviderError):
        ctx.provider.terminate(ctx.instance.machine_id)
    return True


# The arguments for a `setattr`.
GUARDS = {
    "fence": (steps, "fence", _fence_ignoring_the_token),
    "create-once": (launch, "_find", _create_again),
    "confirm-teardown": (teardown, "_tear_down", _tear_down_unconfirmed),
    "quote": (launch, "_confirm_price", lambda ctx: None),
}


def break_guard(name):
    module, function, broken = GUARDS[name]
    getattr(module, function)  # a guard that was renamed must not stay whole in silence
    setattr(module, function, broken)
