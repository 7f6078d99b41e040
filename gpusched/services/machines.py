"""The rentals that are up, what each is doing, and ending one."""

from collections import defaultdict
from collections.abc import Sequence

from gpusched import results
from gpusched.billing import metering
from gpusched.errors import InputError, NotFound
from gpusched.lifecycle import control
from gpusched.periodic import heartbeat
from gpusched.runtime import Runtime
from gpusched.services.views import gpu_use, moment, usd
from gpusched.store import orders
from gpusched.store.models import Job
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, InstanceState
from gpusched.wording import NO_WORKER

_STARTING = "starting"
_STATES = {
    InstanceState.READY: "busy",
    InstanceState.IDLE: "idle",
    InstanceState.PARKED: "parked",
    InstanceState.TERMINATING: "ending",
}
_DOING = {
    AllocationState.PENDING: "waits for the machine",
    AllocationState.STAGING: "gets its inputs",
    AllocationState.RUNNING: "runs",
    AllocationState.STOPPING: "is being stopped",
    AllocationState.COLLECTING: "delivers its results",
    AllocationState.HELD: "has failed, and is kept for inspection",
    AllocationState.CLEANING: "is being cleared away",
}


def list_all(runtime: Runtime) -> results.Machines:
    by_instance = defaultdict(list)
    with runtime.db.read() as session:
        for order, job in orders.on_rentals(session, runtime.actor.scope):
            by_instance[order.instance.id].append((order, job))
        is_unattended = by_instance and not heartbeat.workers_are_up(runtime, session)
    found = [_view(on_it, runtime.now()) for on_it in by_instance.values()]
    return {"machines": found, "notes": [NO_WORKER] if is_unattended else []}


def _view(on_it: Sequence[tuple[Order, Job]], now: float) -> results.Machine:
    instance, live = on_it[0][0].instance, [(o, job) for o, job in on_it if o.attempt.live]
    count, state = instance.offer.get("gpu_count"), _STATES.get(instance.state, _STARTING)
    is_stopped = instance.machine_state == "stopped"
    doing = [f"{job.name} {_DOING.get(order.allocation.state, 'has ended')}" for order, job in live]
    if state == "idle":
        doing = [
            f"waits for a next job, for up to {max((instance.idle_until or 0) - now, 0):.0f} s"
        ]
    return {
        "id": instance.id,
        "provider": instance.provider,
        "offer_id": instance.offer_id,
        "machine_id": instance.machine_id,
        "kind": instance.kind,
        "gpu": instance.offer.get("gpu"),
        "gpu_count": count,
        "gpus_in_use": sum(len(o.allocation.gpus or range(count or 0)) for o, _ in live),
        "gpu_use": gpu_use([order for order, _ in live]),
        "state": state,
        "usd_per_hour": usd(instance.disk_usd_per_hour if is_stopped else instance.usd_per_hour),
        "cost_usd": usd(metering.cost(instance, now).total),
        "created_at": moment(instance.created_at),
        "jobs": [job.id for _, job in live],
        "doing": "; ".join(filter(None, [*doing, instance.last_error])),
    }


def end(runtime: Runtime, id: str) -> results.EndedMachine:
    """`id` is the machine's own or its provider's, or a unique prefix of its own."""
    listed = list_all(runtime)
    machines = listed["machines"]
    found = [each for each in machines if id in (each["id"], each["machine_id"])]
    found = found or [each for each in machines if id and each["id"].startswith(id)]
    if len(found) != 1:
        problem = "matches several machines" if found else "is not a machine that is up"
        raise (InputError if found else NotFound)(
            f"{id!r} {problem}; `gpusched machines` lists them"
        )
    moved = control.end_machine(runtime, found[0]["id"])
    return {"id": found[0]["id"], "jobs": moved, "notes": listed["notes"]}
