"""probe_network: measure the link and check the GPUs and disk, before trusting the machine."""

from dataclasses import asdict

from gpusched.lifecycle import sighting
from gpusched.lifecycle.endings import End
from gpusched.lifecycle.turn import MONITOR, Next, Turn
from gpusched.providers.base import ProviderError
from gpusched.remote import probes
from gpusched.remote.errors import Aborted, RemoteError, Unreachable

RENTAL_PROBE_MB = 2
MOST_RECONNECTS = 2


def _floors(turn: Turn) -> dict[str, float]:
    """A floor on the advertised speed is measured too, where the offer advertises none."""
    wanted, offer = turn.spec.placement, turn.offer
    inward = None if offer.download_mbps or not offer.rental else wanted.min_host_download_mbps
    outward = None if offer.upload_mbps or not offer.rental else wanted.min_host_upload_mbps
    return {
        "download": max(wanted.min_measured_download_mbps or 0, inward or 0),
        "upload": max(wanted.min_measured_upload_mbps or 0, outward or 0),
    }


def _megabytes(turn: Turn) -> float:
    placement = turn.spec.placement
    if placement.probe_transfer_mb is not None:
        return placement.probe_transfer_mb
    return RENTAL_PROBE_MB if turn.order.rental or any(_floors(turn).values()) else 0


def _checks_machine(turn: Turn) -> bool:
    """The user's own hosts are trusted, unless the job needs what the pool does not state."""
    spec, offer = turn.spec, turn.offer
    unstated = (spec.gpu and not offer.gpu) or (spec.min_vram_gb and not offer.vram_gb)
    return turn.order.rental or bool(unstated)


def is_needed(turn: Turn) -> bool:
    # A cluster's login node says nothing about the node that will run the job.
    return not turn.access.scheduled and (_checks_machine(turn) or _megabytes(turn) > 0)


def probe_network(turn: Turn) -> Next:
    order = turn.order
    turn.lease.patience_s = 0
    if order.stop_reason:
        return turn.end_as_asked()
    try:
        ending = _check_machine(turn) or _check_link(turn)
    except Aborted as error:
        return turn.retry(error)
    except RemoteError as error:
        return _blame(turn, error)
    return ending or Next(MONITOR, transfer=bool(turn.job.inputs or turn.job.checkpoint))


def _check_machine(turn: Turn) -> Next | None:
    if not _checks_machine(turn):
        return None
    spec = turn.spec
    report = probes.probe_machine(turn.host, spec, turn.offer, spec.placement.probe_timeout_s)
    turn.order.probe = {"machine": report.facts}
    if report.broken:
        return sighting.bad_host(turn, report.broken)
    return turn.end(End.TOO_SLOW, report.unfit) if report.unfit else None


def _check_link(turn: Turn) -> Next | None:
    order, placement = turn.order, turn.spec.placement
    if not (megabytes := _megabytes(turn)):
        return None
    receipt = probes.probe_network(turn.host, megabytes, placement.probe_timeout_s)
    order.probe = {**(order.probe or {}), "network": asdict(receipt)}
    turn.remember("download_mbps", receipt.download_mbps)
    turn.remember("upload_mbps", receipt.upload_mbps)
    speeds = f"{receipt.download_mbps:.0f} Mbit/s in, {receipt.upload_mbps:.0f} out"
    turn.note("probed", f"measured {speeds}")
    for direction, floor in _floors(turn).items():
        measured = receipt.download_mbps if direction == "download" else receipt.upload_mbps
        if measured < floor:
            detail = f"measured {measured:.0f} Mbit/s {direction}, and the job needs {floor:g}"
            return turn.end(End.TOO_SLOW, detail)
    return None


def _blame(turn: Turn, error: RemoteError) -> Next:
    """A preemption in mid-probe is not the host's fault, so ask the provider first."""
    try:
        machine = sighting.sight(turn)
    except ProviderError:
        machine = None
    if machine and (ending := sighting.verdict(turn, machine)):
        return ending
    if isinstance(error, Unreachable) and turn.order.setbacks < MOST_RECONNECTS:
        return turn.retry(error)
    return sighting.bad_host(turn, f"the probe failed: {error}")
