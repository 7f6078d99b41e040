"""Buys a job's nodes in order, and holds each back until all can start."""

import re
import zlib

from gpusched.lifecycle import time_limits
from gpusched.lifecycle.context import StepContext, brief
from gpusched.lifecycle.transitions import Transition
from gpusched.providers.base import Gang
from gpusched.remote.run import Node
from gpusched.remote.run_status import RunStatus
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, EndReason

PORTS = range(20000, 29900)  # below those that Linux gives to outgoing connections
REACH_WITHIN_S = (10, 120)
_ADDRESS = re.compile(r"[\w.:-]{1,253}", re.ASCII)


def await_first_node(ctx: StepContext) -> Transition | None:
    """A market that is out of stock then sells nothing, and a cluster gets one batch job."""
    if ctx.attempt.rank and ctx.gang[0].instance.machine_id is None:
        return ctx.again(ctx.settings.poll_interval)
    return None


def for_purchase(ctx: StepContext) -> Gang | None:
    if not ctx.peers:
        return None
    labels = [each.instance.label for each in ctx.gang]
    return Gang(
        rank=ctx.attempt.rank, labels=labels, first_machine_id=ctx.gang[0].instance.machine_id
    )


def await_addresses(ctx: StepContext) -> Transition | None:
    """Before staging. Early nodes bill while they wait, so the wait is bounded.

    A batch scheduler grants all nodes at once, and only then knows their addresses.
    """
    if not ctx.peers or ctx.access.scheduled:
        return None
    instance = ctx.instance
    instance.private_address = instance.private_address or ctx.host.own_address()
    if not _ADDRESS.fullmatch(instance.private_address):
        return ctx.end(EndReason.INVALID, f"{instance.provider} gives no address for this machine")
    if (late := next((each for each in ctx.peers if not _is_up(each)), None)) is None:
        return None
    awaited = f"node {late.attempt.rank}" + (
        f" ({why})" if (why := late.instance.last_error) else ""
    )
    waited_s = ctx.now() - (ctx.allocation.staging_at or ctx.now())
    if waited_s > max(time_limits.ready_within_s(ctx), ctx.settings.boot_timeout):
        return ctx.end(EndReason.NOT_CREATED, f"released after {waited_s:.0f} s without {awaited}")
    return ctx.again(ctx.settings.poll_interval, error=brief(f"waiting for {awaited}"))


def _is_up(order: Order) -> bool:
    has_arrived = order.allocation.state != AllocationState.PENDING
    return has_arrived and order.instance.private_address is not None


def node_of(ctx: StepContext) -> Node | None:
    """What the runner needs to meet the other nodes."""
    if not ctx.peers:
        return None
    gang_id, settings = ctx.gang[0].id, ctx.settings
    # Two jobs may share a host of a pool.
    port = ctx.spec.env.get("MASTER_PORT") or PORTS[zlib.crc32(gang_id.encode()) % len(PORTS)]
    wait_s = settings.boot_timeout + settings.dead_man_grace
    return Node(ctx.attempt.rank, gang_id, int(port), wait_s)


def variables(ctx: StepContext) -> dict[str, str]:
    """A job with one node gets them too, so that one script serves any number."""
    found = {"GPUSCHED_NODES": str(len(ctx.gang)), "GPUSCHED_NODE_RANK": str(ctx.attempt.rank)}
    if not ctx.peers:
        found["GPUSCHED_NODE_IPS"] = "127.0.0.1"
    elif not ctx.access.scheduled:
        found["GPUSCHED_NODE_IPS"] = "\n".join(o.instance.private_address or "" for o in ctx.gang)
    return found


def check_reach(ctx: StepContext, report: RunStatus) -> Transition | None:
    """After a poll. Only the workers can tell a node that is cut off from one still in setup."""
    allocation = ctx.allocation
    if not ctx.peers or (report.unreached is None and report.setup_s is None):
        return None
    allocation.set_up_at = allocation.set_up_at or ctx.now()
    times = [each.allocation.set_up_at for each in ctx.gang]
    if not report.unreached or report.setup_s is not None or None in times:
        return None
    least_s, most_s = REACH_WITHIN_S
    if ctx.now() - max(filter(None, times)) < min(
        max(ctx.settings.unreachable_timeout, least_s), most_s
    ):
        return None
    return ctx.end(
        EndReason.INVALID,
        f"cannot reach {report.unreached}. The nodes must reach each other on every port; check "
        "the firewall, and on an SSH pool each host's address",
    )
