"""probe_network: measure the link and check the GPUs and disk, before trusting the machine."""

from dataclasses import asdict

from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.instances import preemption
from gpusched.lifecycle.transitions import Transition
from gpusched.remote import probes
from gpusched.remote.errors import Aborted, RemoteError, Unreachable
from gpusched.store.states import AllocationState, EndReason

RENTAL_PROBE_MB = 2
MOST_RECONNECTS = 2


def _floors(ctx: StepContext) -> dict[str, float]:
    """A floor on the advertised speed is measured too, where the offer advertises none."""
    wanted, offer = ctx.spec.placement, ctx.offer
    inward = None if offer.download_mbps or not offer.rental else wanted.min_host_download_mbps
    outward = None if offer.upload_mbps or not offer.rental else wanted.min_host_upload_mbps
    return {
        "download": max(wanted.min_measured_download_mbps or 0, inward or 0),
        "upload": max(wanted.min_measured_upload_mbps or 0, outward or 0),
    }


def _megabytes(ctx: StepContext) -> float:
    placement = ctx.spec.placement
    if placement.probe_transfer_mb is not None:
        return placement.probe_transfer_mb
    return RENTAL_PROBE_MB if ctx.instance.rental or any(_floors(ctx).values()) else 0


def _checks_machine(ctx: StepContext) -> bool:
    """The user's own hosts are trusted, unless the job needs what the pool does not state."""
    spec, offer = ctx.spec, ctx.offer
    unstated = (spec.gpu and not offer.gpu) or (spec.min_vram_gb and not offer.vram_gb)
    return ctx.instance.rental or bool(unstated)


def is_needed(ctx: StepContext) -> bool:
    # A cluster's login node says nothing about the node that will run the job.
    return not ctx.access.scheduled and (_checks_machine(ctx) or _megabytes(ctx) > 0)


def probe_network(ctx: StepContext) -> Transition:
    ctx.lease.patience_s = 0
    if ctx.attempt.stop_reason:
        return ctx.end_as_asked()
    try:
        ending = _check_machine(ctx) or _check_link(ctx)
    except Aborted as error:
        return ctx.retry(error)
    except RemoteError as error:
        return _blame(ctx, error)
    return ending or Transition(
        AllocationState.STAGING, transfer=bool(ctx.job.inputs or ctx.job.checkpoint)
    )


def _check_machine(ctx: StepContext) -> Transition | None:
    if not _checks_machine(ctx):
        return None
    spec = ctx.machine_spec
    report = probes.probe_machine(ctx.host, spec, ctx.offer, spec.placement.probe_timeout_s)
    ctx.instance.probe = {"machine": report.facts}
    if report.broken:
        return preemption.end_bad_host(ctx, report.broken)
    return ctx.end(EndReason.TOO_SLOW, report.unfit) if report.unfit else None


def _check_link(ctx: StepContext) -> Transition | None:
    instance, placement = ctx.instance, ctx.spec.placement
    if not (megabytes := _megabytes(ctx)):
        return None
    receipt = probes.probe_network(ctx.host, megabytes, placement.probe_timeout_s)
    instance.probe = {**(instance.probe or {}), "network": asdict(receipt)}
    ctx.remember("download_mbps", receipt.download_mbps)
    ctx.remember("upload_mbps", receipt.upload_mbps)
    speeds = f"{receipt.download_mbps:.0f} Mbit/s in, {receipt.upload_mbps:.0f} out"
    ctx.note("probed", f"measured {speeds}")
    for direction, floor in _floors(ctx).items():
        measured = receipt.download_mbps if direction == "download" else receipt.upload_mbps
        if measured < floor:
            detail = f"measured {measured:.0f} Mbit/s {direction}, and the job needs {floor:g}"
            return ctx.end(EndReason.TOO_SLOW, detail)
    return None


def _blame(ctx: StepContext, error: RemoteError) -> Transition:
    """A preemption in mid-probe is not the host's fault, so ask the provider first."""
    if ending := preemption.check(ctx):
        return ending
    if isinstance(error, Unreachable) and ctx.row.retry_count < MOST_RECONNECTS:
        return ctx.retry(error)
    return preemption.end_bad_host(ctx, f"the probe failed: {error}")
