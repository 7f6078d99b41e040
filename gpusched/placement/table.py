"""Offers as columns, built once and on first use, so that each job costs a few array steps."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpusched.placement import gpus, images
from gpusched.placement.memory import Host, Memory, What
from gpusched.placement.offer import Offer
from gpusched.spec import JobSpec

Floats = NDArray[np.float64]  # NaN is "not known", and so fails every comparison
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]
Value = TypeVar("Value", bound=Hashable)


class Card(NamedTuple):
    gpu: str | None
    vram_gb: float | None

    @property
    def name(self) -> str:
        return gpus.canonical(self.gpu, self.vram_gb) if self.gpu else "an unnamed GPU"

    def is_a(self, wanted: str) -> bool:
        return self.gpu is not None and gpus.matches(wanted, self.gpu, self.vram_gb)


class Labels(Generic[Value]):
    """A column with few distinct values, each of which is judged once."""

    def __init__(self, values: Iterable[Value]) -> None:
        codes: dict[Value, int] = {}
        self.codes = np.array([codes.setdefault(v, len(codes)) for v in values], dtype=np.intp)
        self.distinct = list(codes)

    def where(self, test: Callable[[Value], bool]) -> Mask:
        return np.array([test(value) for value in self.distinct], dtype=bool)[self.codes]

    def among(self, values: Collection[Value]) -> Mask:
        return self.where(lambda value: value in values)

    def map(self, figure: Callable[[Value], float | None]) -> Floats:
        return np.array([figure(value) for value in self.distinct], dtype=float)[self.codes]


class Recalls(NamedTuple):
    """`memory.Recall` for each offer; a weight of 0 where nothing is remembered."""

    weight: Floats
    total: Floats
    latest: Floats
    latest_age_s: Floats

    def blend(self, prior: Floats | float, prior_weight: float) -> Floats:
        """The remembered mean, which gives way to `prior` as it fades."""
        return (self.total + prior * prior_weight) / (self.weight + prior_weight)


def _machine(offer: Offer) -> Hashable:
    return offer.provider, offer.host_id or offer.id, offer.gpu, offer.gpu_count


class OfferTable:
    def __init__(
        self,
        offers: Sequence[Offer],
        memory: Memory,
        has_bucket: bool = False,
        is_warm: bool = False,
    ) -> None:
        self.offers = offers
        self.has_bucket = has_bucket  # which machines can transfer to and from by themselves
        self.is_warm = is_warm  # the offers are machines that are up, and have passed their probes
        self.memory = memory
        self._figures: dict[str, Floats] = {}
        self._labels: dict[str, Labels[Any]] = {}
        self._recalls: dict[tuple[str, What, str], Recalls] = {}

    def figures(self, field: str) -> Floats:
        if field not in self._figures:
            self._figures[field] = np.array(list(map(attrgetter(field), self.offers)), dtype=float)
        return self._figures[field]

    def flags(self, field: str) -> Mask:
        return self.figures(field) > 0

    def labels(self, field: str) -> Labels[Any]:
        if field not in self._labels:
            self._labels[field] = Labels(map(attrgetter(field), self.offers))
        return self._labels[field]

    @cached_property
    def cards(self) -> Labels[Card]:
        reported = Labels((offer.gpu, offer.vram_gb) for offer in self.offers)
        cards = Labels(Card(gpu, gpus.nominal_vram_gb(gpu, gb)) for gpu, gb in reported.distinct)
        cards.codes = cards.codes[reported.codes]
        return cards

    @cached_property
    def models(self) -> Labels[str]:
        return Labels(gpus.model_name(offer.gpu or "") for offer in self.offers)

    @cached_property
    def compute_capabilities(self) -> Floats:
        """As advertised, or else from the catalogue."""
        advertised = self.figures("compute_capability")
        known = self.cards.map(lambda card: gpus.compute_capability(card.gpu))
        return np.where(np.isnan(advertised), known, advertised)

    @cached_property
    def cpu_archs(self) -> Labels[str | None]:
        """As advertised, or else from the catalogue."""
        return Labels(offer.cpu_arch or gpus.cpu_arch(offer.gpu) for offer in self.offers)

    @cached_property
    def _rows_by_host(self) -> dict[Host, list[int]]:
        rows: dict[Host, list[int]] = {}
        for row, offer in enumerate(self.offers):
            rows.setdefault((offer.provider, offer.host_id), []).append(row)
        return rows

    @cached_property
    def _rows_by_name(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, offer in enumerate(self.offers):
            host = offer.host_id or offer.id
            for name in (host, f"{offer.provider}/{host}", f"{offer.provider}:{host}"):
                rows.setdefault(name, []).append(row)
        return rows

    def on_host(self, name: str) -> list[int]:
        """The rows of a host as a user names it: "123" or "vast/123"."""
        return self._rows_by_name.get(name, [])

    def mask(self, rows: Iterable[int] = ()) -> Mask:
        mask = np.zeros(len(self.offers), dtype=bool)
        mask[list(rows)] = True
        return mask

    @cached_property
    def _on_demand_rents(self) -> dict[Hashable, Decimal]:
        on_demand = (offer for offer in self.offers if offer.kind == "on-demand")
        return {_machine(offer): offer.rent_usd_per_hour for offer in on_demand}

    def on_demand_rent(self, offer: Offer) -> Decimal | None:
        """What the same GPUs of the same host cost without preemption."""
        return self._on_demand_rents.get(_machine(offer)) if offer.biddable else None

    @cached_property
    def on_demand_rents(self) -> Floats:
        return np.array([self.on_demand_rent(offer) for offer in self.offers], dtype=float)

    def pulls_image(self, spec: JobSpec) -> Mask:
        """Where the job's image is downloaded, by the market or by Docker on a virtual machine."""
        by_docker = self.labels("provider").where(lambda name: images.uses_docker(spec, name))
        return (self.flags("pulls_image") | by_docker) & (not self.is_warm)

    def disk_rate(self, disk_gb: float) -> Floats:
        billed_gb = np.maximum(self.figures("min_disk_gb"), disk_gb)
        return self.figures("disk_usd_per_gb_hour") * billed_gb

    def lowest_rates(self, disk_gb: float) -> Floats:
        return self.figures("rent_usd_per_hour") + self.disk_rate(disk_gb)

    def recall(self, of: str, what: What, subject: str = "") -> Recalls:
        """What is remembered of each offer's "host", "provider" or "country"."""
        key, topic = (of, what, subject), (what, subject)
        if key in self._recalls:
            return self._recalls[key]
        columns = np.zeros((len(self.offers), 4))
        columns[:, 2:] = np.nan
        if of == "host":
            for host, recall in self.memory.hosts.get(topic, {}).items():
                if rows := self._rows_by_host.get(host):
                    columns[rows] = _RECALL_FIELDS(recall)
        else:
            recalls = self.memory.providers if of == "provider" else self.memory.countries
            for label, recall in recalls.get(topic, {}).items():
                columns[self.labels(of).among([label])] = _RECALL_FIELDS(recall)
        self._recalls[key] = Recalls(*columns.T.copy())
        return self._recalls[key]


_RECALL_FIELDS = attrgetter(*Recalls._fields)
