"""Fits y = 3x + 1 by gradient descent, and reports the loss after each epoch."""

import argparse
import json
import os
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--pause", type=float, default=0.5, help="stands in for a real epoch's time")
args = parser.parse_args()

points = [(x / 20, 3 * x / 20 + 1) for x in range(20)]
slope = offset = 0.0
for epoch in range(args.epochs):
    for x, y in points:
        error = slope * x + offset - y
        slope, offset = slope - args.lr * error * x, offset - args.lr * error
    loss = sum((slope * x + offset - y) ** 2 for x, y in points) / len(points)
    with open(os.environ.get("GPUSCHED_METRICS_FILE", os.devnull), "a") as metrics:
        print(json.dumps({"step": epoch, "loss": loss}), file=metrics)
    time.sleep(args.pause)
