"""A spot machine that is warned of its end stops its job, and the last save is kept."""

import pytest

from gpusched.sandbox.aws import give_notice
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


@pytest.mark.parametrize(("kind", "is_warned"), [("spot", True), ("on-demand", False)])
def test_a_job_on_a_kind_that_cannot_park_is_warned_at_submission(make_world, kind, is_warned):
    world = make_world("aws", start=False)
    added = world.stack.cli("add", "--max-price=1", f"--kind={kind}", "--", "true")
    assert ("asleep when the job ends on aws" in added.stderr) == is_warned
