"""What on-demand price a job can expect if it waits: optimal stopping on the recent prices."""

from typing import NamedTuple

from gpusched.market.timing.history import HOUR, RECENT_S, History, stretches

# Prices this far apart in time count as independent draws.
DRAW_S = 2 * HOUR
DRAWS = int(RECENT_S / DRAW_S)


class Drops(NamedTuple):
    """`expected[n]` is the mean price paid with n + 1 draws to come; empty if history is short."""

    expected: list[float]
    longest_outage_s: float

    def price_after(self, wait_s: float, price: float) -> float:
        """The mean price paid by a job that passes up `price` and can wait `wait_s`."""
        if not self.expected:
            return price
        draws = wait_s / DRAW_S
        if draws < 1:
            return price + draws * (self.expected[0] - price)
        return self.expected[min(int(draws), DRAWS) - 1]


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
    promise = shares[-1][0]
    expected = []
    for _ in range(DRAWS):
        while shares and shares[-1][0] > promise:
            price, share = shares.pop()
            taken, paid = taken - share, paid - price * share
        promise = paid + (1 - taken) * promise
        expected.append(promise)
    return Drops(expected, longest_outage_s)
