"""Which country each data centre is in.

No reply says, and ids mislead (US-DE-1 is not in Germany); only the catalog's `countryCodes`
filter knows. So every country is put in its own 5 of 10 filters, and the filters under which a
data centre appears spell its country. One that runs out of stock meanwhile appears under fewer
than 5, and so stays unknown instead of being placed wrongly.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import combinations

import pycountry

FILTERS = 10
RETRY_UNKNOWN_AFTER_S = 900


class Countries:
    def __init__(self) -> None:
        self._found: dict[str, str] = {}
        self._asked_at: dict[str, float] = {}
        self._answers: dict[Hashable, dict[int, set[str]]] = {}

    def of(self, centre: str) -> str | None:
        return self._found.get(centre)

    def learn(
        self,
        centres: Collection[str],
        centres_in: Callable[[Sequence[str]], Iterable[str]],
        search: Hashable = None,
    ) -> None:
        """If `centres_in` raises, the next call for the same search goes on from there."""
        now = time.time()
        unknown = [centre for centre in centres if centre not in self._found]
        if all(now - self._asked_at.get(centre, 0) < RETRY_UNKNOWN_AFTER_S for centre in unknown):
            return
        codes = sorted(country.alpha_2 for country in pycountry.countries)
        spelt = dict(zip(combinations(range(FILTERS), FILTERS // 2), codes, strict=False))
        seen_under: defaultdict[str, list[int]] = defaultdict(list)
        answers = self._answers.setdefault(search, {})
        for number in range(FILTERS):
            if number not in answers:
                answers[number] = set(centres_in([c for at, c in spelt.items() if number in at]))
            for centre in answers[number]:
                seen_under[centre].append(number)
        self._answers.pop(search, None)
        for centre, numbers in seen_under.items():
            if code := spelt.get(tuple(numbers)):
                self._found[centre] = code
        self._asked_at.update(dict.fromkeys(unknown, now))
