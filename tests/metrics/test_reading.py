import json
import math
import random
from itertools import pairwise

import pytest

from gpusched.metrics import early_stop, reading
from gpusched.metrics.curves import MOST_POINTS, Series
from gpusched.metrics.early_stop import Peer

BAR = "\u2501" * 20


def curve(log, name="loss", piece=10**9, series=None):
    position, data = reading.Position(), log.encode()
    for start in range(0, len(data), piece):
        is_last = start + piece >= len(data)
        for found in reading.from_log(
            position, data[start : start + piece], [name], is_last=is_last
        ):
            series = series or Series.starting_with(found)
            series.add(found, 1)
    return series and (series.axis, [point[:2] for point in series.points])


@pytest.mark.parametrize("piece", [10**9, 7])
@pytest.mark.parametrize(
    ("log", "name", "expected"),
    [
        ("loss=0.31\nloss: 2e-1\nLoss 1", "loss", ("report", [(1, 0.31), (2, 0.2), (3, 1)])),
        ("step 10 loss=tensor(0.5, grad_fn=<F>)\r\n", "loss", ("step", [(10, 0.5)])),
        ("iter 5: loss 3.25, time 20ms\n", "loss", ("step", [(5, 3.25)])),
        ("step 5: train loss 1.9, val loss 2.1\n", "val loss", ("step", [(5, 2.1)])),
        ("val loss: 9\ntrain_loss=9 val/loss=9 losses=9 loss=v2 loss=1.2.3\n", "loss", None),
        ("epoch 1 accuracy: 93.5%\n", "accuracy", ("epoch", [(1, 93.5)])),
        ("Epoch 2\nloss=\x1b[32m-0.5\x1b[0m.\n", "loss", ("epoch", [(2, -0.5)])),
        ("step=1 loss=1\nstep=2 loss=nan\n", "loss", ("step", [(1, 1), (2, None)])),
        ("step=1 loss=1e999\nstep=2 loss=info\n", "loss", ("step", [(1, None)])),
        (  # Hugging Face, before and after it began to quote its numbers
            " 10%|#  | 10/100 [00:01<00:09]\r{'loss': 0.7, 'learning_rate': 1e-05, 'epoch': 0.5}\n"
            "{'loss': '0.6', 'epoch': '1'}\n{'eval_loss': '0.9', 'epoch': '1'}\n"
            "{'train_runtime': 9, 'train_loss': 0.65, 'epoch': 1}\n",
            "loss",
            ("epoch", [(0.5, 0.7), (1, 0.6)]),
        ),
        (  # Lightning, whose bar is reset before it is renamed
            "\rEpoch 0:  50%|##  | 2/4 [00:00<00:00, 9it/s, v_num=0, train_loss=0.9]"
            "\rEpoch 0: 100%|####| 4/4 [00:00<00:00, 9it/s, v_num=0, train_loss=0.8]"
            "\rEpoch 0:   0%|    | 0/4 [00:00<?, ?it/s, v_num=0, train_loss=0.8]"
            "\rEpoch 1:  25%|#   | 1/4 [00:00<00:00, 9it/s, v_num=0, train_loss=0.7]",
            "train_loss",
            ("epoch", [(0.5, 0.9), (1, 0.8), (1.25, 0.7)]),
        ),
        (  # Keras
            "Epoch 1/2\n\x1b[1m2/4\x1b[0m ==== 0s 4ms/step - accuracy: 0.5 - loss: 0.9\b\b\r"
            "\x1b[1m4/4\x1b[0m ==== 2s 4ms/step - accuracy: 0.6 - loss: 0.8 - val_loss: 0.85\n"
            "Epoch 2/2\n4/4 - 2s - 4ms/step - loss: 0.7 - val_loss: 0.75\n",
            "loss",
            ("epoch", [(0.5, 0.9), (1, 0.8), (2, 0.7)]),
        ),
        (  # steps that begin anew in each epoch
            "".join(f"epoch {e} step {s} loss={e}.{s}\n" for e in (1, 2, 3) for s in (1, 2)),
            "loss",
            ("epoch", [(1, 1.2), (2, 2.2), (3, 3.2)]),
        ),
    ],
)
def test_logs_are_read_as_frameworks_write_them_however_they_are_cut(log, name, expected, piece):
    assert curve(log, name, piece) == expected


def test_a_bar_drawn_by_rich_gives_its_place_in_the_epoch():
    assert curve(f"Epoch 3/9 {BAR} 1/4 0:00:01 9it/s loss: 0.5\n") == ("epoch", [(3.25, 0.5)])


def test_repeated_steps_replace_what_the_lost_machine_reported():
    lost, resumed = (
        "".join(f"step {n} loss={value}\n" for n in steps)
        for steps, value in ((range(1, 6), 1), (range(3, 5), 2))
    )
    assert curve(lost + resumed)[1] == [(1, 1), (2, 1), (3, 2), (4, 2)]


def test_without_steps_the_work_that_was_not_saved_is_forgotten():
    series = Series("report")
    for work_s in (1, 2, 3, 4):
        series.add(reading.Reading("loss", work_s, None, None, False, 1), work_s)
    series.resume(2.5)
    assert curve("loss=9\n", series=series)[1] == [(1, 1), (2, 2), (3, 9)]


def test_a_long_curve_stays_small_and_even_and_keeps_its_ends():
    _, points = curve("".join(f"step {n} loss={n}\n" for n in range(30_000)))
    steps = [step for step, _ in points]
    assert len(points) <= MOST_POINTS and (steps[0], steps[-1]) == (0, 29_999)
    assert max(b - a for a, b in pairwise(steps)) < 30_000 / 50


def test_rubbish_in_the_file_or_the_log_is_passed_over():
    source, position = random.Random(0), reading.Position()
    lines = [
        '{"step": 1, "a": NaN, "b": "text", "c": true, "d": [1]}',
        "[1]",
        '{"a": 1',
        "[" * 3000,
    ]
    lines += [json.dumps({"x" * 101: 1, "\x1b": 1, "step": 2, "a": 10**400, "e": 5}), "9" * 10**6]
    found = reading.from_file(position, "\n".join(lines).encode(), is_last=False)
    assert [each[:3] for each in found] == [("a", None, 1), ("a", None, 2), ("e", 5, 2)]
    assert len(position.unfinished) <= reading.LONGEST_LINE + 1
    assert not list(reading.from_log(position, source.randbytes(10**5), ["loss"], is_last=True))


def falling(to, steps=20, speed=0.5):
    return [(step, to + speed**step) for step in range(1, steps + 1)]


@pytest.mark.parametrize("is_whole", [True, False])
def test_only_a_run_that_is_clearly_behind_is_stopped(is_whole):
    peers = [Peer(falling(to), is_whole) for to in (1, 1.1, 1.2)]

    assert early_stop.bar_missed(falling(3, 8), peers) is not None
    assert early_stop.bar_missed([*falling(0, 5), *[(n, math.inf) for n in (6, 7, 8)]], peers)
    assert early_stop.bar_missed(falling(1.005, 8), peers) is None
    assert early_stop.bar_missed(falling(3, 2), peers) is None
    assert early_stop.bar_missed(falling(3, 8), peers[:1]) is None


def test_some_run_always_leads():
    source = random.Random(0)
    for _ in range(200):
        runs = [[(n, source.uniform(-1, 1)) for n in range(9)] for _ in range(source.randint(1, 6))]
        ended = source.random() < 0.5
        bars = [
            early_stop.bar_missed(run[:7], [Peer(p, ended) for p in runs if p is not run])
            for run in runs
        ]
        assert None in bars
