from itertools import pairwise

import pytest

from tests.support.waiting import until


class World:
    """A stack that shops on sandbox markets, and a job that runs until it is let go."""

    def __init__(self, markets, stack):
        self.ledger, self.stack, self.client = markets.ledger, stack, stack.client
        self.markets, self.vast = markets, markets.market("vast")
        self._gate, self._starts = stack.folder / "gate", stack.folder / "starts"
        # Sandbox machines share this file system, so the job itself tells how often it began.
        self.begin = f"echo $GPUSCHED_JOB_ID:$GPUSCHED_ATTEMPT >> {self._starts}"
        self.pause = f"until [ -e {self._gate} ]; do sleep 0.1; done"
        self.held = f"{self.begin}; {self.pause}"

    def add(self, command="true", **fields):
        return self.stack.add(command, **{"max_price": 1, **fields})

    def starts(self):
        return self._starts.read_text().split() if self._starts.exists() else []

    def started(self, count=1):
        until(lambda: len(self.starts()) >= count, what=self.stack.logs)

    def running(self, command=None, **fields):
        """A held job that has begun, and its rental."""
        before = len(self.starts())
        job_id = self.add(command or self.held, **fields)
        self.started(before + 1)
        return job_id, self.ledger.rentals()[-1]

    def let_go(self):
        self._gate.touch()

    def ends(self, job_id, status, *end_reasons):
        job = self.stack.ended(job_id)
        assert job["status"] == status, job["reason"]
        if end_reasons:
            assert tuple(order["end_reason"] for order in job["orders"]) == end_reasons, [
                order["end_detail"] for order in job["orders"]
            ]
        mine = {order["machine_id"] for order in job["orders"]}
        if kept := {rental.id for rental in self.ledger.live() if rental.id in mine}:
            # It was cleaned for another job, so its end comes later.
            up = {each["machine_id"]: each for each in self.client.machines()["machines"]}
            for machine_id in kept & {rental.id for rental in self.ledger.live()}:
                assert job["id"] not in up[machine_id]["jobs"]
                assert len(self.client.status()["jobs"]) > 1 or job["spec"].get("keep_warm")
        return job

    def reason(self, job_id, words):
        return self.stack.until(job_id, lambda job: words in (job["reason"] or ""))

    def note(self, words):
        def notes():
            return "\n".join(self.client.status()["notes"])

        until(lambda: words in notes(), what=lambda: notes() + self.stack.logs())

    def rounds(self, operation="list", count=3, market="vast"):
        """Wait for more scans or listings, after which inaction means something."""
        before = len(self.ledger.calls(market, operation))
        until(lambda: len(self.ledger.calls(market, operation)) >= before + count, what=operation)


@pytest.fixture
def make_world(markets, make_stack):
    def make(*names, start=True, env=None, **settings):
        stack = make_stack(markets.env(*names or ["vast"]) | (env or {}), **settings)
        world = World(markets, stack)
        world.process = stack.start() if start else None
        return world

    return make


@pytest.fixture
def world(make_world):
    return make_world()


def one_after_another(rentals):
    return all(a.ended_at <= b.created_at for a, b in pairwise(rentals))
