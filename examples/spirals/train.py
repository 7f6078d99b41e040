"""Trains a small network to tell two spirals apart, with nothing but Python.

It saves a checkpoint after each epoch and resumes from it. Each epoch seeds its own shuffle, so
an interrupted run ends with the very weights of an uninterrupted one.
"""

import argparse
import hashlib
import json
import math
import os
import random
import time
from pathlib import Path

HIDDEN = 24


def spirals(points: int = 200) -> list[tuple[float, float, int]]:
    turns = ((0.2 + 0.8 * n / points, n % 2) for n in range(points))
    return [
        (r * math.cos(6 * r + side * math.pi), r * math.sin(6 * r + side * math.pi), side)
        for r, side in turns
    ]


def train_epoch(units: list[list[float]], epoch: int, rate: float) -> float:
    """Each unit holds its two input weights, its bias and its output weight."""
    data, loss = spirals(), 0.0
    random.Random(epoch).shuffle(data)
    for x, y, side in data:
        hidden = [math.tanh(a * x + b * y + bias) for a, b, bias, _ in units]
        score = sum(h * unit[3] for h, unit in zip(hidden, units, strict=True))
        chance = 0.5 + math.tanh(score / 2) / 2
        loss -= math.log(max(chance if side else 1 - chance, 1e-12))
        for h, unit in zip(hidden, units, strict=True):
            back = (chance - side) * unit[3] * (1 - h * h)
            for index, slope in enumerate((back * x, back * y, back, (chance - side) * h)):
                unit[index] -= rate * slope
    return loss / len(data)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=24)
    parser.add_argument("--rate", type=float, default=0.05)
    parser.add_argument("--pause", type=float, default=0, help="seconds added to each epoch")
    options = parser.parse_args()

    checkpoint = Path(os.environ.get("GPUSCHED_CHECKPOINT_DIR", "checkpoint"), "state.json")
    checkpoint.parent.mkdir(exist_ok=True)
    if checkpoint.exists():
        done, units = json.loads(checkpoint.read_text())
        print(f"resuming after epoch {done}", flush=True)
    else:
        seeded = random.Random(0)
        done, units = 0, [[seeded.gauss(0, s) for s in (3, 3, 1, 0.1)] for _ in range(HIDDEN)]

    for epoch in range(done + 1, options.epochs + 1):
        loss = train_epoch(units, epoch, options.rate)
        print(f"epoch {epoch:2}  loss {loss:.4f}", flush=True)
        draft = checkpoint.parent.with_name("state.part")
        draft.write_text(json.dumps([epoch, units]))
        draft.replace(checkpoint)
        time.sleep(options.pause)

    weights = json.dumps(units)
    Path("out").mkdir(exist_ok=True)
    Path("out/weights.json").write_text(weights)
    print(f"weights {hashlib.sha256(weights.encode()).hexdigest()[:12]}")


if __name__ == "__main__":
    main()
