"""Has a machine download its own inputs and checkpoint, and chooses the route for its results."""

from collections.abc import Sequence

from gpusched.artifacts import sources
from gpusched.artifacts.trees import Download, Entry
from gpusched.errors import ServiceError
from gpusched.lifecycle.allocations import agent, checkpoints
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.instances import sharing
from gpusched.lifecycle.transitions import Transition
from gpusched.remote import cache, staging
from gpusched.remote.agent.client import NO_PYTHON, AgentClient
from gpusched.remote.agent.messages import Instructions, Status, Uploads
from gpusched.remote.host import Run
from gpusched.store.states import AllocationState, Route

_WAIT_S = 2  # on the machine, so that a small download costs no further step
_LEAST_MEASURED_BYTES = 20e6
_LONGEST_PAUSE_S = 10
_LINGER_S = 30  # for a worker to hand the machine on, before it ends itself


def follow(ctx: StepContext) -> Transition | None:
    """The next step, while the machine is still downloading."""
    if ctx.allocation.route != Route.DOWNLOADING:
        return None
    client = AgentClient(ctx.host)
    status, is_running = client.exchange(Instructions(), _WAIT_S)
    if status:
        agent.take_in(ctx, status)
    if status and not status.is_downloading:
        _choose_route(ctx, status)
    elif is_running and agent.stalled_s(ctx) < 2 * ctx.settings.unreachable_timeout:
        return Transition(AllocationState.STAGING, min(ctx.settings.poll_interval, 1), True)
    else:
        client.stop()
        agent.update(ctx, files="")
        agent.relay(ctx, "the machine's own download failed")
    return None


def downloaded(ctx: StepContext, run: Run) -> set[str]:
    """The blobs that the machine has. None counts if its cache has changed since it began."""
    state = agent.state(ctx)
    is_usable = state.received and state.files == _named(_entries(ctx, run))
    return AgentClient(ctx.host).downloaded() if is_usable else set()


def _entries(ctx: StepContext, run: Run) -> list[Entry]:
    return staging.layout(run, ctx.runtime.artifacts, ctx.job.inputs, ctx.job.checkpoint).entries


def _named(entries: Sequence[Entry]) -> str:
    return cache.digest([(entry.path, entry.blob) for entry in entries])


def begin(ctx: StepContext, run: Run) -> bool:
    """Start the agent, if it has anything to do. Returns whether it was started."""
    artifacts, job = ctx.runtime.artifacts, ctx.job
    if (ctx.access.is_local and not ctx.access.scheduled) or ctx.origin.trial:
        return False
    can_sign = artifacts.bucket.can_sign
    if not can_sign and not any("://" in rule.src for rule in ctx.spec.inputs):
        return False
    if ctx.access.scheduled:
        agent.relay(ctx, "a cluster's nodes are reached only through its shared folder")
        return False
    entries = _entries(ctx, run)
    downloads = _downloads(ctx, entries, can_sign)
    uploads = can_sign and not ctx.peers
    if can_sign and not uploads and not ctx.attempt.rank:
        why = "results go through the worker, which merges those of all nodes"
        checkpoints.note_once(ctx, "relayed", why)
    if not downloads and not uploads:
        return False
    files, settings = [entry for entry in entries if entry.blob in downloads], ctx.settings
    linger_s = ctx.spec.keep_warm + _LINGER_S if sharing.may_get_company(ctx) else 0
    if not AgentClient(ctx.host).start(
        files,
        downloads,
        staging.describe(job.inputs or run.taken, job.checkpoint),
        (_uploads(ctx, run, linger_s), agent.sign(ctx)) if uploads else None,
        settings.unreachable_timeout,
        min(settings.poll_interval, _LONGEST_PAUSE_S),
    ):
        agent.relay(ctx, NO_PYTHON)
        return False
    ctx.allocation.route, ctx.allocation.progress_at = Route.DOWNLOADING, ctx.now()
    agent.update(ctx, sent=0, received=0, files=_named(entries), linger_s=linger_s)
    return True


def _downloads(ctx: StepContext, entries: Sequence[Entry], can_sign: bool) -> dict[str, Download]:
    lifetime_s, bucket = ctx.settings.url_lifetime, ctx.runtime.artifacts.bucket
    keys = list({entry.blob for entry in entries if entry.size and not entry.is_at_source})
    urls = bucket.sign("GET", keys, lifetime_s) if can_sign else []
    found = dict(zip(keys, map(Download, urls), strict=can_sign))
    for entry in (each for each in entries if each.is_at_source):
        if download := sources.download_of(entry, lifetime_s):
            found[entry.blob] = download
        else:
            reason = "no URL to them can be made without one of your keys"
            checkpoints.note_once(
                ctx, "relayed", f"some inputs go through the worker, since {reason}"
            )
    return found


def _uploads(ctx: StepContext, run: Run, linger_s: float) -> Uploads:
    spec, settings, artifacts = ctx.spec, ctx.settings, ctx.runtime.artifacts
    restored = ctx.job.checkpoint if spec.checkpoint else None
    return Uploads(
        outputs=list(run.outputs),
        checkpoint=run.checkpoint,
        checkpoint_marker=run.checkpoint_marker,
        restored=artifacts.read_manifest(restored) if restored else [],
        checkpoint_every_s=spec.checkpoint_every,
        checkpoint_retry_s=checkpoints.retry_s(ctx),
        checkpoint_quiet_s=run.checkpoint_quiet_s,
        heartbeat_s=agent.heartbeat_s(ctx),
        limit_s=run.limit_s,
        wind_down_s=ctx.runtime.wind_down_s,
        dead_man_grace_s=settings.dead_man_grace,
        max_bytes=artifacts.max_bytes,
        max_log_bytes=round(settings.max_log_gb * 1e9),
        is_last_try=ctx.job.failures >= spec.retries,
        keeps_on_failure=bool(spec.keep_on_failure),
        linger_s=linger_s,
    )


def _choose_route(ctx: StepContext, status: Status) -> None:
    allocation, artifacts = ctx.allocation, ctx.runtime.artifacts
    if artifacts.bucket.can_sign and not ctx.peers and not status.is_uploading:
        try:
            artifacts.check()
        except ServiceError:
            allocation.route = None  # the store is down for everyone, so try again
            raise
        ctx.remember("relayed", 1)
        agent.relay(ctx, f"the machine cannot reach the artifact store ({status.error})")
        return
    allocation.route = Route.DIRECT if status.is_uploading else Route.RELAYED
    if status.record.received >= _LEAST_MEASURED_BYTES:
        ctx.remember("direct_mbps", status.download_mbps)
    if size := status.record.received:
        speed = f"{status.download_mbps / 8:.1f} MB/s"
        ctx.note("downloaded", f"the machine downloaded {size / 1e6:.1f} MB by itself, at {speed}")
    if status.download_error:
        reason = f"the machine could not download them ({status.download_error})"
        ctx.note("relayed", f"some files go through the worker, since {reason}")
