"""Jobs on Shadeform's and Google's virtual machines, in real containers and on the host."""

import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpusched.spec.job import DEFAULT_IMAGE
from gpusched.store import jobs, orders
from tests.support.containers import LOGIN, PRIVATE, Engine, Registry
from tests.support.servers import free_port
from tests.support.waiting import until

AWKWARD = {
    "Entrypoint": ["false"],
    "User": "1000",
    "Env": ["PATH=/opt/tools:/bin", "FROM_IMAGE=yes"],
    "files": {"opt/tools/train": b'#!/bin/sh\necho "trained $FROM_IMAGE"\n'},
}
WHERE = 'echo "in ${PYTORCH_VERSION:+the image}${PYTORCH_VERSION-the host}"'


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry


@pytest.fixture
def engine(registry):
    # Podman refuses a long path for its sockets.
    with tempfile.TemporaryDirectory() as folder, Engine(Path(folder), registry) as engine:
        yield engine


@pytest.fixture
def docker_world(make_world, engine):
    def make(name, **settings):
        world = make_world(name, **settings)
        world.market = world.markets.market(name)
        world.market.add("0.50", spot="0.20", stock=9, extra={"docker": engine.program})
        return world

    return make


def logged(world, job_id, words):
    until(lambda: words in world.stack.log(job_id), 60, lambda: str(world.client.show(job_id)))


def test_a_job_runs_in_its_private_image_with_its_files_gpus_and_ports(
    docker_world, registry, engine
):
    world = docker_world("shadeform", env={"GPUSCHED_SECRET_HUB": ":".join(LOGIN)})
    (world.stack.work / "data").write_text("from home\n")
    port = free_port()
    registry.open.clear()
    job_id = world.add(
        f"""
        train >result; cat data >>result; nvidia-smi --query-gpu=name >>result
        df -Pk /dev/shm | awk 'NR == 2 {{ print "shared memory", $2 }}' >>result
        orphan=$(sleep 0 >/dev/null & echo $!)
        while [ -e /proc/$orphan ]; do sleep 0.1; done
        echo serving; echo hello | nc -l -p {port}
        """,
        image=registry.add(PRIVATE, **AWKWARD),
        image_login="HUB",
        inputs=["data"],
        outputs=["result"],
        ports=[port],
        disk_gb=1,
    )
    world.stack.event(job_id, "pulling")
    until(lambda: " pull " in engine.calls())
    world.rounds("get", market="shadeform")
    assert engine.calls().count(" pull ") == 1
    registry.open.set()
    logged(world, job_id, "serving")

    [rental] = world.ledger.rentals()
    home = world.markets.home(rental)
    assert not list(home.rglob("config.json"))
    files = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    seen = engine.calls() + engine.podman("inspect", rental.label) + world.stack.logs()
    assert LOGIN[1] not in files.decode(errors="replace") + seen
    ssh, *arguments = world.client.ssh_command(job_id)
    typed = subprocess.run(
        [ssh, "-tt", *arguments],
        input=b"echo $FROM_IMAGE-$(cat data); exit\n",
        capture_output=True,
        timeout=60,
    )
    assert b"yes-from home" in typed.stdout
    with socket.create_connection(("127.0.0.1", port), 30) as link:
        assert link.recv(5) == b"hello"

    world.ends(job_id, "completed", "completed")
    world.client.fetch(job_id, world.stack.folder / "got")
    trained, data, gpu, memory = (world.stack.folder / "got/result").read_text().splitlines()
    assert (trained, data, gpu) == ("trained yes", "from home", "RTX 4090")
    assert int(memory.split()[-1]) != 64000  # what a container gets by default


def test_a_job_resumes_in_the_same_folder_after_a_restart_and_saves_on_cancel(
    docker_world, registry, engine
):
    world = docker_world("gcp")
    registry.failures = 1
    job_id = world.add(
        """
        save() { echo "$1 $(pwd -P)" >>saved/steps; }
        trap 'save stopped; exit 0' TERM
        save "attempt$GPUSCHED_ATTEMPT"; echo "began $GPUSCHED_ATTEMPT"
        while :; do sleep 0.1; done
        """,
        image=registry.add("public", **AWKWARD),
        checkpoint="saved",
        checkpoint_every=0.5,
        disk_gb=1,
    )
    world.stack.event(job_id, "checkpoint")
    world.market.restart(world.ledger.rentals()[0])
    engine.reboot()
    logged(world, job_id, "began 2")
    world.client.cancel(job_id)

    job = world.ends(job_id, "cancelled", "lost", "cancelled")
    assert "left no exit code" in job["orders"][0]["end_detail"]
    world.client.fetch(job_id, world.stack.folder / "got", checkpoint=True)
    [steps] = (world.stack.folder / "got").rglob("steps")
    names, folders = zip(*map(str.split, steps.read_text().splitlines()), strict=True)
    assert names == ("attempt1", "attempt2", "stopped")
    assert len(set(folders)) == 1


def test_a_container_powers_its_vm_off_when_no_worker_returns(docker_world, registry):
    world = docker_world("gcp", dead_man_grace=1)
    command = "echo began; until [ -e ~/.gpusched/gate ]; do sleep 0.1; done"
    logged(world, world.add(command, image=registry.add("public"), disk_gb=1), "began")
    world.process.kill()
    world.process.wait()
    [rental] = world.ledger.rentals()
    assert list(world.markets.home(rental).glob(".gpusched/*/armed"))
    (world.markets.home(rental) / ".gpusched/gate").touch()
    until(lambda: (rental.state, rental.reason) == ("stopped", "self"))


def test_an_image_that_no_machine_could_run_costs_one_rental(docker_world, registry):
    world = docker_world("shadeform", env={"GPUSCHED_SECRET_WRONG": "me:wrong"})
    expected = {
        world.add(image=f"{registry.address}/mistyped:1"): "manifest unknown",
        world.add(image=registry.add(PRIVATE), image_login="WRONG"): "image_login if it is",
        world.add(image=registry.add("bare", with_shell=False)): "it has no sh",
    }
    for job_id, words in expected.items():
        assert words in world.ends(job_id, "failed", "invalid")["reason"]


def test_a_pull_that_never_ends_gives_the_machine_up(docker_world, registry):
    world = docker_world("shadeform", boot_timeout=3, max_losses=1)
    registry.open.clear()
    job = world.ends(world.add(image=registry.add("public")), "failed", "bad_host")
    assert "is still being pulled" in job["reason"]


def test_only_a_job_that_names_no_image_and_stays_on_vms_runs_on_the_host(make_world):
    world = make_world("gcp")
    world.markets.market("gcp").add("0.50", stock=9)
    expected = {
        world.add(WHERE): "in the image",
        world.add(WHERE, providers="gcp", image=DEFAULT_IMAGE): "in the image",
        world.add(WHERE, providers="gcp"): "in the host",
    }
    for job_id, words in expected.items():
        world.ends(job_id, "completed", "completed")
        assert world.stack.log(job_id).startswith(words)
    world.ends(world.add(image="me/mine:missing"), "failed", "invalid")


def test_an_order_that_an_earlier_version_started_carries_on_on_the_host(make_world):
    world = make_world("gcp")
    world.markets.market("gcp").add("0.50")
    job_id, _ = world.running(f"{world.held}; {WHERE} >where", image="host", outputs=["where"])
    world.process.kill()
    world.process.wait()
    with world.client._runtime.db.write() as session:
        job, [order] = jobs.get(session, job_id), orders.of_jobs(session, [job_id])
        job.spec = job.spec | {"image": "me/ignored:1"}
        ssh = {name: order.instance.access["ssh"][name] for name in ("host", "port", "user")}
        order.instance.access = {"ssh": ssh}
    world.stack.start()
    world.let_go()

    world.ends(job_id, "completed", "completed")
    world.client.fetch(job_id, world.stack.work)
    assert (world.stack.work / "where").read_text() == "in the host\n"
    assert len(world.starts()) == 1


def test_a_large_disk_on_shadeform_is_the_largest_mount(make_world):
    world = make_world("shadeform")
    world.markets.market("shadeform").add("0.50", stock=9, disk_gb=1088)
    command = "mkdir -p ~/.cache; for each in . ~/.cache; do df -Pk $each | tail -n 1; done"
    expected = {
        world.add(command, disk_gb=900): "/dev/vdb",
        world.add(command, disk_gb=900, image="host"): "/dev/vdb",
        world.add(command, disk_gb=100, image="host"): "/dev/vda1",
    }
    for job_id, disk in expected.items():
        world.ends(job_id, "completed", "completed")
        assert [line.split()[0] for line in world.stack.log(job_id).splitlines()] == [disk, disk]
