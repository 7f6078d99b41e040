"""A job's work folder has one path on all its attempts, and the runner survives its deletion."""

import os

import pytest

from gpusched.spec import PathRule
from tests.support.waiting import until

WRITER = 'pwd -P; while :; do echo old >"$GPUSCHED_CHECKPOINT_DIR/state"; sleep 0.02; done'


def attempt(order, number, command, **fields):
    return order.start(command, job_id="j1", attempt=number, checkpoint="ckpt", **fields)


@pytest.mark.parametrize("where", ["local", "busybox"])
def test_attempts_share_a_path_and_no_files(orders, where, tmp_path):
    paths = []
    for number, clean in enumerate([False, True]):
        order = orders(where)
        command = "pwd; pwd -P; ls; echo result >out"
        log = attempt(order, number, command, outputs=[PathRule("out")]).finish().log
        paths += log.decode().splitlines()[:2]
        assert b"out" not in log.splitlines()
        order.artifacts.download(order.outputs().pointer, tmp_path / "back")
        assert (tmp_path / "back/out").read_text() == "result\n"
        order.host.end(clean)
        assert (order.work / "out").exists() != clean
        assert not (order.folder.parent / "job-j1").exists()
    assert set(paths) == {str(order.folder.parent / "job-j1/work")}


def test_an_earlier_attempt_that_still_runs_is_ended_first(orders):
    old = attempt(orders("ssh"), 1, WRITER).wait_for(b"work")
    until((old.work / "ckpt/state").exists)
    new = attempt(orders("ssh"), 2, "pwd -P; sleep 0.2; ls ckpt; touch mine")
    assert new.finish().log == old.finish().log.splitlines(keepends=True)[0]
    assert (old.work / "ckpt/state").exists()
    old.host.end(clean=True)
    assert (new.work / "mine").exists()


@pytest.mark.parametrize("holder", ["a later attempt", "on another host"])
def test_a_path_that_may_be_in_use_is_left_alone(orders, monkeypatch, holder):
    monkeypatch.setattr("gpusched.remote.run.PLACE_TRIES", 1)
    first = attempt(orders(), 2, "echo ready; touch mine; trap '' TERM; sleep 300")
    first.wait_for(b"ready")
    if holder == "on another host":
        (first.folder.parent / f"job-j1/{first.label}.order").write_text("0 elsewhere\n")
    second = attempt(orders(), 1, "pwd -P")
    note, path = second.finish().log.decode().splitlines()
    assert ("another folder" in note, path) == (True, str(second.work))
    second.host.end(clean=True)
    assert (first.work / "mine").exists()
    assert first.host.poll(0).phase == "running"
    first.host.end(clean=True)


@pytest.mark.parametrize(
    ("where", "what", "then"),
    [
        ("local", '"$GPUSCHED_ORDER_DIR/run"', "exit 0"),
        ("local", '"$GPUSCHED_ORDER_DIR"', "sleep 300"),
        ("ssh", '"$GPUSCHED_ORDER_DIR/run"', "sleep 300"),
        ("ssh", '"$GPUSCHED_ORDER_DIR"', "sleep 300"),
        ("busybox", '"${GPUSCHED_ORDER_DIR%/*}"', "sleep 300"),
        ("ssh", "../*", "sleep 300"),
    ],
)
def test_deleting_the_runners_files_ends_the_run(orders, where, what, then):
    order, phases = orders(where), set()
    attempt(order, 1, f"rm -rf {what}; {then}", self_destruct="true", self_destruct_after_s=600)
    until(lambda: phases.add(order.host.poll(0).phase) or "exited" in phases, what=lambda: phases)
    assert phases <= {"running", "exited"}
    look = order.host.poll(0)
    assert (look.cause, look.killed) == ("deleted", True)
    assert (order.folder / "armed").exists()
    order.host.end(clean=True)
    assert set(os.listdir(order.folder.parent)) - {"holds"} == {order.label}
