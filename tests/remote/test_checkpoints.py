"""A finished save is stored, an unfinished one never replaces it, and the cause is named."""

import os
import shutil
import time
from dataclasses import replace

import pytest

from gpusched.remote.checkpoints import completeness
from gpusched.spec import PathRule
from tests.remote.conftest import contents, program
from tests.support import saves
from tests.support.saves import torch_file, trainer_files
from tests.support.waiting import until

NEVER_QUIET = 600


def write(folder, files):
    """Each file gets a later time than the one before, however coarse the clock."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        os.utime(folder / name, ns=(time.time_ns(),) * 2)


def below(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def first(count, files):
    return dict(list(files.items())[:count])


class Job:
    """A running command whose checkpoint folder the test writes."""

    def __init__(self, order, copy, quiet_s=NEVER_QUIET, then="exit 0", **fields):
        self.order, self._copy, self.pointer = order, copy, None
        command = f"until [ -e end ]; do sleep 0.05; done; {then}"
        order.start(command, checkpoint="ckpt", checkpoint_quiet_s=quiet_s, **fields)
        self.folder = order.work / "ckpt"
        until(self.folder.exists)

    def pull(self, settled=False):
        pulled = self.order.checkpoint(self.pointer, settled)
        self.pointer = pulled.pointer or self.pointer
        self.order.run = replace(self.order.run, awaited_save=pulled.awaited_save)
        if pulled.pointer:
            self.order.artifacts.prune_checkpoints("job", [self.pointer])
        return pulled

    def end(self):
        (self.order.work / "end").touch()
        return self.pull(settled=self.order.finish().exit_code == 0)

    def restored(self):
        shutil.rmtree(self._copy, ignore_errors=True)
        if self.pointer:
            self.order.artifacts.download(self.pointer, self._copy)
        return contents(self._copy)


@pytest.fixture
def job(orders, tmp_path):
    return lambda where="local", **fields: Job(orders(where), tmp_path / "copy", **fields)


@pytest.mark.parametrize("marker", [None, "checkpoint-*/trainer_state.json"])
@pytest.mark.parametrize("where", ["local", "ssh", "busybox"])
def test_each_finished_trainer_folder_is_stored_while_the_next_is_written(job, where, marker):
    job = job(where, checkpoint_marker=marker)
    write(job.folder / "checkpoint-1", first(2, trainer_files(1)))
    assert (job.pull().pointer, job.restored()) == (None, {})

    finished = {}
    for step in (1, 2):
        write(job.folder / f"checkpoint-{step}", trainer_files(step))
        write(job.folder / f"checkpoint-{step + 1}", first(3, trainer_files(step + 1)))
        finished |= below(f"checkpoint-{step}", trainer_files(step))
        pulled = job.pull()
        assert (pulled.save, pulled.is_certain) == (f"checkpoint-{step}", True)
        assert pulled.problem == f"checkpoint-{step + 1} has no trainer_state.json yet"
        assert job.restored() == finished


@pytest.mark.parametrize(
    "folder, files",
    [
        ("checkpoint-{}", trainer_files),
        ("run/0/checkpoint-{}", trainer_files),
        ("checkpoints/checkpoint_{}", saves.accelerate_files),
        ("state", saves.accelerate_files),
        (".", saves.accelerate_files),
        ("step-{}", saves.distributed_files),
        ("last", saves.distributed_files),
        (".", saves.distributed_files),
    ],
)
def test_a_pause_anywhere_in_a_known_layout_leaves_the_save_before(job, folder, files):
    job = job(quiet_s=0)
    write(job.folder / folder.format(1), files(1))
    assert job.pull().is_certain
    whole = job.restored()
    assert whole == contents(job.folder)

    for name, content in list(files(2).items())[:-1]:
        write(job.folder / folder.format(2), {name: content})
        assert job.pull().problem
        assert job.restored() == whole

    write(job.folder / folder.format(2), files(2))
    assert job.pull().is_certain
    assert job.restored() == contents(job.folder)


def test_a_save_that_is_deleted_first_and_written_again_is_still_known_by_its_layout(job):
    job = job(quiet_s=0)
    write(job.folder / "last", saves.accelerate_files(1))
    job.pull()
    shutil.rmtree(job.folder / "last")
    write(job.folder / "last", first(1, saves.accelerate_files(2)))

    assert job.pull().problem == "last has no random_states_0.pkl yet"
    assert job.restored() == below("last", saves.accelerate_files(1))


def test_a_save_that_is_rotated_away_in_mid_transfer_arrives_whole(job, tools):
    job = job()
    write(job.folder / "checkpoint-1", trainer_files(1))
    program(tools, "cat", 'rm -rf ckpt/checkpoint-1; exec /bin/cat "$@"')

    assert job.pull().save == "checkpoint-1"
    assert job.restored() == below("checkpoint-1", trainer_files(1))
    assert not list(job.order.folder.glob("run/snapshot*"))

    write(job.folder / "checkpoint-2", trainer_files(2))
    job.pull()
    assert job.restored() == below("checkpoint-2", trainer_files(2))


def test_the_newest_save_goes_first_and_older_ones_count_as_no_progress(job):
    job = job()
    for step in (1, 2):
        write(job.folder / f"checkpoint-{step}", trainer_files(step, size=17 << 20))

    newest, older = job.pull(), job.pull()

    assert (newest.save, newest.has_more) == ("checkpoint-2", True)
    assert (older.save, older.has_more) == (None, False)
    assert job.restored() == contents(job.folder)


def test_unknown_folders_are_judged_by_the_one_before_and_pointers_wait_for_them(job):
    job = job(quiet_s=0)
    parts = {step: {"model.pt": torch_file(step), "optim.pt": torch_file(step)} for step in (1, 2)}
    write(job.folder, below("global_step1", parts[1]) | {"latest": b"global_step1"})
    assert not job.pull().is_certain
    whole = job.restored()

    write(job.folder, below("global_step2", first(1, parts[2])) | {"latest": b"global_step2"})
    assert job.pull().problem == "global_step2 has no optim.pt yet"
    assert job.restored() == whole

    write(job.folder / "global_step2", parts[2])
    assert job.pull().is_certain
    assert job.restored() == contents(job.folder)


@pytest.mark.parametrize("where", ["local", "busybox"])
@pytest.mark.parametrize("name", ["last.ckpt", "state.pt", "state"])
def test_a_file_that_is_open_for_writing_is_not_finished(job, where, name):
    job = job(where, quiet_s=0)
    with (job.folder / name).open("wb") as file:
        file.write(torch_file(1))
        file.flush()
        assert job.pull().problem == f"{name} is still open for writing"
    with (job.folder / name).open("rb"):
        assert job.pull().save == name


def test_lightning_files_are_stored_one_by_one(job):
    job = job()
    done = {"epoch=0-step=9.ckpt": torch_file(9), "last.ckpt": torch_file(9)}
    write(job.folder, done | {"hparams.yaml": b"lr: 1"})
    with (job.folder / "epoch=1-step=18.ckpt").open("wb"):
        assert job.pull().is_certain
    assert job.restored() == done | {"hparams.yaml": b"lr: 1"}


@pytest.mark.parametrize("follower", ["last.ckpt", "epoch=1-step=18.ckpt"])
def test_a_fresh_lightning_file_waits_to_see_whether_last_ckpt_follows(job, follower, monkeypatch):
    monkeypatch.setattr(completeness, "_QUIET_FOR_LAST_S", NEVER_QUIET)
    job = job()
    write(job.folder, {"epoch=0-step=9.ckpt": torch_file(9)})
    assert job.pull().pointer is None
    write(job.folder, {follower: torch_file(9)})
    assert job.pull().save == follower
    assert job.restored() == contents(job.folder)


@pytest.mark.parametrize("marker", [None, "done"])
@pytest.mark.parametrize("log", ["metrics.csv", "train.log", "runs/a/events.out.tfevents.1.h"])
def test_a_growing_log_goes_along_and_spoils_nothing(job, tools, marker, log):
    job = job(checkpoint_marker=marker)
    save = {"model.pt": torch_file(1)} | ({"done": b""} if marker else {})
    write(job.folder, save | {log: b"1\n"})
    program(tools, "cat", f'echo more >>ckpt/{log}; exec /bin/cat "$@"')
    with (job.folder / log).open("ab", buffering=0) as file:
        file.write(b"2\nhalf a li")

        assert job.pull().save
        unchanged = job.pull()

    expected = b"1\n2\n" if log.endswith(".csv") else b"1\n2\nhalf a li"
    assert job.restored() == save | {log: expected}
    assert (unchanged.pointer, unchanged.problem) == (None, None)


def test_logs_alone_are_kept_but_are_no_save(job):
    job = job()
    write(job.folder, {"metrics.csv": b"1\n"})
    pulled = job.pull()
    assert pulled.save is None
    assert "only files such as metrics.csv" in pulled.problem
    assert job.restored() == {"metrics.csv": b"1\n"}


def test_a_marker_that_never_appears_is_named(job):
    for marker in ("DONE", "step-*/DONE"):
        waiting = job(quiet_s=0, checkpoint_marker=marker)
        write(waiting.folder, {"model.pt": torch_file(1)})
        pulled = waiting.pull()
        assert pulled.pointer is None
        assert "DONE" in pulled.problem


def test_under_one_marker_a_next_save_with_new_names_spoils_nothing(job):
    job = job(checkpoint_marker="latest")
    whole = {"step-1/a": b"1", "step-1/b": b"1", "latest": b"step-1"}
    write(job.folder, whole | {"step-2/a": b"2"})
    assert job.pull().is_certain
    assert job.restored() == whole


@pytest.mark.parametrize("name", ["state", "state.pt"])
def test_one_file_that_is_replaced_by_rename_all_the_time_is_stored_whole(orders, tmp_path, name):
    loop = f"""n=0; while :; do n=$((n + 1))
        {{ echo $n; sleep 0.1; echo $n; }} >ckpt/{name}.tmp; mv ckpt/{name}.tmp ckpt/{name}; done"""
    order = orders("ssh").start(loop, checkpoint="ckpt", checkpoint_quiet_s=NEVER_QUIET)
    until((order.work / "ckpt" / name).exists)

    pointer = until(lambda: order.checkpoint().pointer)  # a listing can meet a rename

    order.artifacts.download(pointer, tmp_path / "copy")
    ((stored_name, content),) = contents(tmp_path / "copy").items()
    began, ended = content.split()
    assert (stored_name, began) == (name, ended)


def test_a_file_that_is_rewritten_faster_than_it_is_sent_is_sent_from_a_copy(job, tools):
    job = job()
    write(job.folder, {"last.pt": torch_file(1)})
    (job.order.work / "next").write_bytes(torch_file(2))
    program(tools, "cat", '/bin/cat next >ckpt/last.pt; exec /bin/cat "$@"')

    assert job.pull().save == "last.pt"
    assert job.restored() == {"last.pt": torch_file(2)}


def test_saves_are_stored_where_no_hard_link_can_be_made(job, tools):
    job = job()
    write(job.folder / "checkpoint-1", trainer_files(1))
    program(tools, "ln", "exit 1")
    job.pull()
    assert job.restored() == contents(job.folder)


@pytest.mark.parametrize("then", ["exit 1", "kill -KILL $$", "exit 0"])
@pytest.mark.parametrize(
    "name, whole, torn",
    [
        ("last.pt", torch_file(1), torch_file(2)[:1500]),
        ("last.pt", torch_file(1), torch_file(2, written=2)),
        ("model.safetensors", saves.safetensors_file(1), saves.safetensors_file(2)[:-1]),
        ("state.json", b'{"step": 1}', b'{"step": 2, "weights": [0.1, 0.'),
    ],
    ids=["torch", "interrupted torch", "safetensors", "json"],
)
def test_a_truncated_file_never_replaces_a_whole_one(job, then, name, whole, torn):
    job = job(quiet_s=0, then=then)
    write(job.folder, {name: whole})
    job.pull()
    write(job.folder, {name: torn})

    for pulled in (job.pull(), job.end()):
        assert pulled.problem == f"{name} was not written to its end"
    assert job.restored() == {name: whole}


@pytest.mark.parametrize(
    "then, kept",
    [
        ("printf half >ckpt/state; exit 1", b"whole\n"),
        ("printf 'half of a longer' >ckpt/state; exit 1", b"whole\n"),
        (": >ckpt/state; exit 1", b"whole\n"),
        ("echo again >ckpt/state; kill -KILL $$", b"whole\n"),
        ("echo again >ckpt/state; exit 1", b"again\n"),
        ("printf end >ckpt/state", b"end"),
    ],
)
def test_after_a_failure_a_file_of_unknown_format_must_look_complete(job, orders, then, kept):
    earlier = job(quiet_s=0)
    write(earlier.folder, {"state": b"whole\n"})
    earlier.pull()
    job = job(then=then, restore=earlier.pointer)
    job.pointer = earlier.pointer

    job.end()

    assert job.restored() == {"state": kept}


def test_a_whole_file_is_stored_however_the_command_ends(job):
    job = job(then="kill -KILL $$")
    write(job.folder, {"last.pt": torch_file(1)})
    assert job.end().save == "last.pt"


def test_a_failure_between_two_files_of_a_save_leaves_the_save_before(job):
    earlier = job(quiet_s=0)
    whole = {"model.pt": torch_file(1), "optimizer.pt": torch_file(1)}
    write(earlier.folder, whole)
    assert not earlier.pull().is_certain
    job = job(then="exit 1", restore=earlier.pointer)
    job.pointer = earlier.pointer
    write(job.folder, {"optimizer.pt": torch_file(2), "model.pt": torch_file(3)})

    assert "ended while it may have been writing" in job.end().problem
    assert job.restored() == whole


@pytest.mark.parametrize("where", ["local", "busybox"])
def test_an_absolute_link_within_the_folder_is_restored_and_others_are_named(job, where):
    saving = job(where, quiet_s=0)
    write(saving.folder / "step-100", {"state": b"100"})
    (saving.folder / "latest").symlink_to(saving.folder / "step-100")
    (saving.folder / "elsewhere").symlink_to("/etc")

    assert saving.pull().refused == ["elsewhere"]

    resumed = job(where, restore=saving.pointer)
    assert (resumed.folder / "latest/state").resolve().is_relative_to(resumed.folder.resolve())
    assert (resumed.folder / "latest/state").read_bytes() == b"100"


def test_a_link_keeps_its_target_until_the_next_one_is_stored(job):
    job = job()
    write(job.folder / "checkpoint-1", trainer_files(1))
    (job.folder / "latest").symlink_to("checkpoint-1")
    job.pull()
    write(job.folder / "checkpoint-2", first(3, trainer_files(2)))
    (job.folder / "latest").unlink()
    (job.folder / "latest").symlink_to("checkpoint-2")

    job.pull()

    job.restored()
    assert os.readlink(job._copy / "latest") == "checkpoint-1"


def test_the_store_stays_near_the_size_of_the_folder(job, tmp_path):
    job = job(checkpoint_marker="done")
    for step in range(12):
        write(job.folder, {"model": saves.opaque(step, 900_000), f"note{step}": b"x", "done": b""})
        job.pull()

    assert job.restored() == contents(job.folder)
    assert sum(map(len, contents(tmp_path / "store").values())) < 910_000


@pytest.mark.parametrize("written, expected", [("tb/events", True), ("ckpt/tb/events", False)])
@pytest.mark.parametrize("outputs", [["."], ["tb", "ckpt/tb"]])
def test_outputs_outside_the_checkpoint_are_noticed(job, outputs, written, expected):
    job = job(outputs=[PathRule(path) for path in outputs])
    write(job.order.work, {written: b"1", "ckpt/last.pt": torch_file(1)})
    assert job.pull().has_other_outputs == expected


def test_large_files_of_different_names_are_stored_together(job):
    job = job()
    write(job.folder, {name: torch_file(1, 33 << 20) for name in ("last.pt", "best.pt")})
    assert not job.end().has_more
    assert job.restored().keys() == {"last.pt", "best.pt"}


def test_a_numbered_folder_of_pictures_holds_nothing_back(job):
    job = job(quiet_s=0)
    write(
        job.folder, {"samples/epoch_0/a.png": b"", "step1/model.pt": torch_file(1), "latest": b"1"}
    )
    assert job.pull().problem is None
    assert job.restored()["latest"] == b"1"


def test_a_half_written_file_beside_a_save_does_not_replace_the_whole_one(job):
    job = job()
    write(job.folder, {"last.ckpt": torch_file(1), "state.json": b'{"step": 1}'})
    job.pull()
    write(job.folder, {"last.ckpt": torch_file(2)})
    with (job.folder / "state.json").open("wb", buffering=0) as file:
        file.write(b'{"s')
        job.pull()
    assert job.restored() == {"last.ckpt": torch_file(2), "state.json": b'{"step": 1}'}


@pytest.mark.parametrize(
    "parts", [("G.ckpt", "D.ckpt"), ("1/model.pt", "1/optim.pt", "0/model.pt", "0/optim.pt")]
)
def test_parts_that_are_rewritten_one_by_one_are_never_taken_for_certain(job, parts):
    job = job(quiet_s=0)
    write(job.folder, dict.fromkeys(parts, torch_file(1)))
    job.pull()
    write(job.folder, {parts[0]: torch_file(2)})
    assert not job.pull().is_certain


@pytest.mark.parametrize(
    "marker, files",
    [
        ("DONE", {"tmp/model.pt": torch_file(1), "model_tmp.pt": torch_file(1), "DONE": b""}),
        (None, below("tmp_trainer/checkpoint-1", trainer_files(1))),
        (None, below("checkpoint-1", trainer_files(1) | {"peft/adapter_model.bin": torch_file(1)})),
        (None, {"requirements.txt": b"torch", "logs/rl_model_1000_steps.zip": torch_file(1)}),
    ],
)
def test_unusual_names_are_stored_too(job, marker, files):
    job = job(quiet_s=0, checkpoint_marker=marker)
    write(job.folder, files)
    assert job.pull().save
    assert job.restored() == files


def test_a_file_that_the_job_adds_after_accelerates_save_belongs_to_it(job):
    job = job(quiet_s=0)
    for step in (1, 2):
        write(job.folder / "state", saves.accelerate_files(step) | {"step": b"%d" % step})
        assert job.pull().is_certain
        assert job.restored() == contents(job.folder)
    write(job.folder / "state", saves.accelerate_files(3))
    assert not job.pull().is_certain


@pytest.mark.parametrize("count", [2, 3], ids=["weights alone", "with Trainer's arguments"])
@pytest.mark.parametrize("keeps_one", [True, False])
def test_a_job_whose_folders_never_get_a_marker_is_stored_from_its_second(job, keeps_one, count):
    job = job(quiet_s=0)
    write(job.folder / "checkpoint-1", first(count, trainer_files(1)))
    assert job.pull().pointer is None
    write(job.folder / "checkpoint-2", first(count, trainer_files(2)))
    if keeps_one:
        shutil.rmtree(job.folder / "checkpoint-1")

    assert job.pull().save == "checkpoint-2"
    assert job.restored() == contents(job.folder)


def test_results_that_a_job_appends_are_its_save(job):
    job = job(quiet_s=0)
    write(job.folder, {"meta.json": b"{}"})
    with (job.folder / "results.jsonl").open("ab", buffering=0) as results:
        job.pull()
        results.write(b'{"a": 1}\n{"b"')
        assert job.pull().save == "results.jsonl"
    assert job.restored() == {"meta.json": b"{}", "results.jsonl": b'{"a": 1}\n'}


def test_open_text_of_any_name_does_not_hold_the_weights_back(job):
    job = job()
    with (job.folder / "progress.txt").open("ab", buffering=0) as progress:
        for step in (1, 2):
            progress.write(b"more\n")
            write(job.folder, {"model.pt": torch_file(step)})
            assert job.pull().save == "model.pt"
            assert job.restored() == contents(job.folder)


def test_a_save_that_had_rested_survives_a_failed_last_pull(job, tools):
    job = job(quiet_s=0.2, then="sleep 0.3; kill -KILL $$")
    write(job.folder, {"weights.h5": b"whole"})
    program(tools, "cat", "exit 1")
    assert job.end().pointer is None
    (tools / "cat").unlink()
    assert job.pull().save == "weights.h5"
