"""MLEJob on the sandbox's Compute Engine."""

import fsspec
import pytest

from gpusched import Client, InputError
from gpusched.compat import MLEJob
from tests.pools.support import Sleeper
from tests.providers.test_gcp_storage import emulator  # noqa: F401
from tests.support.waiting import until

CLOUD = {
    "project_name": "sandbox",
    "bucket_name": "lab",
    "remote_dir": "code",
    "start_up_copy_dir": True,
}


@pytest.fixture(scope="module")
def gcp(sandbox):
    market = sandbox.market("gcp")
    market.add("0.50", spot="0.20", gpu="T4", stock=5)
    return market


def cloud_job(config="good.v1.yaml", settings=CLOUD, **arguments):
    arguments |= {"num_logical_cores": 2, "num_gpus": 1, "gpu_type": "nvidia-tesla-t4"}
    return MLEJob("gcp-cloud", "train.py", arguments, config, "exp", 1, cloud_settings=settings)


def test_a_preempted_vm_is_replaced_and_extra_installs_run(
    project, served, sandbox, gcp, monkeypatch
):
    monkeypatch.setenv("GPUSCHED_GCP_MAX_PRICE", "0.40")
    sleeper = Sleeper()
    project.write("my install.sh", "touch installed")
    project.write("requirements.txt", "--no-index\n")
    project.write(
        "spot.yaml", f"test -e installed && [ $GPUSCHED_ATTEMPT = 2 ] || {sleeper.command}"
    )
    job = cloud_job("spot.yaml", extra_install_fname="my install.sh")
    job_id = job.schedule()
    until(sleeper.processes, what=lambda: Client().show(job_id))

    gcp.preempt(*sandbox.ledger.live())

    stopped = served.until(job_id, lambda job: job["orders"][0]["end_reason"])
    assert stopped["orders"][0]["end_reason"] == "preempted"
    assert job.monitor(job_id) == 0
    assert project.seen("spot", 1)["env"]["GPUSCHED_ATTEMPT"] == "2"
    assert not sandbox.ledger.live()


def test_another_project_than_the_workers_is_never_billed(
    project, sandbox, gcp, monkeypatch, capsys
):
    monkeypatch.setenv("GPUSCHED_GCP_MAX_PRICE", "0.40")
    rented, other = len(sandbox.ledger.rentals()), CLOUD | {"project_name": "other"}
    with pytest.raises(InputError, match="project_name: is other, but GPUSCHED_GCP_PROJECT is"):
        cloud_job(settings=other)

    monkeypatch.delenv("GPUSCHED_GCP_PROJECT")

    assert cloud_job(settings=other).run() == -1
    assert "project_name: the workers'" in capsys.readouterr().err
    assert len(sandbox.ledger.rentals()) == rented


def test_embedded_workers_get_the_project_and_code_comes_from_the_bucket(
    project,
    sandbox,
    gcp,
    make_stack,
    monkeypatch,
    emulator,  # noqa: F811
):
    stack = make_stack(sandbox.env("gcp") | emulator, gcp_max_price="0.40")
    for name, value in stack.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GPUSCHED_GCP_PROJECT")

    for name in ("train.py", "good.v1.yaml"):
        fsspec.filesystem("gs").pipe(f"lab/code/{name}", (project.folder / name).read_bytes())
        (project.folder / name).unlink()

    assert cloud_job(settings=CLOUD | {"start_up_copy_dir": False}).run() == 0

    assert project.seen("good", 1)["argv"][0] == "train.py"
    assert not sandbox.ledger.live()
    assert [job["status"] for job in stack.client.status()["jobs"]] == ["completed"]
