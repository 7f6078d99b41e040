"""Deadlines under limits: the real matcher and database, with a clock that the test moves."""

import hashlib
import random
from decimal import Decimal

import pytest
from sqlalchemy import select

from gpusched.billing import booking
from gpusched.lifecycle import attempts
from gpusched.placement.backlog import Backlog, Due
from gpusched.placement.memory import Observation, run_subject
from gpusched.scheduler.match import match_jobs
from gpusched.scheduler.offer_cache import OFFERS
from gpusched.spec import parse_job
from gpusched.store import jobs, markets, orders, prices
from gpusched.store.models import Attempt, Job
from tests.placement.build import offer, slot
from tests.support.orders import ORDER_ROWS

TICK_S, BOOT_S = 30, 90


class Queue:
    """Spot was here until a moment ago, so every job would like to wait. `sleep N` takes N s."""

    def __init__(self, stack, monkeypatch):
        self.stack, self.runtime = stack, stack.client._runtime
        self.began = self.now = self.runtime.now()
        for holder in (self.runtime, self.runtime.db):
            monkeypatch.setattr(holder, "now", lambda: self.now)
        monkeypatch.setattr(self.runtime, "send", lambda *_, **__: True)
        monkeypatch.setattr(self.runtime, "send_steps", lambda _: None)
        self.offers = [offer("type", "0.50", host_id=None)]
        self.speed = {}
        spot = {("RTX 4090", 1, "spot"): (Decimal("0.10"), 1)}
        with self.runtime.db.write() as session:
            for lowest, ago_s in ((spot, 36_000), ({}, 60)):
                prices.record(session, "vast", lowest, lambda *_: True, self.now - ago_s)

    def add(self, work_s, due_s=None, *, timed=True, **fields):
        usual = {"max_price": 1, "kind": "any", "checkpoint": "saved", "checkpoint_every": 30}
        usual["placement"] = {"compute_s": work_s} if timed else {}
        usual["command"] = f"sleep {work_s}"
        return self.stack.add(**usual | {"deadline": due_s and self.began + due_s} | fields)

    def sweep(self, count, work_s, due_s, **fields):
        command = f"sleep {work_s} # {{n}}"
        self.add(work_s, due_s, command=command, sweep={"n": list(range(count))}, **fields)

    def has_run(self, work_s, gpu="RTX 4090"):
        subject = run_subject(parse_job({"command": f"sleep {work_s}"}), gpu)
        with self.runtime.db.write() as session:
            seen = Observation("vast", None, None, "run_s", work_s, self.now, subject)
            markets.remember(session, [seen])

    def run(self):
        """To the end of every job. Returns the orders, and checks that none was late."""
        while self._tick():
            match_jobs(self.runtime)
            self.now += TICK_S
        with self.runtime.db.read() as session:
            late_s = [
                job.finished_at - deadline
                for job in session.scalars(select(Job))
                if (deadline := parse_job(job.spec).deadline) and job.finished_at > deadline
            ]
            assert not late_s
            return session.execute(ORDER_ROWS).all()

    def _tick(self):
        assert self.now < self.began + 20_000
        with self.runtime.db.write() as session:
            state, encoded = markets.state(session, "vast"), OFFERS.dump_json(self.offers)
            state.offers, state.scanned_at = encoded.decode(), self.now
            state.offers_digest = hashlib.sha256(encoded).hexdigest()
            for order in orders.find(session, orders.ORDERS.where(Attempt.live)):
                instance, attempt, _ = order
                work_s = float(jobs.get(session, attempt.job_id).spec["command"].split()[1])
                work_s /= self.speed.get(instance.offer["gpu"], 1)
                if self.now >= attempt.created_at + BOOT_S + work_s:
                    attempt.end_reason, instance.state = "completed", "terminating"
                    attempts.release(session, order, self.now, 5)
                    booking.close(session, order, self.now)
            session.flush()
            return jobs.anything_to_do(session)


@pytest.fixture
def queue(make_stack, monkeypatch):
    stack = make_stack({}, max_concurrent_jobs=3, scan_interval=TICK_S, poll_interval=TICK_S)
    return Queue(stack, monkeypatch)


def test_nine_jobs_under_a_cap_of_three_wait_only_as_long_as_all_can_afford(queue):
    for _ in range(9):
        queue.add(600, 3000)

    assert queue.run()[0].created_at > queue.began + 120


def test_a_group_counts_its_own_max_running(queue):
    queue.sweep(3, 600, 3000, max_running=1)

    assert queue.run()[0].created_at > queue.began + 120


def test_jobs_count_the_few_machines_that_they_could_fall_back_on(queue):
    queue.offers = [offer("only", "0.50", claims=("only",))]
    queue.sweep(3, 600, 3000)

    queue.run()


def test_each_job_is_timed_from_its_own_history(queue):
    for work_s in (20, 400):
        queue.has_run(work_s)
        queue.add(work_s, 1200, timed=False)

    placed = queue.run()

    assert [order.placement["compute_s"] for order in placed] == pytest.approx([400, 20])


def test_older_and_more_urgent_jobs_give_way_only_when_a_deadline_needs_it(queue):
    queue.sweep(9, 600, None, priority="urgent")
    due = queue.add(300, 1600)

    assert [order.job_id for order in queue.run()].index(due) in range(3, 6)


def test_a_patient_job_starts_before_jobs_of_unknown_length_take_the_last_slot(queue):
    queue.add(300, 1500)
    queue.sweep(3, 1500, None, timed=False)

    queue.run()


def test_a_long_job_goes_before_short_ones_that_are_due_a_little_sooner(queue):
    queue.sweep(3, 400, 1900)
    queue.add(1600, 2000)

    queue.run()


def test_a_job_leaves_time_for_those_that_come_after_it(queue):
    first = queue.add(400, 2700)
    second = queue.add(400, after=[first])
    queue.add(400, 2700, after=[second])

    assert queue.run()[0].created_at > queue.began + 120


@pytest.mark.parametrize("slow", [offer("slow", "0.10"), slot("slow", gpu="RTX 4090")])
def test_a_faster_gpu_is_taken_when_the_cheapest_would_be_late(queue, slow):
    queue.offers = [slow, offer("fast", "0.99", gpu="H100 SXM")]
    queue.speed["H100 SXM"] = 3
    times = {"compute_s_by_gpu": {"RTX 4090": 1500, "H100 SXM": 500}}
    queue.add(1500, 1000, placement=times)

    assert [order.offer_id for order in queue.run()] == ["fast"]


def test_spot_gives_way_to_on_demand_of_another_gpu_when_no_time_is_left_to_lose_it(queue):
    queue.offers = [offer("spot", "0.10", kind="spot"), offer("sure", "0.90", gpu="L40S")]
    pressed, patient = queue.add(600, 820), queue.add(600, 3000)

    assert {o.job_id: o.offer_id for o in queue.run()} == {pressed: "sure", patient: "spot"}


@pytest.mark.parametrize("seed", range(2))
def test_random_jobs_that_on_demand_could_finish_in_turn_are_all_in_time(queue, seed):
    chance, free_s, made = random.Random(seed), [0, 0, 0], []
    for _ in range(8):
        work_s = chance.randrange(60, 700)
        free_s.sort()
        free_s[0] += work_s * 1.05 + 300
        made.append((work_s, free_s[0] + chance.randrange(300)))
    made += [(chance.randrange(60, 700), None) for _ in range(3)]
    for work_s, due_s in chance.sample(made, len(made)):
        queue.add(work_s, due_s, priority=chance.choice(["high", "normal"]))

    queue.run()


def test_a_long_line_is_planned_as_its_jobs_would_be_one_by_one():
    chance = random.Random(0)
    for _ in range(200):
        size, run_s, count = chance.randint(1, 6), chance.randint(1, 50), chance.randint(7, 60)
        busy_s = [chance.randint(1, 400) for _ in range(chance.randint(0, size))]
        whole = {"0": Due(1000, run_s, count)}
        single = {str(n): Due(1000, run_s, 1) for n in range(count)}

        spares = [Backlog(w, size, len(busy_s), busy_s.copy).spare_s("0") for w in (whole, single)]

        assert spares[0] == spares[1] < 1000
