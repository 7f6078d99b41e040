"""Scripts with #SBATCH lines, on real Slurm and beside it."""

TASKS = """\
#!/bin/bash
#SBATCH --partition=gpu --ntasks-per-node=2 --cpus-per-task=2 --mem-per-cpu=10M
#SBATCH --comment="two words" --time=30
echo $SLURM_JOB_ID $SLURM_MEM_PER_NODE
srun sh -c 'echo task $SLURM_PROCID of $SLURM_NTASKS with $SLURM_CPUS_PER_TASK'
"""
WARNED = """\
#!/bin/bash
#SBATCH --time=10 --signal=B:USR1@595
trap 'echo saving; exit 0' USR1
sleep 500 &
wait
exit 1
"""


def add(stack, text, **flags):
    (stack.work / "job.sh").write_text(text)
    return stack.client.add(stack.work / "job.sh", **flags)["id"]


def test_slurm_follows_the_scripts_options_and_starts_its_tasks(stack, lab):
    job = stack.ended(add(stack, TASKS, providers="slurm"))

    assert job["status"] == "completed", stack.log(job["id"])
    first, *tasks = stack.log(job["id"]).splitlines()
    number, megabytes = first.split()
    assert (megabytes, sorted(tasks)) == ("40", ["task 0 of 2 with 2", "task 1 of 2 with 2"])
    assert "Comment=two words" in lab.slurm.run("scontrol", "show", "job", number)


def test_several_tasks_never_run_as_one(stack):
    job = stack.ended(add(stack, TASKS, providers="ssh"))

    assert job["status"] == "failed"
    assert "need a Slurm pool" in stack.log(job["id"])


def test_the_script_gets_its_signal_before_the_time_is_up(stack):
    job = stack.ended(add(stack, WARNED, providers="slurm"))

    assert (job["status"], stack.log(job["id"])) == ("completed", "saving\n")
