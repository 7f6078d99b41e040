import pytest


@pytest.fixture
def vast(markets):
    """The market, with a dozen machines at $0.30 an hour."""
    market = markets.market("vast")
    for _ in range(12):
        market.add("0.30", gpu="RTX 4090")
    return market
