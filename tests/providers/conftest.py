"""For a module that defines the fixtures `market`, `adapter` and `prices` (on demand, spot)."""

import pytest

from gpusched.plugin.testing import Held, purchase_of
from gpusched.sandbox import Sandbox
from tests.support.sandbox import NotingRateLimiter


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path / "sandbox") as sandbox:
        yield sandbox


@pytest.fixture
def pacer():
    return NotingRateLimiter()


@pytest.fixture
def offer(market, adapter, prices):
    def offer(kind="on-demand", **host):
        key = f"{market.name}/{market.add(*prices, **host).id}/{kind}"
        return next(offer for offer in adapter.offers([]).offers if offer.key == key)

    return offer


@pytest.fixture
def rent(market, adapter, offer):
    def rent(kind="on-demand", host=None, **purchase):
        held = Held.buy(adapter, purchase_of(offer(kind, **host or {}), **purchase))
        return held, market.rentals[held.id]

    return rent
