"""What a whole run would take and cost on each offer, part by part."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusched.placement import bids, memory
from gpusched.placement.links import FIGURE_PRIOR, data_link, own_link
from gpusched.placement.table import Card, Floats, OfferTable
from gpusched.spec import JobSpec

# Assumptions, where nothing is given, advertised or remembered.
BOOT_S = 90.0
IMAGE_GB = 4.0
COMPUTE_S = 3600.0
SPOT_LIFE_S = 6 * 3600.0
BAD_HOST_CHANCE = 0.04
UNVERIFIED_BAD_HOST_CHANCE = 0.03  # on top
BAD_HOST_COMPUTE_SHARE = 0.25  # some bad hosts pass the probes, then crawl or die
AUTO_USD_PER_HOUR_WAITED = 0.10
TIME_OBJECTIVE_LIMITS_PER_HOUR = 20  # so that time outweighs any rate within the limit

# How many fresh observations an assumption is worth.
_SPOT_LIFE_PRIOR = 1.0
_HOST_RECORD_PRIOR = 2.0
_PROVIDER_RECORD_PRIOR = 20.0


class Part(NamedTuple):
    name: str
    seconds: Floats | float
    usd: Floats | float
    source: Callable[[int], str]


class Compute:
    """Seconds of computing on each offer: `known_s` is NaN where `likely_s` is a guess."""

    def __init__(
        self,
        table: OfferTable,
        spec: JobSpec,
        remaining_s: float | None,
        guess_s: float | None = None,
    ) -> None:
        placement = spec.placement
        self._by_source: dict[str, Floats | float] = {}
        if remaining_s is not None:
            self._by_source["what is left of the run"] = remaining_s
        if by_gpu := placement.compute_s_by_gpu:
            closest_first = sorted(by_gpu, key=len, reverse=True)  # "A100 80GB" before "A100"

            def given(card: Card) -> float | None:
                return next((by_gpu[name] for name in closest_first if card.is_a(name)), None)

            self._by_source["given for this GPU"] = table.cards.map(given)
        if placement.compute_s is not None:
            self._by_source["given"] = placement.compute_s
        # A sweep that gives some times is ranked once, and must not be timed by its first command.
        elif table.memory.runs and not (by_gpu and spec.deadline):
            digest = memory.work_digest(spec)

            def remembered(model: str) -> float | None:
                runs = table.memory.runs.get(memory.subject_on(digest, model))
                return runs.total / runs.weight if runs else None

            self._by_source["remembered for this command and GPU"] = table.models.map(remembered)
        self.known_s: Floats = np.full(len(table.offers), np.nan)
        for seconds in self._by_source.values():
            self.known_s = np.where(np.isnan(self.known_s), seconds, self.known_s)
        # A GPU must not win only because nobody has timed it.
        slowest = float(np.fmax.reduce(self.known_s, initial=max(by_gpu.values(), default=0)))
        self.guess_s = guess = guess_s or slowest or min(COMPUTE_S, spec.max_runtime or COMPUTE_S)
        self._guess_source = "assumed as slow as the slowest known GPU" if slowest else "assumed"
        self.likely_s: Floats = np.where(np.isnan(self.known_s), guess, self.known_s)

    def source(self, row: int) -> str:
        known = (name for name, s in self._by_source.items() if not np.isnan(at(s, row)))
        return next(known, self._guess_source)


def at(figures: Floats | float, row: int) -> float:
    return float(figures[row] if isinstance(figures, np.ndarray) else figures)


class Estimate:
    """Every part grows with the offer's own price alone, so a price cut never hurts an offer."""

    def __init__(
        self,
        table: OfferTable,
        spec: JobSpec,
        compute: Compute,
        bid_margin: float,
        restore_gb: float,
    ) -> None:
        self._restore_gb = restore_gb
        self._table, self._spec, self._compute = table, spec, compute
        placement = spec.placement
        disk_rate = table.disk_rate(spec.disk_gb)
        self._rent = self._rents(disk_rate, bid_margin)
        self._rate = self._rent + disk_rate
        self._fee = table.figures("creation_fee_usd")

        launch = self._launch()
        self.launch_s: Floats = _total(table, [part.seconds for part in launch])
        out = data_link(table, placement, "upload_mbps")
        run = [
            *launch,
            self._rented("compute", compute.likely_s, compute.source),
            self._rented("download", placement.download_gb * out.s_per_gb, out.source),
        ]
        run_s = _total(table, [part.seconds for part in run])
        inbound_gb = placement.setup_download_gb + (placement.upload_gb or 0) + self._image_gb()
        self._inbound_usd = (inbound_gb + restore_gb) * table.figures("download_usd_per_gb")
        outbound_usd = placement.download_gb * table.figures("upload_usd_per_gb")
        fee = self._fee * (run_s >= table.figures("creation_fee_after_s"))
        risks = [self._bad_host(), self._preemption()]
        waited_s = _total(table, [run_s, *(part.seconds for part in risks)])
        usd_per_hour = self._usd_per_hour_waited()
        self.waiting_usd = waited_s / 3600 * usd_per_hour * table.flags("rental")
        self.parts = [
            *run,
            Part("disk", 0, disk_rate * run_s / 3600, lambda _: "advertised"),
            Part("traffic", 0, self._inbound_usd + outbound_usd, lambda _: "advertised"),
            Part("fees", 0, fee, lambda _: "advertised"),
            *risks,
            Part(
                "time",
                0,
                self.waiting_usd,
                lambda _: f"objective {placement.objective}: an hour is worth ${usd_per_hour:.2f}",
            ),
        ]
        self.score_usd: Floats = _total(table, [part.usd for part in self.parts])

    def _rents(self, disk_rate: Floats, margin: float) -> Floats:
        """`bids.opening_rent`, in floats."""
        table = self._table
        floor = table.figures("rent_usd_per_hour")
        ceiling = np.fmin(
            float(self._spec.price_limit or 0) - disk_rate,
            table.on_demand_rents - float(bids.UNDER_ON_DEMAND),
        )
        bid = np.maximum(floor, np.minimum(floor * (1 + margin), ceiling))
        return np.where(table.flags("biddable"), bid, floor)

    def _rented(self, name: str, seconds: Floats | float, source: Callable[[int], str]) -> Part:
        return Part(name, seconds, self._rent * (seconds / 3600), source)

    def _image_gb(self) -> Floats:
        given = self._spec.placement.image_size_gb
        pulls = self._table.pulls_image(self._spec)
        return np.where(pulls, IMAGE_GB if given is None else given, 0.0)

    def _launch(self) -> list[Part]:
        table, placement = self._table, self._spec.placement
        advertised = table.figures("boot_s")
        host, provider = table.recall("host", "boot_s"), table.recall("provider", "boot_s")
        usual = provider.blend(np.where(table.flags("rental"), BOOT_S, 0.0), FIGURE_PRIOR)
        boot_s = host.blend(np.where(np.isnan(advertised), usual, advertised), FIGURE_PRIOR)

        boot_s = boot_s * (not table.is_warm)

        def boot_source(row: int) -> str:
            if host.weight[row]:
                return "remembered for this host"
            if not np.isnan(advertised[row]):
                return "advertised"
            return "remembered for this provider" if provider.weight[row] else "assumed"

        # A host's remembered boot already includes the pull of a usual image.
        in_boot_gb = IMAGE_GB * host.weight / (host.weight + FIGURE_PRIOR)
        pull_gb = np.maximum(self._image_gb() - in_boot_gb, 0)
        size = "assumed" if placement.image_size_gb is None else "given"
        link = own_link(table, placement, "download_mbps")
        ours = data_link(table, placement, "download_mbps")
        return [
            self._rented("boot", boot_s, boot_source),
            self._rented(
                "image pull", pull_gb * link.s_per_gb, lambda r: f"size {size}; {link.source(r)}"
            ),
            self._setup(),
            self._rented(
                "setup download", placement.setup_download_gb * link.s_per_gb, link.source
            ),
            self._rented("upload", (placement.upload_gb or 0) * ours.s_per_gb, ours.source),
            self._rented("restore", self._restore_gb * ours.s_per_gb, ours.source),
        ]

    def _setup(self) -> Part:
        spec, placement = self._spec, self._spec.placement
        is_given = placement.setup_s or placement.setup_download_gb or not spec.setup
        if is_given or not (seen := self._table.memory.runs.get(memory.setup_subject(spec))):
            return self._rented("setup", placement.setup_s, lambda _: "given")
        return self._rented("setup", seen.total / seen.weight, lambda _: "remembered")

    def _wasted(
        self, name: str, relaunches: Floats, lost_s: Floats, source: Callable[[int], str]
    ) -> Part:
        seconds = relaunches * self.launch_s + lost_s
        usd = seconds / 3600 * self._rate + relaunches * (self._fee + self._inbound_usd)
        return Part(name, seconds, usd, source)

    def _bad_host(self) -> Part:
        table = self._table

        def rate(of: str, prior: Floats | float, prior_weight: float) -> Floats:
            broken, worked = table.recall(of, "broken").weight, table.recall(of, "worked").weight
            return (broken + prior * prior_weight) / (broken + worked + prior_weight)

        usual = (
            rate("provider", BAD_HOST_CHANCE, _PROVIDER_RECORD_PRIOR)
            + np.fmax(1 - table.figures("reliability"), 0)
            + UNVERIFIED_BAD_HOST_CHANCE * table.labels("verification").among(["unverified"])
        )
        chance = np.minimum(rate("host", usual, _HOST_RECORD_PRIOR), 0.9) * table.flags("rental")
        chance = chance * (not table.is_warm)

        def source(row: int) -> str:
            origin = "assumed" if table.offers[row].reliability is None else "advertised"
            for of in ("provider", "host"):
                if table.recall(of, "broken").weight[row] or table.recall(of, "worked").weight[row]:
                    origin = f"remembered for this {of}"
            return f"{origin}: {chance[row]:.0%} chance"

        odds = chance / (1 - chance)
        lost_s = odds * BAD_HOST_COMPUTE_SHARE * self._compute.likely_s
        return self._wasted("bad host", odds, lost_s, source)

    def _preemption(self) -> Part:
        table, spec, compute_s = self._table, self._spec, self._compute.likely_s
        host, provider = table.recall("host", "preempted"), table.recall("provider", "preempted")
        life_s = host.blend(provider.blend(SPOT_LIFE_S, _SPOT_LIFE_PRIOR), _SPOT_LIFE_PRIOR)
        spot = table.labels("kind").among(["spot"])
        # Each stretch between checkpoints is tried until one machine outlives it.
        stretch_s = np.minimum(compute_s, spec.checkpoint_every) if spec.checkpoint else compute_s
        tries = np.expm1(np.minimum(stretch_s / life_s, 20))
        preemptions = spot * tries * compute_s / np.maximum(stretch_s, 1e-9)
        lost_s = np.maximum(preemptions * life_s - compute_s, 0)

        def source(row: int) -> str:
            if not spot[row]:
                return "on demand"
            origin = "remembered for this provider" if provider.weight[row] else "assumed"
            origin = "remembered for this host" if host.weight[row] else origin
            return f"{origin}: spot lasts {life_s[row] / 3600:.1f} h"

        return self._wasted("preemption", preemptions, lost_s, source)

    def _usd_per_hour_waited(self) -> float:
        objective = self._spec.placement.objective
        if objective == "time":
            return (
                TIME_OBJECTIVE_LIMITS_PER_HOUR
                * float(self._spec.price_limit or 0)
                / self._spec.jobs
            )
        return 0 if objective == "cost" else AUTO_USD_PER_HOUR_WAITED


def _total(table: OfferTable, terms: list[Floats | float]) -> Floats:
    total = np.zeros(len(table.offers))
    for term in terms:
        total += term
    return total
