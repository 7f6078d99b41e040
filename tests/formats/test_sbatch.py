import subprocess

import pytest

from gpusched.remote.scripts import sh_source
from gpusched.spec import expand_sweep
from gpusched.spec.source import read_specs


def batch(*options, body="srun train"):
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {each}" for each in options), body, ""])


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        *(("30", 1800), ("1:30", 90), ("2:03:04", 7384), ("48:00:00", 172800)),
        *(("1-12", 129600), ("1-0:30", 88200), ("1-00:00:01", 86401)),
        *(("0", None), ("UNLIMITED", None)),
    ],
)
def test_times_mean_what_they_mean_to_slurm(script, time, seconds):
    assert script.read(batch(f"--time={time}")).spec.max_runtime == seconds


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gres=gpu:2", {"gpu": (), "gpu_count": 2}),
        ("--gres=gpu", {"gpu": (), "gpu_count": 1}),
        ("--gres gpu:a100:4", {"gpu": ("a100",), "gpu_count": 4}),
        ("--gres=gpu:v100", {"gpu": ("v100",), "gpu_count": 1}),
        ("--gpus-per-task=l40s:1 --ntasks-per-node=4", {"gpu": ("l40s",), "gpu_count": 4}),
        ("-G2 --mem-per-gpu=16G --cpus-per-gpu=3", {"gpu_count": 2, "memory_gb": 32, "cpus": 6}),
        ("-c 4 -n 2 --mem-per-cpu=512", {"cpus": 8, "memory_gb": 4, "gpu_count": 0}),
        ("--mem=2048  # in MB", {"memory_gb": 2}),
        ("-N 2 --gpus=8 -n 8 -c 2", {"gpu_count": 4, "cpus": 8, "needs_slurm": True, "nodes": 1}),
        ("-n 8 --ntasks-per-node=4 --gpus-per-task=1", {"gpu_count": 4, "needs_slurm": True}),
        ("--mem=1T -N 1-2", {"memory_gb": 1024}),
        ("--gpus=2 --gres=gpu:a100:2 -D ./", {"gpu": ("a100",), "gpu_count": 2}),
        ("--export=ALL,LR=0.1,HF", {"env": {"LR": "0.1"}, "secrets": ("HF",)}),
        ("--mem=0", {"memory_gb": None}),
        ('--job="my run" --cpus-per-t=2', {"name": "my run", "cpus": 2}),
        ("-t 5 -t 10", {"max_runtime": 600, "name": "train"}),
        ("--dependency=afterok:a:b,afterok:c", {"after": ("a", "b", "c")}),
    ],
)
def test_options(script, options, expected):
    assert script.fields(batch(options), *expected) == expected


def test_the_other_options_are_kept_for_slurm(script):
    text = batch(
        *("-p gpu,long -A lab --exclude=n[1,3]", "-q high --signal=B:USR1@90 --exclusive"),
        *("--mail-type END", "--gres=gpu:1,scratch:9 --mem=0", "-n2 -c3", "-o out-%j"),
    )

    job, _, _, notes = script.read(text)

    assert job.command == text
    assert job.cluster.model_dump(exclude_defaults=True) == {
        "partition": "gpu,long",
        "account": "lab",
        "exclude_nodes": ("n[1,3]",),
        "options": (
            *("--qos=high", "--signal=B:USR1@90", "--exclusive", "--mail-type=END"),
            *("--gres=gpu:1,scratch:9", "--mem=0"),
            *("--ntasks=2", "--ntasks-per-node=2", "--cpus-per-task=3"),
        ),
    }
    assert job.needs_slurm
    assert any(note.startswith("--output: is ignored") for note in notes)


def test_the_header_ends_at_the_first_command(script):
    read = script.read("#!/bin/sh -eu\n# why\n\n##SBATCH -G 8\n#SBATCH -t 1\ncd x\n#SBATCH -t 9\n")

    assert (read.spec.max_runtime, read.spec.gpu_count) == (60, 0)
    assert read.spec.command.startswith("set -eu\n")
    assert "after the first command are ignored" in "".join(read.notes)


def test_an_array_is_a_sweep(script):
    job = script.read(batch("--array=1,4-8:2%2", body='echo "${HOME}" {x}')).spec

    firsts = [run.command.partition("\n")[0] for run in expand_sweep(job)]
    assert firsts == [f"export SLURM_ARRAY_TASK_ID={n}" for n in (1, 4, 6, 8)]
    assert (job.max_running, job.env["SLURM_ARRAY_TASK_COUNT"]) == (2, "4")


@pytest.mark.parametrize(
    ("body", "words"),
    [("module load cuda", "module: loads"), ("scontrol requeue $ID", "submits itself")],
)
def test_notes(script, body, words):
    assert words in script.notes(batch("-t 1", body=body))
    assert words not in script.notes(batch("-t 1", body=f"a # {body}"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (batch("--nodes=two"), "--nodes: "),
        (batch("-N1 --ntasks=8 --ntasks-per-node=4"), "--ntasks: is more than 1 times"),
        (batch("--time=2h"), "--time: expected a time"),
        (batch("--time"), "line 2: --time needs a value"),
        (batch("\u2013time=30"), "line 2: type it again"),
        (batch("time=30"), "line 2: expected an option"),
        (batch("-J 'open"), "line 2: No closing quotation"),
        (batch("--mem=much"), "--mem: expected a size"),
        (batch("--array=0-999999999"), "--array: makes over 100,000 jobs"),
        (batch("--array=5-1"), "--array: expected indexes"),
        (batch("--dependency=afterany:3"), "only afterok"),
        (batch("--chdir=/x"), "--chdir: "),
        (batch("-t 1", body=""), "has no command"),
        ("#!/usr/bin/env python\n#SBATCH -t 1\nprint(1)", "not in 'python'"),
        ("#!/bin/bash\ntrain", "unless it has #SBATCH lines"),
    ],
)
def test_refusals(script, text, words):
    assert words in script.refusal(text)


def test_a_script_saved_on_windows_with_no_suffix_is_the_same(script, tmp_path):
    text = batch("-t 30")
    (tmp_path / "train").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))

    assert read_specs("train", {}).spec == script.read(text).spec


def test_the_folder_is_sent_only_to_a_job_that_may_rent(script):
    assert not script.read(batch("-t 1")).spec.inputs
    assert script.read(batch("-t 1"), max_price=1).spec.inputs[0].src == "."


def test_a_flag_neither_erases_the_scripts_options_nor_loses_to_them(script):
    text = batch("--qos=a --gres=gpu:1,scratch:9")

    job = script.read(text, cluster={"options": "--qos=b", "account": "lab"}).spec

    assert job.cluster.options == ("--qos=a", "--gres=gpu:1,scratch:9", "--qos=b")
    assert job.cluster.account == "lab"
    assert "--gres would override it" in script.refusal(text, gpu="h100")


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        *(("-l -n1 -N 1 -K1", True), ("--mem-per-cpu 4G --label --export=ALL --", True)),
        *(("-n 2", False), ("--ntasks=2", False), ("-oresult", False), ("--export ALL,A=1", False)),
    ],
)
def test_the_stand_in_for_srun_runs_the_same_task_or_none(options, runs):
    argv = ["sh", "-c", sh_source("srun"), "srun", *options.split(), "echo", "-e", "ran"]

    done = subprocess.run(argv, capture_output=True, text=True, check=False)

    assert ("ran" in done.stdout, done.returncode) == (runs, int(not runs))
    assert ("only on a Slurm pool" in done.stderr) != runs
