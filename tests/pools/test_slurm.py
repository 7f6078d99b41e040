import pytest

from gpusched.plugin.testing import finish
from gpusched.providers.base import Declined, InvalidRequest, ProviderError
from gpusched.providers.registry import open_pool
from tests.pools.support import pool, program, reaches


def number(held):
    return held.id.partition(":")[0]


def test_every_request_reaches_slurm(bench, slurm):
    provider = bench.on(slurm, partition="gpu", account="pool", options="--comment=two words")
    held = bench.buy(
        provider,
        gpu="a100",
        gpu_count=2,
        cpus=3,
        memory_gb=1.5,
        end_within_s=12 * 86400,
        cluster={"partition": "closed", "account": "job", "include_nodes": ["n[1-3]", "m1"]},
    )
    shown = slurm.run("scontrol", "show", "job", number(held))
    assert "Comment=two words" in shown
    assert set(shown.split()) >= {
        *("Partition=closed", "Account=job", "NumNodes=1-1", "CPUs/Task=3", "Requeue=0"),
        *("MinMemoryNode=1.50G", "TresPerNode=gres:gpu:a100:2", "TimeLimit=12-00:02:00"),
    }


@pytest.mark.parametrize(
    ("job", "limit"),
    [
        ({"partition": "short"}, "01:00:00"),
        ({"options": ["-p", "short"]}, "01:00:00"),
        ({}, "01:02:00"),
    ],
)
def test_the_margin_never_takes_a_job_past_its_partitions_limit(bench, slurm, job, limit):
    held = bench.buy(bench.on(slurm), end_within_s=3600, cluster=job)
    assert f"TimeLimit={limit}" in slurm.run("scontrol", "show", "job", number(held))
    assert finish(bench.start(held, "true")).exit_code == 0


def test_a_job_cannot_go_to_a_cluster_that_its_pool_does_not_list(bench, slurm):
    with pytest.raises(InvalidRequest, match="put --clusters in the options of the pool"):
        bench.buy(bench.on(slurm), cluster={"options": ["-M", "far"]})


def test_nothing_is_asked_for_unless_given(bench, slurm):
    held = bench.buy(bench.on(slurm, partition="closed"), gpu_count=0, end_within_s=None)
    shown = slurm.run("scontrol", "show", "job", number(held))
    assert "TimeLimit=UNLIMITED" in shown
    assert "gres" not in shown


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"gpu_count": 3}, "node configuration is not available"),
        ({"gpu": "v100"}, "node configuration is not available"),
        ({"cluster": {"exclude_nodes": ["n1"]}}, "node configuration is not available"),
        ({"cluster": {"include_nodes": ["n2"]}}, "node configuration is not available"),
        ({"cluster": {"gpu_resource": "cuda"}}, "Invalid generic resource"),
        ({"cluster": {"partition": "$(nowhere)"}}, r"invalid partition specified: \$\(nowhere\)"),
    ],
)
def test_a_refusal_carries_slurms_words(bench, slurm, job, words):
    with pytest.raises(InvalidRequest, match=words):
        bench.buy(bench.on(slurm), **job)


def test_a_preempted_job_is_not_requeued_and_its_successor_succeeds(bench, slurm):
    provider = bench.on(slurm)
    first = bench.buy(provider, cpus=8)
    host, sleeper = bench.sleep(first)
    slurm.run("sbatch", "--partition=urgent", "--cpus-per-task=8", "--wrap=true")
    machine = reaches(first, "gone")
    assert (machine.detail, machine.stop_cause == "job_fault") == ("PREEMPTED", False)
    assert host.poll(0).phase == "lost"
    assert not sleeper.processes()

    second = bench.buy(provider)
    assert second.described.state == "queued"
    host = bench.start(second, "echo $CUDA_VISIBLE_DEVICES")
    assert reaches(second, "gone").detail == "COMPLETED"
    look = finish(host)
    assert (look.exit_code, look.log) == (0, b"0\n")


def test_a_job_that_the_site_requeues_is_stopped(bench, slurm):
    held = bench.buy(bench.on(slurm))
    bench.sleep(held)
    slurm.run("scontrol", "update", f"JobId={number(held)}", "Requeue=1")
    slurm.run("scontrol", "requeue", number(held))
    assert reaches(held, "stopped").stop_cause != "job_fault"


def test_a_job_that_cannot_be_launched_is_at_fault(bench, slurm):
    held = bench.buy(bench.on(slurm, options="--hold"))
    (bench.root / held.purchase.label / "batch.log").mkdir()
    slurm.run("scontrol", "release", number(held))
    machine = reaches(held, "gone")
    assert (machine.detail, machine.stop_cause == "job_fault") == (
        "FAILED (JobLaunchFailure)",
        True,
    )


def test_the_users_other_jobs_do_not_spoil_the_listing(bench, slurm):
    provider = bench.on(slurm, options="--hold")
    held = bench.buy(provider)
    name = "my | jöb\n7 RUNNING"
    other = slurm.run("sbatch", "--parsable", "--hold", "--array=1-3", "-J", name, "--wrap=true")
    listed = provider.machines()
    slurm.run("scancel", other)
    assert len(listed) == 2
    assert [machine.id for machine in listed if machine.access] == [held.id]


@pytest.mark.parametrize("words", ["Broken pipe", "Transport endpoint is not connected"])
def test_a_connection_lost_in_mid_submission_is_no_refusal(bench, words):
    bench.stand_in("sinfo", "exit 1")
    bench.stand_in("sbatch", f"echo 'Batch job submission failed: {words}' >&2; exit 1")
    with pytest.raises(ProviderError, match=words) as raised:
        bench.buy(open_pool("lab", pool(type="slurm", folder=str(bench.root))))
    assert not isinstance(raised.value, Declined)


# Several clusters need slurmdbd, so the commands are stood in for.
@pytest.mark.parametrize("options", [["--clusters=far"], ["-M", "far"], ["-Mfar"]], ids=str)
def test_a_job_sent_to_another_cluster_is_followed_there(bench, options):
    provider = open_pool("lab", pool(type="slurm", folder=str(bench.root), options=options))
    queued = bench.folder / "queued"
    there = 'case "$*" in *--clusters=far*) ;; *) exit 0;; esac'
    row = f"{7:<24}{'PENDING':24}{0:<8}{'gs-a':64}Priority"
    bench.stand_in("sinfo", "exit 1")
    bench.stand_in("sbatch", f"echo '{row}' >{queued}; echo '7;far'")
    bench.stand_in("squeue", f"{there}; echo 'CLUSTER: far'; cat {queued}")
    bench.stand_in("scancel", f"{there}; : >{queued}")
    held = bench.buy(provider, label="gs-a")
    assert held.now().state == "queued"
    assert provider.terminate(held.id)
    assert (queued.read_text(), provider.machines()) == ("", [])


# A time limit takes over a minute to pass, and one node without cgroups cannot stage the others.
@pytest.mark.parametrize(
    ("word", "fault"), [("TIMEOUT", True), ("OUT_OF_MEMORY", True), ("NODE_FAIL", False)]
)
@pytest.mark.parametrize("source", ["squeue", "sacct"])
def test_the_state_says_whose_fault_it_was(bench, slurm, word, fault, source):
    provider = bench.on(slurm)
    row = f"{900:<24}{word:24}{0:<8}{'gs-a':64}None" if source == "squeue" else word
    bench.stand_in(source, f"echo '{row}'")
    machine = provider.machine("900:gs-a")
    assert (machine.state, machine.detail, machine.stop_cause == "job_fault") == (
        "gone",
        word,
        fault,
    )


def test_without_accounts_the_log_tells_why_a_forgotten_job_ended(bench, slurm):
    words = "slurmstepd: error: *** JOB 900 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***"
    program(bench.root / "gs-a/batch.log", words)
    machine = bench.on(slurm).machine("900:gs-a")
    assert (machine.state, machine.stop_cause == "job_fault") == ("gone", True)
    assert machine.detail.endswith(words)
