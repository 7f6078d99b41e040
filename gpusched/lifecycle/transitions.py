"""What a step returns, and how that changes the rows of its order."""

from dataclasses import dataclass

from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason, InstanceState

_MACHINE_LOST = (EndReason.PREEMPTED, EndReason.LOST, EndReason.BAD_HOST, EndReason.NO_FUNDS)


@dataclass(frozen=True)
class Transition:
    """The state whose step runs next, which may be the current one."""

    state: InstanceState | AllocationState
    delay_s: float = 0
    transfer: bool = False  # run it on the transfer queue
    error: str | None = None  # why the order is not moving on; it counts as a failed try


def enter(order: Order, state: InstanceState | AllocationState, due_at: float) -> None:
    """Put the order in a state and schedule that state's step. The caller sends its message.

    Only one of the two rows has a step at any time. An allocation's state makes the instance
    ready. An instance's state makes the order its holder, and some of them finish the allocation.
    """
    instance, _, allocation = order
    if isinstance(state, AllocationState):
        instance.state, allocation.state = InstanceState.READY, state
        if state == AllocationState.STAGING:
            allocation.staging_at = allocation.staging_at or due_at
    else:
        instance.state, instance.holder_id = state, order.id
    if state in (InstanceState.TERMINATING, InstanceState.IDLE):
        finish_allocation(order)
    active = order.active
    active.next_run_at = active.message_at = due_at
    active.lease_until, active.transfer = 0, False
    idle = instance if active is allocation else allocation
    idle.next_run_at = idle.last_error = None
    idle.lease_until = idle.retry_count = 0


def finish_allocation(order: Order) -> None:
    if order.allocation.state not in (AllocationState.DONE, AllocationState.LOST):
        is_lost = order.attempt.end_reason in _MACHINE_LOST
        order.allocation.state = AllocationState.LOST if is_lost else AllocationState.DONE
