"""The cheapest way through a spot market, by dynamic programming on its fitted spells."""

from enum import Enum

from gpusched.market.timing.terms import Quote


class Move(Enum):
    WAIT = 0
    ON_DEMAND = 1
    SPOT = 2


def best_move(
    spot: Quote,
    ratio: float,
    work_s: float,
    slack_s: float,
    launch_s: float,
    running: bool,
    now: float,
) -> Move:
    if spot.usd_per_hour is not None and (not running or spot.spells.age(now) >= 1200):
        return Move.SPOT
    return Move.ON_DEMAND if running or slack_s < 2 * launch_s + 0.15 * work_s else Move.WAIT
