"""A cluster that refuses a job leaves it to the other pools."""


def test_a_job_that_one_cluster_refuses_runs_on_the_next(stack):
    job_id = stack.add(providers=["slurm", "sge"], gpu_count=0, cluster={"partition": "nowhere"})

    orders = stack.ended(job_id)["orders"]

    ends = [(order["provider"], order["end_reason"]) for order in orders]
    assert ends == [("slurm", "refused"), ("sge", "completed")]


def test_a_job_that_every_cluster_refuses_quotes_them_all(stack):
    nowhere = {"partition": "nowhere", "queue": "nowhere"}

    job = stack.ended(stack.add(providers=["slurm", "sge"], gpu_count=0, cluster=nowhere))

    assert (job["status"], len(job["orders"])) == ("failed", 2)
    assert all(order["end_detail"] in job["reason"] for order in job["orders"])
