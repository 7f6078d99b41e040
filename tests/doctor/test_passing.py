"""One run of `doctor --rent` on all the markets, begun with no worker up."""

import json
import re
from dataclasses import replace
from decimal import Decimal

import pytest

from gpusched.plugin.testing import purchase_of
from gpusched.providers.redaction import OUR_PUBLIC_KEY
from gpusched.settings import MARKETS
from tests.doctor.scene import scene_in
from tests.support.transcripts import replayed

UNAVAILABLE = {"clore": {"self-destruct"}, "gcp": {"rate", "bill"}, "aws": {"rate", "bill"}}
POWERS_OFF = ("gcp", "aws")
ENDED_BY = {"clore": "deleted", "shadeform": "timer"} | dict.fromkeys(POWERS_OFF, "deleted")
PRIVATE = "my-private-work"
each_market = pytest.mark.parametrize("name", MARKETS)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    # Fewer rentals are allowed than there are markets, so some trials wait for their turn.
    with scene_in(tmp_path_factory.mktemp("doctor"), max_concurrent_jobs=4) as scene:
        scene.cheapest, scene.theirs = {}, []
        for market in scene.sandbox.markets:
            scene.cheapest[market.name] = scene.stock(market.name)
            market.set_balance("7654.321")
            host = market.add("9", gpu="H100")
            scene.theirs.append(market.rent(market.account, host, label=PRIVATE, image=PRIVATE))
        scene.rent(code=0)
        scene.rentals = {r.market: r for r in scene.ledger.rentals() if r not in scene.theirs}
        yield scene


@each_market
def test_every_check_passes_or_says_that_the_market_has_nothing_to_check(scene, name):
    checks = ("rental", "label", "ssh", "environment", "cuda", "rate", "self-destruct", "gone")
    assert scene.results(name) == {
        check: "unavailable" if check in UNAVAILABLE.get(name, ()) else "ok"
        for check in (*checks, "bill")
    }


@each_market
def test_the_cheapest_machine_is_rented_once_and_ends_as_reported(scene, name):
    (rental,) = (each for each in scene.ledger.rentals(name) if each not in scene.theirs)
    assert (rental.host, rental.kind) == (scene.cheapest[name], "on-demand")
    assert (rental.state, rental.reason) == ("ended", ENDED_BY.get(name, "self"))
    assert (rental.stopped_at is not None) == (name in POWERS_OFF)


def test_the_rentals_are_ordinary_jobs_whose_cost_is_booked(scene):
    jobs = scene.stack.client.status()["jobs"]
    assert {job["name"]: job["status"] for job in jobs} == {
        f"doctor {name}": "completed" for name in MARKETS
    }
    assert scene.stack.client.costs()["total_usd"] == pytest.approx(scene.found["cost_usd"])
    assert scene.found["cost_usd"] > 0
    assert scene.ledger.live() == scene.theirs


def test_each_job_is_capped_within_the_limit_and_near_the_price_that_was_shown(scene):
    for market in scene.found["markets"]:
        job = scene.stack.client.show(market["job_id"])
        # Only Vast bills the image's download, which no cap can see.
        assert (float(job["spec"]["max_cost"]) < 0.25) == (market["provider"] == "vast")
        assert 0.2 < float(job["spec"]["max_cost"]) <= 0.25
        rate = job["orders"][0]["usd_per_hour"]
        assert float(job["spec"]["max_price"]) == pytest.approx(1.5 * rate, abs=1e-5)


def test_the_transcript_holds_no_secret_address_or_account_detail(scene):
    public_key = scene.stack.client._runtime.ssh_keys[1].split()[1]
    forbidden = [public_key, PRIVATE, "127.0.0.1", "localhost", "@", "private half", "AAAA"]
    forbidden += [market.account.key for market in scene.sandbox.markets]
    forbidden += [rental.key for rental in scene.ledger.rentals()]
    forbidden += [scene.stack.env["GPUSCHED_AWS_SECRET_ACCESS_KEY"], "vpc-0", "subnet-us", "sg-"]
    forbidden += ["projects/sandbox", str(scene.stack.folder)]
    assert [word for word in forbidden if word in scene.text] == []
    assert not re.search(r"\b765\d\.\d", scene.text)  # the balance


@each_market
def test_the_transcript_replays_through_the_real_adapter(scene, name):
    part, rental = scene.transcripts[name], scene.rentals[name]
    live = scene.stack.client._runtime.provider(name)
    sold = next(o for o in live.offers([]).offers if o.id == part["offer_id"] and o.kind != "spot")
    calls_before = len(scene.ledger.calls())
    with replayed(part) as adapter:
        offer = next(each for each in adapter.offers([]).offers if each.key == sold.key)
        assert replace(offer, address=None) == replace(sold, address=None)

        purchase = purchase_of(offer)
        created = adapter.create(replace(purchase, public_key=OUR_PUBLIC_KEY, label=part["label"]))
        assert created.machine_id == (None if name == "clore" else rental.id)

        listed = [machine for _ in part["calls"] for machine in adapter.machines()]
        assert {(each.id, each.label) for each in listed} == {(rental.id, rental.label)}
        states = [m.state for _ in part["calls"] if (m := adapter.machine(rental.id))]
        assert "running" in states and states[-1] == "gone"

        bill = adapter.billed([rental.id], 0).get(rental.id)
        has_none = "bill" in UNAVAILABLE.get(name, ())
        assert bill == (None if has_none else pytest.approx(rental.bill().total, Decimal("1e-6")))
    assert len(scene.ledger.calls()) == calls_before


def test_the_report_can_be_had_again_as_a_table_and_rents_nothing(scene):
    rented = len(scene.ledger.rentals())
    done = scene.stack.cli("doctor", "--report", "--providers", "Clore,gcp", "--transcript", "t")
    assert re.search(r"^clore +self-destruct +unavailable +.*cannot end itself", done.stdout, re.M)
    assert re.search(r"^gcp +gone +ok ", done.stdout, re.M)
    parts = json.loads((scene.stack.work / "t").read_text())["markets"]
    assert [part["provider"] for part in parts] == ["clore", "gcp"]
    assert len(scene.ledger.rentals()) == rented
