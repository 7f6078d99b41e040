"""What waiting jobs and alerts look for, so that one narrow scan serves them all."""

import hashlib
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache

from gpusched.placement import gpus, images
from gpusched.providers.base import OfferQuery
from gpusched.spec import JobSpec
from gpusched.store import Session, jobs, markets, prices

USUAL_GPU_COUNTS = (2, 4, 8)


@dataclass
class Demand:
    """The jobs and alerts that share one query, and how much they need fresh prices."""

    want: OfferQuery
    max_price: Decimal | None = None  # the highest of the jobs' limits
    waiting: list[JobSpec] = field(default_factory=list)  # one for each way of placing them
    watched: bool = False  # by an alert, or by a running job that may move to meet its deadline


def want_of(spec: JobSpec, market: str) -> OfferQuery | None:
    if spec.price_limit is None or (spec.providers and market not in spec.providers):
        return None
    needs, placement = images.needs(spec), spec.placement
    return OfferQuery(
        gpus=spec.gpu,
        gpu_count=spec.gpu_count,
        regions=spec.regions,
        blocked_countries=placement.blocked_countries,
        volume=spec.volume,
        cpus=spec.cpus,
        memory_gb=spec.memory_gb,
        min_vram_gb=spec.min_vram_gb,
        min_cuda=needs.min_cuda,
        min_compute_capability=needs.min_compute_capability,
        max_compute_capability=needs.max_compute_capability,
        cpu_arch=needs.cpu_arch,
        kinds=OfferQuery.kinds if spec.kind == "any" else (spec.kind,),
        disk_gb=spec.disk_gb,
        min_download_mbps=placement.min_host_download_mbps,
        min_upload_mbps=placement.min_host_upload_mbps,
        min_dlperf=placement.min_dlperf,
        min_reliability=placement.min_reliability,
        verified=placement.require_verified,
    )


@cache
def _usual_want() -> OfferQuery:
    return want_of(JobSpec(command=":", max_price=Decimal(1)), "vast") or OfferQuery()


def shows_the_market(want: OfferQuery) -> bool:
    """Whether its search leaves out no machine that a job with the default fields could use."""
    usual = _usual_want()
    is_as_usual = (
        want.disk_gb <= usual.disk_gb
        and (want.min_cuda or 0) <= (usual.min_cuda or 0)
        and want.cpu_arch in (None, usual.cpu_arch)
    )
    # Which models are wanted says nothing about the price of those that were found.
    models = replace(want, min_compute_capability=None, max_compute_capability=None)
    rest = replace(models, kinds=OfferQuery.kinds, disk_gb=0, min_cuda=None, cpu_arch=None)
    return is_as_usual and rest == want.loosened()


def admits_card(want: OfferQuery, gpu: str) -> bool:
    """False if the want's limits on compute capability may have left the card out."""
    low, high = want.min_compute_capability, want.max_compute_capability
    if (capability := gpus.compute_capability(gpu)) is None:
        return not (low or high)
    return (low or 0) <= capability <= (high or capability)


def with_packs(spec: JobSpec) -> list[JobSpec]:
    """The job, and the usual sizes of machine that several like it could share."""
    counts = USUAL_GPU_COUNTS if spec.shares_machines else ()
    return [spec, *(spec.packed(n // spec.gpu_count) for n in counts if n >= 2 * spec.gpu_count)]


def want_key(want: OfferQuery) -> str:
    return hashlib.sha256(repr(want).encode()).hexdigest()[:12]


def unfinished_specs(session: Session) -> list[JobSpec]:
    """Running jobs count: they may be preempted or moved, and their bids need a ceiling."""
    specs = map(JobSpec.model_validate, jobs.unfinished_specs(session))
    return [each for spec in specs for each in with_packs(spec)]


def current_wants(session: Session, specs: list[JobSpec], market: str) -> list[OfferQuery]:
    wants = [want_of(spec, market) for spec in specs]
    wants += [
        OfferQuery(gpus=(each.gpu,), gpu_count=each.gpu_count) for each in prices.alerts(session)
    ]
    return [want for want in dict.fromkeys(wants) if want]


def current_demands(session: Session, market: str) -> list[Demand]:
    demands: dict[OfferQuery, Demand] = {}
    active = [
        (spec, is_waiting)
        for stored, is_waiting in markets.active_specs(session)
        for spec in with_packs(JobSpec.model_validate(stored))
    ]
    for spec, is_waiting in active:
        if not (want := want_of(spec, market)):
            continue
        demand = demands.setdefault(want, Demand(want))
        demand.max_price = max(demand.max_price or Decimal(0), spec.price_limit or Decimal(0))
        demand.watched |= spec.deadline is not None
        if is_waiting and all(each.placement != spec.placement for each in demand.waiting):
            demand.waiting.append(spec)
    for want in current_wants(session, [], market):
        demands.setdefault(want, Demand(want)).watched = True
    return list(demands.values())
