from decimal import Decimal

import pytest

from tests.placement.build import DAY, HOUR, job, offer, ranked, ranker, seen, slot

OSLO = {"near_latitude": 59.91, "near_longitude": 10.75}
STOCKHOLM = {"latitude": 59.33, "longitude": 18.07}
IN_OSLO = {"latitude": 59.9, "longitude": 10.7, "country": "NO"}
LONDON = {"latitude": 51.5, "longitude": -0.13}
VERIFIED = {"verification": "verified"}


@pytest.mark.parametrize(
    ("needs", "good", "bad", "reason"),
    [
        ({"gpu": "4090"}, {}, {"gpu": "RTX 4090D"}, "GPU is RTX 4090D"),
        ({"gpu": "4090"}, {}, {"gpu": None}, "unnamed GPU"),
        ({}, {}, {"gpu": "MI300X"}, "not NVIDIA's"),
        ({"gpu_count": 2}, {"gpu_count": 4}, {}, "GPU count is 1"),
        ({"gpu_count": 0}, {"gpu": None, "gpu_count": 0}, {}, "GPU count is 1"),
        ({"min_vram_gb": 24}, {"vram_gb": 23.6}, {"gpu": "T4"}, "GPU memory is 16 GB"),
        ({"cpus": 8}, {}, {"cpus": 4}, "CPU count is 4"),
        ({"memory_gb": 32}, {"memory_gb": 32}, {"memory_gb": 16}, "RAM is 16 GB"),
        ({}, {}, {"disk_gb": 10}, "disk is 10 GB"),
        ({"providers": "vast"}, {}, {"provider": "clore"}, "not in providers"),
        ({}, {}, {"kind": "spot"}, "kind is on-demand"),
        ({"regions": "US"}, {"country": "US"}, {"country": "AU"}, "AU is not in regions"),
        ({"regions": "US"}, {"country": "US"}, {}, "country is not advertised"),
        ({"blocked_countries": "cn"}, {"country": "CA"}, {"country": "CN"}, "CN is blocked"),
        ({"ports": "53/udp"}, {"udp": True}, {"udp": False}, "UDP"),
        ({"min_host_download_mbps": 200}, {}, {"download_mbps": 90}, "download is 90"),
        ({"min_host_upload_mbps": 200}, {}, {"upload_mbps": 90}, "upload is 90"),
        ({"min_cuda": 12.4}, {"cuda": 12.4}, {"cuda": 12.2}, "CUDA is 12.2"),
        ({"min_compute_capability": 8}, {}, {"compute_capability": 7.5}, "capability is 7.5"),
        ({"min_dlperf": 50}, {}, {"dlperf": 9}, "DLPerf is 9"),
        ({"min_reliability": 0.98}, {}, {"reliability": 0.9}, "reliability is 0.9"),
        ({}, {"verification": "unverified"}, {"verification": "deverified"}, "deverified"),
        ({"require_verified": True}, VERIFIED, {"verification": "unverified"}, "unverified"),
        ({"require_verified": True}, VERIFIED, {}, "not verified by its market"),
        ({"blocked_hosts": "12"}, {"host_id": "123"}, {"host_id": "12"}, "blocked_hosts"),
        ({"blocked_hosts": "vast/bad,clore/good"}, {}, {}, "blocked_hosts"),
        ({"compute_s": "2h"}, {"max_duration_s": DAY}, {"max_duration_s": HOUR}, "ends in 1 h"),
        ({"max_distance_km": 420, **OSLO}, STOCKHOLM, LONDON, "distance is 115"),
        ({"max_distance_km": 420, **OSLO}, STOCKHOLM, {}, "distance is unknown"),
        ({"max_distance_km": 1700, **OSLO}, {"country": "DE"}, {"country": "FR"}, "is up to 2"),
        ({"max_distance_km": 100, **OSLO}, IN_OSLO, {"country": "NO"}, "distance is up to"),
        ({"max_distance_km": 9000, **OSLO}, {"country": "ES"}, {"country": "AQ"}, "unknown"),
        ({"max_rtt_ms": 50, "measured_rtt_ms_by_machine": "good=50"}, {}, {}, "trip is unknown"),
        ({}, {}, {"disk_usd_per_gb_hour": Decimal("0.04")}, "costs $1.10/h, limit $1.00"),
        ({}, {}, {"volume": "v"}, "tied to a volume"),
        ({"volume": "v"}, {"provider": "runpod", "volume": "v"}, {"provider": "runpod"}, "mount"),
    ],
)
def test_each_rule_refuses_with_its_reason(needs, good, bad, reason):
    admitted, [refused] = ranker([offer("good", **good), offer("bad", **bad)]).explain(job(**needs))
    assert [candidate.offer.id for candidate in admitted] == ["good"]
    assert reason in refused.reason


def test_another_makers_card_is_rented_without_the_probe():
    admitted, _ = ranker([offer("amd", gpu="MI300X")]).explain(job(probe_gpu=False))
    assert len(admitted) == 1


def test_the_limit_is_exact():
    disk = {"disk_usd_per_gb_hour": Decimal("0.01")}  # 0.1 + 0.2 is over 0.3 in floats
    offers = [offer("at", "0.1", **disk), offer("over", "0.10000000000000000001", **disk)]
    assert ranked(offers, job(max_price="0.3")) == ["at"]


def test_a_checkpoint_lets_a_job_outlast_its_machine():
    assert ranked([offer("a", max_duration_s=HOUR)], job(compute_s="2h", checkpoint="c")) == ["a"]


def test_a_pool_passes_what_it_does_not_say_and_needs_no_limit():
    offers = [offer("rental"), slot("cluster", "2", gpu_count=None), slot("t4", gpu="T4")]
    spec = job(
        max_price=None, gpu="4090", gpu_count=1, regions="US", kind="spot", require_verified=True
    )
    [candidate] = ranker(offers).rank(spec)
    assert (candidate.offer.id, candidate.gpu_count) == ("cluster", 1)


def test_the_cheapest_fraction_is_dropped_per_model_and_rounded_down():
    offers = [offer(f"a{n}", f"0.{n}") for n in range(1, 8)] + [offer("lone", "0.01", gpu="L4")]
    assert ranked(offers, job(drop_cheapest_fraction=0.4))[:2] == ["lone", "a3"]


def test_a_host_in_use_is_reported_unless_sharing_is_allowed():
    market, busy = ranker([offer("a")]), {("vast", "a")}
    assert "distinct_hosts" in market.explain(job(), busy)[1][0].reason
    assert len(market.explain(job(distinct_hosts=False), busy)[0]) == 1


def test_a_broken_host_rests_for_everyone():
    assert ranked([offer("a")], job(), seen("a", "broken", ago=600)) == []
    assert ranked([offer("a")], job(), seen("a", "broken", ago=2 * HOUR)) == ["a"]
    assert ranked([offer("a")], job(), seen("a", "broken", ago=600, provider="clore")) == ["a"]


def test_a_slow_host_is_refused_only_by_jobs_that_need_more():
    offers, slow = [offer("a", download_mbps=900)], seen("a", "download_mbps", 10)
    demanding = job(min_measured_download_mbps=200)
    assert "too slow for this job" in ranker(offers, slow).explain(demanding)[1][0].reason
    assert ranked(offers, job(), slow) == ["a"]
    assert ranked(offers, demanding, seen("a", "download_mbps", 10, ago=2 * DAY)) == ["a"]
    assert ranked([offer("a")], job(min_host_download_mbps=200), slow) == []


@pytest.mark.parametrize(
    ("needs", "line"),
    [
        ({"gpu": "4090", "max_price": 0.35}, "cheapest RTX 4090 is $0.41/h, limit $0.35"),
        ({"gpu": "L4", "max_price": 0.2}, "cheapest L4 is $0.201/h, limit $0.20"),
        ({"max_price": None}, "no free pool slot fits, and without max_price nothing is rented"),
        (
            {"gpu": "L4", "gpu_count": 2},
            "no L4 on offer fits; the nearest is vast c: GPU count is 1, the job needs 2",
        ),
    ],
)
def test_a_waiting_job_says_why(needs, line):
    offers = [offer("a", "0.52"), offer("c", "0.201", gpu="L4"), offer("b", "0.41")]
    assert ranker(offers).why_none(job(**needs)) == line
