import pytest
from pydantic import ValidationError

from tests.pools.support import pool

CLUSTER = {"type": "kubernetes", "context": "lab", "namespace": "jobs"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"type": "pbs"}, "'ssh', 'slurm', 'sge'"),
        ({"type": "ssh", "hosts": []}, "at least 1"),
        ({"type": "ssh", "hosts": ["a", "a"]}, "listed twice"),
        ({"type": "ssh", "hosts": ["ada@a"]}, "as their own keys"),
        ({"type": "ssh", "hosts": ["-v"]}, "not a host name"),
        ({"type": "ssh", "hosts": "a", "jump": "b c"}, r"host\[:port\]"),
        ({"type": "ssh", "hosts": "a", "slots": 2}, "the GPUs of each slot"),
        ({"type": "ssh", "hosts": "a", "slots": "0,0"}, "not a GPU slot"),
        ({"type": "ssh", "hosts": "a", "venv": "v", "conda_env": "c"}, "not both"),
        ({"type": "slurm", "user": "ada"}, "user needs host"),
        ({"type": "slurm", "queue": "all.q"}, "queue"),
        ({"type": "slurm", "account": "a\n#SBATCH -t 1"}, "one line"),
        ({"type": "slurm", "slots": 10**6}, "1000"),
        ({"type": "slurm", "usd_per_hour": "nan"}, "finite"),
        ({"type": "slurm", "folder": "a\\b"}, "leave out"),
        ({"type": "sge", "folder": "$HOME/runs"}, "leave out"),
        ({"type": "kubernetes", "namespace": "a"}, "set context"),
        ({**CLUSTER, "in_cluster": True}, "leave out context"),
        ({**CLUSTER, "namespace": "a/../b"}, "not a namespace's name"),
        ({**CLUSTER, "gpus": "l4"}, "needs gpu_label"),
        ({**CLUSTER, "gpu_label": "card", "gpus": "RTX 4090"}, "not a label's value"),
        ({**CLUSTER, "pod": {"volumes": []}}, "metadata and spec"),
        ({**CLUSTER, "container": {"command": ["a"]}}, "cannot set command"),
    ],
)
def test_a_mistake_is_named(fields, words):
    with pytest.raises(ValidationError, match=words):
        pool(**fields)


def test_short_forms_are_read_and_survive_storage():
    lab = pool(type="ssh", hosts=["a", {"host": "b", "slots": [0, "1,2", ""]}], folder="~/runs/")
    assert (lab.folder, lab.hosts[0].host, lab.hosts[1].slots) == ("runs", "a", ("0", "1,2", ""))
    campus = pool(type="slurm", partition="gpu", usd_per_hour=0.1)
    assert (campus.partition, str(campus.usd_per_hour)) == (("gpu",), "0.1")
    for each in (lab, campus):
        assert pool(**each.model_dump(mode="json")) == each
