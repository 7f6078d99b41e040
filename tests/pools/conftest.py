import pytest

from tests.pools.support import Bench
from tests.support import clusters
from tests.support.sshd import ssh_servers


@pytest.fixture(scope="package")
def servers():
    with ssh_servers() as running:
        yield running


@pytest.fixture(scope="package")
def slurm():
    with clusters.slurm() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def sge():
    with clusters.grid_engine() as cluster:
        yield cluster


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path, monkeypatch)
    yield made
    made.end_all()
