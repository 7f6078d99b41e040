"""Chooses what a job takes from its machine's cache: its inputs, or a finished setup too."""

from collections.abc import Sequence
from dataclasses import replace

from gpusched.lifecycle import time_limits
from gpusched.lifecycle.context import StepContext
from gpusched.placement import reuse
from gpusched.remote import cache
from gpusched.remote.cache import Cache, Layer, Survey
from gpusched.remote.host import Run
from gpusched.store import jobs, orders
from gpusched.store.states import AllocationState


def with_cache(ctx: StepContext, run: Run) -> Run | None:
    """None while an older job on the machine is preparing what this one needs too."""
    instance, job, is_packed = ctx.instance, ctx.job, ctx.order.is_packed
    survey = Survey()
    if instance.split:
        survey = ctx.host.survey(time_limits.start_within_s(ctx), is_packed)
    if instance.capacity is None or not ctx.origin.has_common_path:
        return run
    taken = [(entry.path, cache.output_name(entry)) for entry in run.taken]
    plan = Cache(
        setup=cache.digest(
            reuse.setup_key(ctx.spec), ctx.origin.setup_round and [job.id, ctx.origin.setup_round]
        ),
        inputs=cache.digest(job.inputs, taken),
        secrets=cache.digest(sorted(ctx.spec.secrets)),
        is_packed=is_packed,
    )
    # On a packed machine an environment leads back to its layer, which has the old inputs.
    earlier = [cache.digest(each, taken) for each in ctx.origin.earlier_inputs if not is_packed]
    base = _best(ctx, plan, earlier, survey.layers)
    is_complete = base and (base.is_set_up if run.setup else base.inputs == plan.inputs)
    if not is_complete and (run.setup or job.inputs) and _is_being_prepared(ctx):
        return None
    names = {name for _, name in taken}
    outputs = {name: path for name, path in survey.outputs.items() if name in names}
    is_same = base is None or (base.inputs == plan.inputs and base.is_resumed == _is_resumed(ctx))
    plan = replace(
        plan,
        base=base,
        base_manifest=ctx.host.layer_manifest(base) if base and not is_same else None,
        outputs=outputs,
        unwanted=[] if is_packed else _unwanted(ctx, plan, survey, list(outputs.values())),
    )
    instance.setup_key = reuse.setup_key(ctx.spec) if run.setup else instance.setup_key
    return replace(run, cache=plan)


def _is_resumed(ctx: StepContext) -> bool:
    return bool(ctx.job.checkpoint and ctx.spec.checkpoint)


def _best(
    ctx: StepContext, plan: Cache, earlier: Sequence[str], layers: Sequence[Layer]
) -> Layer | None:
    def is_its_setup(layer: Layer) -> bool:
        is_whole = _is_resumed(ctx) or not layer.is_resumed
        return is_whole and layer.setup == plan.setup and layer.inputs in (plan.inputs, *earlier)

    usable = [each for each in layers if not each.is_set_up or is_its_setup(each)]
    return max(usable, key=lambda each: (each.is_set_up, each.inputs == plan.inputs), default=None)


def _is_being_prepared(ctx: StepContext) -> bool:
    """Only the oldest order is waited for, so that jobs never set up one after another."""
    with ctx.runtime.db.read() as session:
        if not (others := orders.beside(session, ctx.order)):
            return False
        _, attempt, allocation = others[0]
        is_alike = jobs.get(session, attempt.job_id).inputs == ctx.job.inputs
    is_older = (attempt.created_at, attempt.id) < (ctx.attempt.created_at, ctx.attempt.id)
    is_busy = allocation.state in (AllocationState.STAGING, AllocationState.RUNNING)
    return is_alike and is_older and is_busy and allocation.setup_s is None


def _unwanted(ctx: StepContext, plan: Cache, survey: Survey, used: Sequence[str]) -> list[str]:
    """A setup that had other secrets, and the outputs of other pipelines."""
    kept = {f"outputs.{ctx.job.group_id}", *(path.partition("/")[0] for path in used)}
    folders = {path.partition("/")[0] for path in survey.outputs.values()}
    setups = [each for each in survey.layers if each.is_set_up and each.secrets != plan.secrets]
    return [*sorted(folders - kept), *(each.name for each in setups)]
