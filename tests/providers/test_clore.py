import dataclasses
import json
from decimal import Decimal

import pytest

from gpusched.plugin.testing import PUBLIC_KEY, purchase_of
from gpusched.providers.base import (
    AuthError,
    CreateResult,
    Declined,
    InsufficientFunds,
    InvalidRequest,
    OfferUnavailable,
    ProviderError,
    RateLimited,
)
from gpusched.providers.clore.adapter import Clore
from tests.support.needs import reference
from tests.support.sandbox import replaying, ssh
from tests.support.waiting import until


@pytest.fixture
def market(sandbox):
    return sandbox.market("clore")


@pytest.fixture
def clore(sandbox, market, pacer):
    return Clore(market.account.key, sandbox.url, pacer, 60)


@pytest.fixture
def adapter(clore):
    return clore


@pytest.fixture
def prices():
    return "0.50", "0.40"  # $12 and $9.60 a day


@pytest.fixture
def replay(pacer):
    replies = {
        f"/v1/{name}": json.loads(reference(f"samples/clore/{name}.json").read_text())
        for name in ("marketplace", "renter_fees")
    }
    with replaying(replies) as url:
        yield Clore("secret", url, pacer, 60), replies


def test_recorded_prices(replay):
    scan = replay[0].offers([])
    # The USD day price / 24, plus 5% on demand and 1.25% on spot. Left out: 37364 (mixed cards),
    # 13927 (no USD price) and 121464 (rented).
    by_hand = {
        "120803": ("0.503125", "0.4168125"),  # 11.50, 9.88
        "94741": ("2.1875", "2.7421875"),  # 50, 65: four cards, and spot is dearer
        "112213": ("0.546875", "0.354375"),  # 12.50, 8.40
        "119275": ("1.4875", "1.18125"),  # 34, 28
        "115753": ("1.26875", "1.18125"),  # 29, 28: in CLORE it would be $1,009
    }
    assert {(offer.id, offer.kind): offer.rent_usd_per_hour for offer in scan.offers} == {
        (server, kind): Decimal(price)
        for server, prices in by_hand.items()
        for kind, price in zip(("on-demand", "spot"), prices, strict=True)
    }
    assert {(offer.kind, offer.creation_fee_usd) for offer in scan.offers} == {
        ("on-demand", Decimal("0.1")),
        ("spot", Decimal("0.005")),
    }
    assert scan.notes == []


def test_a_recorded_mining_rig_is_described_as_one(replay):
    rig = next(offer for offer in replay[0].offers([]).offers if offer.id == "94741")
    assert (rig.gpu, rig.gpu_count, rig.vram_gb, rig.cuda) == ("RTX 4090", 4, 24, 13.2)
    assert (rig.cpus, rig.memory_gb, rig.disk_gb) == (2, 32, 53.129)
    assert (rig.country, rig.download_mbps, rig.upload_mbps) == ("RU", 56.34, 10.27)
    assert rig.max_duration_s == 72 * 3600


def test_nested_cards_count_and_a_partly_rented_server_is_left_out(replay):
    clore, replies = replay
    nested, shared = replies["/v1/marketplace"]["servers"][:2]
    nested["gpu_array"] = [["RTX 4090", "RTX 4090"], "RTX 4090"]
    shared["partial_gpu_rental"] = {"total_gpus": 4, "available_gpus": 3}
    replies["/v1/marketplace"]["servers"] = [nested, shared]
    assert {(offer.id, offer.gpu_count) for offer in clore.offers([]).offers} == {("120803", 3)}


def test_both_kinds_claim_the_server(market, clore):
    host = market.add("0.50", spot="0.40")
    market.malformed_offers = 2
    scan = clore.offers([])
    assert [(offer.id, offer.claims) for offer in scan.offers] == [(host.id, (host.id,))] * 2
    assert scan.notes == ["skipped 2 malformed offers"]


@pytest.mark.parametrize(
    ("kind", "field", "day_price", "rate"),
    [("on-demand", "required_price", 12, "0.525"), ("spot", "spotprice", 9.6, "0.405")],
)
def test_an_order_is_priced_by_the_day_and_found_by_its_server(
    sandbox, clore, offer, kind, field, day_price, rate
):
    purchase = purchase_of(offer(kind), image="ubuntu")
    assert clore.create(purchase) == CreateResult(None)
    (call,), (rental,) = sandbox.ledger.calls("clore", "create"), sandbox.ledger.live()
    assert (call.body[field], call.body["currency"]) == (day_price, "USD-Blockchain")
    (machine,) = clore.machines()
    assert (machine.id, machine.offer_id, machine.image) == (rental.id, rental.host.id, "ubuntu")
    assert machine.created_at == int(rental.created_at)
    assert machine.usd_per_hour == rental.usd_per_hour == Decimal(rate)


def test_a_bid_at_the_limit_stays_within_it(sandbox, clore, offer):
    limit = Decimal("0.43")
    clore.create(dataclasses.replace(purchase_of(offer("spot")), rent_usd_per_hour=limit))
    assert limit - Decimal("1e-6") < sandbox.ledger.live()[0].usd_per_hour <= limit


def test_the_machine_takes_our_key_whatever_its_comment(sandbox, clore, offer, tmp_path):
    purchase = purchase_of(offer(), ports=["8080"])
    clore.create(dataclasses.replace(purchase, public_key=f"{PUBLIC_KEY} my_key"))
    (machine,) = until(lambda: [m for m in clore.machines() if m.access], what="the boot")
    assert machine.ports["8080/tcp"] == "127.0.0.1:8080"
    assert ssh(tmp_path, machine.access.ssh.port, "echo in").stdout == b"in\n"
    body = sandbox.ledger.calls("clore", "create")[0].body
    assert not {"command", "env", "ssh_password"} & set(body)


def test_an_on_demand_order_carries_a_timer(rent):
    _, rental = rent(end_within_s=3601)
    assert round((rental.ends_at - rental.created_at) / 3600) == 2


def test_a_spot_quote_beats_rivals_in_any_currency(market, clore, offer):
    stale = offer("spot", rival_bid="0.44")  # the sandbox's rivals bid in CLORE
    with pytest.raises(OfferUnavailable, match="below_min_raise_step"):
        clore.create(purchase_of(stale))
    quoted = clore.quote(stale)
    assert quoted.rent_usd_per_hour == Decimal("0.44") * Decimal("1.01") * Decimal("1.0125")
    clore.create(purchase_of(quoted))
    with pytest.raises(OfferUnavailable, match="already bids"):
        clore.quote(stale)


def test_later_scans_show_the_floor_that_a_quote_found(market, clore, offer, monkeypatch):
    stale = offer("spot", rival_bid="0.80")

    def scanned():
        return {each.kind: each.rent_usd_per_hour for each in clore.offers([]).offers}

    floor = clore.quote(stale).rent_usd_per_hour
    assert scanned() == {"on-demand": Decimal("0.525"), "spot": floor}
    market.set_price(market.hosts[stale.id], rival="0")
    assert clore.quote(stale).rent_usd_per_hour == scanned()["spot"] == Decimal("0.405")

    monkeypatch.setattr("gpusched.providers.clore.adapter.RIVALS_KEPT_SCANS", 0)
    market.set_price(market.hosts[stale.id], rival="0.80")
    clore.quote(stale)
    assert scanned()["spot"] == Decimal("0.405")


def test_a_bid_at_the_floor_survives_being_stored_in_micro_dollars(sandbox, market, clore):
    market.add(spot=Decimal("9.87") / 24)  # $0.416390625/h with the fee
    market.add(spot=Decimal("9.90") / 24)  # $0.41765625/h
    for offer in clore.offers([]).offers:
        stored = round(offer.rent_usd_per_hour, 6)
        clore.create(dataclasses.replace(purchase_of(offer), rent_usd_per_hour=stored))
        assert abs(sandbox.ledger.live()[-1].usd_per_hour - stored) <= Decimal("1e-6")


def test_a_bid_that_cannot_be_converted_is_not_fought(replay):
    clore, replies = replay
    replies["/v1/spot_marketplace"] = {
        "code": 0,
        "market": {"offers": [{"bid": 0.001, "currency": "bitcoin"}]},
    }
    with pytest.raises(OfferUnavailable, match="no rate"):
        clore.quote(next(offer for offer in clore.offers([]).offers if offer.biddable))


@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (lambda market, host: market.rent(market.open_account(), host), OfferUnavailable),
        (lambda market, host: market.set_price(host, "0.51"), OfferUnavailable),
        (lambda market, host: market.set_balance(0), InsufficientFunds),
        (lambda market, host: market.fail("create", "429"), RateLimited),
        (lambda market, host: market.accounts.clear(), AuthError),
    ],
)
def test_refusals_are_told_apart(market, clore, offer, mishap, error):
    purchase = purchase_of(offer())
    mishap(market, market.hosts[purchase.offer.id])
    with pytest.raises(error):
        clore.create(purchase)
    assert not market.account.live


def test_udp_is_refused_before_any_order(sandbox, clore, offer):
    with pytest.raises(InvalidRequest, match="UDP"):
        clore.create(purchase_of(offer(), ports=["9000/udp"]))
    assert sandbox.ledger.rentals() == []


@pytest.mark.parametrize("fault", ["500", "html", "lost"])
def test_an_unknown_outcome_is_sent_once(sandbox, market, clore, offer, fault):
    purchase = purchase_of(offer())
    market.fail("create", fault, after=True)
    with pytest.raises(ProviderError) as failure:
        clore.create(purchase)
    assert not isinstance(failure.value, Declined)
    assert len(sandbox.ledger.calls("clore", "create")) == 1
    assert [machine.offer_id for machine in clore.machines()] == [purchase.offer.id]


@pytest.mark.parametrize(
    "reply",
    [
        {"code": 1, "orders": []},
        {"code": 6, "error": "something-new"},
        {"orders": []},
        {"code": "ok", "orders": [{"ssh_password": "hunter2"}]},
    ],
    ids=str,
)
def test_an_odd_reply_settles_nothing_and_shows_no_password(replay, reply):
    clore, replies = replay
    purchase = purchase_of(clore.offers([]).offers[0])
    replies |= dict.fromkeys(("/v1/my_orders", "/v1/create_order", "/v1/cancel_order"), reply)
    for call in (clore.machines, lambda: clore.create(purchase), lambda: clore.terminate("7")):
        with pytest.raises(ProviderError) as failure:
            call()
        assert not isinstance(failure.value, Declined)
        assert "hunter2" not in str(failure.value)


def test_all_calls_share_one_bucket_and_cancel_goes_first(sandbox, pacer, rent):
    held, _ = rent()
    held.end()
    shared = [(gap_s, urgent) for bucket, gap_s, urgent in pacer.taken if bucket == "clore:all"]
    calls = sandbox.ledger.calls()
    assert [urgent for _, urgent in shared] == [call.operation == "delete" for call in calls]
    assert all(gap_s >= 1 for gap_s, _ in shared)
    assert [gap_s >= 5 for bucket, gap_s, _ in pacer.taken if bucket == "clore:create"] == [True]


def test_calls_to_different_endpoints_count_against_one_limit(market, clore, pacer):
    clore.balance()
    market.rate_scale = 600
    with pytest.raises(RateLimited):
        clore.machines()
    assert list(pacer.held) == ["clore:all"]


def test_each_state_says_what_it_bills(market, rent):
    held, rental = rent("spot", host={"never_boots": True})
    seen = []
    for state in ("booting", "running", "stopped", "ended"):
        market.change(rental, state)
        machine = held.now()
        seen.append((machine.state, machine.billing, bool(machine.access)))
    assert seen == [
        ("booting", "full", False),
        ("running", "full", True),
        ("stopped", "none", False),
        ("gone", "none", False),
    ]


def test_an_address_may_come_before_ssh_answers(market, rent, tmp_path):
    market.quirks.add("early_address")
    held, rental = rent(host={"never_boots": True})
    port = held.reachable().access.ssh.port
    assert ssh(tmp_path, port, "true").returncode == 255
    market.change(rental, "running")
    assert ssh(tmp_path, port, "true").returncode == 0


def test_without_history_a_second_cancel_is_the_proof(market, clore, rent):
    market.quirks.add("no_history")
    held, _ = rent()
    assert (clore.terminate(held.id), held.now(), clore.terminate(held.id)) == (False, None, True)


def test_a_bid_is_raised_within_the_markets_steps_and_never_lowered(market, clore, rent):
    held, rental = rent("spot")
    offer = held.purchase.offer
    assert clore.rival_bid(offer, held.id) is None
    market.set_price(rental.host, rival="0.42")
    assert (held.now().state, held.now().detail) == ("stopped", "outbid")
    assert clore.rival_bid(offer, held.id) == Decimal("0.4295025")  # 0.42 x 1.01 x 1.0125
    assert clore.raise_bid(held.id, Decimal("0.426")) == Decimal("0.405")
    market.quirks.add("small_steps")
    raised = clore.raise_bid(held.id, Decimal("0.50"))
    assert raised == held.reachable().usd_per_hour == Decimal("0.4471875")  # $10.60 a day
    assert clore.raise_bid(held.id, Decimal("0.43")) == raised


def test_the_balance_is_the_usd_wallets(market, clore):
    market.set_balance("12.5")
    assert clore.balance() == Decimal("12.5")


def test_only_ended_orders_are_billed(clore, rent):
    (ended, rental), (live, _) = rent(), rent()
    ended.end()
    assert clore.billed([ended.id, live.id], 0) == {ended.id: round(rental.bill().total, 12)}


@pytest.mark.parametrize(("spend", "billed"), [(0.04375, "0.04375"), (0.525, "0.625")])
def test_the_creation_fee_counts_from_ten_minutes(replay, spend, billed):
    clore, replies = replay  # five minutes and an hour at $12 a day
    order = {"id": 7, "price": 12, "currency": "USD-Blockchain", "creation_fee": 0.1}
    replies["/v1/my_orders"] = {"code": 0, "orders": [order | {"spend": spend, "expired": True}]}
    assert clore.billed(["7"], 0) == {"7": Decimal(billed)}
    assert clore.machines() == []
