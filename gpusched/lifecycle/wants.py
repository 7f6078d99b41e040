"""What waiting jobs and alerts look for, so that one narrow scan serves them all."""

import hashlib

from gpusched.market import images
from gpusched.providers.base import Want
from gpusched.spec import JobSpec
from gpusched.store import Session, jobs, prices


def want_of(spec: JobSpec, market: str) -> Want | None:
    if spec.max_price is None or (spec.providers and market not in spec.providers):
        return None
    return Want(
        gpus=spec.gpu,
        gpu_count=spec.gpu_count,
        regions=spec.regions,
        blocked_countries=spec.placement.blocked_countries,
        volume=spec.volume,
        cpus=spec.cpus,
        memory_gb=spec.memory_gb,
        min_vram_gb=spec.min_vram_gb,
        min_cuda=images.needs(spec).min_cuda,
    )


def want_key(want: Want) -> str:
    return hashlib.sha256(repr(want).encode()).hexdigest()[:12]


def unfinished_specs(session: Session) -> list[JobSpec]:
    """Running jobs count: they may be preempted or moved, and their bids need a ceiling."""
    return [JobSpec.model_validate(spec) for spec in jobs.unfinished_specs(session)]


def current_wants(session: Session, specs: list[JobSpec], market: str) -> list[Want]:
    wants = [want_of(spec, market) for spec in specs]
    wants += [Want(gpus=(each.gpu,), gpu_count=each.gpu_count) for each in prices.alerts(session)]
    return [want for want in dict.fromkeys(wants) if want]
