"""Which jobs may follow each other on one machine, and what such a machine has to offer."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from gpusched.actor import DEFAULT_OWNER
from gpusched.placement.offer import Offer
from gpusched.spec import JobSpec

# What is fixed when a machine is bought, or is checked only by its first probe.
_FIXED = ("image", "image_login", "volume", "ports", "unattended")
_PROBED = (
    *("probe_gpu", "min_cuda", "min_compute_capability"),
    *("min_measured_upload_mbps", "min_measured_download_mbps"),
    *("min_host_upload_mbps", "min_host_download_mbps"),
)


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def reuse_key(spec: JobSpec, owner: str) -> str | None:
    """Equal for jobs that can use each other's machines. None for a job that shares none."""
    if not spec.reuse or spec.price_limit is None:
        return None
    # Jobs that run side by side share what setup installs, and could read each other's secrets.
    beside = [spec.setup, sorted(spec.secrets)] if spec.shares_machines else None
    fixed = [getattr(spec, name) for name in _FIXED]
    probed = [getattr(spec.placement, name) for name in _PROBED]
    needs = _digest(fixed, probed, "image" in spec.model_fields_set, beside)
    return needs if owner == DEFAULT_OWNER else f"{owner} {needs}"


def setup_key(spec: JobSpec) -> str:
    """Equal for setups that do the same, given the same inputs."""
    cluster = spec.cluster
    given = spec.env, sorted(spec.secrets), cluster.conda_env, cluster.venv, spec.written_for
    return _digest(spec.setup, *given)


def capacity(spec: JobSpec, offer: Offer) -> dict[str, Any]:
    """The fields of the offer that a later job can count on, once this one's probe has passed."""
    return {
        "disk_gb": max(spec.disk_gb, offer.min_disk_gb),
        "cpus": offer.cpus or spec.cpus or 0,
        "memory_gb": offer.memory_gb or spec.memory_gb or 0,
        "vram_gb": offer.vram_gb or spec.min_vram_gb,
    }


def warm_offer(offer: Offer, instance_id: str, usd_per_hour: Decimal, **facts: Any) -> Offer:
    """A machine that we hold, as an offer. Its rent includes its disk."""
    return replace(
        offer,
        rent_usd_per_hour=usd_per_hour,
        biddable=False,
        disk_usd_per_gb_hour=Decimal(0),
        creation_fee_usd=Decimal(0),
        claims=(),
        stock_known=True,
        details={"instance": instance_id},
        **facts,
    )


@dataclass(kw_only=True, eq=False)
class WarmMachine:
    """A rental that has room for a job. Matching uses it up."""

    id: str
    owner: str = DEFAULT_OWNER
    offer: Offer
    reuse_key: str
    setup_key: str | None
    timer_s: float | None = None  # until a timer that cannot be moved ends it
    gpus_in_use: set[int] = field(default_factory=set)
    is_idle: bool = False
    is_clean: bool = True  # False while its last job is being cleared away

    @property
    def free_gpus(self) -> Sequence[int]:
        return sorted(set(range(self.offer.gpu_count or 0)) - self.gpus_in_use)
