"""Whether a run is clearly behind the others of its sweep, and which run is the best.

A score is a value of the goal, negated if higher is better. Every worker that sees the same curves
decides the same, and the run that leads at a step is never stopped.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

Scores = Sequence[tuple[float, float]]  # steps and scores; a score that is no number is infinite

LEAST_PEERS = 2
LEAST_REPORTS = 3
WARM_UP = 0.1  # of a whole run
KEPT_SHARE = 0.25  # of the peers, the best so many set the bar
# A run is level with the bar if it is within either of these.
MARGIN_OF_VALUE, MARGIN_OF_PROGRESS = 0.01, 0.2
FIRST_DROP = 0.02  # of a run; what any run gains in it is no measure of progress
# Until some run has ended, nobody knows what share of a run a step is.
LEAST_REPORTS_UNSURE = 5
LAG_UNSURE = 0.5


class Peer(NamedTuple):
    scores: Scores
    is_whole: bool  # it has run to its end


def _best_by(scores: Scores, step: float) -> float:
    return min((score for at, score in scores if at <= step), default=math.inf)


def bar_missed(own: Scores, peers: Sequence[Peer]) -> float | None:
    """The score that the run should have reached by now, if it clearly has not.

    `peers` are other runs that have come at least as far.
    """
    if len(own) < LEAST_REPORTS or len(peers) < LEAST_PEERS:
        return None
    first, step = own[0][0], own[-1][0]
    if ends := [peer.scores[-1][0] for peer in peers if peer.is_whole]:
        if step - first < WARM_UP * (min(ends) - first) or step >= min(ends):
            return None
        compared_at = step
    elif len(own) < LEAST_REPORTS_UNSURE:
        return None
    else:
        compared_at = first + (step - first) * LAG_UNSURE
    ranked = sorted(_best_by(peer.scores, compared_at) for peer in peers)
    bar = ranked[int(len(ranked) * KEPT_SHARE)]
    has_diverged = all(score == math.inf for _, score in own[-LEAST_REPORTS:])
    reached = math.inf if has_diverged else _best_by(own, step)
    return bar if reached > bar + _margin(bar, peers) else None


def _margin(bar: float, peers: Sequence[Peer]) -> float:
    spans = ((peer.scores, peer.scores[0][0], peer.scores[-1][0]) for peer in peers)
    starts = [_best_by(scores, a + FIRST_DROP * (b - a)) for scores, a, b in spans]
    progress = median([each for each in starts if each < math.inf] or [bar]) - bar
    return max(MARGIN_OF_VALUE * abs(bar), MARGIN_OF_PROGRESS * progress)


def standing(status: str, stopped_early: bool, score: float | None) -> tuple[int, float]:
    """A key that sorts the best run first. One that ran to its end beats all that did not."""
    if score is None:
        return 4, 0
    tiers = {"completed": int(stopped_early), "running": 2, "pending": 2}
    return tiers.get(status, 3), score
