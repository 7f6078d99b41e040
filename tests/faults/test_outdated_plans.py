"""What changes between the snapshot that a match plans on and the lock that it applies under."""

from decimal import Decimal

import pytest

from gpusched.lifecycle import control, retrying
from gpusched.scheduler import match
from gpusched.store import jobs
from gpusched.store.models import Job
from tests.faults.machine import lifecycle
from tests.faults.world import Trap


@pytest.fixture
def planned():
    """A match has planned orders for a sweep with a budget, and is frozen before applying them."""
    with lifecycle() as machine:
        sweep = {"sweep": {"run": [1, 2]}, "group_max_cost": 100}
        machine.promises.caps[machine._submit("runpod", "1 0 {run}", **sweep)] = 100
        machine.world.traps.append(Trap("begin commit match._apply", "freeze", 1000))
        machine.world.work(30, until=lambda: machine.world.frozen)
        assert machine.world.frozen and not machine.promises.orders()
        yield machine


def apply(machine):
    machine.world.thaw(machine.world.frozen[0])
    return machine.promises.orders()


def test_an_unchanged_plan_is_applied(planned):
    assert len(apply(planned)) == 2


def test_a_job_that_was_cancelled_meanwhile_gets_no_order(planned):
    cancelled, other = planned.promises.rows(Job)
    planned.promises.cancelled.add(cancelled.id)
    control.cancel(planned.world.runtime, cancelled.id, force=False)

    assert [order.job_id for order in apply(planned)] == [other.id]


def test_money_that_is_gone_meanwhile_is_not_reserved(planned):
    with planned.world.db.write() as session:
        (group,) = jobs.groups(session, planned.promises.caps)
        group.max_cost = Decimal("0.01")

    assert not apply(planned)


def test_a_budget_that_was_raised_meanwhile_fails_no_job():
    with lifecycle() as machine:
        sweep = {"sweep": {"run": [1, 2]}, "group_max_cost": 0.001}
        machine._submit("runpod", "1 0 {run}", **sweep)
        first, _ = machine.promises.rows(Job)
        control.cancel(machine.world.runtime, first.id, force=False)
        machine.world.traps.append(Trap("begin commit match._apply", "freeze", 1000))
        machine.world.work(30, until=lambda: machine.world.frozen)

        retrying.retry(machine.world.runtime, first.id, {}, Decimal(100))
        apply(machine)
        machine.check_quiescence()

        assert [job.status for job in machine.promises.rows(Job)] == ["completed"] * 2


def test_a_plan_is_dropped_if_another_was_applied_meanwhile(planned):
    with planned.world.db.write() as session:
        jobs.lock_queue(session).matched_at = planned.world.clock()

    assert not apply(planned)
    match.match_jobs(planned.world.runtime)
    assert len(planned.promises.orders()) == 2
