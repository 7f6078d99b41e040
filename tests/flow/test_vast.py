"""Vast's team keys, start failures and slow listings, through real workers."""

from gpusched.runtime import Runtime
from gpusched.sandbox.vast import OCI_ERROR
from gpusched.store.models import Duty
from tests.support.waiting import until


def test_a_team_key_rents_past_a_broken_container_and_a_create_without_a_reply(world):
    world.vast.quirks.add("team")
    world.vast.add("0.20", extra={"start_error": OCI_ERROR})
    world.vast.add("0.30")
    # With no id to attach the key to, this is as if the worker had died after the create.
    world.vast.fail("create", "lost", times=2)

    job = world.ends(world.add(), "completed", "bad_host", "completed")

    assert "OCI runtime create failed" in job["orders"][0]["end_detail"]
    assert len(world.ledger.calls("vast", "create")) == 2


def test_a_duty_that_outlasts_its_lease_stays_with_its_worker(make_stack):
    first = make_stack(lease=1).client._runtime
    second = Runtime(first.settings)

    def is_renewed_past_its_first_lease():
        with first.db.read() as session:
            duty = session.get_one(Duty, "watch vast")
            return duty.started_at + 1 < first.now() < duty.busy_until - 0.7

    with first.duty("watch vast", 0) as mine:
        assert mine
        until(is_renewed_past_its_first_lease)
        with second.duty("watch vast", 0) as theirs:
            assert not theirs
    with second.duty("watch vast", 0) as theirs:
        assert theirs
