"""With max_price_per_gpu, several jobs run side by side on one machine."""

import os
import time

import pytest

from gpusched.periodic import reaper
from tests.flow.test_reuse import BIG, all_gone, completed, micro
from tests.support.waiting import until


def sweep(world, count, command=None, **fields):
    """Returns the group and its jobs. A job goes on until `world.let_go`, or until its own gate."""
    wait = f"until [ -e {world.stack.folder}/gate -o -e {world.stack.folder}/$GPUSCHED_JOB_ID ]"
    held = f"{world.begin}; {wait}; do sleep 0.1; done"
    fields = {
        "max_price": None,
        "max_price_per_gpu": 4,
        "sweep": {"n": list(range(count))},
    } | fields
    group = world.add(
        f"echo $CUDA_VISIBLE_DEVICES; {command or ':'}; {held}; echo {{n}} > out", **fields
    )
    return group, [job["id"] for job in world.client.show(group)["jobs"]]


def let_go(world, job_id):
    (world.stack.folder / job_id).touch()


def test_each_job_has_its_own_gpus_and_pays_its_share(make_world, production):
    world = make_world(production=production)
    world.vast.add("3.60", stock=9), world.vast.add("7.20", gpu_count=4)
    (world.stack.work / "data").write_bytes(os.urandom(BIG))
    setups = world.stack.folder / "setups"
    setup = f"echo ran >> {setups}; sleep 1; echo $PWD/data > path"
    fields = {"inputs": ["data"], "outputs": ["out"], "placement": {"probe_transfer_mb": 0}}
    group, jobs = sweep(
        world, 5, "echo x >> data; wc -c < $(cat path)", setup=setup, max_running=4, **fields
    )
    world.started(4)
    (machine,) = world.client.machines()["machines"]
    assert (machine["gpus_in_use"], sorted(machine["jobs"])) == (4, sorted(jobs[:4]))

    world.client.cancel(jobs[1])
    world.started(5)
    world.let_go()
    assert world.stack.ended(group)["counts"]["completed"] == 4
    all_gone(world)

    (rental,) = world.ledger.rentals()
    assert [world.stack.log(job) for job in jobs] == [f"{gpu}\n{BIG}\n" for gpu in (0, 1, 2, 3, 1)]
    assert (setups.read_text(), rental.bytes_in < 1.5 * BIG) == ("ran\n", True)
    costs = [world.client.show(job)["cost_usd"] for job in jobs]
    assert sum(map(micro, costs)) == micro(world.client.costs("provider")["total_usd"])
    assert sum(costs) == pytest.approx(float(rental.bill().total), abs=0.004)
    assert costs[0] > costs[1] > 0 and costs[0] > costs[4]


def test_eight_gpus_are_not_rented_for_one_job(make_world):
    world = make_world()
    world.vast.add("8.00", gpu_count=8)
    _, (alone,) = sweep(world, 1)

    world.reason(alone, "once enough jobs wait to fill it")
    world.vast.add("3.60")
    world.let_go()

    assert completed(world, alone)["orders"][0]["gpu_count"] == 1


def test_single_gpus_are_rented_when_they_are_cheaper(make_world):
    world = make_world()
    world.vast.add("0.30"), world.vast.add("0.30"), world.vast.add("0.64", gpu_count=2)
    sweep(world, 2)
    world.started(2)

    assert [rental.host.gpu_count for rental in world.ledger.rentals()] == [1, 1]


@pytest.mark.parametrize("when", ["running", "booting"])
def test_losing_the_machine_requeues_all_its_jobs_together(make_world, when):
    world = make_world()
    first = world.vast.add("9.00", gpu_count=3, never_boots=when == "booting")
    group, jobs = sweep(world, 3)
    world.started(3 if when == "running" else 0)
    (rental,) = until(world.ledger.rentals)
    world.vast.add("9.00", gpu_count=3)
    world.vast.remove(first)

    world.vast.vanish(rental)
    world.started(6 if when == "running" else 3)
    world.let_go()

    completed(world, group)
    all_gone(world)
    for job_id in jobs:
        assert [order["end_reason"] for order in world.client.show(job_id)["orders"]] == [
            "lost",
            "completed",
        ]
    assert len(world.ledger.rentals()) == 2


def test_cancels_during_the_boot_leave_the_machine_to_the_others(make_world):
    world = make_world()
    host = world.vast.add("9.00", gpu_count=3, never_boots=True)
    _, jobs = sweep(world, 3)
    (rental,) = until(world.ledger.rentals)

    for job_id in (jobs[2], jobs[0]):
        world.client.cancel(job_id)
        assert world.stack.ended(job_id)["status"] == "cancelled"
    host.never_boots = False
    world.vast.change(rental, "running")
    world.let_go()

    world.ends(jobs[1], "completed", "completed")
    assert world.ledger.rentals() == [rental]


def test_max_cost_stops_one_job_and_the_other_goes_on(make_world):
    world = make_world(start=False, stop_grace=0.2)
    world.vast.add("7.20", gpu_count=2)
    sharing = {"max_price": None, "max_price_per_gpu": 4}
    steady = world.add(world.held, keep_warm="1h", disk_gb=40, **sharing | {"max_price_per_gpu": 8})
    world.stack.start()
    world.started()
    capped = world.add(world.held, max_cost=0.012, **sharing)

    job = world.stack.ended(capped)

    assert ("max_cost" in job["reason"], 0.004 < job["cost_usd"] <= 0.012) == (True, True)
    assert (world.client.show(steady)["status"], len(world.ledger.rentals())) == ("running", 1)


def test_with_no_worker_it_parks_only_after_its_last_job(make_world):
    world = make_world(dead_man_grace=1)
    world.vast.add("7.20", gpu_count=2)
    group, jobs = sweep(world, 2, outputs=["out"])
    world.started(2)
    world.process.kill()
    (rental,), killed_at = world.ledger.rentals(), time.time()

    let_go(world, jobs[0])
    until(lambda: time.time() > killed_at + 6)
    assert rental.state == "running"
    world.let_go()
    until(lambda: rental.state == "stopped")
    world.stack.start()

    found = completed(world, group)
    all_gone(world)
    assert len(world.client.fetch(group, world.stack.work)["files"]) == len(world.starts()) == 2
    assert found["jobs"][0]["cost_usd"] > 0


def test_the_last_job_moves_off_a_nearly_empty_machine(make_world):
    world = make_world()
    world.vast.add("3.60"), world.vast.add("12.00", gpu_count=4)
    saving = {"checkpoint": "saved", "checkpoint_every": 0.5, "kind": "on-demand"}
    group, jobs = sweep(
        world,
        4,
        "echo $GPUSCHED_ATTEMPT | tee -a saved/n",
        placement={"compute_s": "10h"},
        **saving,
    )
    world.started(4)

    for job_id in jobs[:3]:
        let_go(world, job_id)
    world.started(5)
    world.let_go()

    completed(world, group)
    orders = world.ends(jobs[3], "completed", "moved", "completed")["orders"]
    assert [order["gpu_count"] for order in orders] == [4, 1]


def test_the_reaper_spares_a_packed_machine_that_a_listing_took_for_a_stray(world):
    world.vast.add("7.20", gpu_count=2)
    group, jobs = sweep(world, 2)
    world.started(2)
    runtime, (order,) = world.client._runtime, world.client.show(jobs[0])["orders"]
    provider = runtime.provider("vast")
    (listed,) = provider.machines()

    reaper.reap(runtime, provider, [(order["instance_id"], listed)], runtime.now())

    world.let_go()
    assert world.stack.ended(group)["counts"]["completed"] == 2
    assert len(world.starts()) == 2
