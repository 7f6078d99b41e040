"""Asking, limits, bad input and interruptions."""

import os
import pty
import signal

import pytest

from gpusched.services.trials import renting
from tests.doctor.scene import CALM, Scene
from tests.interface.conftest import command, here  # noqa: F401
from tests.support.waiting import until


@pytest.fixture
def scene(markets, here):  # noqa: F811
    return Scene(markets, here(markets.env("vast", "runpod"), **CALM))


@pytest.fixture
def doctor(command):  # noqa: F811
    return lambda *arguments: command("doctor", *arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--rent", "no terminal to ask on; add --yes"),
        ("--yes", "need --rent"),
        ("--max-cost 1", "need --rent"),
        ("--providers vast", "need --rent or --report"),
        ("--rent --report", "not both"),
        ("--report", "no rental on vast or runpod"),
        ("--rent --yes --max-cost 0", "max_cost: give from"),
        ("--rent --yes --max-cost 1/h", "max_cost: is a total"),
        ("--rent --yes --providers local", "'local' is not a market"),
        ("--rent --yes --providers ,", "providers: is empty"),
        ("--rent --yes --providers vast,clore", "set CLORE_API_KEY"),
        ("--rent --yes --transcript nowhere/t.json", "cannot write in nowhere"),
    ],
)
def test_a_mistake_is_refused_before_any_market_is_called(scene, doctor, arguments, words):
    code, out, errors = doctor(*arguments.split())
    assert (code, out) == (2, "") and words in errors
    assert not scene.ledger.calls()


def test_it_shows_the_price_and_rents_nothing_unless_the_answer_is_yes(scene):
    scene.stock("vast")
    scene.stock("runpod")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"\n")
    errors = scene.stack.cli("doctor", "--rent", stdin=terminal, code=1).stderr
    os.close(keyboard)
    os.close(terminal)
    assert "vast: 1x RTX 4090 at $0.304/h" in errors and "Nothing was rented" in errors
    assert "$0.25 for each market, and so $0.50 in all" in errors
    assert scene.stack.client.status()["jobs"] == []


def test_nothing_is_rented_where_the_limit_is_too_low_or_the_key_is_refused(scene, doctor):
    scene.market("vast").add("0.10", download_price="0.5")  # the image alone would cost more
    scene.market("runpod").accounts.clear()
    code, out, _ = doctor("--rent", "--yes", "--transcript", "t.json")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 1 and " ok " not in out and not scene.ledger.calls(operation="create")
    assert any(row.startswith("vast rental failed") and "raise --max-cost" in row for row in rows)
    assert any(row.startswith("runpod rental failed") and "401" in row for row in rows)
    assert '"status": 401' in (scene.stack.work / "t.json").read_text()


def test_a_trial_that_cannot_get_a_machine_is_cancelled(markets, here, doctor, monkeypatch):  # noqa: F811
    stack = here(markets.env("vast"), max_concurrent_jobs=0)
    markets.market("vast").add("0.30")
    monkeypatch.setattr(renting, "LEAST_QUEUE_PATIENCE_S", 0)
    code, out, _ = doctor("--rent", "--yes")
    assert code == 1 and "gave up after waiting" in out
    assert [job["status"] for job in stack.client.status()["jobs"]] == ["cancelled"]


def begin(scene):
    """The running command, and its machine."""
    process = scene.stack.spawn("gpusched", "doctor", "--rent", "--yes", "--providers", "vast")
    (rental,) = until(scene.ledger.rentals, 60, scene.stack.logs)
    return process, rental


def test_ctrl_c_cuts_the_checks_short_and_ends_the_rental_before_doctor_leaves(scene):
    scene.stock("vast")
    scene.market("vast").ignored_endings = {"self"}
    process, rental = begin(scene)
    until(lambda: "end itself" in process.log.read_text(), 60, scene.stack.logs)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert (rental.state, rental.reason) == ("ended", "deleted")


def test_running_workers_finish_the_checks_after_doctor_is_killed(markets, make_stack):
    scene = Scene(markets, make_stack(markets.env("vast", "runpod"), production=True, **CALM))
    scene.stack.start()
    until(lambda: scene.ledger.calls("vast", "list"), 60, scene.stack.logs)
    scene.stock("vast", never_boots=True)
    process, rental = begin(scene)
    process.kill()
    scene.market("vast").change(rental, "running")
    (job,) = scene.stack.client.status()["jobs"]
    assert scene.stack.ended(job["id"])["status"] == "completed"
    scene.doctor("--report", code=0)
    assert set(scene.results("vast").values()) == {"ok"}
    assert any(call["method"] == "PUT" for call in scene.transcripts["vast"]["calls"])

    assert not (scene.stack.home / "workers.log").exists()  # it started none of its own

    # A second machine with the same label, as if the market had taken the order twice.
    for each in scene.stack.running():
        each.kill()
    scene.market("vast").rent(rental.account, rental.host, label=rental.label)
    scene.doctor("--report", code=1)
    assert "still listed" in scene.checks("vast")["gone"]["detail"]
