"""Other tools' files through the command line, on real workers."""

import json
from textwrap import dedent

import pytest
from click.testing import CliRunner

from gpusched.cli import gpusched
from gpusched.spec.source import read_specs

PIPELINE = """\
name: both
---
name: train
resources: {accelerators: "RTX4090:1", disk_size: 20}
workdir: code
envs: {TOKEN: null}
file_mounts:
  MOUNTED/data: data
  ~/.tool/settings: data/value
  ~/models: {name: shared}
setup: cp MOUNTED/data/value made-by-setup
run: |
  set -e
  cd ~/sky_workdir
  . ./train.sh >~/models/weights
---
name: evaluate
resources: {accelerators: RTX4090, disk_size: 20}
file_mounts:
  ~/trained: {name: shared}
run: cp ~/trained/weights ~/trained/score
"""
TRAIN = """echo $(cat made-by-setup ~/.tool/settings) $TOKEN $SKYPILOT_NUM_GPUS_PER_NODE \\
  $SKYPILOT_NODE_RANK/$SKYPILOT_NUM_NODES $SKYPILOT_NODE_IPS $((${#SKYPILOT_TASK_ID} > 0))"""
DSTACK = """\
type: task
files: [value]
resources: {gpu: 1, disk: 20GB}
commands:
  - mkdir out && cd out
  - cat ../value $DSTACK_MPI_HOSTFILE >result
  - echo $DSTACK_GPUS_NUM $DSTACK_NODE_RANK $DSTACK_MASTER_NODE_IP >>result
"""
ARRAY = """\
#!/bin/bash
#SBATCH --gres=gpu:1 --cpus-per-task=2 --array=3,5 --time=5
cp value $SLURM_TMPDIR/v
mkdir out
echo $SLURM_ARRAY_JOB_ID >out/array
exec srun -n 1 --cpu-bind none --label sh -c \\
  'echo $SLURM_ARRAY_TASK_ID $SLURM_CPUS_PER_TASK $((SLURM_JOB_ID > 0)) $(cat $SLURM_TMPDIR/v)' \\
  >out/r
"""


@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", PIPELINE), ("b.dstack.yml", DSTACK), ("c.sbatch", ARRAY)]
)
def test_a_converted_file_is_the_same_job(tmp_path, name, text):
    theirs, ours = tmp_path / name, tmp_path / "job.toml"
    theirs.write_text(text.replace("MOUNTED", "/mnt"))

    done = CliRunner().invoke(gpusched, ["convert", str(theirs)])
    ours.write_text(done.stdout)

    assert read_specs(ours, {})[:2] == read_specs(theirs, {})[:2]
    as_json = json.loads(CliRunner().invoke(gpusched, ["convert", str(theirs), "--json"]).stdout)
    assert len(as_json["jobs"]) == 1 + (text == PIPELINE)
    assert done.stderr.splitlines() == [f"note: {note}" for note in as_json["notes"]]
    assert "--max-price" in done.stderr


@pytest.mark.slow
def test_all_three_run_on_rentals(markets, make_stack, tmp_path):
    for _ in range(4):
        markets.market("vast").add("0.30", gpu="RTX 4090", boot_s=0)
    stack = make_stack(markets.env("vast") | {"GPUSCHED_SECRET_TOKEN": "t0ken"})
    files = {
        "sky.yaml": PIPELINE.replace("MOUNTED", str(tmp_path / "mounted")),
        "code/train.sh": TRAIN,
        "data/value": "7\n",
        "value": "8\n",
        ".dstack.yml": DSTACK,
        "array.sbatch": ARRAY,
    }
    for name, text in files.items():
        (stack.work / name).parent.mkdir(exist_ok=True)
        (stack.work / name).write_text(text)
    stack.worker(), stack.beat()

    assert "--max-price" in stack.cli("add", "sky.yaml", code=2).stderr
    assert "pass --outputs" in stack.cli("offers", ".dstack.yml", "--max-price=1").stdout
    added = [
        json.loads(stack.cli("add", *words, "--max-price=1", "--json").stdout)["id"]
        for words in (
            ["sky.yaml"],
            [".dstack.yml", "--outputs=out"],
            ["array.sbatch", "--outputs=out"],
        )
    ]
    for id in added:
        assert stack.ended(id)["status"] == "completed"
        stack.client.fetch(id, tmp_path / "got")

    def fetched(name):
        return sorted(path.read_text() for path in (tmp_path / "got").rglob(name))

    assert fetched("score") == ["7 7 t0ken 1 0/1 127.0.0.1 1\n"]
    assert fetched("result") == ["8\n127.0.0.1 slots=1\n1 0 127.0.0.1\n"]
    assert len(set(map(int, fetched("array")))) == 1
    assert fetched("r") == ["3 2 1 8\n", "5 2 1 8\n"]


@pytest.mark.slow
def test_a_rehearsal_leaves_no_link_and_replaces_no_file(make_stack, tmp_path):
    stack = make_stack()
    (stack.work / "value").write_text("new")
    (tmp_path / "mine").write_text("old")
    (stack.work / "task.yaml").write_text(
        dedent(f"""
            resources: {{accelerators: L4}}
            file_mounts: {{{tmp_path}/free: value, {tmp_path}/mine: value}}
            run: echo ran
        """)
    )

    done = stack.cli("run", "task.yaml", "--max-price=1", "--sandbox", code=1)

    assert f"cannot mount {tmp_path}/mine" in done.stdout
    assert (tmp_path / "mine").read_text() == "old"
    assert not (tmp_path / "free").is_symlink()
