"""Each check fails when the sandbox breaks its belief. One run breaks a belief on each market."""

import pytest

from tests.doctor.scene import scene_in


def failed(scene, name, check, words):
    found = scene.checks(name)[check]
    assert (found["result"], words in found["detail"]) == ("failed", True), scene.checks(name)
    assert len(scene.ledger.rentals(name)) == 1  # though a second machine was on offer


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """Faults that show at once."""
    with scene_in(tmp_path_factory.mktemp("flawed")) as scene:
        scene.stock("vast", image_env_lost=True)
        scene.market("vast").overrides = {"label": "renamed"}
        scene.stock("runpod", markup="1.2")
        scene.market("runpod").billing_delay_s = 3600
        scene.stock("clore", kernels_fail=True)
        scene.stock("shadeform", markup=3)
        scene.stock("gcp", cuda_broken=True)
        scene.rent(code=1)
        assert not scene.ledger.live()
        yield scene


def test_a_lost_label(flawed):
    failed(flawed, "vast", "label", "without its label")


def test_an_image_without_its_environment(flawed):
    failed(flawed, "vast", "environment", "lacks the image's python, PYTORCH_VERSION")
    assert flawed.results("vast")["cuda"] == "not run"


def test_a_card_on_which_a_context_opens_and_the_first_operation_fails(flawed):
    failed(flawed, "clore", "cuda", "no kernel image")
    assert flawed.results("clore")["environment"] == "ok"


def test_a_machine_on_which_cuda_does_not_start(flawed):
    failed(flawed, "gcp", "cuda", "CUDA does not start")
    results = flawed.results("gcp")
    assert (results["environment"], results["self-destruct"]) == ("not run", "not run")


def test_a_rate_above_the_quote(flawed):
    failed(flawed, "runpod", "rate", "charged $0.3627/h, but quoted $0.3027/h")


def test_a_rate_far_above_the_quote_ends_the_rental_at_once(flawed):
    failed(flawed, "shadeform", "rate", "charged $0.9000/h, but quoted $0.3000/h")
    assert flawed.results("shadeform")["cuda"] == "not run"


def test_a_bill_that_lags_is_pending_until_a_later_report_finds_it(flawed):
    assert flawed.results("runpod")["bill"] == "pending"
    flawed.market("runpod").billing_delay_s = 0
    flawed.doctor("--report", code=1)
    assert flawed.results("runpod")["bill"] == "ok"


@pytest.fixture(scope="module")
def stubborn(tmp_path_factory):
    """With short patience, for the faults that show only once it is over."""
    with scene_in(tmp_path_factory.mktemp("stubborn"), teardown_alarm=2) as scene:
        for name in ("vast", "runpod", "clore", "shadeform"):
            scene.stock(name)
        docker = scene.stack.folder / "docker"
        docker.write_text('#!/bin/sh\ncase $* in *pull*) echo "manifest unknown" >&2; exit 1; esac')
        docker.chmod(0o755)
        scene.stock("gcp").extra["docker"] = docker
        scene.market("vast").ignored_endings = {"self"}
        scene.market("vast").least_billed_s = 3600
        scene.market("runpod").listing_delay_s = 3600
        scene.market("clore").ignored_endings = {"deleted"}
        scene.market("clore").overrides = {"login_env": {"SERVER_API_KEY": "its-own-key"}}
        scene.market("shadeform").ignore_timers = True
        scene.rent(code=1)
        yield scene


def test_a_self_destruct_that_has_no_effect(stubborn):
    failed(stubborn, "vast", "self-destruct", "its dead-man switch had not ended")
    assert not stubborn.ledger.live("vast")


def test_a_timer_that_does_not_ring(stubborn):
    failed(stubborn, "shadeform", "self-destruct", "shadeform's timer had not ended")
    assert not stubborn.ledger.live("shadeform")


def test_a_machine_that_is_never_listed(stubborn):
    failed(stubborn, "runpod", "label", "missing from the account's listing")
    assert stubborn.results("runpod")["rate"] == "not run"


def test_a_machine_that_outlives_its_delete(stubborn):
    (rental,) = stubborn.ledger.live("clore")
    failed(stubborn, "clore", "gone", f"machine {rental.id} may still bill")
    assert stubborn.results("clore")["bill"] == "not run"


def test_a_virtual_machine_that_cannot_start_the_image(stubborn):
    failed(stubborn, "gcp", "environment", "the image did not start")
    assert stubborn.results("gcp")["ssh"] == "ok"


def test_a_key_that_the_job_can_read(stubborn):
    failed(stubborn, "clore", "environment", "the job can read SERVER_API_KEY")
    (job_id,) = (m["job_id"] for m in stubborn.found["markets"] if m["provider"] == "clore")
    assert "its-own-key" not in stubborn.stack.log(job_id)


def test_a_bill_for_a_whole_hour(stubborn):
    failed(stubborn, "vast", "bill", "billed $0.30")


def test_a_machine_that_refuses_our_ssh_key(tmp_path):
    with scene_in(tmp_path, "vast", boot_timeout=2) as scene:
        scene.stock("vast")
        scene.market("vast").overrides = {"user": "someone-else"}  # so attaching it again fails too
        scene.rent(code=1)
        failed(scene, "vast", "ssh", "not up after")
        results = scene.results("vast")
        assert [results[name] for name in ("environment", "cuda", "self-destruct")] == [
            "not run"
        ] * 3
        assert results["gone"] == "ok" and not scene.ledger.live()
