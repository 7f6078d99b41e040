"""What clusters and hosts do to jobs, and the overflow from pools to a market."""

from tests.pools.support import Sleeper, login
from tests.queue.support import lines, wait_for, write_pools
from tests.support.sshd import ssh_servers
from tests.support.waiting import until


def endings(job):
    return [order["end_reason"] for order in job["orders"]]


def test_waiting_in_a_clusters_queue_is_neither_a_failed_boot_nor_run_time(stack, lab):
    lab.slurm.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    lab.sge.run("qmod", "-s", "all.q")
    try:
        jobs = [stack.add(providers=pool, max_runtime=3) for pool in ("slurm", "sge")]
        for job in jobs:  # past both max_runtime and the time that a host has to answer
            waiting = stack.until(job, lambda job: any(o["held_s"] > 5 for o in job["orders"]))
            assert waiting["reason"].startswith("queued on"), waiting
    finally:
        lab.slurm.run("scontrol", "update", "PartitionName=gpu", "State=UP")
        lab.sge.run("qmod", "-us", "all.q")

    for job in map(stack.ended, jobs):
        assert endings(job) == ["completed"]
        assert job["orders"][0]["run_s"] < job["orders"][0]["held_s"] - 5


def test_a_refused_submission_fails_with_the_clusters_words(stack):
    slurm = stack.add(providers="slurm", retries=3, cluster={"partition": "$(nowhere)"})
    sge = stack.add(providers="sge", retries=3, cluster={"queue": "nowhere.q"})

    for job, words in (
        (stack.ended(slurm), "invalid partition specified: $(nowhere)"),
        (stack.ended(sge), 'unknown queue "nowhere.q"'),
    ):
        assert (job["status"], len(job["orders"])) == ("failed", 1)
        assert words in job["reason"]


def test_a_submission_without_an_answer_is_looked_up_and_not_repeated(stack, lab, tmp_path):
    (stack.folder / "lose-answer").touch()
    earlier = lab.slurm.calls().count("sbatch")

    job = stack.ended(stack.add(f"echo ran >>{tmp_path}/ran", providers="slurm"))

    assert endings(job) == ["completed"]
    assert "unknown" in [event["kind"] for event in job["events"]]
    assert lab.slurm.calls().count("sbatch") == earlier + 1
    assert lines(tmp_path / "ran") == ["ran"]


def test_a_job_that_slurm_preempts_resumes_and_succeeds(stack, lab):
    sleeper = Sleeper()
    job_id = stack.add(
        f"cat saved/step || {{ echo step 1 >saved/step; {sleeper.command}; }}",
        providers="slurm",
        cpus=8,
        checkpoint="saved",
        checkpoint_every=0.5,
    )
    stack.event(job_id, "checkpoint")

    lab.slurm.run("sbatch", "--partition=urgent", "--cpus-per-task=8", "--wrap=true")

    job = stack.ended(job_id)
    assert (job["status"], endings(job)) == ("completed", ["preempted", "completed"])
    assert stack.log(job_id).endswith("step 1\n")
    assert not sleeper.processes()
    assert lab.slurm.run("squeue", "--noheader") == ""


def test_a_dead_host_is_abandoned_and_its_jobs_are_ended_when_it_returns(make_stack):
    stack = make_stack(local_gpus="0", unreachable_timeout=2)
    moved, forced = Sleeper(), Sleeper()
    with ssh_servers() as servers:
        host = {"type": "ssh", "hosts": "127.0.0.1", "slots": "0 1", **login(servers, jump=False)}
        write_pools(stack, ssh=host)
        stack.start()
        try:
            blocker = stack.add(wait_for("gate"), providers="local")
            moving = stack.add(f"[ $GPUSCHED_ATTEMPT = 2 ] || {moved.command}")
            stuck = stack.add(forced.command, providers="ssh")
            until(lambda: moved.processes() and forced.processes(), what=stack.logs)
            (stack.work / "gate").touch()
            stack.ended(blocker)

            servers.target.stop()
            stack.client.cancel(stuck, force=True)

            assert stack.client.show(stuck)["status"] == "cancelled"
            job = stack.ended(moving)
            assert (job["status"], endings(job)) == ("completed", ["lost", "completed"])
            assert "abandoned" in [event["kind"] for event in job["events"]]
            assert moved.processes() and forced.processes()

            servers.target.start()

            for job_id in (moving, stuck):
                stack.until(job_id, lambda job: job["orders"][0]["closed_at"])
            assert not moved.processes() and not forced.processes()
        finally:
            for process in moved.processes() + forced.processes():
                process.kill()


def test_pools_fill_first_and_a_checkpoint_travels_to_a_market_and_back(markets, make_stack, lab):
    vast = markets.market("vast")
    vast.add("0.30", spot="0.20")
    stack = make_stack(markets.env("vast"))
    pool = {"type": "ssh", "hosts": "127.0.0.1", "clean_up": True, **login(lab.servers)}
    write_pools(stack, ssh=pool)
    stack.start()
    gate, sleeper = stack.folder / "gate", Sleeper()
    until(lambda: stack.client.prices()["prices"])
    job_id = stack.add(
        f"echo $GPUSCHED_ATTEMPT >>saved/attempts; [ $GPUSCHED_ATTEMPT = 3 ] || {sleeper.command}",
        max_price=0.35,
        checkpoint="saved",
        checkpoint_every=0.5,
        outputs="saved",
    )
    try:
        stack.event(job_id, "checkpoint")
        assert not markets.ledger.rentals()

        stack.client.cancel(job_id)
        stack.ended(job_id)
        blocker = stack.add(wait_for(gate))
        stack.event(blocker, "started")
        stack.client.retry(job_id)
        stack.event(job_id, "checkpoint", 2)
    finally:
        gate.touch()
    stack.ended(blocker)
    vast.preempt(*markets.ledger.live())

    job = stack.ended(job_id)
    assert [order["provider"] for order in job["orders"]] == ["ssh", "vast", "ssh"]
    stack.client.fetch(job_id, stack.work)
    assert lines(stack.work / "saved/attempts") == ["1", "2", "3"]
    assert not markets.ledger.live()
