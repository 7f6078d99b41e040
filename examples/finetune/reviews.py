"""A small made-up set of reviews, and the pretrained model that learns to rate them."""

import random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["film", "book", "meal", "hotel", "concert", "course", "phone", "trip"]
VERDICTS = [
    ["dull", "a waste of money", "worse than I feared", "not worth the time", "badly made"],
    ["wonderful", "worth every cent", "better than I hoped", "a real pleasure", "well made"],
]
ENDINGS = ["", ", to be honest", ", as my friends said", " from start to finish"]


def examples(count: int = 256) -> list[dict[str, torch.Tensor]]:
    chance = random.Random(0)
    labels = [number % 2 for number in range(count)]
    texts = [
        f"The {chance.choice(THINGS)} was {chance.choice(VERDICTS[label])}{chance.choice(ENDINGS)}."
        for label in labels
    ]
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, padding=True, return_tensors="pt")
    return [
        {name: rows[number] for name, rows in tokens.items()} | {"labels": torch.tensor(label)}
        for number, label in enumerate(labels)
    ]


def classifier() -> torch.nn.Module:
    return AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
