import threading
from decimal import Decimal

import pytest

from gpusched.errors import InputError
from gpusched.placement.memory import Memory
from gpusched.placement.ranking import Ranker
from gpusched.plugin.testing import Held, purchase_of
from gpusched.providers.base import OfferQuery
from gpusched.providers.rate_limits import NoRateLimiter
from gpusched.providers.registry import open_provider
from gpusched.sandbox import rehearsal
from gpusched.settings import Settings
from gpusched.spec import parse_job
from tests.support.waiting import until


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Yields a function from job fields to the provider, and the board that it gives now."""
    for name in ("BOOT_S", "DEAR_FOR_S", "PREEMPT_AFTER_S"):
        monkeypatch.setattr(rehearsal, name, 0)

    def connect(spec, env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        settings = Settings(_env_file=None, home=tmp_path)
        provider = open_provider((*spec.providers, "vast")[0], settings, NoRateLimiter())
        want = OfferQuery(gpus=spec.gpu, gpu_count=spec.gpu_count, volume=spec.volume)
        return provider, lambda: Ranker(provider.offers([want]).offers, Memory([], 0), [], 0.1)

    return connect


def job(**fields):
    return parse_job({"command": "true", "max_price": "0.35", **fields})


def test_the_price_starts_above_the_limit(tmp_path, stage, monkeypatch):
    monkeypatch.setattr(rehearsal, "DEAR_FOR_S", 600)
    spec = job(gpu="4090", checkpoint="saved")
    with rehearsal.rehearse(tmp_path, spec) as env:
        _, ranker = stage(spec, env)
        assert "$0.41/h, limit $0.35" in ranker().why_none(spec)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"gpu": "A100 80GB", "gpu_count": 8, "regions": ["JP"], "disk_gb": 900, "cpus": 96},
        {"gpu": "Mystery 9000", "kind": "spot", "max_price": "0.02", "ports": ["9000/udp"]},
        {"min_vram_gb": 60, "placement": {"blocked_countries": ["US"], "min_reliability": 0.999}},
        {"providers": ["clore"], "gpu": "H100 NVL", "kind": "spot"},
        {"providers": ["runpod"], "checkpoint": "saved"},
        {"volume": "datasets"},
        {"providers": ["shadeform"], "gpu": "L40S"},
        {"providers": ["gcp"], "gpu": "L4"},
        {"providers": ["aws"], "gpu": "H100", "kind": "spot"},
    ],
    ids=str,
)
def test_the_price_drops_on_offers_that_fit_the_job(tmp_path, stage, fields):
    spec = job(**fields)
    with rehearsal.rehearse(tmp_path, spec) as env:
        _, ranker = stage(spec, env)
        ranking = until(lambda: ranker().rank(spec), 20, what=lambda: ranker().why_none(spec))
        assert spec.max_price / 2 < ranking[0].usd_per_hour <= spec.max_price


def test_the_first_machine_is_preempted_after_its_checkpoint(tmp_path, stage):
    spec, saved, asked = job(checkpoint="saved"), threading.Event(), threading.Event()
    with rehearsal.rehearse(tmp_path, spec, lambda: asked.set() or saved.is_set()) as env:
        vast, ranker = stage(spec, env)
        first = until(lambda: ranker().rank(spec), what="the drop")[0].offer
        held = Held.buy(vast, purchase_of(first))
        until(asked.is_set, what="the script to wait for a checkpoint")
        assert held.reachable().usd_per_hour == Decimal("0.26")
        saved.set()
        until(lambda: held.now().state == "stopped", what="the preemption")
        held.end()
        assert ranker().rank(spec)[0].offer.host_id != first.host_id


@pytest.mark.parametrize("fields", [{"max_price": None}, {"providers": ["local"]}], ids=str)
def test_a_job_that_could_never_rent_is_refused(tmp_path, fields):
    (name,) = fields
    with pytest.raises(InputError, match=f"^{name}:"), rehearsal.rehearse(tmp_path, job(**fields)):
        pass
