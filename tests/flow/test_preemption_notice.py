"""A spot machine that is warned of its end stops its job, and the last save is kept."""

import pytest

from gpusched.sandbox.aws import give_notice
from tests.nodes.support import add_training, endings, fetched, has_saved, uninterrupted_weights
from tests.support.waiting import until

SAVES_ONLY_WHEN_STOPPED = """\
if [ -e saved/step.json ]; then cp saved/step.json out; exit; fi
trap 'echo "[41]" > saved/new.tmp; mv saved/new.tmp saved/step.json; exit 0' TERM
"""
FIELDS = {"checkpoint": "saved", "checkpoint_every": "1h", "outputs": ["out"], "kind": "spot"}


def warned(world):
    market = world.markets.market("aws")
    for _ in range(2):
        market.add("0.80", "0.30")
    job_id, rental = world.running(SAVES_ONLY_WHEN_STOPPED + world.held, **FIELDS)
    world.stack.event(job_id, "started")
    return job_id, rental, lambda: give_notice(market, rental)


def resumed(world, job_id):
    job = world.ends(job_id, "completed", "preempted", "completed")
    world.client.fetch(job_id, world.stack.work)
    assert (world.stack.work / "out").read_text() == "[41]\n"
    assert not world.ledger.live()
    return job


def test_a_worker_fetches_the_last_save_and_ends_the_machine(make_world):
    world = make_world("aws", stop_grace=30)
    job_id, rental, warn = warned(world)
    warn()
    assert "with notice" in resumed(world, job_id)["orders"][0]["end_detail"]
    assert rental.reason == "deleted"


def test_with_a_bucket_the_last_save_needs_no_worker(make_world, s3):
    world = make_world("aws", env=s3.env, storage_url=s3.url, stop_grace=30)
    job_id, rental, warn = warned(world)
    world.process.kill()
    warn()
    until(lambda: rental.state == "ended", what="the machine to deliver and end itself")
    world.stack.start()
    resumed(world, job_id)


def test_a_notice_to_one_node_is_a_preemption_although_the_other_fails(make_world):
    world = make_world("aws")
    market = world.markets.market("aws")
    market.add("0.80", "0.30", stock=4)
    fields = {"providers": "aws", "max_price": 5, "image": "host", "kind": "spot"}
    job_id = add_training(world.stack, env={"HOLD_AT": "3"}, **fields)
    job = world.stack.until(job_id, has_saved("step-3"), 90)

    give_notice(market, market.rentals[job["orders"][1]["machine_id"]])

    job = world.stack.ended(job_id, 120)
    assert endings(job)[1:] == [(1, "preempted"), (0, "completed"), (1, "completed")]
    assert fetched(world.stack, job_id) == uninterrupted_weights()
    assert (len(world.ledger.rentals()), world.ledger.live()) == (4, [])


@pytest.mark.parametrize(("kind", "is_warned"), [("spot", True), ("on-demand", False)])
def test_a_job_on_a_kind_that_cannot_park_is_warned_at_submission(make_world, kind, is_warned):
    world = make_world("aws", start=False)
    added = world.stack.cli("add", "--max-price=1", f"--kind={kind}", "--", "true")
    assert ("asleep when the job ends on aws" in added.stderr) == is_warned
