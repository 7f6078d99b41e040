"""Shadeform and Google word one refusal in many ways, and each must lead to the same next step."""

import json

import pytest

from gpusched.plugin.testing import purchase_of
from gpusched.providers.base import AuthError, InsufficientFunds, InvalidRequest, OfferUnavailable
from gpusched.sandbox import gcp, shadeform
from tests.providers.clouds import answer_with, simulated


@pytest.fixture(params=[shadeform, gcp], ids=["shadeform", "gcp"])
def wire(request):
    return request.param


@pytest.fixture
def cloud(wire, tmp_path):
    with simulated(wire.__name__.rpartition(".")[2], tmp_path) as cloud:
        cloud.host = cloud.market.add("0.70")
        yield cloud


def refusals(cloud, offer, error, times):
    said = set()
    for _ in range(times):
        with pytest.raises(error) as caught:
            cloud.provider.create(purchase_of(offer))
        said.add(str(caught.value))
    assert not cloud.ledger.rentals()
    return said


def test_every_wording_of_a_stock_out_leads_to_the_next_offer(cloud, wire):
    offer = cloud.offer()
    cloud.host.stock = 0
    assert len(refusals(cloud, offer, OfferUnavailable, len(wire.SOLD_OUT))) == len(wire.SOLD_OUT)


def test_every_wording_of_an_empty_account_is_no_funds(cloud, wire):
    offer = cloud.offer()
    cloud.market.set_balance(0)
    assert len(refusals(cloud, offer, InsufficientFunds, len(wire.NO_FUNDS))) == len(wire.NO_FUNDS)


@pytest.mark.parametrize("wire", [gcp])
def test_a_zone_that_a_policy_forbids_is_not_a_bad_key(cloud):
    cloud.market.quirks.add("zone-forbidden")
    assert refusals(cloud, cloud.offer(), OfferUnavailable, 1)


@pytest.mark.parametrize("wire", [gcp])
@pytest.mark.parametrize(
    ("status", "message", "error"),
    [
        (403, "Quota 'NVIDIA_L4_GPUS' exceeded. Limit: 1.0 in region us-east1.", OfferUnavailable),
        (
            400,
            "Machine type with name 'g2-standard-4' does not exist in zone 'z'.",
            OfferUnavailable,
        ),
        (403, "Billing must be enabled for activation of service", InsufficientFunds),
        (403, "Required 'compute.instances.create' permission", AuthError),
        (403, "Your credentials need a quota project; Cloud Billing API is not enabled", AuthError),
        (400, "Invalid value for field 'resource.disks[0]'", InvalidRequest),
    ],
)
def test_google_may_refuse_before_there_is_an_operation(cloud, monkeypatch, status, message, error):
    offer = cloud.offer()
    answer_with(monkeypatch, json.dumps({"error": {"message": message}}).encode(), status)
    assert refusals(cloud, offer, error, 1)
