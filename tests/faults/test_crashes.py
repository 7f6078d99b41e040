"""Bugs and sleeps on our side, on the state machine's markets."""

import threading

import pytest

from gpusched.discovery.plugins import Capabilities
from gpusched.lifecycle import context
from gpusched.periodic import safeguard
from gpusched.scheduler import disk_space, moves
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services.submit import Submission, submit
from gpusched.spec import parse_job
from gpusched.store.models import Event, Job
from tests.faults import model
from tests.faults.promises import Promises
from tests.faults.world import Trap


@pytest.fixture
def promises():
    made = Promises(None)
    made.world.work(0.1)
    yield made
    made.world.close()


def add(promises, command="25 0", **fields):
    placement = {"probe_transfer_mb": 0, "image_size_gb": 0}
    fields |= {"command": command, "max_price": model.MAX_PRICE, "placement": placement}
    submit(promises.world.runtime, Submission(parse_job(fields), SubmitContext()))


def outcome(promises):
    promises.world.work(700, until=promises.is_quiet)
    (job,) = promises.rows(Job)
    assert all(box.ended_at for box in promises.ours())
    return job


def is_collecting(promises):
    return any(order.allocation_state == "collecting" for order in promises.orders())


def broken(self, *_, **__):
    raise ZeroDivisionError("a secret")


@pytest.mark.parametrize("call", ["connect", "stage", "poll"])
def test_a_step_that_always_crashes_fails_the_job_on_its_first_machine(promises, monkeypatch, call):
    monkeypatch.setattr(model.Host, call, broken)
    add(promises, "500 0", checkpoint="saved", checkpoint_every=1, retries=3)

    job = outcome(promises)

    assert job.status == "failed"
    assert "crashed with ZeroDivisionError (in broken)" in job.reason
    assert "secret" not in job.reason
    assert len(promises.ours()) == 1


def test_a_crash_in_storing_a_checkpoint_leaves_the_job_running_and_says_so(promises, monkeypatch):
    monkeypatch.setattr(model.Host, "pull_checkpoint", broken)
    add(promises, "200 0", checkpoint="saved", checkpoint_every=1)

    assert outcome(promises).status == "completed"
    (warning,) = (event.message for event in promises.rows(Event) if event.kind == "unsaved")
    assert "crashed with ZeroDivisionError" in warning


def test_outputs_outlast_an_outage_of_our_own_network(promises):
    world = promises.world
    add(promises, "1 0", providers=["runpod"], outputs=["out"])
    world.traps.append(Trap("before host.pull_outputs", "fail", times=10**6))
    world.work(60, until=lambda: is_collecting(promises))
    world.traps.append(Trap("before provider.machine", "fail", times=10**6))

    world.runtime.settings = world.runtime.settings.model_copy(update={"output_grace": 30})
    world.work(60)
    world.traps.clear()

    assert outcome(promises).status == "completed"


def test_a_move_that_comes_after_the_exit_does_not_cut_the_fetch_short(promises, monkeypatch):
    world = promises.world
    add(promises, "3 0", providers=["runpod"], outputs=["out"])
    world.work(60, until=lambda: any(order.elapsed_s for order in promises.orders()))
    world.clock.at += 4
    moves._apply(world.runtime, {promises.orders()[0].id: "moving"}, {})
    assert promises.orders()[0].stop_reason == "moved"

    with monkeypatch.context() as busy:
        busy.setattr(world.runtime, "transfer_slots", threading.Semaphore(0))
        world.work(2 * world.runtime.settings.last_fetch)

    assert outcome(promises).status == "completed"


def test_an_order_that_cannot_be_bought_from_here_gives_up_its_slot(promises, monkeypatch):
    monkeypatch.setenv("PATH", "")
    add(promises)
    promises.world.work(200)
    assert "ssh is not on the PATH" in promises.orders()[0].end_detail


def test_a_disk_that_is_only_low_ends_no_machine_whose_fetch_is_due(promises, monkeypatch):
    world = promises.world
    add(promises, "1 0", providers=["runpod"], outputs=["out"])
    world.traps.append(Trap("before host.pull_outputs", "fail", times=10**6))
    world.work(60, until=lambda: is_collecting(promises))
    world.clock.at += 2 * world.runtime.settings.output_grace  # a laptop's nap
    world.traps.clear()

    with monkeypatch.context() as patch:
        patch.setattr(disk_space, "full_disk", lambda _: "the disk is full")
        safeguard.check(world.runtime)

    assert outcome(promises).status == "completed"


@pytest.mark.parametrize("call", ["quote", "create"])
def test_a_crash_in_one_adapter_leaves_the_job_to_another_provider(promises, call):
    runpod = promises.world.markets["runpod"]
    runpod.prices = dict.fromkeys(map(str, range(10)), model.PRICE - 10)
    setattr(runpod, call, broken.__get__(runpod))
    promises.world.work(60)
    add(promises)

    assert outcome(promises).status == "completed"
    assert [order.provider for order in promises.orders()] == ["runpod", "clore"]


def test_a_crash_in_the_look_at_a_machine_does_not_hold_its_teardown_up(promises):
    market = promises.world.markets["runpod"]
    market.capabilities = Capabilities(bills_while_booting=False)
    market.machine = broken.__get__(market)
    add(promises, providers=["runpod"])

    assert "crashed with ZeroDivisionError" in outcome(promises).reason


def test_nothing_is_rented_until_the_worker_could_use_it(promises, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        add(promises)
        promises.world.work(30)
        assert "ssh is not on the PATH" in disk_space.obstacle_to_renting(promises.world.runtime)
        assert not promises.ours()

    assert outcome(promises).status == "completed"


def test_an_hours_sleep_is_billed_and_is_not_held_against_the_host(promises):
    world = promises.world
    add(promises, "3650 0", providers=["runpod"])
    world.work(20)
    world.traps.append(trap := Trap("before host.poll", "fail", times=2))
    world.work(20, until=lambda: trap.times == 1)

    world.clock.at += 3600

    assert outcome(promises).status == "completed"
    (order,), (box,) = promises.orders(), promises.ours()
    assert float(promises.booked(order)) == pytest.approx(box.billed(world.clock()), abs=0.02)


def test_traffic_is_booked_by_a_step_that_lost_its_order(promises, monkeypatch):
    world, open_host, look = promises.world, context.open_host, model.Host.poll
    counters = []

    def counting(runtime, order, lease=None, traffic=None):
        counters.append(traffic)
        return open_host(runtime, order, lease, traffic)

    def look_and_count(host, *arguments):
        counters[-1].received += 1000
        looks.append(1000)
        return look(host, *arguments)

    looks = []
    monkeypatch.setattr(context, "open_host", counting)
    monkeypatch.setattr(model.Host, "poll", look_and_count)
    world.traps.append(Trap("after host.poll", "freeze", 60))
    add(promises, "1 0", providers=["runpod"])
    world.work(90)

    assert not world.traps
    assert [order.bytes_out for order in promises.orders()] == [sum(looks)]
