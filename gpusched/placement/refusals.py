"""What providers' refusals mean for a job: where not to ask, and whether the job is at fault."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpusched.placement.offer import Offer

HOLDS_S = 3600.0
# A market may list hundreds of offers, and a wrong request would be sent for each of them.
MOST_PER_MARKET = 25
MOST_QUOTED = 3


class Refusal(NamedTuple):
    provider: str
    offer_key: str | None  # None for a pool, whose slots all answer alike
    words: str
    at: float
    firm: bool  # the request was called wrong; otherwise there was only no room for it


class Refusals:
    """The refusals that still hold for one shape of job.

    A provider that has `accepted` the same request lately cannot think it wrong, so its refusals
    hold only for `cooldown_s`, as all do that are not firm.
    """

    def __init__(
        self, made: Iterable[Refusal], accepted: Collection[str], now: float, cooldown_s: float
    ) -> None:
        self._held: defaultdict[str, dict[str | None, Refusal]] = defaultdict(dict)
        for each in sorted(made, key=lambda each: each.at):
            firm = each.firm and each.provider not in accepted
            if now - each.at < (HOLDS_S if firm else cooldown_s):
                self._held[each.provider][each.offer_key] = each._replace(firm=firm)
        self._all = [each for held in self._held.values() for each in held.values()]
        for held in self._held.values():
            if len(held) >= MOST_PER_MARKET:
                firm_ones = [each for each in held.values() if each.firm]
                is_firm = len(firm_ones) >= MOST_PER_MARKET
                held[None] = (firm_ones if is_firm else [*held.values()])[-1]._replace(firm=is_firm)

    def __bool__(self) -> bool:
        return bool(self._all)

    @property
    def providers(self) -> Collection[str]:
        return self._held.keys()

    @property
    def first_at(self) -> float:
        return min(each.at for each in self._all)

    def of(self, offer: Offer) -> Refusal | None:
        held = self._held.get(offer.provider, {})
        return held.get(None) or held.get(offer.key)

    def quoted(self) -> str:
        """Each provider's latest words, without repeats."""
        said: dict[str, list[str]] = defaultdict(list)
        for each in reversed(self._all):
            if each.words not in said[each.provider]:
                said[each.provider].append(each.words)
        return "; ".join(
            f"{provider} refused the job ({' | '.join(words[:MOST_QUOTED])})"
            for provider, words in sorted(said.items())
        )
