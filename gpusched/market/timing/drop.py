"""Whether a lower on-demand price is likely before the job must start."""

from collections.abc import Sequence

from gpusched.market.timing.history import stretches
from gpusched.market.timing.spells import HOUR
from gpusched.market.timing.terms import Advice, Quote

WINDOW_S = 72 * HOUR
# Prices this far apart in time count as independent draws.
DRAW_S = 3 * HOUR
# A smaller saving is not worth a wait or a move.
LEAST_SAVING = 0.01


def wait_for_drop(
    markets: Sequence[Quote],
    best: Quote,
    price: float,
    last_start: float,
    now: float,
    tick_s: float,
) -> Advice | None:
    """Advice to wait, or None to rent `best` at `price`.

    With n draws to come, the best rule for stopping takes a price in the lowest 2 / (n + 3) of its
    distribution, so the job grows less choosy as its time runs out.
    """
    target = price * (1 - LEAST_SAVING)
    share_lower = outage_s = longest_outage_s = 0.0
    for market in markets:
        seen_s = lower_s = 0.0
        for duration, past in stretches(market.history, now - WINDOW_S, now):
            seen_s += duration
            if past is not None and past < target:
                lower_s += duration
            if market is best:
                outage_s = outage_s + duration if past is None else 0.0
                longest_outage_s = max(longest_outage_s, outage_s)
        if seen_s >= DRAW_S:
            share_lower = max(share_lower, lower_s / seen_s)
    # The market may be sold out at the last moment, so leave room for that.
    until = last_start - 2 * longest_outage_s
    if now + tick_s > until or share_lower <= 2 / ((until - now) / DRAW_S + 3):
        return None
    reason = f"waiting for a price under ${price:.2f}/h, seen {share_lower:.0%} of the time lately"
    return Advice(None, reason, until)
