"""What the runner on a machine is told to do for a job."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from shlex import join, quote

from gpusched.lifecycle import job_secrets, time_limits
from gpusched.lifecycle.context import StepContext
from gpusched.lifecycle.gang import starting
from gpusched.providers import activation
from gpusched.remote import emulation
from gpusched.remote.run import LONGEST_SAMPLE_S, Output, Run
from gpusched.spec import JobSpec
from gpusched.store import jobs

LINKS_PER_CALL = 100


def _is_at_home(ctx: StepContext) -> bool:
    """On the caller's machine, or on a private cluster that shares its files."""
    shares_files = ctx.access.is_local and (not ctx.access.scheduled or ctx.origin.pool is not None)
    return shares_files and ctx.origin.host == ctx.runtime.host


def workdir(ctx: StepContext) -> str | None:
    """The caller's own folder, where the job runs in place."""
    spec, origin = ctx.spec, ctx.origin
    # Runs of one sweep would overwrite each other's results there.
    would_clash = origin.subfolder and (spec.outputs or spec.checkpoint)
    return origin.folder if _is_at_home(ctx) and not (would_clash or origin.reads_outputs) else None


def outputs_of(spec: JobSpec) -> list[Output]:
    return [Output(r.src, None if r.is_export else r.dst, r.exclude) for r in spec.outputs]


def stores_outputs(ctx: StepContext) -> bool:
    """False for a job that leaves them in the caller's folder, where nothing else needs them."""
    if workdir(ctx) is None or ctx.spec.exports:
        return True
    if not ctx.spec.outputs:
        return False
    with ctx.runtime.db.read() as session:
        return bool(jobs.with_awaited_outputs(session, [ctx.job.id]))


def describe(ctx: StepContext) -> Run:
    """Enough to find the run's files. `prepare` adds what starting it needs."""
    spec, settings = ctx.spec, ctx.settings
    return Run(
        command=spec.command,
        setup=spec.setup,
        env={},
        limit_s=time_limits.runner_limit_s(ctx),
        stop_grace_s=settings.stop_grace,
        max_idle_s=spec.max_idle,
        sample_s=min(settings.poll_interval, LONGEST_SAMPLE_S),
        uses_gpus=spec.gpu_count > 0,
        job_id=ctx.attempt.job_id,
        attempt=ctx.attempt.number,
        workdir=workdir(ctx),
        outputs=outputs_of(spec),
        stores_outputs=stores_outputs(ctx),
        checkpoint=spec.checkpoint,
        checkpoint_marker=spec.checkpoint_marker,
        awaited_save=ctx.allocation.awaited_save,
        checkpoint_quiet_s=settings.checkpoint_quiet,
        log_file=ctx.origin.log_file if _is_at_home(ctx) else None,
        self_destruct="",
        self_destruct_after_s=time_limits.waiting_for_a_worker_s(ctx),
        machine=None if ctx.order.id == ctx.instance.id else ctx.instance.label,
        secrets=spec.secrets,
    )


def prepare(ctx: StepContext) -> Run:
    """Raises InputError for a missing secret, and OSError for a lost environment."""
    spec, run = ctx.spec, describe(ctx)
    env: dict[str, str] = {}
    setup = spec.setup
    if _is_at_home(ctx):
        slot_variables = ctx.access.env
        env = {k: v for k, v in ctx.origin.environment().items() if k not in slot_variables}
        if run.workdir is None and ctx.job.inputs is None:
            folder = Path(ctx.origin.folder or "")
            setup = _links_to_origin(folder, spec) + (setup or "")
            if spec.cluster.venv and (folder / spec.cluster.venv).is_dir():
                env["WORKON_HOME"] = str(folder)  # it is activated before the links are made
        if run.log_file:
            _head_log(Path(run.log_file), ctx)
    env |= spec.env | job_secrets.read(ctx.runtime, ctx.job.owner, spec.secrets)
    gpu_count = ctx.offer.gpu_count  # a cluster's offer has none: it gives what was asked for
    if gpus := ctx.allocation.gpus:
        gpu_count, env["CUDA_VISIBLE_DEVICES"] = len(gpus), ",".join(map(str, gpus))
    env |= starting.variables(ctx) | {
        "GPUSCHED_JOB_ID": ctx.attempt.job_id,
        "GPUSCHED_ATTEMPT": str(ctx.attempt.number),
        "GPUSCHED_GPU_COUNT": str(spec.gpu_count if gpu_count is None else gpu_count),
    }
    provider = ctx.runtime.provider(ctx.instance.provider)
    can_park = provider.capabilities.can_park(ctx.instance.kind)
    parks = can_park and spec.unattended == "park" and not ctx.origin.trial
    attempt = emulation.Attempt(ctx.job.id, ctx.job.group_id, run.limit_s, ctx.access.scheduled)
    return replace(
        run,
        env=env,
        node=starting.node_of(ctx),
        setup=setup,
        prelude=activation.prompt_tools(spec) + emulation.prelude(spec, attempt),
        activation=activation.on_rental(spec) if ctx.offer.is_disposable else "",
        self_destruct=provider.self_destruct,
        park=provider.park if parks else "",
    )


def _head_log(log_file: Path, ctx: StepContext) -> None:
    """So that a folder of logs can be read without the database."""
    gpus = ctx.access.env.get("CUDA_VISIBLE_DEVICES")
    facts = f"job {ctx.attempt.job_id}, attempt {ctx.attempt.number}, {time.strftime('%F %T')}"
    # Staging opens the same file, and reports what is wrong with it.
    with suppress(OSError), log_file.open("a", encoding="utf-8") as log:
        log.write(f"$ {ctx.spec.command}\n# {facts}{f', GPU {gpus}' if gpus else ''}\n")


def _mirror(source: Path, copy: PurePosixPath, own: Collection[PurePosixPath]) -> Iterator[str]:
    """Shell lines that link to all in `source` but the paths in `own`."""
    shared = []
    for entry in sorted(source.iterdir()):
        path = copy / entry.name
        holds_own = any(path in each.parents for each in own)
        if path not in own and not holds_own:
            shared.append(str(entry))
        elif entry.is_dir():
            yield f"mkdir -p {quote(f'./{path}')} || exit\n"
            if path not in own:
                yield from _mirror(entry, path, own)
    for start in range(0, len(shared), LINKS_PER_CALL):
        yield f"ln -s {join(shared[start : start + LINKS_PER_CALL])} {quote(f'./{copy}')} || exit\n"


def _links_to_origin(folder: Path, spec: JobSpec) -> str:
    """A sweep's run sees the caller's files as if in place, but keeps its results to itself."""
    results = [rule.src for rule in spec.outputs] + ([spec.checkpoint] if spec.checkpoint else [])
    for rule in spec.job_inputs:
        results.append(rule.src if rule.dst in (None, ".") else rule.dst or "")
    return "".join(_mirror(folder, PurePosixPath(), set(map(PurePosixPath, results))))
