"""Whatever a job's way of saving and whenever it is lost, a restore gives a save that it finished,
or else the save is reported as uncertain, of which the user is then warned.

The job is a generator that writes real files one small step at a time. It takes steps between
pulls and between the calls of a pull. GPUSCHED_TEST_SAVE_SEEDS runs more seeds for each pattern.
"""

import os
import random
import shutil
import time
from dataclasses import dataclass
from itertools import islice

import pytest

from gpusched.remote.checkpoints import transfer
from tests.remote.test_checkpoints import NEVER_QUIET, Job, below
from tests.support import saves
from tests.support.saves import opaque, torch_file

SEEDS = int(os.environ.get("GPUSCHED_TEST_SAVE_SEEDS", "2"))
SAVES = 4
LOG = "metrics.csv"


@dataclass
class Pattern:
    files: object  # a step's save
    place: str = "."  # its folder; with {} a new one for each step
    marker: str | None = None
    is_knowable: bool = True  # whether a finished save can be told from an unfinished one


def two_files(step):
    return {"model.pt": torch_file(step), "optimizer.pt": torch_file(step)}


PATTERNS = {
    "trainer": Pattern(saves.trainer_files, "checkpoint-{}"),
    "accelerate": Pattern(saves.accelerate_files, "checkpoints/checkpoint_{}"),
    "accelerate in place": Pattern(saves.accelerate_files, "state", is_knowable=False),
    "distributed": Pattern(saves.distributed_files, "step-{}"),
    "distributed in place": Pattern(saves.distributed_files),
    "lightning": Pattern(lambda step: {f"epoch=0-step={step}.ckpt": torch_file(step)}),
    "one torch file": Pattern(lambda step: {"last.pt": torch_file(step)}),
    "numbered torch files": Pattern(lambda step: {f"step-{step}.pt": torch_file(step)}),
    "marker": Pattern(lambda step: two_files(step) | {"done": b""}, marker="done"),
    "marker pattern": Pattern(lambda step: {"a": opaque(step), "ok": b""}, "s{}", "s*/ok"),
    "one opaque file": Pattern(lambda step: {"state": opaque(step)}, is_knowable=False),
    "two files": Pattern(two_files, is_knowable=False),
    "plain folders": Pattern(two_files, "step-{}", is_knowable=False),
}


class Writer:
    def __init__(self, folder, pattern, chance):
        self.folder, self.pattern, self.chance = folder, pattern, chance
        self.way = chance.choice(["rewrite", "rename", "append"])
        self.keep = chance.choice([1, 2, None])
        self.has_log = chance.random() < 0.5
        self.finished = []  # each save's files, by their paths
        self.steps = self._run()

    def advance(self, most):
        for _ in islice(self.steps, self.chance.randint(0, most)):
            pass

    def _run(self):
        for step in range(1, SAVES + 1):
            time.sleep(0.01)  # training takes longer than a tick of the clock that dates files
            place = self.pattern.place.format(step)
            files = self.pattern.files(step)
            files = files if place == "." else below(place, files)
            for number, (name, content) in enumerate(files.items(), 1):
                yield from self._write(self.folder / name, content)
                if number == len(files):
                    self.finished.append(files)
                yield from self._log()
            if self.keep and step > self.keep:
                yield from self._rotate(self.finished[-1 - self.keep], files)

    def _write(self, path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
        half = len(content) // 2
        draft = path.with_name(path.name + ".tmp") if self.way == "rename" else path
        is_marker = path.name == ".metadata"  # which PyTorch always renames into place
        draft = path.with_name(".metadata.tmp") if is_marker else draft
        with draft.open("wb", buffering=0) as file:
            if content:
                yield
            file.write(content[:half])
            if self.way != "append" and content:
                yield
                file.write(content[half:])
        if self.way == "append" and content:  # closed in between, as a shell's `>>` does
            yield
            with draft.open("ab") as file:
                file.write(content[half:])
        if draft != path:
            yield
            draft.replace(path)

    def _log(self):
        if self.has_log:
            with (self.folder / LOG).open("a") as log:
                log.write("1,0.5\n")
        yield

    def _rotate(self, old, new):
        for name in sorted(old.keys() - new.keys(), key=lambda _: self.chance.random()):
            (self.folder / name).unlink()
            yield
        if "{}" in self.pattern.place:
            shutil.rmtree((self.folder / next(iter(old))).parent)


def resumed_from(restored, pattern):
    """The files that the job would load: those of the newest save that it finds."""
    restored = {name: content for name, content in restored.items() if name != LOG}
    if "{}" in pattern.place:
        newest = max((os.path.dirname(name) for name in restored), default=None)
        return {name: data for name, data in restored.items() if os.path.dirname(name) == newest}
    if pattern.files(1).keys() != pattern.files(2).keys():
        return dict([max(restored.items())] if restored else [])
    return restored


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", PATTERNS)
def test_what_is_restored_was_finished_or_is_reported_as_uncertain(
    orders, tmp_path, monkeypatch, name, seed
):
    chance, pattern = random.Random(f"{name} {seed}"), PATTERNS[name]
    monkeypatch.setattr(transfer, "_LONGEST_WAIT_S", 0)
    # With no quiet period, every step of the job is like a long pause.
    quiet_s = chance.choice([0, 0, NEVER_QUIET])
    crash = chance.choice([None, "exit 1", "kill -KILL $$"])
    marker = pattern.marker
    job = Job(orders(), tmp_path / "copy", quiet_s, crash or "exit 0", checkpoint_marker=marker)
    writer = Writer(job.folder, pattern, chance)
    shell, stream, is_certain = job.order.host.shell, job.order.host.shell.stream, True

    def while_the_job_goes_on(*arguments, **options):
        if chance.random() < 0.25:
            writer.advance(len(pattern.files(1)) * 2)
        return stream(*arguments, **options)

    def check(pulled):
        """A preemption may come after any pull."""
        nonlocal is_certain
        is_certain = pulled.is_certain if pulled.save else is_certain
        loaded = resumed_from(job.restored(), pattern)
        if loaded and loaded not in writer.finished:
            assert not pattern.is_knowable, {name: len(data) for name, data in loaded.items()}
            assert not is_certain, {name: len(data) for name, data in loaded.items()}
        return loaded

    monkeypatch.setattr(shell, "stream", while_the_job_goes_on)
    for _ in range(chance.randint(2, 6)):
        writer.advance(len(pattern.files(1)) * 6)
        check(job.pull())

    if crash:
        writer.steps.close()
        check(job.pull())  # the command may outlive the program that crashed
        check(job.end())
    else:
        list(writer.steps)
        assert check(job.end()) == writer.finished[-1]
