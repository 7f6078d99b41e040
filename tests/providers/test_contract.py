import time
from decimal import Decimal

import pytest

from gpusched.plugin.testing import ProviderContract, Subject, purchase_of
from gpusched.providers.base import (
    AuthError,
    Declined,
    OfferUnavailable,
    ProviderError,
    RateLimited,
)
from gpusched.sandbox.server import MARKETS
from tests.providers.clouds import simulated
from tests.support.needs import need
from tests.support.waiting import until


@pytest.fixture(params=MARKETS)
def cloud(request, tmp_path):
    with simulated(request.param, tmp_path) as cloud:
        cloud.market.add("0.48")
        yield cloud


class TestMarket(ProviderContract):
    @pytest.fixture
    def subject(self, cloud):
        need("ssh", package="openssh-client")
        return Subject(cloud.provider, count_machines=lambda: len(cloud.ledger.live()))


def test_the_offered_rate_is_the_billed_rate(cloud):
    offer = cloud.offer()
    held, rental = cloud.buy(offer, disk_gb=60)
    expected = offer.rent_usd_per_hour + offer.disk_usd_per_hour(60)
    assert rental.usd_per_hour == pytest.approx(expected, abs=Decimal("0.0001"))
    stated = held.reachable().usd_per_hour
    assert stated is None or stated == pytest.approx(expected, abs=Decimal("0.0001"))


def test_a_taken_offer_is_gone(cloud):
    offer = cloud.offer()
    (host,) = cloud.market.hosts.values()
    cloud.market.rent(cloud.market.open_account(), host)
    with pytest.raises(OfferUnavailable):
        cloud.provider.create(purchase_of(offer))
    assert len(cloud.ledger.rentals()) == 1


@pytest.mark.parametrize("fault", ["lost", "500", "html"])
def test_a_create_with_no_clear_answer_is_sent_once_and_can_be_found(cloud, fault):
    purchase = purchase_of(cloud.offer())
    cloud.market.fail("create", fault, after=True)
    with pytest.raises(ProviderError) as raised:
        cloud.provider.create(purchase)
    assert not isinstance(raised.value, Declined)
    assert len(cloud.ledger.calls(operation="create")) == 1
    (machine,) = cloud.provider.machines()
    assert machine.label == purchase.label or not cloud.provider.capabilities.labels_machines


def test_a_failed_call_never_reads_as_no_machine(cloud):
    held, _ = cloud.buy()
    for kind in ("500", "html", "lost"):
        fault = cloud.market.fail("*", kind, times=None)
        for call in (cloud.provider.machines, held.now):
            with pytest.raises(ProviderError):
                call()
        fault.clear()


def test_a_rate_limit_is_passed_to_every_worker(cloud):
    cloud.market.fail("*", "429", seconds=7)
    with pytest.raises(RateLimited) as raised:
        cloud.provider.machines()
    assert raised.value.retry_after_s == 7
    assert list(cloud.pacer.held.values()) == [7]


def test_teardown_goes_first(cloud):
    held, _ = cloud.buy()
    assert not any(urgent for _, _, urgent in cloud.pacer.taken)
    cloud.provider.terminate(held.id)
    assert any(urgent for _, _, urgent in cloud.pacer.taken)


def test_a_wrong_key_is_named_as_such_and_not_shown(cloud):
    with pytest.raises(AuthError) as raised:
        cloud.connect("not-the-key").machines()
    assert "not-the-key" not in str(raised.value)


def test_a_malformed_offer_is_a_note(cloud):
    cloud.market.malformed_offers = 1
    scan = cloud.provider.offers([])
    assert len(scan.offers) == 1
    assert any("malformed" in note for note in scan.notes)


def test_ports_get_public_addresses(cloud):
    ports = ["8080/tcp", *(["9000/udp"] if cloud.offer().udp else [])]
    held, _ = cloud.buy(ports=ports)
    opened = until(lambda: held.reachable().ports, what="ports")
    assert all(opened[port].startswith("127.0.0.1:") for port in ports)


def test_a_bill_is_what_the_market_charged(cloud):
    held, rental = cloud.buy()
    held.reachable()
    held.end()
    billed = cloud.provider.billed([held.id], time.time() - 3600)
    if cloud.name not in ("gcp", "aws"):  # they have no bill for one VM
        assert billed[held.id] == pytest.approx(rental.bill().total, abs=Decimal("0.0001"))
