"""Which offers a job may take, and the first reason against each of the others."""

from collections.abc import Callable, Collection, Iterator
from decimal import ROUND_CEILING, Decimal
from typing import NamedTuple

import numpy as np

from gpusched.placement import bids, gpus, images
from gpusched.placement.memory import Host, What
from gpusched.placement.nearness import RoundTrips, distance_km, doubt_km
from gpusched.placement.offer import Offer
from gpusched.placement.table import Floats, Mask, OfferTable
from gpusched.spec import JobSpec
from gpusched.spec.job import HOST_IMAGE

BROKEN_RENTAL_RESTS_S = 3600.0
BROKEN_POOL_HOST_RESTS_S = 300.0  # trying the user's own host again costs nothing
TOO_SLOW_FOR_S = 86400.0
NO_LIMIT = "without max_price nothing is rented"
_FLOAT_DOUBT_USD = 1e-6


class Rule(NamedTuple):
    refuses: Mask
    reason: Callable[[int], str]  # for a row, worded only when someone asks


def lowest_rate(offer: Offer, spec: JobSpec) -> Decimal:
    return offer.rent_usd_per_hour + offer.disk_usd_per_hour(spec.disk_gb)


def over_limit(rate: Decimal, limit: Decimal) -> str:
    """The rate is rounded up, so that it would do as a limit."""
    shown = rate.quantize(Decimal("0.001"), ROUND_CEILING)
    shown_limit = f"{limit:.2f}" if round(limit, 2) == limit else f"{limit.normalize():f}"
    return f"${str(shown).removesuffix('0')}/h, limit ${shown_limit}"


class Admission:
    """`compute_s` is the known run on each offer. Round trips can be left for later."""

    def __init__(
        self,
        table: OfferTable,
        spec: JobSpec,
        compute_s: Floats,
        *,
        busy_hosts: Collection[Host] = (),
        check_rtt: bool = True,
    ) -> None:
        self._table, self._offers = table, table.offers
        self._spec, self._placement = spec, spec.placement
        self._rental = table.flags("rental")
        self.rules = [
            *self._terms(),
            *self._gpus(),
            *self._floors(),
            *self._image(),
            *self._places(),
            *self._hosts(busy_hosts),
            *self._duration(compute_s),
            *self._nearness(check_rtt),
        ]
        self.rules += self._suspiciously_cheap()
        self.fits_but_for_price = self._passing()
        self.rules += self._price()
        self.admitted = self._passing()

    def _passing(self) -> Mask:
        passing: Mask = ~np.logical_or.reduce([rule.refuses for rule in self.rules])
        return passing

    def first_refusals(self) -> Iterator[tuple[int, Rule]]:
        """Each refused row with the first rule against it; the nearest misses come last."""
        standing = ~self._table.mask()
        for rule in self.rules:
            for row in np.flatnonzero(standing & rule.refuses).tolist():
                yield row, rule
            standing &= ~rule.refuses

    def _outside(self, field: str, allowed: Collection[str | None]) -> Mask:
        return ~self._table.labels(field).among(allowed)

    def _terms(self) -> Iterator[Rule]:
        spec, offers = self._spec, self._offers
        if spec.providers:
            yield Rule(self._outside("provider", spec.providers), lambda _: "not in providers")
        if spec.price_limit is None:
            yield Rule(self._rental, lambda _: NO_LIMIT)
        if spec.mounts:
            is_shared = ~self._rental & ~self._table.flags("pulls_image")
            yield Rule(is_shared, lambda _: "mounts are made only on rented machines and in pods")
        if spec.needs_slurm:
            yield Rule(self._rental, lambda _: "the script's several tasks need a Slurm pool")
        if spec.nodes > 1:
            yield Rule(
                self._table.labels("network").among([None]),
                lambda row: (
                    f"{offers[row].provider} has no private network that joins several nodes"
                    if offers[row].rental
                    else f"{offers[row].provider} runs a job on one node only"
                ),
            )
        if spec.kind != "any":
            yield Rule(
                self._rental & self._outside("kind", [spec.kind]),
                lambda row: f"{offers[row].kind}, and the job's kind is {spec.kind}",
            )
        yield Rule(
            self._outside("volume", [spec.volume]),
            lambda _: f"cannot mount volume {spec.volume}" if spec.volume else "tied to a volume",
        )

    def _gpus(self) -> Iterator[Rule]:
        spec, offers, cards = self._spec, self._offers, self._table.cards
        if spec.gpu:
            wanted = cards.where(lambda card: any(map(card.is_a, spec.gpu)))
            unnamed_slot = ~self._rental & cards.where(lambda card: card.gpu is None)
            yield Rule(
                ~(wanted | unnamed_slot),
                lambda row: (
                    f"GPU is {cards.distinct[cards.codes[row]].name}, not {' or '.join(spec.gpu)}"
                ),
            )
        if spec.gpu_count and self._placement.probe_gpu:
            yield Rule(
                self._rental & cards.where(lambda card: not gpus.is_nvidia(card.gpu or "")),
                lambda _: "GPU is not NVIDIA's, and would fail the probe; set probe_gpu = false",
            )
        count = self._table.figures("gpu_count")
        yield Rule(
            count < spec.gpu_count if spec.gpu_count else self._rental & (count > 0),
            lambda row: f"GPU count is {offers[row].gpu_count}, the job needs {spec.gpu_count}",
        )
        if not spec.gpu_count:  # a pool of pods has slots of their own for these
            is_for_gpus = ~self._rental & self._table.flags("pulls_image") & np.isnan(count)
            yield Rule(is_for_gpus, lambda _: "the slot is for jobs with GPUs")
        if spec.min_vram_gb and spec.gpu_count:
            nominal_gb = cards.map(lambda card: card.vram_gb)
            yield _floor("GPU memory", nominal_gb, spec.min_vram_gb, " GB")

    def _floors(self) -> Iterator[Rule]:
        spec, placement = self._spec, self._placement
        floors = (
            ("cpus", "CPU count", spec.cpus, ""),
            ("memory_gb", "RAM", spec.memory_gb, " GB"),
            ("disk_gb", "disk", spec.disk_gb, " GB"),
            ("download_mbps", "download", placement.min_host_download_mbps, " Mbit/s"),
            ("upload_mbps", "upload", placement.min_host_upload_mbps, " Mbit/s"),
            ("cuda", "CUDA", placement.min_cuda, ""),
            ("dlperf", "DLPerf", placement.min_dlperf, ""),
            ("reliability", "reliability", placement.min_reliability, ""),
        )
        for field, name, floor, unit in floors:
            if floor:
                yield _floor(name, self._table.figures(field), floor, unit)
        if floor := placement.min_compute_capability:
            yield _floor("compute capability", self._table.compute_capabilities, floor, "")
        if any(port.endswith("/udp") for port in spec.ports):
            yield Rule(self._table.figures("udp") == 0, lambda _: "cannot open UDP ports")

    def _image(self) -> Iterator[Rule]:
        """Most pools ignore the image, as does a virtual machine that runs the job directly."""
        spec, table, providers = self._spec, self._table, self._table.labels("provider")
        if spec.image_login:
            yield Rule(
                self._rental & ~table.flags("takes_image_login"),
                lambda row: f"{table.offers[row].provider} takes no image_login for this machine",
            )
        in_image = self._rental & providers.where(lambda name: images.runs_in_image(spec, name))
        in_image |= ~self._rental & table.flags("pulls_image")
        if spec.image == HOST_IMAGE:
            reason = f'runs containers, and image = "{HOST_IMAGE}" needs a virtual machine'
            yield Rule(in_image, lambda row: f"{table.offers[row].provider} {reason}")
            return
        yield Rule(
            in_image & ~table.flags("runs_images"),
            lambda _: f'has no Docker to run image {spec.image}; set image = "{HOST_IMAGE}"',
        )
        needs, archs = images.implied(spec), table.cpu_archs
        if needs.cpu_arch:
            yield Rule(
                in_image & ~archs.among([needs.cpu_arch, None]),
                lambda row: images.wrong_arch(spec, str(archs.distinct[archs.codes[row]])),
            )
        capability, cuda = table.compute_capabilities, table.figures("cuda")
        too_old = capability < (needs.min_compute_capability or 0)
        too_new = capability > (needs.max_compute_capability or np.inf)
        yield Rule(
            in_image & (too_old | too_new),
            lambda row: images.wrong_capability(spec, capability[row]),
        )
        yield Rule(
            in_image & (cuda < (needs.min_cuda or 0)),
            lambda row: images.cuda_too_old(spec, cuda[row]),
        )

    def _places(self) -> Iterator[Rule]:
        regions, blocked = self._spec.regions, self._placement.blocked_countries
        if not regions and not blocked:
            return
        offers, countries = self._offers, self._table.labels("country")
        # Users know where their own pools are; a stranger's host could be anywhere.
        unknown = countries.among([None])
        yield Rule(unknown & self._rental, lambda _: "country is not advertised")
        yield Rule(
            countries.among(blocked),
            lambda row: f"country {offers[row].country} is blocked",
        )
        if regions:
            yield Rule(
                self._outside("country", (*regions, None)),
                lambda row: f"country {offers[row].country} is not in regions {', '.join(regions)}",
            )

    def _hosts(self, busy_hosts: Collection[Host]) -> Iterator[Rule]:
        table, offers, placement = self._table, self._offers, self._placement
        refused = ("deverified", "unverified") if placement.require_verified else ("deverified",)
        yield Rule(
            table.labels("verification").among(refused),
            lambda row: f"host is {offers[row].verification}",
        )
        if placement.require_verified:  # unlike a floor, this cannot be checked on the machine
            unjudged = self._rental & table.labels("verification").among([None])
            yield Rule(unjudged, lambda _: "host is not verified by its market")
        if placement.blocked_hosts:
            rows = (row for host in placement.blocked_hosts for row in table.on_host(host))
            yield Rule(table.mask(rows), lambda _: "host is in blocked_hosts")
        if busy_hosts and placement.distinct_hosts:
            busy = table.mask(
                row
                for row, offer in enumerate(offers)
                if offer.host_id and (offer.provider, offer.host_id) in busy_hosts
            )
            yield Rule(busy & self._rental, lambda _: "host has one of our orders (distinct_hosts)")
        ago_s = table.recall("host", "broken").latest_age_s
        yield Rule(
            ago_s < np.where(self._rental, BROKEN_RENTAL_RESTS_S, BROKEN_POOL_HOST_RESTS_S),
            lambda row: f"host was broken {ago_s[row] / 60:.0f} min ago",
        )
        yield from self._too_slow(
            "download_mbps", placement.min_measured_download_mbps, placement.min_host_download_mbps
        )
        yield from self._too_slow(
            "upload_mbps", placement.min_measured_upload_mbps, placement.min_host_upload_mbps
        )

    def _too_slow(
        self, what: What, measured_floor: float | None, advertised_floor: float | None
    ) -> Iterator[Rule]:
        if not measured_floor and not advertised_floor:
            return
        unadvertised = np.isnan(self._table.figures(what))
        floor = np.maximum(measured_floor or 0, unadvertised * (advertised_floor or 0))
        seen = self._table.recall("host", what)
        yield Rule(
            (seen.latest < floor) & (seen.latest_age_s < TOO_SLOW_FOR_S),
            lambda row: (
                f"too slow for this job: {what.removesuffix('_mbps')} measured"
                f" {seen.latest[row]:.4g} Mbit/s, the job needs {floor[row]:g}"
            ),
        )

    def _duration(self, compute_s: Floats) -> Iterator[Rule]:
        if self._spec.checkpoint:
            return
        lasts_s, run_s = self._table.figures("max_duration_s"), compute_s + self._placement.setup_s
        yield Rule(
            lasts_s < run_s,
            lambda row: (
                f"ends in {lasts_s[row] / 3600:.3g} h, and the run takes"
                f" {run_s[row] / 3600:.3g} h with no checkpoint"
            ),
        )

    def _nearness(self, check_rtt: bool) -> Iterator[Rule]:
        table, placement = self._table, self._placement
        if placement.max_distance_km is not None:
            doubt = doubt_km(table)
            farthest = distance_km(table, placement) + doubt
            yield _cap("distance", farthest, placement.max_distance_km, "km", rough=doubt > 0)
        if check_rtt and placement.max_rtt_ms is not None:
            yield _cap("round trip", RoundTrips(table, placement).ms, placement.max_rtt_ms, "ms")

    def _suspiciously_cheap(self) -> list[Rule]:
        fraction, table = self._placement.drop_cheapest_fraction, self._table
        if not fraction:
            return []
        rows = np.flatnonzero(self._passing() & self._rental)
        per_gpu = table.lowest_rates(self._spec.disk_gb) / np.fmax(table.figures("gpu_count"), 1)
        # Spot is cheaper by nature, so each kind is compared with its own.
        groups = table.models.codes * 2 + table.labels("kind").codes
        rows = rows[np.lexsort((per_gpu[rows], groups[rows]))]
        dropped: list[int] = []
        for group in np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1):
            dropped += group[: int(len(group) * Decimal(str(fraction)))].tolist()
        reason = f"among the cheapest {fraction:.0%} of its model (drop_cheapest_fraction)"
        return [Rule(table.mask(dropped), lambda _: reason)]

    def _price(self) -> Iterator[Rule]:
        spec, table, offers, limit = self._spec, self._table, self._offers, self._spec.price_limit
        if limit is None:
            return
        excess = table.lowest_rates(self._spec.disk_gb) - float(limit)
        over = excess > 0
        # Floats only sort out the clear cases; near the limit the Decimals decide.
        doubtful = self.fits_but_for_price & (abs(excess) < _FLOAT_DOUBT_USD * (1 + float(limit)))
        for row in np.flatnonzero(doubtful).tolist():
            over[row] = lowest_rate(offers[row], spec) > limit
        yield Rule(over, lambda row: "costs " + over_limit(lowest_rate(offers[row], spec), limit))
        saving = table.on_demand_rents - table.figures("rent_usd_per_hour")
        yield Rule(
            saving < float(bids.UNDER_ON_DEMAND),
            lambda _: "the lowest bid is no cheaper than the same machine on demand",
        )


def _floor(name: str, figures: Floats, floor: float, unit: str) -> Rule:
    """A figure that is not advertised passes, to be checked on the machine."""
    return Rule(
        figures < floor, lambda row: f"{name} is {figures[row]:g}{unit}, the job needs {floor:g}"
    )


def _cap(name: str, figures: Floats, cap: float, unit: str, rough: Mask | None = None) -> Rule:
    """An unknown figure fails."""

    def reason(row: int) -> str:
        figure = "unknown" if np.isnan(figures[row]) else f"{figures[row]:.5g} {unit}"
        if rough is not None and rough[row]:
            figure = f"up to {figure} (only the country is known)"
        return f"{name} is {figure}, limit {cap:g} {unit}"

    return Rule(~(figures <= cap), reason)
