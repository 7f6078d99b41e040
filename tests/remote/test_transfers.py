import os
import shutil

import pytest

from gpusched.artifacts.bucket import Missing
from gpusched.artifacts.store import Artifacts
from gpusched.errors import InputError, ServiceError
from gpusched.remote import listing
from gpusched.remote.errors import InvalidResponse, RemoteError
from gpusched.spec import PathRule
from tests.remote.conftest import AWKWARD_NAMES, contents, program, snapshot

BIG = 3 << 20


def saving(order, **fields):
    """A run whose checkpoint folder the test writes."""
    order.start(checkpoint="ckpt", **{"checkpoint_quiet_s": 0, **fields}).finish()
    return order.work / "ckpt"


def stored(artifacts, pointer, tmp_path):
    shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    artifacts.download(pointer, tmp_path / "copy")
    return contents(tmp_path / "copy")


def test_inputs_go_up_and_outputs_come_back(order, tmp_path):
    project = tmp_path / "project"
    (project / "data/empty").mkdir(parents=True)
    for name in AWKWARD_NAMES:
        (project / "data" / name).write_bytes(os.fsencode(name))
    (project / "data/big").write_bytes(os.urandom(BIG))
    program(project, "train", "mv data out; echo >out/x.tmp; ln -s big out/last; echo 1 >score")
    inputs = snapshot(order.artifacts, project, PathRule(".")).pointer
    rules = [PathRule("out", "a/b", ("*.tmp",)), PathRule("absent"), PathRule("score", ".")]
    assert order.stage("./train", inputs=inputs, outputs=rules) > BIG
    order.host.start()
    assert order.finish().exit_code == 0

    fetched = order.outputs()
    assert (fetched.missing, fetched.refused) == (["absent"], [])
    order.artifacts.download(fetched.pointer, tmp_path / "back")
    expected = contents(project / "data")
    assert contents(tmp_path / "back/a/b") == {**expected, "last": expected["big"]}
    assert (tmp_path / "back/a/b/last").is_symlink()
    assert (tmp_path / "back/a/b/empty").is_dir()
    assert (tmp_path / "back/score").read_text() == "1\n"


def test_many_files_need_more_than_one_command_line(orders, tmp_path):
    order = orders().start("mkdir out", outputs=[PathRule("out")])
    order.finish()
    for number in range(1500):
        (order.work / "out" / f"{number:0120}").write_text(str(number))
    assert stored(order.artifacts, order.outputs().pointer, tmp_path) == contents(order.work)


def test_run_in_place_only_checks_its_outputs(orders, tmp_path):
    rules = [PathRule("made"), PathRule("not made")]
    order = orders().start("touch made", workdir=str(tmp_path), outputs=rules)
    order.finish()
    fetched = order.outputs()
    assert (fetched.pointer, fetched.missing) == (None, ["not made"])


def test_a_broken_staging_leaves_nothing_to_start(orders, tmp_path):
    (tmp_path / "big").write_bytes(bytes(BIG))
    order = orders("ssh")
    inputs = snapshot(order.artifacts, tmp_path, PathRule("big")).pointer
    os.truncate(tmp_path / "store" / order.artifacts.read_manifest(inputs)[0].blob, BIG - 1)
    with pytest.raises(ServiceError):
        order.stage(inputs=inputs)
    with pytest.raises(RemoteError, match="nothing is staged"):
        order.host.start()


def test_a_stored_file_that_is_gone_is_named(orders, tmp_path):
    (tmp_path / "big").write_bytes(bytes(BIG))
    order = orders("ssh")
    inputs = snapshot(order.artifacts, tmp_path, PathRule("big")).pointer
    (tmp_path / "store" / order.artifacts.read_manifest(inputs)[0].blob).unlink()
    with pytest.raises(Missing, match=inputs):
        order.stage(inputs=inputs)


def test_checkpoint_moves_only_changes_and_resumes_elsewhere(order, orders, tmp_path):
    folder = saving(order)
    assert order.checkpoint().pointer is None
    (folder / "deep").mkdir()
    for name in AWKWARD_NAMES:
        (folder / "deep" / name).write_bytes(os.fsencode(name))
    (folder / "weights").write_bytes(os.urandom(BIG))
    (folder / "old").write_text("old")
    (folder / "step").write_text("1")
    first = order.checkpoint()
    assert first.bytes > BIG
    unchanged = order.checkpoint(first.pointer)
    assert (unchanged.pointer, unchanged.bytes, unchanged.problem) == (None, 0, None)

    (folder / "step").write_text("2")
    (folder / "old").unlink()
    second = order.checkpoint(first.pointer)
    assert second.bytes == 1
    assert stored(order.artifacts, first.pointer, tmp_path)["step"] == b"1"

    for where in ("ssh", "busybox"):
        resumed = orders(where)
        assert contents(saving(resumed, restore=second.pointer)) == contents(folder)
        again = resumed.checkpoint(second.pointer)
        assert (again.pointer, again.bytes) == (None, 0)


def test_restored_checkpoint_wins_over_inputs_and_reaches_a_run_in_place(orders, tmp_path):
    first = orders()
    (saving(first) / "step").write_text("9")
    pointer = first.checkpoint().pointer
    (tmp_path / "project/ckpt").mkdir(parents=True)
    (tmp_path / "project/ckpt/stale").write_text("1")
    inputs = snapshot(first.artifacts, tmp_path / "project", PathRule("."))
    assert contents(saving(orders(), restore=pointer, inputs=inputs.pointer)) == {"step": b"9"}

    command = 'cat "$GPUSCHED_CHECKPOINT_DIR/step"'
    here = orders().start(
        command, workdir=f"{tmp_path}/project", checkpoint="ckpt", restore=pointer
    )
    assert here.finish().log == b"9"


def test_checkpoint_waits_for_quiet_unless_the_command_has_exited(orders):
    order = orders()
    folder = saving(order, checkpoint_quiet_s=600)
    for name in ("weights", "optimizer"):
        (folder / name).write_text("w")
        os.utime(folder / name, (1, 1))  # as `cp -p` would
    early = order.checkpoint()
    assert (early.pointer, bool(early.problem)) == (None, True)
    assert order.checkpoint(settled=True).pointer


@pytest.mark.parametrize("marker", ["done", "ckpt/done"])
def test_marker_must_be_there_and_no_older_than_the_rest(orders, marker):
    order = orders()
    folder = saving(order, checkpoint_marker=marker, checkpoint_quiet_s=600)
    (folder / "weights").write_text("1")
    assert order.checkpoint(settled=True).pointer is None
    (folder / "done").touch()
    first = order.checkpoint().pointer
    assert first
    (folder / "weights").unlink()
    assert order.checkpoint(first, settled=True).pointer is None
    os.utime(folder / "done", (1000, 1000))
    (folder / "weights").write_text("half")
    assert order.checkpoint(first, settled=True).pointer is None
    (folder / "done").touch()
    assert order.checkpoint(first).pointer


@pytest.mark.parametrize("marker", [None, "done"])
@pytest.mark.parametrize(
    "cat",
    [
        '/bin/cat "$@"; /bin/sleep 0.02; printf b 1<>ckpt/weights',
        'printf b >>ckpt/weights; /bin/cat "$@"',
        '/bin/cat "$@" | head -c 1500000',
        '/bin/cat "$@" | head -c 1500000; kill -KILL $PPID',
    ],
    ids=["rewritten", "grown", "shrunk", "cut off"],
)
def test_torn_transfer_yields_no_checkpoint(orders, tools, tmp_path, marker, cat):
    order = orders()
    folder = saving(order, checkpoint_marker=marker)
    (folder / "weights").write_bytes(bytes(BIG))
    (folder / "done").touch()
    program(tools, "cat", cat)
    program(tools, "df", "echo no room for a copy")
    torn = order.checkpoint()
    assert (torn.pointer, bool(torn.problem)) == (None, True)
    assert contents(tmp_path / "store") == {}


def test_pruning_keeps_what_is_needed_whoever_is_stale(orders, any_artifacts, tmp_path):
    order = orders(store=any_artifacts)
    folder = saving(order)
    (folder / "base").write_bytes(os.urandom(9 << 20))
    pointers = [None]
    for step in range(4):
        (folder / "step").write_text("x" * (step + 1))
        pointers.append(order.checkpoint(pointers[-1]).pointer)
    any_artifacts.prune_checkpoints("job", pointers[1:3])  # by a worker that has slept since
    any_artifacts.prune_checkpoints("job", pointers[3:])
    any_artifacts.prune_checkpoints("job", pointers[1:3])
    assert stored(any_artifacts, pointers[4], tmp_path) == contents(folder)
    assert stored(any_artifacts, pointers[3], tmp_path)["step"] == b"xxx"
    assert len(any_artifacts.bucket.keys("jobs")) == 5  # the base, and two steps with manifests


def test_links_out_and_special_files_are_left_behind(orders, tmp_path):
    command = """mkdir -p out/d; cd out; echo 1 >good; mkfifo pipe
        ln -s /etc absolute; ln -s ../.. up; ln -s .. d/top; ln -s d/top/.. chain"""
    order = orders().start(command, outputs=[PathRule("out")])
    order.finish()
    fetched = order.outputs()
    assert sorted(fetched.refused) == ["out/absolute", "out/chain", "out/pipe", "out/up"]
    written = order.artifacts.download(fetched.pointer, tmp_path / "back")
    assert sorted(path.name for path in written) == ["good", "top"]


@pytest.mark.parametrize("where", ["local", "busybox"])
def test_an_output_that_links_to_the_jobs_other_files_brings_them(orders, tmp_path, where):
    command = """mkdir -p out/deep ckpt/step-2; echo best >ckpt/best.pt; echo 2 >ckpt/step-2/state
        echo skipped >ckpt/step-2/x.tmp; ln -s ../best.pt ckpt/step-2/best; echo own >out/own
        ln -s ../ckpt/best.pt out/model.pt; ln -s "$GPUSCHED_CHECKPOINT_DIR/step-2" out/last
        ln -s "$PWD/out/own" out/deep/own; ln -s ../gone out/dangling"""
    rule = PathRule("out", exclude=("*.tmp",))
    order = orders(where).start(command, outputs=[rule], checkpoint="ckpt")
    order.finish()

    fetched = order.outputs()

    assert fetched.refused == ["out/dangling"]
    assert stored(order.artifacts, fetched.pointer, tmp_path) == {
        "out/model.pt": b"best\n",
        "out/last/state": b"2\n",
        "out/last/best": b"best\n",
        "out/own": b"own\n",
        "out/deep/own": b"own\n",
    }


def test_download_replaces_links_and_never_writes_through_them(orders, tmp_path):
    order = orders().start("mkdir out; echo new >out/file", outputs=[PathRule("out")])
    order.finish()
    pointer, outside = order.outputs().pointer, tmp_path / "outside"
    for folder in (outside, tmp_path / "a/out", tmp_path / "b"):
        folder.mkdir(parents=True)
    (outside / "file").write_text("mine")
    (tmp_path / "a/out/file").symlink_to(outside / "file")
    (tmp_path / "b/out").symlink_to(outside)
    order.artifacts.download(pointer, tmp_path / "a")
    with pytest.raises(InputError, match="leads out"):
        order.artifacts.download(pointer, tmp_path / "b")
    assert (tmp_path / "a/out/file").read_text() == "new\n"
    assert contents(outside) == {"file": b"mine"}


def test_size_and_count_limits(orders, tmp_path, monkeypatch):
    order = orders(store=Artifacts(str(tmp_path / "store"), 1000))
    folder = saving(order, outputs=[PathRule("ckpt")])
    (folder / "sparse").touch()
    os.truncate(folder / "sparse", 1 << 40)
    for pull in (order.outputs, order.checkpoint):
        with pytest.raises(InvalidResponse, match="over the limit"):
            pull()
    (folder / "third").touch()
    monkeypatch.setattr(listing, "MAX_FILES", 2)
    with pytest.raises(InvalidResponse, match="more than 2 files"):
        order.outputs()


FILE, LINK = b"81a4|1|5 5.0|5 5.0\n", b"a1ff|1|5 5.0|5 5.0\n"


@pytest.mark.parametrize(
    "answer",
    [
        b"/etc/x\0\0" + FILE + b"\0\0",
        b"./../x\0\0" + FILE + b"\0\0",
        b"./a/../../x\0\0" + FILE + b"\0\0",
        b".//x\0\0" + FILE + b"\0\0",
        b"./a\0./a/x\0\0" + LINK + FILE + b"\0b\n\0\0",
        b"./a\0./b\0\0" + FILE + b"\0\0",
        b"./a\0\0" + FILE.replace(b"|1|", b"|-1|") + b"\0\0",
        b"./a\0\0" + FILE,
        b"<html>",
    ],
)
def test_lying_listing_is_refused(answer):
    assert listing.read_listings(b"./a\0\0" + FILE + b"\0\0", 1)[0].entries["a"].size == 1
    with pytest.raises(InvalidResponse):
        listing.read_listings(answer, 1)


def test_endless_file_is_not_read_past_its_listed_size(orders, tools, tmp_path):
    order = orders().start("echo 1 >out", outputs=[PathRule("out")])
    order.finish()
    program(tools, "cat", "yes")
    with pytest.raises(RemoteError, match="not the size"):
        order.outputs()
    assert contents(tmp_path / "store") == {}
