import pytest

from gpusched.plugin.testing import PUBLIC_KEY
from gpusched.sandbox import Sandbox
from tests.support.waiting import until


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path / "sandbox", ["vast", "clore"], reuse_addresses=True) as sandbox:
        yield sandbox


@pytest.fixture
def market(sandbox):
    return sandbox.market("vast")


@pytest.fixture
def boot(market):
    def boot(onstart="", disk_gb=20, **host):
        rental = market.rent(
            market.account,
            market.add("0.30", **host),
            ssh_keys=[PUBLIC_KEY],
            onstart=onstart,
            disk_gb=disk_gb,
        )
        until(lambda: rental.state == "running", what="the boot")
        return rental

    return boot
