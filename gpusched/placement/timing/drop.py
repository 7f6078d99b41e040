"""What on-demand price a job can expect if it waits: optimal stopping on the recent prices."""

from typing import NamedTuple

from gpusched.placement.timing.history import HOUR, RECENT_S, History, stretches

# Prices this far apart in time count as independent draws.
DRAW_S = 2 * HOUR
DRAWS = int(RECENT_S / DRAW_S)


class Drops(NamedTuple):
    """`expected[n]` is the mean price paid with n + 1 draws to come; empty if history is short."""

    expected: list[float]
    longest_outage_s: float
    highest: float = 0.0
    sold_out: float = 0.0

    def price_after(self, wait_s: float, price: float) -> float:
        """The mean price paid by a job that passes up `price` and can wait `wait_s`."""
        if not self.expected:
            return price
        draws = max(min(int(wait_s / DRAW_S), DRAWS), 1)
        # If this market stays sold out, the job still has to pay `price` in another.
        mean = self.expected[draws - 1] + self.sold_out**draws * max(price - self.highest, 0)
        return price + (mean - price) * min(wait_s / DRAW_S, 1)


def study_drops(history: History, now: float) -> Drops:
    steps = stretches(history, now - RECENT_S, now)
    seen_s = sum(duration for duration, _ in steps)
    outage_s = longest_outage_s = 0.0
    for duration, price in steps:
        outage_s = outage_s + duration if price is None else 0.0
        longest_outage_s = max(longest_outage_s, outage_s)
    shares = sorted((price, duration / seen_s) for duration, price in steps if price is not None)
    if seen_s < DRAW_S or not shares:
        return Drops([], longest_outage_s)

    # A draw is taken if it beats what the later ones promise; one that is sold out is passed up.
    taken = sum(share for _, share in shares)
    paid = sum(price * share for price, share in shares)
    highest = promise = shares[-1][0]
    sold_out = max(1 - taken, 0)
    expected = []
    for _ in range(DRAWS):
        while shares and shares[-1][0] > promise:
            price, share = shares.pop()
            taken, paid = taken - share, paid - price * share
        promise = paid + (1 - taken) * promise
        expected.append(promise)
    return Drops(expected, longest_outage_s, highest, sold_out)
