from contextlib import ExitStack

import pytest

from gpusched.plugin.testing import ProviderContract, Subject
from gpusched.providers.local.adapter import Local
from gpusched.providers.registry import open_pool
from tests.pools.support import login, pool
from tests.support.sshd import ssh_servers
from tests.support.waiting import until


class TestLocal(ProviderContract):
    @pytest.fixture
    def subject(self, tmp_path):
        return Subject(Local("box", ["0", "1"], tmp_path / "root"))


class TestSshThroughAJumpHost(ProviderContract):
    @pytest.fixture
    def subject(self, servers):
        return Subject(open_pool("lab", pool(type="ssh", hosts="127.0.0.1", **login(servers))))


class ClusterContract(ProviderContract):
    @pytest.fixture(scope="class", params=["here", "login node"])
    @classmethod
    def way_in(cls, request):
        cluster = request.getfixturevalue(cls.cluster)
        with ExitStack() as stack:
            if request.param == "here":
                yield cluster, {}
            else:
                servers = stack.enter_context(ssh_servers(env=cluster.env()))
                yield cluster, {"host": "127.0.0.1", "folder": "runs", **login(servers, jump=False)}

    @pytest.fixture
    def subject(self, way_in, bench, request):
        cluster, fields = way_in
        # A job that has begun takes the scheduler seconds to end, so only those with work begin.
        options = [] if "command" in request.node.name else [self.hold]
        provider = bench.on(cluster, options=options, **fields)
        return Subject(provider, count_machines=lambda: len(self.queue(cluster)))

    def test_terminate_ends_a_running_command(self, held, bench):
        # Even one that has left the job's session, and so the scheduler's sight.
        _, sleeper = bench.sleep(held, "(setsid SLEEP &); sleep 100")
        assert held.provider.terminate(held.id)
        until(lambda: not sleeper.processes(), what="the command to die")


class TestSlurm(ClusterContract):
    cluster, hold = "slurm", "--hold"

    def queue(self, cluster):
        return cluster.run("squeue", "--noheader", "--format=%i").split()


class TestGridEngine(ClusterContract):
    cluster, hold = "sge", "-h"

    def queue(self, cluster):
        return cluster.run("qstat").splitlines()[2:]
