"""Sweeps and dependencies, on every kind of pool."""

import json
import shutil
from pathlib import Path
from shlex import quote

import pytest

from gpusched import InputError
from gpusched.placement import gpus
from gpusched.spec.source import read_spec
from tests.pools.support import Sleeper
from tests.queue.support import AWKWARD, lines, most_at_once, wait_for
from tests.support.waiting import until

POOLS = ("local", "ssh", "slurm", "sge")
EXAMPLES = Path(__file__).parents[2] / "examples/sweep"


def statuses(group):
    return [job["status"] for job in group["jobs"]]


@pytest.mark.parametrize("pool", POOLS)
def test_a_sweep_with_a_failure_a_cancel_and_a_retry(stack, tmp_path, pool):
    marks, gate, mended = (tmp_path / name for name in ("marks", "gate", "mended"))
    sleeper = Sleeper()
    (stack.work / "run.sh").write_text(f"""
        echo +$1 >>{marks}; {wait_for(gate)}; echo -$1 >>{marks}
        mkdir -p out; echo $1 $GPUSCHED_ATTEMPT >>out/result
        [ -e {mended} ] || case $1 in bad) exit 3 ;; long) {sleeper.command} ;; esac
    """)
    group = stack.add(
        "sh run.sh {kind}",
        sweep={"kind": ["good", "bad", "long"]},
        max_running=2,
        providers=pool,
        gpu_count=0,
        inputs=None if pool == "local" else "run.sh",
        outputs="out",
    )
    until(lambda: len(lines(marks)) == 2, what=stack.logs)
    capped = stack.client.show(group)
    assert capped["reason"] == "1 pending, 2 running"
    assert "max_running" in capped["jobs"][2]["reason"]

    gate.touch()
    until(sleeper.processes, what=stack.logs)
    stack.until(group, lambda group: group["counts"]["running"] == 1)
    stack.client.cancel(group)
    ended = stack.ended(group)
    assert statuses(ended) == ["completed", "failed", "cancelled"]
    assert ended["jobs"][1]["exit_code"] == 3
    assert not sleeper.processes()

    mended.touch()
    assert stack.client.retry(group)["retried"] == [job["id"] for job in ended["jobs"][1:]]
    assert stack.ended(group)["status"] == "completed"
    starts = sorted(mark for mark in lines(marks) if mark[0] == "+")
    assert starts == ["+bad", "+bad", "+good", "+long", "+long"]
    assert most_at_once(lines(marks)) == 2
    stack.client.fetch(group, stack.work)
    results = {
        str(path.relative_to(stack.work)): path.read_text() for path in stack.work.rglob("result")
    }
    assert results == {
        "1_kind-good/out/result": "good 1\n",
        "2_kind-bad/out/result": "bad 2\n",
        "3_kind-long/out/result": "long 2\n",
    }


def test_names_paths_and_values_stay_text_on_every_pool(stack, tmp_path):
    source, output = f"in {AWKWARD}", f"out {AWKWARD}"
    (stack.work / source).write_text("input")
    groups = {
        pool: stack.add(
            f'printf "%s|" {{value}} "{{value}}" "$ODD" "$(cat {quote(source)})" >{quote(output)}',
            name=AWKWARD,
            sweep={"value": [AWKWARD]},
            env={"ODD": AWKWARD},
            inputs=[] if pool == "local" else [source],
            outputs=[output],
            checkpoint=f"saved {AWKWARD}",
            providers=pool,
        )
        for pool in POOLS
    }
    for pool, group in groups.items():
        ended = stack.ended(group)
        assert (ended["status"], ended["name"]) == ("completed", AWKWARD), ended
        (file,) = map(Path, stack.client.fetch(group, tmp_path / pool)["files"])
        assert (file.name, file.read_text()) == (output, f"{AWKWARD}|" * 3 + "input|")
    assert not [*tmp_path.rglob("pwned"), *stack.folder.rglob("pwned")]


def test_a_local_run_sees_the_callers_files_beside_its_own_outputs(stack):
    for name, text in {
        "exp/train.sh": 'echo "$1 $ACTIVE" >>exp/out/result',
        "exp/out/result": "from an earlier day\n",
        "env/bin/activate": "export ACTIVE=active",
    }.items():
        (stack.work / name).parent.mkdir(parents=True, exist_ok=True)
        (stack.work / name).write_text(text)

    group = stack.add(
        "sh exp/train.sh {n}",
        sweep={"n": [1, 2]},
        outputs="exp/out",
        providers="local",
        cluster={"venv": "env"},
    )

    assert stack.ended(group)["status"] == "completed"
    files = stack.client.fetch(group, stack.work)["files"]
    assert [Path(file).read_text() for file in files] == ["1 active\n", "2 active\n"]
    assert (stack.work / "exp/out/result").read_text() == "from an earlier day\n"


def test_the_example_runs_and_its_three_files_mean_the_same(stack):
    shutil.copytree(EXAMPLES, stack.work, dirs_exist_ok=True)
    specs = [read_spec(stack.work / f"job.{kind}", {}) for kind in ("toml", "yaml", "json")]
    meanings = [
        spec.model_dump(exclude={"gpu", "sweep"})
        | {"gpu": gpus.canonical(*spec.gpu), "lr": list(map(str, spec.sweep["lr"]))}
        for spec in specs
    ]
    assert meanings == [meanings[0]] * 3

    done = stack.cli("run", "job.yaml", "--providers", "ssh", "--no-probe-gpu")

    assert "4/4: 4 completed" in done.stderr
    results = [json.loads(p.read_text()) for p in sorted(stack.work.glob("*/results/loss.json"))]
    assert [(r["lr"], r["seed"]) for r in results] == [(0.1, 1), (0.1, 2), (0.01, 1), (0.01, 2)]


def test_a_job_waits_for_all_that_it_comes_after(stack):
    here = {"providers": "local"}
    sweep = stack.add(f"{wait_for('gate')}; echo sweep >>order", sweep={"n": [1, 2]}, **here)
    child = stack.add("echo child >>order", after=sweep, **here)
    grandchild = stack.add("echo grandchild >>order", after=child[:8], **here)
    stack.until(sweep, lambda group: group["counts"]["running"] == 2)
    assert stack.client.show(child)["reason"] == f"waiting for {sweep} to succeed"

    (stack.work / "gate").touch()

    assert stack.ended(grandchild)["status"] == "completed"
    assert lines(stack.work / "order") == ["sweep", "sweep", "child", "grandchild"]


@pytest.mark.parametrize("ending", ["failed", "was cancelled"])
def test_a_parents_end_ends_its_descendants_until_they_are_retried(stack, ending):
    here, client = {"providers": "local"}, stack.client
    parent = stack.add(f"{wait_for('gate')}; test -e mended", name="parent", **here)
    child = stack.add("echo child >>order", name="child", after=parent, **here)
    grandchild = stack.add("echo grandchild >>order", after=child, **here)

    if ending == "was cancelled":
        client.cancel(parent)
        stack.ended(parent)
    (stack.work / "gate").touch()

    assert stack.ended(grandchild)["reason"] == f"not run, since {child} (child) failed"
    assert client.show(child)["reason"] == f"not run, since {parent} (parent) {ending}"
    assert not (stack.work / "order").exists()
    with pytest.raises(InputError, match=f"comes after {parent}; retry that one first"):
        client.retry(child)
    with pytest.raises(InputError, match=f"after: {parent} is"):
        stack.add(after=parent)

    (stack.work / "mended").touch()
    for job in (parent, child, grandchild):
        client.retry(job)

    assert stack.ended(grandchild)["status"] == "completed"
    assert lines(stack.work / "order") == ["child", "grandchild"]
