"""The start scripts that end a machine on which no runner lives."""

import pytest

from gpusched.plugin.testing import start
from tests.providers.clouds import simulated
from tests.support.waiting import until


@pytest.mark.parametrize("market", ["vast", "runpod", "gcp"])
def test_a_runner_keeps_its_machine_until_a_restart_kills_it(market, tmp_path):
    with simulated(market, tmp_path) as cloud:
        cloud.market.add("0.40", gpu="L4", stock=2)
        offer = cloud.offer()
        held, busy = cloud.buy(offer, label="gs-busy", start_within_s=7)
        start(held.host(tmp_path), tmp_path, "sleep 600")
        _, forgotten = cloud.buy(offer, start_within_s=7)

        until(lambda: forgotten.reason == "self", what="the watchdog")
        assert busy.state == "running"

        cloud.market.restart(busy)
        until(lambda: busy.reason == "self", what="the watchdog after the restart")
