"""Choosing the machines of a job with several nodes, which gets all of them or none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpusched.placement.offer import Offer

KEPT = "is kept for an earlier job that needs several nodes at once"


class Choice(NamedTuple):
    rows: list[int]  # one for each node, or the fewer that are free where all could be had
    most: int  # how many alike machines there are, busy ones included


def choose(offers: Sequence[Offer], nodes: int, is_usable: Callable[[int], bool]) -> Choice:
    """The first set of alike machines in one network that the ranking completes."""
    known: dict[object, list[int]] = defaultdict(list)
    free: dict[object, list[int]] = defaultdict(list)
    for row, offer in enumerate(offers):
        if not offer.claims:  # a machine type, which can be bought many times
            if is_usable(row):
                return Choice([row] * nodes, nodes)
            continue
        kind = offer.provider, offer.network, offer.kind, offer.gpu, offer.gpu_count
        if len(known[kind]) < nodes and _is_apart(offer, [offers[n] for n in known[kind]]):
            known[kind].append(row)
        if _is_apart(offer, [offers[n] for n in free[kind]]) and is_usable(row):
            free[kind].append(row)
            if len(free[kind]) == nodes:
                return Choice(free[kind], nodes)
    possible = [free[kind] for kind, rows in known.items() if len(rows) == nodes]
    return Choice(max(possible, key=len, default=[]), max(map(len, known.values()), default=0))


def _is_apart(offer: Offer, others: Sequence[Offer]) -> bool:
    return all(
        (offer.host_id is None or offer.host_id != other.host_id)
        and set(offer.claims).isdisjoint(other.claims)
        for other in others
    )
