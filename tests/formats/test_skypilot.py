from decimal import Decimal
from pathlib import Path

import pytest

from gpusched.spec import commands
from gpusched.spec.source import read_specs
from tests.formats.support import copies


def task(resources):
    return f"run: train\nresources:\n  {resources}\n"


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ("accelerators: A100:8", {"gpu": ("A100",), "gpu_count": 8}),
        ("accelerators: L4", {"gpu": ("L4",), "gpu_count": 1}),
        ("accelerators: ['L4:2', 'H100:2']", {"gpu": ("L4", "H100"), "gpu_count": 2}),
        ("accelerators:\n    L4: 4", {"gpu": ("L4",), "gpu_count": 4}),
        ("accelerators: {H100:8, H200:8}", {"gpu": ("H100", "H200"), "gpu_count": 8}),
        ("accelerators: A100-80GB", {"gpu": ("A100-80GB",), "min_vram_gb": None}),
        ("accelerators: 80GB+", {"gpu": (), "gpu_count": 1, "min_vram_gb": 80}),
        ("accelerators: nvidia:80GB:2", {"gpu": (), "gpu_count": 2, "min_vram_gb": 80}),
        ("accelerators: T4:0.5", {"gpu_count": 1}),
        ("cpus: 4+\n  memory: 32+", {"cpus": 4, "memory_gb": 32, "gpu_count": 0}),
        ("cpus: 4\n  memory: 2x", {"memory_gb": 8}),
        ("memory: 1024MB+", {"memory_gb": 1}),
        ("disk_size: 512", {"disk_gb": 512}),
        ("disk_size: 1024GB", {"disk_gb": 1024}),
        ("use_spot: true", {"kind": "spot", "disk_gb": 256}),
        ("use_spot: False", {"kind": "on-demand"}),
        ("image_id: docker:ubuntu:24.04", {"image": "ubuntu:24.04"}),
        ("cloud: GCP", {"providers": ("gcp",)}),
        ("infra: aws/us-east-2", {"providers": ("aws",)}),
        ("infra: '*'", {"providers": ()}),
        ("max_hourly_cost: 1.10", {"max_price": Decimal("1.10")}),
        ("job_recovery: {max_restarts_on_errors: 3}", {"retries": 3}),
        (
            "cpus: 8\n  any_of:\n  - {accelerators: H100, infra: runpod, use_spot: true}\n"
            "  - {accelerators: L4, infra: k8s}\n  - {accelerators: 'A100:8', infra: gcp}",
            {"gpu": ("H100", "L4"), "providers": ("runpod",), "kind": "any", "cpus": 8},
        ),
        ("ordered: [{infra: gcp}, {}]", {"providers": ()}),
    ],
)
def test_resources(yaml, resources, expected):
    assert yaml.fields(task(resources), *expected) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (task("disk_tier: best"), "resources.disk_tier: is ignored"),
        (task("network_tier: best"), "resources.network_tier: is ignored"),
        (task("ports: 8080"), "resources.ports: is ignored"),
        (task("infra: gcp/us-central1"), "its region is ignored"),
        (task("infra: k8s"), "no market k8s, so pass --providers"),
        (task("spot_recovery: FAILOVER"), "strategy is ignored"),
        (task("accelerators: ['L4:1', 'L4:2']"), "alternatives that differ"),
        (task("use_spot: true"), "a preempted job starts again"),
        ("run: a\nconfig: {docker: {}}", "config: is ignored"),
        ("run: a\nworkdir: ~nobody-at-all/code", "disk_gb: is 256"),
        ("run: a", "pass --max-price"),
        ("run: a", "pass --outputs"),
    ],
)
def test_notes(yaml, text, words):
    assert words in yaml.notes(text)


def test_flags_settle_the_notes_and_replace_the_gpus(yaml):
    flags = {"max_price": 1, "outputs": "out", "disk_gb": 30, "env": "TOKEN=t", "gpu": "l4:2"}

    job, _, _, notes = yaml.read(task("accelerators: A100:8") + "envs: {TOKEN: null}", **flags)

    assert notes == []
    assert (job.gpu, job.gpu_count, job.env, job.secrets) == (("l4",), 2, {"TOKEN": "t"}, ())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("run: a\nnum_nodes: 0", "num_nodes: expected a number of nodes"),
        ("run: a\nservice: {replicas: 2}", "service: gpusched runs batch jobs"),
        ("pool: {workers: 2}", "pool: gpusched runs batch jobs"),
        ("run: a\nvolumes: {/mnt: pvc}", "volumes: gpusched mounts no volumes"),
        ("envs: {A: b}", "run: is missing"),
        ("run: a\nenvs: {}\nmax_price: 1", "max_price: unknown field"),
        ("run: a\nmax_price: 1", "run: unknown field; did you mean command?"),
        (task("candidates: [{accelerators: L4}]"), "resources.candidates: is obsolete"),
        (task("instance_type: p3.2xlarge"), "resources.instance_type: "),
        (task("image_id: ami-0868"), "write docker:NAME"),
        (task("accelerators: tpu-v2-8"), "no TPUs"),
        (task("accelerators: amd:192GB"), "name the model"),
        (task("accelerators: A100:8:2"), "expected GPUs"),
        (task("disk_size: lots"), "resources.disk_size: expected a size"),
        (task("use_spot: maybe"), "resources.use_spot: expected true or false"),
        (task("acclerators: L4"), "resources.acclerators: unknown field"),
        ("run: a\nresources: big", "resources: expected a table"),
        ("run: a\nfile_mounts: {/d: 'r2://b'}", "cannot be read"),
        ("run: a\nfile_mounts: {../d: d}", "leaves the work folder"),
        ("run: a\nenvs: {B: null}\nfile_mounts: {/d: 's3://$B'}", "a path uses $B"),
        ("name: p\nexecution: parallel\n---\nrun: a\n---\nrun: b", "execution: "),
        ("---\nrun: a\nfile_mounts: {/o: {source: 's3://b'}}\n" * 2, "would not arrive here"),
        ("run: a\n---\nname: second\nrun: b\nnum_nodes: many", "second: num_nodes"),
    ],
)
def test_refusals(yaml, text, words):
    assert words in yaml.refusal(text)


def test_a_secrets_value_goes_nowhere(yaml):
    read = yaml.read("run: a\nenvs: {LR: 1e-3, WANDB: }\nsecrets: {HF: hunter2, KEY: null}")

    assert (read.spec.env, read.spec.secrets) == ({"LR": "1e-3"}, ("WANDB", "HF", "KEY"))
    assert "the value of HF is ignored" in "".join(read.notes)
    assert "hunter2" not in read.spec.model_dump_json() + "".join(read.notes)


def test_mounts(yaml, tmp_path):
    (tmp_path / ".skyignore").write_text("# big\nweights/\n")
    text = """
        workdir: .
        envs: {SET: mnist}
        file_mounts:
          /data/$SET: s3://sets/${SET}
          ~/.netrc: ~/.netrc
          ~/sky_workdir/conf: ./configs/
          /read: {source: "gs://b/x", mode: COPY}
          /ckpt: {name: mine, store: s3}
        resources: {use_spot: true}
        run: cd ~/sky_workdir && train
    """

    job = yaml.read(text).spec

    assert copies(job) == [
        (".", "."),
        ("s3://sets/mnist", "mounts/data/mnist"),
        (str(Path.home() / ".netrc"), "mounts/home/.netrc"),
        ("configs", "conf"),
        ("gs://b/x", "mounts/read"),
    ]
    assert job.inputs[0].exclude == ("weights/",)
    assert set(job.mounts) == {"/data/mnist", "~/.netrc", "/read", "/ckpt", "~/sky_workdir"}
    assert (job.checkpoint, job.outputs[0].src) == ("mounts/ckpt", "mounts/ckpt")
    assert not job.reuse
    assert "a path uses $SET" in yaml.refusal(text, env="SET=cifar")


def test_paths_start_in_the_callers_folder(yaml, tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/a.yaml").write_text("workdir: .\nrun: a")

    assert read_specs("tasks/a.yaml", {}).folder == tmp_path


def test_setup_gets_a_repository_and_uv(yaml):
    job = yaml.read("workdir: {url: 'https://h/r;x', ref: v1}\nsetup: uv sync\nrun: a").spec

    *_, fetch, _, uv, own = commands.separate(job.setup)
    assert fetch.endswith("-- 'https://h/r;x' v1")
    assert ("pip install -q uv" in uv, own) == (True, "uv sync")
    assert job.mounts, "or else it would be checked out in the caller's folder"


def test_a_pipeline_hands_on_a_bucket(yaml):
    read = yaml.read("""
        name: both
        ---
        name: train a.b
        file_mounts: {/out: {name: shared}}
        run: a
        ---
        envs: {B: shared}
        file_mounts: {/in: {name: $B, mode: COPY}}
        run: b
    """)

    assert (read.spec.name, list(read.stages)) == ("both", ["train-a-b", "task-2"])
    second = read.stages["task-2"]
    assert (second.after, second.inputs[0].job) == (("train-a-b",), "train-a-b")
    assert (copies(second), second.outputs) == ([("mounts/out", "mounts/in")], ())


def test_flags_add_to_the_files_and_secrets_of_the_task(yaml):
    text = "run: a\nsecrets: {A: }\nfile_mounts: {d: d, /out: {name: b}}"

    job = yaml.read(text, inputs="more", outputs="logs", secrets="B").spec

    assert [rule.src for rule in (*job.inputs, *job.outputs)] == ["d", "more", "mounts/out", "logs"]
    assert job.secrets == ("A", "B")
