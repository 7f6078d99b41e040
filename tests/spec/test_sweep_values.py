import math
import re

import pytest

from gpusched.errors import InputError
from gpusched.spec import JobSpec, expand_sweep, parse_job, read_job_file
from gpusched.spec.stages import parse_stages


def commands(command, sweep, **fields):
    spec = parse_job({"command": command, "sweep": sweep, **fields})
    stored = JobSpec.model_validate(spec.model_dump(mode="json", exclude_defaults=True))
    assert list(expand_sweep(stored)) == list(expand_sweep(spec))
    return [each.command for each in expand_sweep(spec)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'command = "{o.lr} {n}"\n[sweep]\no.lr = [1e-3]\nn = { range = [1, 3] }'),
        ("b.toml", 'command = "{o.lr} {n}"\n[[sweep]]\n"o.lr" = 1e-3\nn = [1, 2]'),
        ("c.yaml", "command: '{o.lr} {n}'\nsweep:\n- {o.lr: 1e-3, n: 1}\n- {n: 2, o: {lr: 1e-3}}"),
        ("d.json", '{"command": "{o.lr} {n}", "sweep": ["o.lr=1e-3", "n.range=1,3"]}'),
    ],
)
def test_the_forms_of_a_sweep_agree(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert commands(**read_job_file(tmp_path / name)) == ["1e-3 1", "1e-3 2"]


def test_ranges_are_exact_and_a_key_that_the_command_names_is_no_range():
    assert commands("{x}", {"x.range": [0.1, 0.4, 0.1]}) == ["0.1", "0.2", "0.3"]
    assert commands("{x}", {"x.range": [30, 0, -10]}) == ["30", "20", "10"]
    assert commands("{data.range}", {"data.range": [1, 9]}) == ["1", "9"]


def test_samples_are_seeded_and_follow_their_distributions():
    sweep = {"a": {"log_uniform": ["1e-6", 1]}, "b": {"uniform": [0.9, 0.9001]}, "c": [1, 2]}
    drawn = commands("{a} {b} {c}", sweep, sweep_samples=400)
    a, b, c = zip(*(map(float, each.split()) for each in drawn), strict=True)

    assert drawn[:5] == commands("{a} {b} {c}", sweep, sweep_samples=5)
    assert drawn[:5] != commands("{a} {b} {c}", sweep, sweep_samples=5, sweep_seed=1)
    assert sum(map(math.log10, a)) / 400 == pytest.approx(-3, abs=0.3) and set(c) == {1, 2}
    assert min(b) >= 0.9 and max(b) <= 0.9001 and len(set(b)) > 350


def test_samples_of_a_grid_never_repeat_even_if_the_grid_is_huge():
    huge = {key: {"range": [0, 1000]} for key in "abcdefgh"}
    assert len(set(commands("{a}-{b}-{c}-{d}-{e}-{f}-{g}-{h}", huge, sweep_samples=50))) == 50
    assert len(set(commands("{a}", {"a": [1, 2, 3, 4]}, sweep_samples=3))) == 3
    assert commands("{a}", {"a": [1, 2]}, sweep_samples=9) == ["1", "2"]


def test_a_flag_changes_every_listed_configuration():
    spec, _ = parse_stages({"command": "{a}{b}", "sweep": [{"a": 1}, {"a": 2}]}, {"sweep": "b=x,y"})
    assert [each.command for each in expand_sweep(spec)] == ["1x", "1y", "2x", "2y"]


def test_a_long_name_gives_way_to_the_values():
    spec = parse_job({"command": "{a}", "name": "n" * 200, "sweep": {"a": [1, 2]}})
    assert [each.name[-4:] for each in expand_sweep(spec)] == [" a=1", " a=2"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"sweep": {"a.uniform": [0, 1]}}, "sweep_samples must say how many"),
        ({"sweep": {"a.log_uniform": [0, 1]}, "sweep_samples": 2}, "must be above 0"),
        ({"sweep": {"a.uniform": [2, 1]}, "sweep_samples": 2}, "lowest value and then"),
        ({"sweep": {"a.range": [0, 1, 0]}}, "holds no value"),
        ({"sweep": {"a.range": [0, 10**11]}}, "over 100,000 jobs"),
        ({"sweep": [{"a": 1}, {"b": 1}]}, "only some configurations have a"),
        ({"sweep": {"a": [1], "a.range": [1, 2]}}, "given twice"),
        ({"goal": "loss"}, 'expected "min NAME" or "max NAME"'),
        ({"early_stop": True}, "needs a goal"),
        ({"metrics": "loss=1"}, "not a metric's name"),
        ({"gpu": "a100:4", "gpu_count": 2}, "asks for 2 and 4 GPUs"),
        ({"gpu": "a100:4,h100:2"}, "asks for 2 and 4 GPUs"),
        ({"inputs": [{"src": "a", "best": True}]}, "best needs job"),
    ],
)
def test_mistakes_are_named(fields, words):
    with pytest.raises(InputError, match=re.escape(words)):
        parse_job({"command": "{a}", **fields})


@pytest.mark.parametrize("gpu", ["a100:4", "gpu:a100:4", ["a100:4", "a100"]])
def test_a_count_may_follow_the_gpu(gpu):
    spec = parse_job({"command": ":", "gpu": gpu})
    assert (spec.gpu, spec.gpu_count) == (("a100",), 4)
