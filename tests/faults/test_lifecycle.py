import pytest

from benchmarks.faults.guards import GUARDS
from gpusched.lifecycle.instances import teardown
from gpusched.store import orders, steps
from gpusched.store.models import Job
from gpusched.store.states import EndReason
from tests.faults.machine import lifecycle, search
from tests.faults.model import DEAR
from tests.faults.world import Trap


def test_the_promises_hold_whatever_happens():
    search(examples=5)


def test_a_renamed_fault_point_fails_the_search(monkeypatch):
    renamed = teardown._close.__code__.replace(co_name="_book")
    monkeypatch.setattr(teardown._close, "__code__", renamed)
    with pytest.raises(AssertionError, match=r"never reached.*commit teardown\._close"):
        search(examples=1)


def add_after_a_rise(machine):
    for offer in "12":
        machine.reprice("runpod", offer, DEAR)
    machine.add("runpod")


def wake_while_another_has_bought(machine):
    machine.world.traps.append(Trap("begin commit launch._buy", "freeze", 30))
    machine.add("runpod", 25)
    machine.world.work(1)


PROVOCATIONS = {
    "fence": (wake_while_another_has_bought, "bought twice"),
    "create-once": (lambda m: m.fail_a_call("runpod", "after provider.create", 1), "bought twice"),
    "confirm-teardown": (
        lambda m: m.fail_a_call("runpod", "before provider.terminate", 1),
        "closed while its machine lives",
    ),
    "quote": (add_after_a_rise, "bought over the limit"),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_broken_guard_is_noticed(guard, monkeypatch):
    provoke, complaint = PROVOCATIONS[guard]
    with lifecycle() as machine:
        provoke(machine)

    monkeypatch.setattr(*GUARDS[guard])
    with pytest.raises(AssertionError, match=complaint), lifecycle() as machine:
        provoke(machine)


@pytest.mark.parametrize("side", ["begin", "before", "after"])
def test_outputs_are_kept_when_the_commit_that_records_them_fails(side):
    with lifecycle() as machine:
        machine.fail_a_commit("runpod", f"{side} commit results.keep_outputs")
        assert not machine.world.traps
        machine.check_quiescence()
        (job,) = machine.promises.rows(Job)

    assert job.status == "completed"
    assert job.outputs


def test_results_are_synced_before_their_pointers_are_committed(monkeypatch):
    with lifecycle() as machine:
        pointers_by_then = {}

        def sync(pointer):
            (job,) = machine.promises.rows(Job)
            pointers_by_then[pointer] = (job.checkpoint, job.outputs)

        monkeypatch.setattr(machine.world.runtime.artifacts.bucket, "sync", sync)
        machine.add("runpod", 25)
        machine.check_quiescence()
        (job,) = machine.promises.rows(Job)

    for pointer in (job.checkpoint, job.outputs):
        assert pointer not in pointers_by_then[pointer]


def test_a_cancel_that_cuts_the_fetch_short_cancels_the_job():
    with lifecycle() as machine:
        machine.fail_a_call("runpod", "before host.pull_outputs", 1000)
        machine.cancel(0, force=False)
        machine.world.work(700, until=machine.promises.is_quiet)
        (job,) = machine.promises.rows(Job)

    assert job.status == "cancelled"
    assert "outputs lost" in job.reason


def test_a_run_that_is_stopped_early_does_not_complete_without_its_outputs():
    with lifecycle() as machine:
        world = machine.world
        world.traps.append(Trap("before host.pull_outputs", "fail", times=1000))
        machine.add("runpod", 10**6)
        world.work(100, until=lambda: any(box.commands for box in machine._boxes()))
        machine.promises.harmed.update(machine._boxes())
        with world.runtime.db.write() as session:
            running = orders.lock_unclosed(session, machine._unfinished())
            messages = steps.ask_to_stop(running, EndReason.STOPPED_EARLY, "behind", world.clock())
        world.runtime.send_steps(messages)
        world.work(700, until=machine.promises.is_quiet)
        (job,) = machine.promises.rows(Job)

    assert (job.status, job.stopped_early) == ("failed", False)
    assert job.reason.startswith("outputs lost: the run was stopped early")
