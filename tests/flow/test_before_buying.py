"""What is checked before any money is spent."""

import shutil
from functools import partial

import pytest

from gpusched.actor import DEFAULT_OWNER
from gpusched.errors import InputError
from gpusched.lifecycle.instances import image_login
from gpusched.spec import parse_job

PRIVATE = parse_job({"command": "true", "image": "ghcr.io/me/net:1", "image_login": "HUB"})


@pytest.fixture
def read_login(make_stack):
    (client := make_stack().client).migrate()
    return partial(image_login.read, client._runtime, DEFAULT_OWNER)


def test_a_login_splits_at_its_first_colon(monkeypatch, read_login):
    monkeypatch.setenv("GPUSCHED_SECRET_HUB", '_json_key:{"a": "b c"}\n')

    assert read_login(PRIVATE) == ("_json_key", '{"a": "b c"}')
    assert read_login(parse_job({"command": "true"})) is None


@pytest.mark.parametrize("secret", ["", "hunter2", ":hunter2", "hunter2:", "a b:hunter2"])
def test_a_malformed_login_is_named_and_not_shown(monkeypatch, read_login, secret):
    monkeypatch.setenv("GPUSCHED_SECRET_HUB", secret)

    with pytest.raises(InputError) as raised:
        read_login(PRIVATE)

    assert str(raised.value) == "image_login: GPUSCHED_SECRET_HUB must hold user:password"


def test_a_private_image_needs_its_secret_before_anything_is_bought(make_world):
    world = make_world("runpod", env={"GPUSCHED_SECRET_HUB": "me:hunter2"})
    runpod = world.markets.market("runpod")
    runpod.add("0.30")
    image = "ghcr.io/private/net:1"

    job = world.ends(world.add(image=image, image_login="TYPO"), "failed", "invalid")
    assert job["reason"] == "image_login: GPUSCHED_SECRET_TYPO is not set on the worker"
    assert not world.ledger.rentals()

    job = world.ends(world.add(image=image, image_login="HUB"), "completed", "completed")
    (stored,) = runpod.account.extra["registries"].values()
    assert (stored["username"], stored["password"]) == ("me", "hunter2")
    assert "hunter2" not in str(job) + world.stack.logs()


def test_a_checkpoint_that_is_no_longer_stored_rents_nothing(world):
    world.vast.add("0.30")
    save = "mkdir -p saves; echo 1 > saves/step"
    job_id, rental = world.running(f"{save}; {world.held}", checkpoint="saves", checkpoint_every=1)
    world.stack.event(job_id, "checkpoint")
    world.vast.fail("create", "429", times=None, seconds=0.2)
    world.vast.change(rental, "stopped")
    world.stack.until(job_id, lambda job: len(job["orders"]) == 2)

    shutil.rmtree(next(world.stack.home.rglob("checkpoints")))

    job = world.ends(job_id, "failed", "preempted", "invalid")
    assert "checkpoints" in job["reason"]
    assert len(world.ledger.rentals()) == 1
