import json
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from gpusched.errors import InputError
from gpusched.spec import Cluster, JobSpec, PathRule, Placement, parse_job


def job(**fields):
    return parse_job({"command": "true", **fields})


def reloaded(spec):
    stored = json.dumps(spec.model_dump(mode="json", exclude_defaults=True))
    return JobSpec.model_validate(json.loads(stored))


@pytest.mark.parametrize(
    ("field", "typed", "meant"),
    [
        *(
            ("max_price", typed, Decimal("0.35"))
            for typed in (0.35, "$0.35", "0.35/h", " $.35 / hr", "0.35 USD per hour", "0.35$")
        ),
        *(
            ("max_runtime", typed, 5400)
            for typed in (
                "90m",
                "1h30m",
                "1h 30 min",
                "1.5H",
                "1:30:00",
                5400,
                timedelta(hours=1.5),
            )
        ),
        ("deadline", "2099-01-01T02:00+02:00", 4070908800),
        ("deadline", "2099-01-01 00:00 UTC", 4070908800),
        ("deadline", datetime(2099, 1, 1, tzinfo=UTC), 4070908800),
        ("gpu", "RTX 4090, A100 80GB", ("RTX 4090", "A100 80GB")),
        ("gpu", 4090, ("4090",)),
        ("gpu_count", "08", 8),
        ("disk_gb", "50 GB", 50),
        ("regions", "us,NO, uk", ("US", "NO", "GB")),
        ("regions", "us de", ("US", "DE")),
        ("regions", ["South Korea", "deu", "DE"], ("KR", "DE")),
        ("ports", [8080, "53/UDP,8080/tcp"], ("8080/tcp", "53/udp")),
        ("kind", "On_Demand", "on-demand"),
        ("priority", "HIGH", "high"),
        ("secrets", "A,B", ("A", "B")),
        ("env", ["A= b=c\n", "B="], {"A": " b=c\n", "B": ""}),
        ("env", {"N": 4}, {"N": "4"}),
        ("sweep", ["seed=1, 2"], {"seed": ["1", "2"]}),
        ("inputs", Path("../a, b"), (PathRule("../a, b"),)),
        ("outputs", {"src": "./o/", "exclude": "*.x"}, (PathRule("o", None, ("*.x",)),)),
        ("cluster", {"queue": ["a", "b"]}, Cluster(queue="a,b")),
        ("placement", ["compute-s=2h"], Placement(compute_s=7200)),
        ("placement", {"min_reliability": "95%"}, Placement(min_reliability=0.95)),
        ("placement", {"compute_s_by_gpu": "L4=1m"}, Placement(compute_s_by_gpu={"L4": 60})),
    ],
)
def test_a_field_as_typed_is_read_and_survives_storage(field, typed, meant):
    spec = job(**{field: typed})
    assert getattr(spec, field) == meant
    assert reloaded(spec) == spec


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_prise": 1}, "max_prise: unknown field; did you mean max_price?"),
        ({"min_cuda": 12}, "did you mean min_cuda, under [placement]?"),
        ({"placement": {"gpu": "L4"}}, "did you mean gpu, at the top"),
        ({"inputs": [{"src": "a", "exclud": "b"}]}, "did you mean exclude?"),
        ({"command": None, "comand": "x"}, "did you mean command?"),
        ({"command": None}, "command: is required"),
        ({"command": " "}, "command: is empty"),
        ({"command": "a\0"}, "NUL"),
        ({"command": "x" * 1_000_001}, "over 1 MB"),
        ({"max_price": 1, "max-price": 2}, "given twice"),
        ({"max_price": -1}, "max_price: cannot be negative"),
        *(
            ({"max_price": price}, "max_price: expected US dollars")
            for price in (float("nan"), "inf", "cheap", True, [1], "1e999", "", "€1", "3/day")
        ),
        ({"max_price": "0,35"}, "with a point"),
        ({"max_cost": "2/h"}, "max_cost: is a total"),
        ({"max_runtime": "1:30"}, "1h30m or 1m30s"),
        ({"max_runtime": "1h30"}, "max_runtime: expected a duration"),
        ({"max_runtime": "-1h"}, "max_runtime: expected a duration"),
        ({"max_runtime": 0}, "greater than 0"),
        ({"deadline": "2020-01-01T00:00Z"}, "in the past"),
        ({"deadline": "1970-01-02T00:00Z"}, "in the past"),
        ({"deadline": "01/02/2099"}, "a time is written"),
        ({"gpu_count": 1.5}, "whole number"),
        ({"gpu_count": True}, "gpu_count: expected a number"),
        ({"gpu_count": 0, "gpu": "L4"}, "gpu_count: is 0"),
        ({"regions": "EU"}, "not a country"),
        ({"ports": 70000}, "ports: expected a port"),
        ({"kind": "cheap"}, "'any', 'spot' or 'on-demand'"),
        ({"env": {"V": 1.10}}, "env.V: expected text, not 1.1; put it in quotes"),
        ({"env": {"V": True}}, "in quotes"),
        ({"env": {"A\nB": "x"}}, "must be a name"),
        ({"env": {"A": "x"}, "secrets": "A"}, "in env too"),
        ({"outputs": "/etc"}, "outputs: '/etc' leaves the work folder"),
        ({"outputs": [{"src": "a", "dst": "../b"}]}, "leaves the work folder"),
        ({"inputs": [{"src": "a", "dst": "~/.ssh"}]}, "leaves the work folder"),
        ({"checkpoint": "a/../../b"}, "leaves the work folder"),
        ({"checkpoint_marker": "done"}, "needs checkpoint"),
        ({"volume": "v", "providers": "vast"}, "Runpod"),
        ({"cluster": {"account": "a\n#SBATCH -x"}}, "line break"),
        ({"placement": {"probe_transfer_mb": 65}}, "placement.probe_transfer_mb"),
        ({"placement": {"max_distance_km": 5}}, "needs near_latitude"),
        ({"placement": {"probe_gpu": "maybe"}}, "true or false"),
    ],
)
def test_a_mistake_gives_one_line_that_names_it(fields, words):
    with pytest.raises(InputError) as raised:
        job(**fields)
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("fields", [{"secrets": "KEY=hunter2"}, {"env": ["hunter2"]}])
def test_a_misplaced_secret_is_not_repeated(fields):
    with pytest.raises(InputError) as raised:
        job(**fields)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("checkpoint", [None, "saved"])
@pytest.mark.parametrize("kind", [None, "any", "spot", "on-demand"])
def test_kind_follows_checkpoint_unless_given_and_survives_storage(kind, checkpoint):
    spec = reloaded(job(kind=kind, checkpoint=checkpoint))
    assert spec.kind == (kind or ("any" if checkpoint else "on-demand"))


def test_a_deadline_is_fixed_at_submission_and_loads_after_it_passed():
    before = time.time()
    spec = job(deadline="2h")
    assert before + 7200 <= spec.deadline <= time.time() + 7200
    assert reloaded(spec).deadline == spec.deadline
    assert JobSpec.model_validate({"command": "x", "deadline": 1.5e9}).deadline == 1.5e9


def test_a_volume_implies_runpod():
    assert reloaded(job(volume="v")).providers == ("runpod",)


def test_a_node_range_keeps_its_commas():
    assert job(cluster={"exclude_nodes": "n[1,3],m"}).cluster.exclude_nodes == ("n[1,3]", "m")


def test_the_reference_names_every_field():
    page = (Path(__file__).parents[2] / "docs/jobs.md").read_text()
    fields = [*JobSpec.model_fields, *Placement.model_fields, *Cluster.model_fields]
    assert [name for name in fields if f"`{name}`" not in page and f"`[{name}]`" not in page] == []
