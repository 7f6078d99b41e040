"""One member's odd job must be refused or placed, and never stop the matching of the others."""

import math

import pytest

from gpusched import InputError, ServiceError
from gpusched.scheduler import match, scan
from gpusched.spec import Cluster, JobSpec, Placement
from gpusched.spec.units import _LARGEST

ODD = (int(_LARGEST) - 1, 10**30, 1e300, 1e-300, math.nan, "a\0b", "\ud800")


def odd_jobs():
    for value in ODD:
        for table, model in ((None, JobSpec), ("placement", Placement), ("cluster", Cluster)):
            for name in model.model_fields:
                yield {table: {name: value}} if table else {name: value}
        for name in ("max_running", "group_max_cost", "sweep_seed"):
            yield {"sweep": {"n": [1]}, name: value}
        yield from ({"sweep": {"n": [value]}}, {"sweep": {str(value): [1]}}, {"env": {"A": value}})
        yield {"deadline": "2h", "placement": {"compute_s": value}}
        yield {"placement": {"compute_s_by_gpu": {"4090": value}}}


@pytest.mark.slow
def test_extreme_values_crash_neither_the_server_nor_a_match(make_server, markets):
    markets.market("runpod").add("0.30", stock=1000)
    server = make_server(markets.env("runpod"), production=True, max_concurrent_jobs=1000)
    ada, bob, runtime = server.user("ada"), server.user("bob"), server.stack.client._runtime
    connection, crashed = ada.client._backend._connection, []

    for fields in odd_jobs():
        try:
            connection.send("POST", "/jobs", {"job": {"command": ":", "max_price": 1} | fields})
        except InputError:
            pass
        except ServiceError:
            crashed.append(fields)
    plain = bob.add(max_price=1)
    scan.scan_market(runtime, "runpod")
    match.match_jobs(runtime)

    assert crashed == []
    assert bob.client.show(plain)["status"] == "running"
    for job in ada.client.status()["jobs"]:
        assert ada.client.show(job["id"])["status"] in ("pending", "running", "failed")
