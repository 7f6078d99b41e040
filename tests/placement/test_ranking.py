import json
from dataclasses import replace
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusched.placement import gpus
from gpusched.placement.memory import Memory, run_subject
from gpusched.placement.ranking import Ranker
from tests.placement.build import DAY, HOUR, NOW, job, offer, ranked, ranker, seen, slot

SLOW_AND_FAST = [
    offer("slow", "0.30", download_mbps=100),
    offer("fast", "0.40", download_mbps=2000),
]
NEAR_IN_PRICE = [offer("cheap", "0.30"), offer("dearer", "0.32")]


def test_a_short_job_pays_for_a_fast_link_and_a_long_one_does_not():
    assert ranked(SLOW_AND_FAST, job(compute_s="10m", setup_download_gb=50))[0] == "fast"
    assert ranked(SLOW_AND_FAST, job(compute_s="48h", setup_download_gb=50))[0] == "slow"


def test_the_time_objective_takes_the_fast_link_at_any_price_within_the_limit():
    run = {"compute_s": "10h", "setup_download_gb": 10}
    assert ranked(SLOW_AND_FAST, job(objective="cost", **run))[0] == "slow"
    assert ranked(SLOW_AND_FAST, job(objective="time", **run))[0] == "fast"


@pytest.mark.parametrize("compute_s", [None, "10m", "48h"])
def test_a_host_that_failed_twice_loses_until_that_fades(compute_s):
    spec = job(compute_s=compute_s, checkpoint="c")
    assert ranked(NEAR_IN_PRICE, spec, *[seen("cheap", "broken")] * 2)[0] == "dearer"
    assert ranked(NEAR_IN_PRICE, spec, *[seen("cheap", "broken", ago=45 * DAY)] * 2)[0] == "cheap"


def test_remembered_speeds_and_boots_outweigh_claims():
    spec = job(compute_s="10m", setup_download_gb=50)
    assert ranked(SLOW_AND_FAST, spec, seen("fast", "download_mbps", 10))[0] == "slow"
    assert ranked(NEAR_IN_PRICE, job(), seen("cheap", "boot_s", 1800), seen("x", "boot_s", 60)) == [
        "dearer",
        "cheap",
    ]


def test_the_record_of_a_run_worked_out_by_hand():
    machine = offer(
        "a",
        "0.36",
        boot_s=100,
        pulls_image=True,
        download_mbps=800,
        upload_mbps=160,
        disk_usd_per_gb_hour=Decimal("0.0018"),
        download_usd_per_gb=Decimal("0.01"),
        upload_usd_per_gb=Decimal("0.02"),
        creation_fee_usd=Decimal("0.10"),
    )
    spec = job(
        objective="cost",
        compute_s=3000,
        image_size_gb=5,
        upload_gb=1,
        download_gb=2,
        client_upload_mbps=80,
    )
    [candidate] = ranker([machine]).rank(spec)
    record = json.loads(json.dumps(candidate.record(), allow_nan=False))
    parts = {part["name"]: (part["seconds"], part["usd"]) for part in record["parts"]}
    # Rent is $0.0001 a second, and links give half of their rate: 400, 40 and 80 Mbit/s.
    assert parts == {
        "boot": (100, 0.01),
        "image pull": (100, 0.01),
        "upload": (200, 0.02),
        "compute": (3000, 0.30),
        "download": (200, 0.02),
        "disk": (0, 0.036),
        "traffic": (0, 0.10),
        "fees": (0, 0.10),
        # 1 in 24, times the launch and a quarter of the compute, the fee and inbound traffic.
        "bad host": (47.9, pytest.approx((1150 * 0.00011 + 0.16) / 24, abs=1e-6)),
    }
    assert record["score_usd"] == pytest.approx(sum(usd for _, usd in parts.values()))
    assert (candidate.launch_s, candidate.usd_per_hour) == (400, Decimal("0.396"))
    assert "the client's link" in record["parts"][2]["source"]


def test_preference_and_stock_come_before_cost():
    offers = [
        offer("second choice", "0.1", gpu="L4"),
        offer("maybe", "0.2", stock_known=False),
        offer("sure", "0.9"),
    ]
    assert ranked(offers, job(gpu="4090,L4")) == ["sure", "maybe", "second choice"]


def test_ties_follow_the_provider_order():
    assert ranked([offer("v"), offer("c", provider="clore")], job()) == ["c", "v"]


def test_pools_come_first_and_the_smallest_slot_that_fits():
    offers = [offer("rent"), slot("two", gpu_count=2), slot("one", "0.9"), slot("cpu", gpu_count=0)]
    assert ranked(offers, job()) == ["one", "two", "rent"]
    assert ranked(offers, job(gpu_count=0)) == ["cpu", "one", "two"]


def test_a_faster_gpu_wins_by_given_or_remembered_run_times():
    offers = [offer("4090"), offer("h100", "0.9", gpu="H100 SXM"), offer("l4", "0.31", gpu="L4")]
    best_first = ["h100", "4090", "l4"]  # the untimed L4 is taken for as slow as the 4090
    assert ranked(offers, job(compute_s_by_gpu="4090=10h,H100=2h")) == best_first
    runs = [
        seen("x", "run_s", hours * HOUR, subject=run_subject(job(), gpu))
        for gpu, hours in (("NVIDIA GeForce RTX 4090", 10), ("H100", 2))
    ]
    assert ranked(offers, job(), *runs) == best_first
    market = ranker(offers, *runs)
    assert [c.compute_s for c in market.rank(job())] == pytest.approx([7200, 36000, None])
    assert market.rank(job(command="other"))[0].compute_s is None
    assert market.rank(job(), remaining_s=60)[0].compute_s == 60


def test_spot_pays_only_when_little_is_lost():
    offers = [offer("spot", "0.20", kind="spot"), offer("steady", "0.30")]
    assert ranked(offers, job(kind="any", compute_s="20h"))[0] == "steady"
    saving = job(compute_s="20h", checkpoint="c")
    assert ranked(offers, saving)[0] == "spot"
    assert ranked(offers, saving, *[seen("spot", "preempted", 200)] * 8)[0] == "steady"


def test_interactive_jobs_rank_by_round_trip_then_country_then_distance():
    offers = [
        offer("far", "0.1", latitude=0, longitude=90),
        offer("near", "0.2", latitude=0, longitude=1),
        offer("preferred", "0.3", country="FR"),
        offer("country", "0.4", country="DE"),
        offer("machine", "0.5", country="DE"),
        offer("given", "0.6"),
    ]
    spec = job(
        profile="interactive",
        measured_rtt_ms_by_machine={"vast/given": 5},
        preferred_countries="FR",
        near_latitude=0,
        near_longitude=0,
    )
    ranking = ranker(
        offers,
        seen("given", "rtt_ms", 500, subject="here"),
        seen("machine", "rtt_ms", 20, subject="here", country="DE"),
        seen("gone", "rtt_ms", 60, subject="here", country="DE"),
        seen("far", "rtt_ms", 1, subject="tokyo"),
    ).rank(spec)
    assert [candidate.offer for candidate in ranking] == offers[::-1]
    assert [candidate.record()["rtt_source"] for candidate in ranking[:4]] == [
        "given",
        "remembered for the machine",
        "remembered for the country",
        None,
    ]


def test_a_host_that_names_only_its_country_is_placed_in_the_middle_of_it():
    offers = [offer(code, country=code) for code in ("JP", "AQ", "US", "PL", "NL")]
    in_paris = job(profile="interactive", near_latitude=48.9, near_longitude=2.3)
    assert ranked(offers, in_paris) == ["NL", "PL", "US", "JP", "AQ"]


def test_round_trips_are_measured_on_the_48_cheapest_hosts_only():
    offers = [offer(str(n), f"0.{n + 100}", address=f"h{n}:22") for n in range(60)]
    offers += [offer("no address", "0.01"), offer("same host", "0.12", host_id="5", address="h:22")]
    market = ranker(offers, seen("0", "rtt_ms", 9, ago=60, subject="here"))
    assert market.rtt_targets(job(max_rtt_ms=30)) == offers[1:48]
    assert market.rtt_targets(job()) == []
    assert market.rtt_targets(job(max_rtt_ms=30, latency_target="tokyo")) == []


def dollars(most):
    return st.decimals(0, most, places=3)


def maybe(*values):
    return st.sampled_from([None, *values])


@st.composite
def markets(draw):
    offers = []
    for host in range(draw(st.integers(1, 5))):
        machine = offer(
            str(host),
            gpu=draw(st.sampled_from(["RTX 4090", "RTX 4090", "L4"])),
            gpu_count=draw(st.integers(1, 2)),
            disk_usd_per_gb_hour=draw(dollars("0.005")),
            creation_fee_usd=draw(dollars("0.1")),
            country=draw(maybe("US", "CN")),
            download_mbps=draw(maybe(50, 900)),
            reliability=draw(maybe(0.8, 0.99)),
            verification=draw(maybe("verified", "unverified", "deverified")),
            pulls_image=True,
        )
        for kind in draw(st.sets(st.sampled_from(["spot", "on-demand"]), min_size=1).map(sorted)):
            price = {"rent_usd_per_hour": draw(dollars("0.8")), "biddable": kind == "spot"}
            offers.append(replace(machine, kind=kind, **price))
    return offers


JOBS = st.builds(
    job,
    gpu=maybe("4090", "L4,4090"),
    gpu_count=maybe(1, 2),
    max_price=st.decimals("0.3", 1, places=2),
    kind=maybe("any", "any", "spot"),
    checkpoint=maybe("c"),
    blocked_countries=maybe(None, "CN"),
    min_reliability=maybe(0.9),
    objective=maybe("cost", "time"),
    compute_s=maybe(60, DAY),
    setup_download_gb=maybe(50),
)
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@seeded
@given(markets(), JOBS)
def test_no_admitted_offer_breaks_a_limit(offers, spec):
    admitted, refused = ranker(offers).explain(spec)
    assert sorted(item.offer.key for item in [*admitted, *refused]) == sorted(o.key for o in offers)
    on_demand = {o.id: o.rent_usd_per_hour for o in offers if o.kind == "on-demand"}
    for candidate in admitted:
        taken, rent = candidate.offer, candidate.rent_usd_per_hour
        assert candidate.usd_per_hour == rent + 20 * taken.disk_usd_per_gb_hour <= spec.max_price
        assert rent >= taken.rent_usd_per_hour
        assert not taken.biddable or rent < on_demand.get(taken.id, 99)
        assert taken.gpu_count >= spec.gpu_count
        assert not spec.gpu or any(gpus.matches(name, taken.gpu) for name in spec.gpu)
        assert spec.kind in ("any", taken.kind)
        assert taken.country not in spec.placement.blocked_countries
        assert (taken.reliability or 1) >= (spec.placement.min_reliability or 0)
        assert taken.verification != "deverified"


@seeded
@given(markets(), JOBS, dollars("0.99"))
def test_a_lower_price_never_lowers_a_rank(offers, spec, share):
    for place, candidate in enumerate(ranker(offers).rank(spec)):
        cut = replace(candidate.offer, rent_usd_per_hour=candidate.offer.rent_usd_per_hour * share)
        after = ranker([cut if o is candidate.offer else o for o in offers]).rank(spec)
        assert [c.offer for c in after].index(cut) <= place


def test_transfers_are_timed_over_the_route_that_they_will_take():
    offers = [offer(name, download_mbps=1600) for name in ("new", "cut off", "a", "b")]
    # The worker's own link, at 20 Mbit/s, was all that the probes of three hosts could show.
    history = [seen(host, "download_mbps", 20, ago=0) for host in ("cut off", "a", "b")]
    history.append(seen("cut off", "relayed"))

    def restore_s(has_bucket):
        market = Ranker(offers, Memory(history, NOW), [], 0.1, has_bucket)
        return {
            each.offer.id: part["seconds"]
            for each in market.rank(job(), restore_gb=15)
            for part in each.record()["parts"]
            if part["name"] == "restore"
        }

    assert set(restore_s(False).values()) == {6000}
    assert restore_s(True) == {"new": 150, "a": 150, "b": 150, "cut off": 6000}
