import json
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from gpusched.placement import gpus
from gpusched.plugin.testing import purchase_of
from gpusched.providers.base import (
    AuthError,
    Declined,
    InsufficientFunds,
    InvalidRequest,
    OfferUnavailable,
    ProviderError,
)
from gpusched.providers.shadeform.adapter import Shadeform
from tests.providers.clouds import answer_with, simulated
from tests.support.needs import reference
from tests.support.sandbox import replaying
from tests.support.waiting import until


@pytest.fixture
def cloud(tmp_path):
    with simulated("shadeform", tmp_path) as cloud:
        yield cloud


@pytest.fixture
def host(cloud):
    return cloud.market.add("11.00", spot="4", stock=2)


def recording(name):
    return reference(f"samples/shadeform/{name}").read_bytes()


def test_recorded_types_give_the_right_dollars_per_hour(cloud, monkeypatch):
    answer_with(monkeypatch, recording("instances_types.json"))
    scan = cloud.provider.offers([])
    assert scan.notes == []
    # Types give cents (57 is $0.57); the one spot entry gives dollars ("4" is $4).
    assert {
        (offer.id, offer.kind): (str(offer.rent_usd_per_hour), offer.gpu_count, offer.country)
        for offer in scan.offers
    } == {
        ("massedcompute:A6000:kansascity-usa-1", "on-demand"): ("0.57", 1, "US"),
        ("massedcompute:A6000:desmoines-usa-1", "on-demand"): ("0.57", 1, "US"),
        ("massedcompute:A6000x2:kansascity-usa-1", "on-demand"): ("1.14", 2, "US"),
        ("massedcompute:A6000x2:desmoines-usa-1", "on-demand"): ("1.14", 2, "US"),
        ("paperspace:A4000:newyork-usa-1", "on-demand"): ("0.8", 1, "US"),
        ("lambdalabs:A10:dulles-usa-1", "on-demand"): ("1.29", 1, "US"),
        ("lambdalabs:A10:sanjose-usa-2", "on-demand"): ("1.29", 1, "US"),
        ("excesssupply:RTX5090:oslo-norway-3", "on-demand"): ("0.65", 1, "NO"),
        ("excesssupply:L40x8_2:casper-usa-2", "spot"): ("4", 8, "US"),
        ("verda:cpu_4:helsinki-finland-1", "on-demand"): ("0.12", 0, "FI"),
        ("verda:cpu_4:helsinki-finland-2", "on-demand"): ("0.12", 0, "FI"),
        ("verda:cpu_4:helsinki-finland-5", "on-demand"): ("0.12", 0, "FI"),
        ("massedcompute:A100_sxm4_80G_DGX:beltsville-usa-1", "on-demand"): ("1.38", 1, "US"),
    }
    (paperspace,) = (offer for offer in scan.offers if offer.gpu == "A4000")
    assert (paperspace.details["os"], paperspace.cuda) == ("ubuntu22.04_cuda12.2_shade_os", 12.2)


def test_recorded_types_that_were_out_of_stock_are_priced_right_too(cloud, monkeypatch):
    types = json.loads(recording("instances_types.json"))
    for row in types["instance_types"]:
        row["availability"][0]["available"] = True
    answer_with(monkeypatch, json.dumps(types).encode())
    rents = {o.id: o.rent_usd_per_hour for o in cloud.offers() if o.kind == "on-demand"}
    assert rents["hyperstack:A4000:oslo-norway-1"] == Decimal("0.15")
    assert rents["latitude:H100:dallas-usa-1"] == Decimal("1.99")
    assert rents["excesssupply:L40x8_2:casper-usa-2"] == 11
    assert rents["excesssupply:B300x8:is-reykjavik-1"] == 64


def test_the_interconnect_tells_a_cards_form(cloud, monkeypatch):
    types = json.loads(recording("instances_types.json"))
    for row in types["instance_types"]:
        row["availability"][0]["available"] = True
    answer_with(monkeypatch, json.dumps(types).encode())
    names = {gpus.canonical(offer.gpu, offer.vram_gb) for offer in cloud.offers() if offer.gpu}
    assert names >= {"A100 80GB SXM", "H100 PCIe", "RTX A6000", "L40", "B300"}


def test_recorded_account_and_errors(cloud, monkeypatch):
    answer_with(monkeypatch, recording("account.json"))
    assert cloud.provider.balance() == 0
    answer_with(monkeypatch, recording("error_401_no_key.txt"), 401, "text/plain")
    with pytest.raises(AuthError):
        cloud.provider.machines()
    answer_with(monkeypatch, recording("error_400_bad_id.txt"), 400, "text/plain")
    with pytest.raises(InvalidRequest, match="uuid"):
        cloud.provider.terminate("7")


def test_spot_is_asked_for_by_name_and_read_back_from_the_terms(cloud, host):
    held, rental = cloud.buy(cloud.offer("spot"))
    assert (rental.kind, rental.rent) == ("spot", 4)
    assert held.now().usd_per_hour == 4  # and not the 1100 cents beside it


def test_a_type_that_is_free_only_as_spot_is_no_on_demand_offer(cloud):
    cloud.market.add(spot="4")
    assert [offer.kind for offer in cloud.offers()] == ["spot"]


def test_an_entry_without_a_rental_type_is_on_demand(cloud, host):
    cloud.market.quirks.add("no-rental-type")
    assert cloud.offer("on-demand").rent_usd_per_hour == 11


def test_a_gpu_name_is_never_sent_for_shadeform_to_misread(cloud, host):
    assert len(cloud.offers(gpus=("rtx 4090",))) == 2


def test_a_quote_follows_price_and_stock(cloud, host):
    offer = cloud.offer("spot")
    cloud.market.set_price(host, spot="5.25")
    assert cloud.provider.quote(offer).rent_usd_per_hour == Decimal("5.25")
    cloud.market.remove(host)
    with pytest.raises(OfferUnavailable):
        cloud.provider.quote(offer)


def test_an_accepted_create_can_still_fail_or_cost_more(cloud):
    cloud.market.add("1.00", markup="1.5", never_boots=True)
    held, rental = cloud.buy()
    machine = held.now()
    assert (machine.state, machine.billing, machine.usd_per_hour) == ("booting", "none", 1.5)
    cloud.market.change(rental, "failed")
    assert (held.now().state, held.now().billing) == ("failed", "full")


def test_a_create_without_an_id_is_found_by_its_label(cloud, host):
    cloud.market.quirks.add("create-without-id")
    held, rental = cloud.buy()
    assert held.id == rental.id
    rental.label = "renamed in the console"
    assert held.now().label == held.purchase.label


def test_an_empty_wallet_is_no_funds(cloud, host):
    cloud.market.set_balance(0)
    with pytest.raises(InsufficientFunds):
        cloud.buy()


def test_racing_workers_register_our_key_once(cloud, host):
    purchases = [purchase_of(cloud.offer()) for _ in range(2)]
    both_looked = cloud.market.fail("keys", "hold", times=2, after=True)
    with ThreadPoolExecutor() as pool:
        creates = [pool.submit(cloud.provider.create, purchase) for purchase in purchases]
        until(lambda: both_looked.hits == 2)
        both_looked.clear()
    assert all(create.result().machine_id for create in creates)
    adds = [call.status for call in cloud.ledger.calls(operation="keys") if call.method == "POST"]
    assert sorted(adds) == [200, 400]
    ours = purchases[0].public_key.split()[:2]
    assert [rental.ssh_keys[0].split() for rental in cloud.ledger.rentals()] == [ours, ours]


def test_trouble_with_the_key_certainly_rents_nothing(cloud, host):
    cloud.market.fail("keys", "500")
    with pytest.raises(Declined):
        cloud.buy()
    assert cloud.ledger.calls(operation="create") == []


def test_an_unreadable_key_list_is_not_quoted(cloud, host, monkeypatch):
    offer = cloud.offer()
    answer_with(monkeypatch, b'{"ssh_keys": [{"private_key": "PRIVATE HALF"}]}')
    with pytest.raises(Declined) as raised:
        cloud.buy(offer)
    assert "PRIVATE" not in str(raised.value)


def test_auto_delete_is_always_set_and_can_be_moved(cloud, host):
    before = time.time()
    held, rental = cloud.buy(end_within_s=None)
    assert before + 86399 <= rental.ends_at <= time.time() + 86400
    cloud.provider.extend(held.id, 0.1)
    until(lambda: rental.state == "ended")
    assert rental.reason == "timer"


def test_no_key_that_could_end_a_machine_is_put_on_one(cloud, host):
    cloud.buy()
    assert cloud.provider.self_destruct == ""
    assert cloud.market.account.key not in json.dumps(cloud.sent())


def test_a_null_ssh_port_is_22(cloud, host):
    cloud.market.quirks.add("null-ssh-port")
    ssh = cloud.buy()[0].reachable().access.ssh
    assert (ssh.user, ssh.port) == ("shadeform", 22)


def test_preemption_stops_the_bill_before_the_machine_is_gone(cloud, host):
    cloud.market.quirks |= {"slow-delete", "second-delete-fails"}
    held, rental = cloud.buy(cloud.offer("spot"))
    held.reachable()
    cloud.market.preempt(rental)
    (machine,) = cloud.provider.machines()
    assert (machine.state, machine.billing, machine.detail) == ("stopped", "none", "preempted")
    assert machine.billed_usd == round(rental.bill().total, 12) > 0
    assert machine.billed_from == pytest.approx(rental.running_at, abs=0.001)
    assert cloud.provider.terminate(held.id) is False
    cloud.market.quirks.remove("slow-delete")
    assert cloud.provider.terminate(held.id) is True


def test_a_deleted_instance_may_answer_404_and_lose_its_cost(cloud, host):
    cloud.market.quirks.add("deleted-is-404")
    held, _ = cloud.buy()
    held.end()
    assert held.now().state == "gone"
    assert cloud.provider.terminate(held.id) is True
    assert cloud.provider.billed([held.id], 0) == {}


def test_a_404_is_not_gone_while_the_listing_has_the_instance(pacer):
    with replaying({"/v1/instances": {"instances": [{"id": "a", "status": "active"}]}}) as url:
        shadeform = Shadeform("secret", url, pacer, 60)
        assert shadeform.machine("a").state == "running"
        with pytest.raises(ProviderError):
            shadeform.terminate("a")
        assert (shadeform.machine("b").state, shadeform.terminate("b")) == ("gone", True)


def test_a_404_for_every_path_proves_nothing(cloud, monkeypatch):
    answer_with(monkeypatch, b"404 page not found", 404, "text/plain")
    for call in (cloud.provider.machine, cloud.provider.terminate):
        with pytest.raises(ProviderError):
            call("a")


def test_another_accounts_machine_is_never_called_gone(cloud, host):
    held, _ = cloud.buy()
    stranger = cloud.connect(cloud.market.open_account().key)
    assert stranger.account != cloud.provider.account
    with pytest.raises(ProviderError):
        stranger.machine(held.id)


def test_one_unreadable_instance_fails_the_listing(cloud, monkeypatch):
    answer_with(monkeypatch, b'{"instances": [{"id": "a", "status": "active"}, {"name": "b"}]}')
    with pytest.raises(ProviderError):
        cloud.provider.machines()
