"""Merging the checkpoint folders and the outputs of two nodes."""

import os
import shutil
import time

import pytest

from gpusched.artifacts.merging import Part, merge
from gpusched.artifacts.trees import Entry
from tests.remote.conftest import contents

BOTH = "__0_0.distcp __1_0.distcp"


class Pair:
    """Two running commands, whose checkpoint folders the test writes."""

    def __init__(self, orders, folder, restore=None):
        fields = {"checkpoint": "ck", "checkpoint_quiet_s": 0, "restore": restore}
        self.nodes = [orders().start("echo up; sleep 100", **fields).wait_for(b"up") for _ in "01"]
        self.pointer, self._folder = restore, folder

    def path(self, rank, name):
        return self.nodes[rank].work / "ck" / name

    def write(self, rank, name, text="x"):
        self.path(rank, name).parent.mkdir(parents=True, exist_ok=True)
        self.path(rank, name).write_text(text)

    def save(self, step):
        for rank in (0, 1):
            self.write(rank, f"step-{step}/__{rank}_0.distcp", f"{rank} at {step}")
        self.write(0, f"step-{step}/.metadata", BOTH)

    def pull(self):
        first, second = self.nodes
        pulled = first.host.pull_checkpoint(
            first.artifacts, "job", first.run, self.pointer, False, peers=[second.host]
        )
        self.pointer = pulled.pointer or self.pointer
        return pulled

    def stored(self):
        shutil.rmtree(self._folder, ignore_errors=True)
        self.nodes[0].artifacts.download(self.pointer, self._folder)
        return {path: data.decode() for path, data in contents(self._folder).items()}


@pytest.fixture
def pair(orders, tmp_path):
    return Pair(orders, tmp_path / "stored")


def save_of(step):
    shards = {f"step-{step}/__{rank}_0.distcp": f"{rank} at {step}" for rank in (0, 1)}
    return shards | {f"step-{step}/.metadata": BOTH}


def test_a_marker_on_one_node_does_not_finish_a_first_save(pair):
    pair.write(0, "step-1/__0_0.distcp"), pair.write(0, "step-1/.metadata", BOTH)

    pulled = pair.pull()

    assert (pulled.pointer, pulled.problem) == (None, "no node has step-1/__1_0.distcp")


def test_the_pointer_stays_until_every_part_of_the_next_step_is_closed(pair):
    def trainer_save(step):
        for name in ("model.safetensors", "rng_state_0.pth", "trainer_state.json"):
            pair.write(0, f"checkpoint-{step}/{name}", "{}")

    trainer_save(1), pair.write(1, "checkpoint-1/rng_state_1.pth")
    assert pair.pull().save == "checkpoint-1"
    trainer_save(2)
    assert "checkpoint-2 has no rng_state_" in pair.pull().problem
    pair.path(1, "checkpoint-2").mkdir()
    with pair.path(1, "checkpoint-2/rng_state_1.pth").open("w"):
        assert "still open for writing" in pair.pull().problem
    assert not any("checkpoint-2" in path for path in pair.stored())

    assert pair.pull().save == "checkpoint-2"
    assert "checkpoint-2/rng_state_1.pth" in pair.stored()


def test_a_clock_that_is_ahead_on_another_node_spoils_no_save(pair):
    pair.save(1)
    os.utime(pair.path(1, "step-1/__1_0.distcp"), (time.time() + 60,) * 2)

    pulled = pair.pull()

    assert (pulled.save, pulled.may_mix_steps, pair.stored()) == ("step-1", False, save_of(1))


def test_saves_that_rank_0_deletes_leave_the_checkpoint_though_others_keep_theirs(pair, orders):
    pair.save(1), pair.pull()
    resumed = Pair(orders, pair._folder, restore=pair.pointer)
    assert contents(resumed.path(1, ".")).keys() == save_of(1).keys()

    resumed.save(2)
    shutil.rmtree(resumed.path(0, "step-1"))

    assert (resumed.pull().save, resumed.stored()) == ("step-2", save_of(2))


def test_one_folder_that_is_overwritten_never_mixes_an_old_part_with_a_new_one(pair, orders):
    pair.write(0, "rank0.pt", "old"), pair.write(1, "rank1.pt", "old")
    assert pair.pull().may_mix_steps
    resumed = Pair(orders, pair._folder, restore=pair.pointer)

    resumed.write(0, "rank0.pt", "newer")
    assert "rank1.pt is from an earlier save" in resumed.pull().problem
    resumed.write(1, "rank1.pt", "newer")
    resumed.pull()

    assert resumed.stored() == {"rank0.pt": "newer", "rank1.pt": "newer"}


@pytest.mark.parametrize("name", ["step{}_gpu{}.pt", "step{}_rank{}.pt"])
@pytest.mark.parametrize("keeps_last", [False, True])
def test_loose_files_of_a_step_are_stored_only_together(pair, name, keeps_last):
    def save(step, rank):
        pair.write(rank, name.format(step, rank))
        if keeps_last:
            pair.path(rank, name.format(step - 100, rank)).unlink(missing_ok=True)

    save(100, 0), save(100, 1), pair.pull()

    save(200, 0), pair.pull()
    assert pair.stored().keys() == {name.format(100, rank) for rank in (0, 1)}
    save(200, 1), pair.pull()
    assert pair.stored().keys() >= {name.format(200, rank) for rank in (0, 1)}


def test_the_same_name_on_two_nodes_is_reported(pair):
    pair.write(0, "step-1/state.pt", "first"), pair.write(1, "step-1/state.pt", "other")

    assert pair.pull().clash
    assert pair.stored() == {"step-1/state.pt": "first"}


def file(path, written_at, blob):
    return Entry(path, "file", 1, mtime_ns=written_at * 10**9, blob=blob)


def test_of_two_outputs_the_one_from_this_attempt_keeps_the_path():
    first = [file("restored", 1, "a"), file("own", 1, "stale"), file("both", 20, "b")]
    second = [file("restored", 1, "c"), file("own", 20, "new"), file("both", 20, "d")]

    entries, aside = merge([Part(0, first, 10), Part(1, second, 10)])

    kept = {"restored": "a", "own": "new", "both": "b", "node-0/own": "stale", "node-1/both": "d"}
    assert {entry.path: entry.blob for entry in entries} == kept
    assert aside == ["node-0/own", "node-1/both"]


def test_outputs_that_cannot_share_a_tree_get_a_folder_each():
    parts = [Part(0, [file("out", 20, "a")], 10), Part(1, [file("out/part", 20, "b")], 10)]

    assert [entry.path for entry in merge(parts)[0]] == ["node-0/out", "node-1/out/part"]
