"""What a command sees on a rental or a slot, through the whole lifecycle."""

from tests.support.waiting import until


def test_a_preempted_job_comes_back_to_the_same_path_and_environment(make_world):
    world = make_world()
    world.vast.add("0.30", spot="0.20", gpu_count=2, stock=2)
    command = f"echo $(pwd -P) $GPUSCHED_GPU_COUNT $ACTIVE $PYTORCH_VERSION; {world.held}"
    job_id, rental = world.running(
        command,
        gpu_count=2,
        kind="spot",
        setup="mkdir -p env/bin && echo ACTIVE=yes >env/bin/activate",
        cluster={"venv": "env"},
    )
    until(lambda: world.stack.log(job_id), what="the log")
    world.vast.preempt(rental)
    world.started(2)
    world.let_go()
    world.ends(job_id, "completed")
    first, second = [line for line in world.stack.log(job_id).splitlines() if "/work" in line]
    assert first == second
    assert first.endswith("/job/work 2 yes 2.7.1")


def test_a_command_that_deletes_the_runners_folder_fails_once(make_world):
    world = make_world()
    world.vast.add("0.30", stock=2)
    job = world.ends(world.add('rm -rf "$HOME/.gpusched"; sleep 300'), "failed", "failed")
    assert "deleted" in job["reason"]


def test_a_slot_tells_its_gpus(make_stack):
    stack = make_stack()
    stack.cli("queue", "--available_gpus", "0,1", input="echo $GPUSCHED_GPU_COUNT >count\n")
    assert (stack.work / "count").read_text() == "2\n"
