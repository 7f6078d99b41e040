import os

import pytest
import tomli_w

from gpusched.providers.registry import open_pool
from tests.pools.support import pool
from tests.support.kubernetes import control_plane


@pytest.fixture(scope="package")
def shared_cluster():
    with control_plane() as plane:
        yield plane


@pytest.fixture
def cluster(shared_cluster, own_environment):
    os.environ.update(shared_cluster.env)
    yield shared_cluster
    shared_cluster.delete_pods()


@pytest.fixture
def open_lab(cluster):
    return lambda **fields: open_pool("lab", pool(**cluster.pool(**fields)))


@pytest.fixture
def lab_stack(cluster, make_stack):
    """Makes a stack whose only provider is the cluster. Its workers stop before the pods go."""

    def make(table=None, **settings):
        stack = make_stack(**settings)
        config = {"pools": {"lab": table or cluster.pool()}}
        (stack.home / "config.toml").write_text(tomli_w.dumps(config))
        return stack

    return make
