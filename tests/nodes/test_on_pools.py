"""Jobs with two nodes, on real SSH hosts and on real Slurm."""

import subprocess

import pytest

from gpusched.errors import InputError
from tests.nodes.support import (
    add_training,
    endings,
    fetched,
    has_saved,
    kill_node,
    two_node_pools,
    uninterrupted_weights,
)
from tests.pools.support import Sleeper
from tests.queue.support import wait_for
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("nodes")
on_both = pytest.mark.parametrize("pool", ["ssh", "slurm"])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with two_node_pools(tmp_path_factory.mktemp("nodes"), unreachable_timeout=10) as stack:
        yield stack


@pytest.fixture
def stack(served, tmp_path):
    served.work = tmp_path
    yield served
    for job in served.client.status(statuses=["pending", "running"])["jobs"]:
        served.client.cancel(job["id"])
        served.ended(job["id"])


def log(stack, job_id, node):
    return "".join(stack.client.logs(job_id, node=node))


@pytest.mark.parametrize(("pool", "victim"), [("ssh", 1), ("slurm", 0), ("slurm", 1)])
def test_a_killed_node_is_a_lost_machine_and_all_resume_from_one_merged_save(stack, pool, victim):
    job_id = add_training(stack, providers=pool, env={"HOLD_AT": "4"})
    job = stack.until(job_id, has_saved("step-4"))

    kill_node(job["orders"][victim])

    job = stack.ended(job_id, 120)
    assert job["status"] == "completed", job["reason"]
    assert endings(job)[victim] == (victim, "lost")
    assert endings(job)[2:] == [(0, "completed"), (1, "completed")]
    assert fetched(stack, job_id) == uninterrupted_weights()
    assert "node 1 begins at step 5" in log(stack, job_id, 1)
    assert "node 1" not in log(stack, job_id, 0)
    assert job["metrics"] == pytest.approx({"loss": 1 / 6, "loss@1": 7 / 6})


@on_both
def test_when_one_node_fails_all_stop_and_the_job_names_it(stack, pool):
    sleeper, gate = Sleeper(), stack.work / "gate"
    command = f"[ $NODE_RANK = 1 ] || exec {sleeper.command}; {wait_for(gate)}; exit 7"
    job_id = stack.add(command, nodes=2, providers=pool)
    until(sleeper.processes, what=stack.logs)

    gate.touch()

    job = stack.ended(job_id)
    assert (job["status"], job["exit_code"]) == ("failed", 7)
    assert job["reason"].startswith("node 1: the command exited with code 7; see `gpusched logs")
    assert endings(job) == [(0, "peer_ended"), (1, "failed")]
    assert not sleeper.processes()


@on_both
def test_nodes_start_together_and_the_first_success_stops_none(stack, pool):
    marks, gate = stack.work / "marks", stack.work / "gate"
    setup = f"[ $NODE_RANK = 0 ] || {wait_for(gate)}; echo set up $NODE_RANK >>{marks}"
    command = f"""echo began >>{marks}
        [ $NODE_RANK = 0 ] || {wait_for(f"{gate}2")}
        echo $PET_NNODES $PET_NPROC_PER_NODE $MASTER_ADDR $GPUSCHED_NODE_IPS ${{LOCAL_RANK-}}
        echo from $NODE_RANK >result"""
    job_id = stack.add(command, setup=setup, nodes=2, providers=pool, outputs="result")
    stack.until(job_id, lambda job: job["polled_at"] and marks.exists())
    gate.touch()
    stack.until(job_id, lambda job: job["orders"][0]["end_reason"] == "completed")

    gate.with_name("gate2").touch()

    assert endings(stack.ended(job_id)) == [(0, "completed"), (1, "completed")]
    assert marks.read_text().splitlines() == ["set up 0", "set up 1", "began", "began"]
    second = "127.0.0.2" if pool == "slurm" else "127.0.0.1"
    assert log(stack, job_id, 1).endswith(f"2 1 127.0.0.1 127.0.0.1 {second}\n")
    assert fetched(stack, job_id) == {"result": "from 0\n", "node-1/result": "from 1\n"}


def test_an_output_is_missing_only_if_no_node_has_it(stack):
    fields = {"nodes": 2, "providers": "ssh", "outputs": ["a", "b"]}
    job = stack.ended(stack.add("[ $NODE_RANK = 0 ] || touch a", **fields))

    assert job["status"] == "failed"
    assert job["reason"].endswith("exit code 0, but no node has the output b")
    assert fetched(stack, job["id"]) == {"a": ""}


def test_later_small_jobs_do_not_starve_a_large_one(stack):
    gate, marks = stack.work / "gate", stack.work / "marks"
    stack.event(stack.add(wait_for(gate), providers="ssh"), "started")
    large = stack.add(f"echo large >>{marks}", nodes=2, providers="ssh")
    small = stack.add(f"echo small >>{marks}", providers="ssh")
    stack.until(small, lambda job: "kept for an earlier job" in job["reason"])
    assert stack.client.show(large)["reason"] == "1 of its 2 nodes are free"

    gate.touch()

    assert stack.ended(small)["status"] == "completed"
    assert marks.read_text().split() == ["large", "large", "small"]


def test_a_job_that_no_pool_can_span_says_why_and_keeps_nothing(stack):
    three = stack.add(nodes=3, providers="ssh")
    local = stack.add(nodes=2, providers="local")

    stack.until(
        three, lambda job: "3 alike machines in one network, and there are 2" in job["reason"]
    )
    stack.until(local, lambda job: "local runs a job on one node only" in job["reason"])
    assert stack.ended(stack.add(providers="ssh"))["status"] == "completed"


def test_a_failed_job_keeps_every_node_for_ssh_until_it_is_retried(stack):
    command = "[ $GPUSCHED_ATTEMPT = 2 ] && exit; [ $NODE_RANK = 1 ] || sleep 100; exit 3"
    job_id = stack.add(command, nodes=2, providers="ssh", keep_on_failure="5m")
    stack.event(job_id, "kept", 2)

    for node, host in enumerate(stack.hosts):
        argv = stack.client.ssh_command(job_id, "echo $NODE_RANK $HOME", node=node)
        assert subprocess.check_output(argv, text=True) == f"{node} {host.home}\n"
    with pytest.raises(InputError, match="has the nodes 0 to 1"):
        stack.client.ssh_command(job_id, node=2)

    stack.client.retry(job_id)
    assert stack.until(job_id, lambda job: job["status"] == "completed")["exit_code"] == 0


def test_nodes_that_cannot_reach_each_other_fail_with_the_address(stack):
    # A setup cannot change the addresses, but it can have the meeting look at a closed port.
    setup = "sed -i 's/+ 1 + each/+ 1 + each + 9 * rank/' \"$GPUSCHED_ORDER_DIR/run/rendezvous.py\""
    job = stack.ended(stack.add("echo ran", setup=setup, nodes=2, providers="ssh"))

    assert job["status"] == "failed"
    assert "cannot reach node" in job["reason"] and "at 127.0.0.1 port" in job["reason"]
    assert "ran" not in stack.log(job["id"])


def test_a_batch_script_starts_its_own_tasks_on_its_nodes(stack):
    script = "#!/bin/sh\n#SBATCH -N 2 --ntasks-per-node=2\nsrun printenv SLURMD_NODENAME\n"
    (stack.work / "job.sh").write_text(script)

    job = stack.ended(stack.client.add(stack.work / "job.sh", providers="slurm")["id"])

    assert job["status"] == "completed"
    assert sorted(stack.log(job["id"]).split()) == ["n1", "n1", "n2", "n2"]
