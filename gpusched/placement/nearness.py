"""How far each offer is from where a job wants to be."""

import numpy as np

from gpusched.placement.countries import BOXES
from gpusched.placement.table import Floats, Mask, OfferTable
from gpusched.spec import Placement

FRESH_RTT_S = 3600.0
_EARTH_RADIUS_KM = 6371.0


def distance_km(table: OfferTable, placement: Placement) -> Floats:
    """To each host, or else to the middle of its country."""
    if placement.near_latitude is None or placement.near_longitude is None:
        return np.full(len(table.offers), np.nan)
    here = (placement.near_latitude, placement.near_longitude)
    exact = _between(*here, table.figures("latitude"), table.figures("longitude"))
    south, west, north, east = _country_edges(table)
    return np.where(np.isnan(exact), _between(*here, (south + north) / 2, (west + east) / 2), exact)


def doubt_km(table: OfferTable) -> Floats:
    """How much farther than `distance_km` each host may be."""
    south, west, north, east = _country_edges(table)
    middle = ((south + north) / 2, (west + east) / 2)
    corner = np.maximum(_between(*middle, south, west), _between(*middle, north, west))
    return np.where(np.isnan(table.figures("latitude")), corner, 0)


def _country_edges(table: OfferTable) -> Floats:
    countries = table.labels("country")
    boxes = [BOXES.get(country, (np.nan,) * 4) for country in countries.distinct]
    return np.array(boxes, dtype=float).reshape(-1, 4)[countries.codes].T


def _between(
    latitude: Floats | float, longitude: Floats | float, to_latitude: Floats, to_longitude: Floats
) -> Floats:
    here, there = np.radians(latitude), np.radians(to_latitude)
    east = np.radians(to_longitude - longitude)
    chord = np.sin((there - here) / 2) ** 2 + np.cos(here) * np.cos(there) * np.sin(east / 2) ** 2
    distance: Floats = 2 * _EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.clip(chord, 0, 1)))
    return distance


class RoundTrips:
    """Milliseconds to each offer, from the best source that has a figure."""

    def __init__(self, table: OfferTable, placement: Placement) -> None:
        given = np.full(len(table.offers), np.nan)
        for host, rtt_ms in placement.measured_rtt_ms_by_machine.items():
            given[table.on_host(host)] = rtt_ms
        machine = table.recall("host", "rtt_ms", placement.latency_target)
        country = table.recall("country", "rtt_ms", placement.latency_target)
        measured = np.where(machine.latest_age_s < FRESH_RTT_S, machine.latest, np.nan)
        with np.errstate(invalid="ignore"):  # nothing remembered is 0 / 0, which is unknown
            self._by_source = {
                "given": given,
                "measured": measured,
                "remembered for the machine": machine.total / machine.weight,
                "remembered for the country": country.total / country.weight,
            }
        self.fresh: Mask = ~np.isnan(given) | ~np.isnan(measured)
        self.ms: Floats = given
        for figures in self._by_source.values():
            self.ms = np.where(np.isnan(self.ms), figures, self.ms)

    def source(self, row: int) -> str | None:
        return next((name for name, ms in self._by_source.items() if not np.isnan(ms[row])), None)
