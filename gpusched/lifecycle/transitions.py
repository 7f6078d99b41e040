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
    ready, and terminating the instance finishes the allocation.
    """
    instance, attempt, allocation = order
    if isinstance(state, AllocationState):
        instance.state, allocation.state = InstanceState.READY, state
    else:
        instance.state = state
    if state == InstanceState.TERMINATING and allocation.state != AllocationState.DONE:
        is_lost = attempt.end_reason in _MACHINE_LOST or allocation.state == AllocationState.LOST
        allocation.state = AllocationState.LOST if is_lost else AllocationState.DONE
    active = order.active
    active.next_run_at = active.message_at = due_at
    active.lease_until, active.transfer = 0, False
    idle = instance if active is allocation else allocation
    idle.next_run_at = idle.last_error = None
    idle.lease_until = idle.retry_count = 0
