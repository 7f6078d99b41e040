"""The rentals that could take another job, and what each would cost a waiting job."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from gpusched.placement import reuse
from gpusched.placement.budgets import max_runtime_s
from gpusched.placement.memory import Memory
from gpusched.placement.reuse import WarmMachine
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import OFFER, checkpoint_gb, make_ranker
from gpusched.spec import JobSpec
from gpusched.store import Session, jobs, orders
from gpusched.store.models import Job
from gpusched.store.orders import Order
from gpusched.store.states import AllocationState, InstanceState

if TYPE_CHECKING:
    from gpusched.placement.ranking import Candidate, Ranker

MOST_SHAPES_ASKED = 200


def read(runtime: Runtime, session: Session, now: float) -> list[WarmMachine]:
    by_instance = defaultdict(list)
    for order in orders.on_available_instances(session):
        if order.instance.machine_state == "running" and not order.instance.changed_at:
            by_instance[order.instance.id].append(order)
    machines = (_machine(runtime, on_it, now) for on_it in by_instance.values())
    return [each for each in machines if each.free_gpus or not each.gpus_in_use]


def _machine(runtime: Runtime, on_it: Sequence[Order], now: float) -> WarmMachine:
    instance, _, allocation = first = on_it[0]
    offer, age_s = OFFER.validate_python(instance.offer), now - instance.created_at
    is_idle = instance.state == InstanceState.IDLE
    is_finishing = allocation.state == AllocationState.CLEANING or not first.attempt.live
    is_empty = len(on_it) == 1 and is_finishing
    facts = (instance.capacity or {}) | {
        "max_duration_s": offer.max_duration_s and max(offer.max_duration_s - age_s, 1)
    }
    abilities, timer_s = runtime.settings.capabilities(instance.provider), None
    if instance.timer_at is not None and abilities.has_timer and not abilities.extends_timer:
        timer_s = instance.timer_at - now - runtime.settings.dead_man_grace / 2
    return WarmMachine(
        id=instance.id,
        owner=first.attempt.owner,
        offer=reuse.warm_offer(offer, instance.id, instance.usd_per_hour, **facts),
        reuse_key=instance.reuse_key or "",
        setup_key=instance.setup_key,
        timer_s=timer_s,
        gpus_in_use=set() if is_empty else {gpu for o in on_it for gpu in o.allocation.gpus or ()},
        is_idle=is_idle,
        is_clean=is_idle or not is_empty,
    )


class WarmOffers:
    """The warm machines of one moment, ranked for each line that asks."""

    def __init__(self, runtime: Runtime, machines: Sequence[WarmMachine], memory: Memory) -> None:
        self._runtime, self._memory = runtime, memory
        self._offers = [each.offer for each in machines]
        self._keys: dict[str, tuple[str | None, str]] = {}
        self._ranked: dict[tuple[str, int, bool], dict[str, Candidate]] = {}

    @cached_property
    def _ranker(self) -> Ranker:
        return make_ranker(self._runtime, self._offers, self._memory, is_warm=True)

    def candidate(
        self,
        job: Job,
        spec: JobSpec,
        remaining_s: float | None,
        guess_s: float | None,
        machine: WarmMachine,
        sharing: int,
    ) -> Candidate | None:
        """None unless the machine suits the job. `guess_s` is as the fresh offers are ranked by."""
        if job.id not in self._keys:
            self._keys[job.id] = reuse_key_of(job, spec), reuse.setup_key(spec)
        reuse_key, setup_key = self._keys[job.id]
        if reuse_key != machine.reuse_key or not _outlasts(machine, job, spec):
            return None
        key = job.id, sharing, setup_key == machine.setup_key
        if key not in self._ranked:
            on_it = _on_a_warm_machine(spec, is_set_up=key[2]).packed(sharing)
            ranking = self._ranker.rank(on_it, remaining_s, checkpoint_gb(job), guess_s)
            self._ranked[key] = {each.offer.details["instance"]: each for each in ranking}
        return self._ranked[key].get(machine.id)


def reuse_key_of(job: Job, spec: JobSpec) -> str | None:
    has_its_own_place = any(map(job.origin.get, ("trial", "slots", "pool")))
    return None if has_its_own_place else reuse.reuse_key(spec, job.owner)


def _outlasts(machine: WarmMachine, job: Job, spec: JobSpec) -> bool:
    if machine.timer_s is None:
        return True
    run_s = (max_runtime_s(spec, job.created_at, rental=True) or math.inf) - job.runtime_s
    if (
        spec.max_cost is not None
        and (rate := machine.offer.rent_usd_per_hour)
        and not spec.shares_machines
    ):
        run_s = min(run_s, float(spec.max_cost / rate) * 3600)
    return run_s + spec.keep_on_failure <= machine.timer_s


def _on_a_warm_machine(spec: JobSpec, *, is_set_up: bool) -> JobSpec:
    done = dict.fromkeys(("setup_s", "setup_download_gb", "upload_gb") if is_set_up else (), 0)
    placement = spec.placement.model_copy(update=done | {"drop_cheapest_fraction": 0})
    return spec.model_copy(update={"placement": placement} | ({"setup": None} if is_set_up else {}))


def is_wanted(runtime: Runtime, session: Session, order: Order) -> bool:
    """Whether a job that waits, or that waits only for this order's job, would fit its machine."""
    now, machine = runtime.now(), _machine(runtime, [order], runtime.now())
    children = jobs.waiting_children(session, order.attempt.job_id)
    freed = {job.shape: (job, len(children)) for job in children if job.unfinished_parents == 1}
    offers = WarmOffers(runtime, [machine], Memory([], now))
    for job, length in [*freed.values(), *jobs.heads_of_lines(session)][:MOST_SHAPES_ASKED]:
        spec = JobSpec.model_validate(job.spec)
        most = (machine.offer.gpu_count or 0) // spec.gpu_count if spec.shares_machines else 1
        if offers.candidate(job, spec, None, None, machine, max(min(most, length), 1)):
            return True
    return False
