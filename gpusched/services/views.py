"""Turns the rows of jobs, orders and events into the types of `gpusched.results`."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from statistics import fmean
from typing import cast, overload

from gpusched import results
from gpusched.artifacts.progress import Progress
from gpusched.billing import shares
from gpusched.lifecycle import progress
from gpusched.lifecycle.allocations import activity, checkpoints
from gpusched.periodic import alarms, heartbeat
from gpusched.runtime import Runtime
from gpusched.services import spend
from gpusched.spec import JobSpec
from gpusched.store import Session, curves, events, jobs, orders
from gpusched.store.models import Event, Job
from gpusched.store.orders import Order
from gpusched.store.states import InstanceState, Step
from gpusched.text import plain
from gpusched.wording import NO_WORKER, WAITING_ITS_TURN, counts_in_words, overall_status

_DOING = {
    Step.LAUNCH: "taking",
    Step.AWAIT_READY: "waiting for",
    Step.PROBE: "probing",
    Step.MONITOR: "running on",
    Step.SETTLE: "finishing on",
}


@overload
def usd(amount: Decimal) -> float: ...
@overload
def usd(amount: None) -> None: ...
def usd(amount: Decimal | None) -> float | None:
    return None if amount is None else float(amount)


@overload
def moment(at: float) -> str: ...
@overload
def moment(at: None) -> None: ...
def moment(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at, UTC).isoformat("T", "milliseconds")


def event_view(event: Event) -> results.Event:
    return {
        "id": str(event.id),
        "at": moment(event.at),
        "kind": event.kind,
        "message": event.message,
        "job_id": event.job_id,
        "order_id": event.order_id,
    }


def order_view(order: Order, now: float) -> results.Order:
    instance, attempt, allocation = order
    cost, (began, until) = shares.cost(order, now), shares.period(order, now)
    held_s, phases = until - began if began else 0, shares.phases(order, now)
    return {
        "id": order.id,
        "provider": instance.provider,
        "offer_id": instance.offer_id,
        "machine_id": instance.machine_id,
        "gpu": instance.offer.get("gpu"),
        "gpu_count": instance.offer.get("gpu_count"),
        "kind": instance.kind,
        "usd_per_hour": usd(instance.usd_per_hour),
        "step": order.step and str(order.step),
        "end_reason": attempt.end_reason,
        "end_detail": attempt.end_detail,
        "exit_code": allocation.exit_code,
        "created_at": moment(attempt.created_at),
        "closed_at": moment(order.closed_at),
        "instance_id": instance.id,
        "gpus": allocation.gpus,
        "node": attempt.rank,
        "held_s": round(held_s, 3),
        "run_s": round(allocation.elapsed_s, 3),
        "gpu_idle_s": activity.gpu_idle_s(order, held_s),
        "cost_usd": usd(cost.total),
        "rent_usd": usd(cost.rent),
        "disk_usd": usd(cost.disk),
        "traffic_usd": usd(cost.traffic),
        "fees_usd": usd(cost.fees),
        "billed_usd": usd(shares.billed_usd(order)),
        "boot_s": round(phases["boot"].seconds, 3),
        "boot_usd": usd(phases["boot"].usd),
        "setup_s": round(phases["setup"].seconds, 3),
        "setup_usd": usd(phases["setup"].usd),
        "compute_s": round(phases["compute"].seconds, 3),
        "compute_usd": usd(phases["compute"].usd),
        "idle_s": round(phases["idle"].seconds, 3),
        "idle_usd": usd(phases["idle"].usd),
        "ports": instance.ports or {},
        "probe": cast("results.Probe | None", instance.probe),
        "placement": cast("results.RentalPlacement | results.PoolPlacement", attempt.placement),
    }


def _running_reason(order: Order, transfer: Progress | None, nodes: int) -> str:
    instance, attempt, _ = order
    doing = "queued on" if instance.machine_state == "queued" else _DOING[order.step or Step.SETTLE]
    price = f" at ${instance.usd_per_hour:.3f}/h" if instance.usd_per_hour else ""
    if (gpus := order.allocation.gpus) and len(gpus) < instance.offer["gpu_count"]:
        price += f", on GPU {', '.join(map(str, gpus))} of {instance.offer['gpu_count']}"
    if instance.state == InstanceState.PARKED and instance.machine_state != "running":
        doing, price = "parked on", f" at ${instance.disk_usd_per_hour:.4f}/h for its disk"
    if nodes > 1:
        price += f", as the first of {nodes} nodes"
    remarks = [attempt.end_detail or attempt.stop_detail, order.active.last_error]
    remarks.append(plain(str(transfer)[:300]) if transfer else None)
    return "; ".join(
        filter(None, [f"{doing} {instance.provider} {instance.offer_id}{price}", *remarks])
    )


def gpu_use(on: Sequence[Order]) -> results.GpuUse | None:
    """Over the running commands of these orders."""
    running = [each.allocation for each in on if each.attempt.live and not each.attempt.end_reason]
    found = [
        (sample, shares.weight(each.gpus), each.polled_at or 0)
        for each in running
        if (sample := activity.latest(each)) and sample.gpu_percent is not None
    ]
    if not found:
        return None
    samples, counts, times = zip(*found, strict=True)
    return {
        "percent": round(fmean((each.gpu_percent for each in samples), counts)),
        "memory_used_gb": round(sum(each.memory_used_gb for each in samples), 2),
        "memory_total_gb": round(sum(each.memory_total_gb for each in samples), 2),
        "at": moment(float(min(times))),
    }


def _transfer_view(transfer: Progress | None) -> results.Transfer | None:
    if transfer is None:
        return None
    return {
        "what": plain(transfer.what[:200]),
        "bytes": transfer.bytes,
        "total_bytes": transfer.total_bytes,
        "bytes_per_s": transfer.bytes_per_s,
        "seconds_left": transfer.seconds_left,
    }


def summaries(runtime: Runtime, session: Session, found: Sequence[Job]) -> list[results.JobSummary]:
    now = runtime.now()
    by_job: dict[str, list[Order]] = defaultdict(list)
    tried = [job.id for job in found if job.status != "pending" or ":" in job.shape]
    for start in range(0, len(tried), 5000):
        for order in orders.of_jobs(session, tried[start : start + 5000]):
            by_job[order.attempt.job_id].append(order)
    waiting = jobs.shape_reasons(session)
    workers_up = heartbeat.workers_are_up(runtime, session)

    def transfer(job: Job) -> Progress | None:
        poll_s = runtime.settings.poll_interval
        return (
            progress.current(by_job[job.id][-1], now, poll_s) if job.status == "running" else None
        )

    def reason(job: Job) -> str | None:
        if job.status == "running":
            return _running_reason(by_job[job.id][-1], transfer(job), job.spec.get("nodes", 1))
        if job.status != "pending":
            return job.reason
        if job.unfinished_parents:
            return f"waiting for {', '.join(job.spec['after'])} to succeed"
        return (waiting.get(job.shape) or WAITING_ITS_TURN) if workers_up else NO_WORKER

    return [
        {
            "id": job.id,
            "name": job.name,
            "owner": job.owner,
            "group_id": job.group_id,
            "status": job.status,
            "reason": reason(job),
            "exit_code": job.exit_code,
            "stopped_early": job.stopped_early,
            "gpu_use": gpu_use(by_job[job.id]),
            "cost_usd": float(sum(shares.cost(o, now).total for o in by_job[job.id])),
            "created_at": moment(job.created_at),
            "finished_at": moment(job.finished_at),
            "log_file": job.origin.get("log_file"),
            "transfer": _transfer_view(transfer(job)),
        }
        for job in found
    ]


def show(runtime: Runtime, session: Session, target: str) -> results.Details:
    for group in jobs.groups(session, [target]):
        members = summaries(runtime, session, jobs.members(session, [target]))
        counts = jobs.counts(session, [target])
        return {
            "id": group.id,
            "name": group.name,
            "owner": group.owner,
            "status": overall_status(counts),
            "reason": counts_in_words(counts),
            "exit_code": None,
            # With its removed jobs, as its budget counts them.
            "cost_usd": float(round(spend.by_group(session, runtime.now(), [target])[target], 6)),
            "max_cost_usd": usd(group.max_cost),
            "counts": counts,
            "jobs": members,
            "orders": [],
            "warnings": [each.text for each in alarms.of_jobs(session, runtime.now(), group.id)],
        }
    job, now = jobs.get(session, target), runtime.now()
    placed = orders.of_jobs(session, [job.id])
    history, save = events.after(session, 0, job.id), checkpoints.last_save(job)
    warnings = [event.message for event in history if event.kind == "warning"]
    at_risk_s = checkpoints.work_at_risk_s(job, placed[-1], now) if placed else None
    if placed and (unsaved := checkpoints.unsaved_warning(job, placed[-1], now)):
        warnings.append(unsaved)
    running = placed[-1] if job.status == "running" and not placed[-1].attempt.end_reason else None
    if running and running.allocation.idle_since is not None:
        warnings.append(activity.idle_warning(running))
    values = curves.last_values(session, [job.id])[job.id]
    if job.status == "completed" and (placed and placed[-1].allocation.metrics_cursor):
        warnings += [
            f"metrics: the job never reported {name}; it is read from lines such as {name}=0.31"
            for name in JobSpec.model_validate(job.spec).logged_metrics
            if name not in values
        ]
    return {
        **summaries(runtime, session, [job])[0],
        "spec": job.spec | ({"env": sorted(job.spec["env"])} if "env" in job.spec else {}),
        "metrics": values,
        "polled_at": moment(running.allocation.polled_at) if running else None,
        "has_checkpoint": job.checkpoint is not None,
        "last_save": {"name": save.name, "saved_at": moment(save.saved_at)} if save else None,
        "work_at_risk_s": None if at_risk_s is None else round(at_risk_s, 1),
        "warnings": list(dict.fromkeys(warnings)),
        "ports": (placed[-1].instance.ports or {}) if job.status == "running" else {},
        "orders": [order_view(order, now) for order in sorted(placed, key=_by_time_and_rank)],
        "events": [event_view(event) for event in history],
    }


def _by_time_and_rank(order: Order) -> tuple[float, int]:
    return order.attempt.created_at, order.attempt.rank


def notes(runtime: Runtime, session: Session) -> list[str]:
    return [each.text for each in alarms.current(runtime, session)]
