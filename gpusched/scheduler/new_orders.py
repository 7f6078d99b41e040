"""Makes the rows of new orders, on a machine to be bought or on one that is already up."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpusched.billing import booking, shares
from gpusched.placement import reuse
from gpusched.placement.offer import MICRO
from gpusched.placement.plan import Assignment, Line
from gpusched.placement.reuse import WarmMachine
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import OFFER
from gpusched.scheduler.warm import reuse_key_of
from gpusched.store import Session, events, instances, orders, steps
from gpusched.store.models import Job, Json
from gpusched.store.orders import NewOrder, Order
from gpusched.store.states import AllocationState, InstanceState, Step
from gpusched.store.steps import StepMessage

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate

RIVALS_KEPT = 3


def make(
    runtime: Runtime,
    session: Session,
    together: Sequence[Assignment[Job]],
    lines: Mapping[str, Line[Job]],
    now: float,
) -> list[NewOrder]:
    """For the jobs that get one machine, or for the nodes of one job.

    Empty if a warm machine is no longer as it was planned.
    """
    if together[0].rank is None:
        return _on_one_machine(runtime, session, together, lines, now)
    made = [_on_one_machine(runtime, session, [each], lines, now)[0] for each in together]
    for rank, order in enumerate(made):
        order.attempt.update(gang_id=made[0].attempt["id"], rank=rank)
    return made


def _on_one_machine(
    runtime: Runtime,
    session: Session,
    together: Sequence[Assignment[Job]],
    lines: Mapping[str, Line[Job]],
    now: float,
) -> list[NewOrder]:
    first, ids = together[0], [secrets.token_hex(6) for _ in together]
    offer = first.candidate.offer
    if first.warm:
        if (columns := _join(session, first, first.warm, now)) is None:
            return []
        instance, instance_id = None, first.warm.id
    else:
        instance, instance_id = (
            _instance(runtime, together, lines[first.job.shape], ids[0], now),
            ids[0],
        )
        columns = {"state": AllocationState.PENDING}
    made = []
    for order_id, each in zip(ids, together, strict=True):
        events.record(session, now, "matched", _in_words(each), each.job.id, order_id)
        allocation = {
            **dict.fromkeys(("id", "attempt_id"), order_id),
            "instance_id": instance_id,
            "folder": runtime.label_prefix + order_id,
            "gpus": each.gpus and list(each.gpus),
        }
        keys = [
            *instances.gpu_claims(instance_id, each.gpus or ()),
            *(offer.claims if instance else ()),
        ]
        claims = [{"provider": offer.provider, "key": k, "instance_id": instance_id} for k in keys]
        attempt = _attempt(each, lines[each.job.shape], order_id, now)
        made.append(NewOrder(instance, attempt, allocation | columns, claims))
        instance = None
    return made


def first_message(order: NewOrder, now: float) -> StepMessage:
    order_id, job_id, instance = order.attempt["id"], order.attempt["job_id"], order.instance
    if instance is None:
        return StepMessage(order_id, job_id, Step.MONITOR, 0, True, None, now)
    return StepMessage(order_id, job_id, Step.LAUNCH, 0, False, instance["worker_host"], now)


def _in_words(assignment: Assignment[Job]) -> str:
    candidate, offer = assignment.candidate, assignment.candidate.offer
    price = f" at ${candidate.usd_per_hour:.3f}/h" if candidate.usd_per_hour else ""
    sharing = f", shared by {candidate.jobs} jobs" if candidate.jobs > 1 else ""
    warm = ", which is already up" if assignment.warm else ""
    node = f"node {assignment.rank}: " if assignment.rank else ""
    return f"{node}matched {offer.provider} {offer.id}{price}{sharing}{warm}"


def _instance(
    runtime: Runtime, together: Sequence[Assignment[Job]], line: Line[Job], id: str, now: float
) -> Json:
    """It has the id of its first order."""
    job, candidate = together[0].job, together[0].candidate
    offer, spec = candidate.offer, line.spec.packed(candidate.jobs)
    reuse_key = reuse_key_of(job, line.spec) if offer.rental else None
    gpus = sum(shares.weight(each.gpus) for each in together)
    return {
        **dict.fromkeys(("id", "holder_id"), id),
        "state": InstanceState.REQUESTED,
        "label": runtime.label_prefix + id,
        "provider": offer.provider,
        "rental": offer.rental,
        "offer": OFFER.dump_python(offer, mode="json", exclude_defaults=True),
        "offer_id": offer.id,
        "kind": offer.kind,
        "host_id": offer.host_id,
        "worker_host": offer.worker_host,
        "rent_usd_per_hour": candidate.rent_usd_per_hour.quantize(MICRO),
        "disk_usd_per_hour": offer.disk_usd_per_hour(spec.disk_gb).quantize(MICRO),
        "reuse_key": reuse_key,
        "capacity": reuse.capacity(spec, offer) if reuse_key else None,
        "split": shares.stored(shares.Split(gpus)) if together[0].gpus else None,
        **dict.fromkeys(("created_at", "next_run_at", "message_at"), now),
    }


def _join(
    session: Session, assignment: Assignment[Job], warm: WarmMachine, now: float
) -> Json | None:
    """Make room on the instance, and return the columns that the new allocation needs."""
    present = orders.lock_on_instances(session, [warm.id])
    instance, gpus = present[0].instance, assignment.gpus
    is_as_planned = instance.reuse_key and instance.usd_per_hour <= warm.offer.rent_usd_per_hour
    if not is_as_planned or instance.changed_at or instance.machine_state != "running":
        return None
    if instance.state == InstanceState.IDLE:
        (last,) = present
        steps.revoke_leases(last)
        booking.leave(session, last, now)
        instance.state, instance.next_run_at, instance.last_error = InstanceState.READY, None, None
        instance.idle_since = instance.idle_until = None
    elif instance.state != InstanceState.READY or not _has_room(present, gpus):
        return None
    return {
        "state": AllocationState.STAGING,
        "joined": shares.join(instance, gpus, now),
        "transfer": True,
        **dict.fromkeys(("staging_at", "next_run_at", "message_at"), now),
    }


def _has_room(present: Sequence[Order], gpus: Sequence[int] | None) -> bool:
    in_use = {gpu for order in present for gpu in order.allocation.gpus or ()}
    return gpus is not None and all(each.is_packed for each in present) and in_use.isdisjoint(gpus)


def _attempt(assignment: Assignment[Job], line: Line[Job], id: str, now: float) -> Json:
    job, funding = assignment.job, assignment.funding
    return {
        "id": id,
        "job_id": job.id,
        "group_id": job.group_id,
        "owner": job.owner,
        "number": job.attempts + 1,
        "gang_id": None,
        "rank": 0,
        "placement": _why_it_won(assignment.candidate, line),
        "created_at": now,
        "committed_usd": assignment.reserved_usd,
        "funded_until": None if funding.seconds is None else now + funding.seconds,
        "funded_by": funding.tightest,
    }


def _why_it_won(winner: Candidate, line: Line[Job]) -> dict[str, Any]:
    if not winner.offer.rental:
        return {"why": "a free pool slot"}
    rivals = [each for each in line.candidates[: RIVALS_KEPT + 1] if each.offer != winner.offer]
    return winner.record() | {
        "launch_s": winner.launch_s,
        "compute_s": winner.compute_s,
        "shared_by": winner.jobs,
        "admitted": len(line.candidates),
        "rivals": [
            {
                "provider": each.offer.provider,
                "offer_id": each.offer.id,
                "kind": each.offer.kind,
                "usd_per_hour": float(each.usd_per_hour),
                "score_usd": each.score_usd,
            }
            for each in rivals[:RIVALS_KEPT]
        ],
    }
