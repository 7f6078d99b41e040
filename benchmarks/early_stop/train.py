"""Trains a small classifier on five noisy spirals, and prints its scores after each epoch."""

import argparse
import time

import numpy as np

EPOCHS, CLASSES, BATCH = 40, 5, 64


def spirals(count, source):
    labels, radius = source.integers(CLASSES, size=count), source.uniform(0.05, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 6 * radius + source.normal(0, 0.3, count)
    return (2 * radius * [np.cos(angle), np.sin(angle)]).T.astype("f"), labels


def forward(layers, points):
    outputs = [points]
    for weights, bias in layers[:-1]:
        outputs.append(np.maximum(outputs[-1] @ weights + bias, 0))
    scores = outputs[-1] @ layers[-1][0] + layers[-1][1]
    odds = np.exp(scores - scores.max(1, keepdims=True))
    return outputs, odds / odds.sum(1, keepdims=True)


def train(lr, width, decay, seed):
    """Yields each epoch's line. It uses SGD with momentum and a cosine schedule."""
    source = np.random.default_rng(seed)
    (points, labels), (held_out, truth) = spirals(1536, source), spirals(2000, source)
    layers = [
        [source.normal(0, (2 / a) ** 0.5, (a, b)).astype("f"), np.zeros(b, "f")]
        for a, b in ((2, width), (width, width), (width, CLASSES))
    ]
    speeds = [[np.zeros_like(part) for part in layer] for layer in layers]
    for epoch in range(1, EPOCHS + 1):
        rate = lr * (1 + float(np.cos(np.pi * (epoch - 1) / EPOCHS))) / 2
        for batch in source.permutation(len(points)).reshape(-1, BATCH):
            outputs, error = forward(layers, points[batch])
            error[np.arange(BATCH), labels[batch]] -= 1
            error /= BATCH
            for layer, speed, given in reversed(list(zip(layers, speeds, outputs, strict=True))):
                slopes = given.T @ error + decay * layer[0], error.sum(0)
                error = error @ layer[0].T * (given > 0)
                for part, moving, slope in zip(layer, speed, slopes, strict=True):
                    moving *= 0.9
                    moving += slope
                    part -= rate * moving
        odds = forward(layers, held_out)[1]
        loss = -np.log(odds[np.arange(len(truth)), truth] + 1e-9).mean()
        yield f"epoch {epoch} val_loss={loss:.5f} val_acc={(odds.argmax(1) == truth).mean():.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("lr", float), ("width", int), ("decay", float), ("seed", int)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--epoch-s", type=float, default=0, help="the time that an epoch takes")
    given = parser.parse_args()
    with np.errstate(all="ignore"):
        for line in train(given.lr, given.width, given.decay, given.seed):
            time.sleep(given.epoch_s)
            print(line)
