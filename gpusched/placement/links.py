"""How fast data would move to and from each offer's machine, by the route that it would take."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from gpusched.placement.memory import What
from gpusched.placement.table import Floats, OfferTable
from gpusched.spec import Placement

Direction = Literal["download_mbps", "upload_mbps"]  # as the machine sees it

FIGURE_PRIOR = 0.25  # how many fresh observations an assumption is worth
_MEGABITS_PER_GB = 8000
_HOSTS_THAT_SHOW_OUR_LINK = 3


class Link(NamedTuple):
    s_per_gb: Floats
    source: Callable[[int], str]


def own_link(table: OfferTable, placement: Placement, direction: Direction) -> Link:
    """Between the machine and the internet, as for its image."""
    measured_as: What = "direct_mbps" if table.has_bucket else direction
    return _link(table, placement, direction, measured_as, np.inf)


def data_link(table: OfferTable, placement: Placement, direction: Direction) -> Link:
    """For inputs, checkpoints and outputs: straight to the bucket, or else through the worker."""
    is_inward = direction == "download_mbps"
    given = placement.client_upload_mbps if is_inward else placement.client_download_mbps
    worker_mbps = given * placement.transfer_efficiency if given else _best_seen(table, direction)
    relayed = _link(table, placement, direction, direction, worker_mbps)
    if not table.has_bucket:
        return relayed
    direct = own_link(table, placement, direction)
    is_cut_off = table.recall("host", "relayed").weight > 0.5

    def source(row: int) -> str:
        return relayed.source(row) if is_cut_off[row] else f"direct; {direct.source(row)}"

    return Link(np.where(is_cut_off, relayed.s_per_gb, direct.s_per_gb), source)


def _best_seen(table: OfferTable, direction: Direction) -> float:
    """If several hosts were probed, the fastest shows about what the worker's own link allows."""
    speeds = [each.latest for each in table.memory.hosts.get((direction, ""), {}).values()]
    return max(*speeds, 0.01) if len(speeds) >= _HOSTS_THAT_SHOW_OUR_LINK else np.inf


def _link(
    table: OfferTable, placement: Placement, direction: Direction, measured_as: What, most: float
) -> Link:
    advertised, seen = table.figures(direction), table.recall("host", measured_as)
    claimed = np.where(advertised > 0, advertised, placement.fallback_mbps)
    expected = claimed * placement.transfer_efficiency
    # Times are averaged, not speeds: a host that gave 10 of its 900 Mbit/s is slow.
    measured = np.maximum(seen.blend(0, 1e-9), 0.01)
    trust = seen.weight / (seen.weight + FIGURE_PRIOR)
    host_mbps = 1 / (trust / measured + (1 - trust) / expected)
    mbps = np.minimum(host_mbps, most)

    def source(row: int) -> str:
        origin = "advertised" if advertised[row] > 0 else "fallback_mbps"
        if seen.weight[row]:
            origin = "measured on this host"
        if mbps[row] < host_mbps[row]:
            origin = "the client's link"
        return f"{origin}: {mbps[row]:.0f} Mbit/s in effect"

    return Link(_MEGABITS_PER_GB / mbps, source)
