"""Fits y = 3x + 1 by gradient descent, and writes the loss to results/loss.json."""

import argparse
import json
import random
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--seed", type=int, required=True)
args = parser.parse_args()

noise = random.Random(args.seed)
points = [(x / 50, 3 * x / 50 + 1 + noise.gauss(0, 0.1)) for x in range(50)]
slope = offset = 0.0
for x, y in points * 20:
    error = slope * x + offset - y
    slope, offset = slope - args.lr * error * x, offset - args.lr * error
loss = sum((slope * x + offset - y) ** 2 for x, y in points) / len(points)

Path("results").mkdir(exist_ok=True)
Path("results/loss.json").write_text(json.dumps({**vars(args), "loss": loss}))
print(f"loss {loss:.4f}")
