"""Warnings at submission about fields that will have no effect, and about a sleeping computer."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from gpusched import discovery
from gpusched.runtime import Runtime
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services.secrets import missing_secrets
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec, commands
from gpusched.spec.job import HOST_IMAGE
from gpusched.spec.pools import PoolConfig
from gpusched.spec.sweep import holes_in, sweep_keys, unused_keys
from gpusched.store import markets

_RENTAL, _LOCAL, _UNKNOWN = "rental", "local", "unknown"  # beside the types of pool
_FOR_RENTALS = ("image_login", "ports", "regions", "keep_warm")
_DEPEND_ON_THE_PLACE = (*_FOR_RENTALS, "image", "kind", "placement", "cluster", "env", "inputs")
_PLACEMENT_FOR_RENTALS = ("require_verified", "blocked_countries", "image_size_gb")
_SCHEDULERS = {"slurm": "Slurm", "sge": "Grid Engine"}
_FOR_SCHEDULERS = {
    "partition": ("slurm",),
    "queue": ("sge",),
    **dict.fromkeys(
        ("account", "gpu_resource", "include_nodes", "exclude_nodes", "options"), ("slurm", "sge")
    ),
}
_SET_FOR_EVERY_JOB = (
    "JOB_ID",
    "ATTEMPT",
    "CHECKPOINT_DIR",
    "GPU_COUNT",
    "METRICS_FILE",
    "NODES",
    "NODE_RANK",
    "NODE_IPS",
)
_LAUNCHERS = ("python", "python3", "bash", "sh", "torchrun", "accelerate", "deepspeed", "uv")


def warnings(
    runtime: Runtime, spec: JobSpec, origin: SubmitContext, pool: PoolConfig | None
) -> list[str]:
    found = [*_of_fields(spec), *_of_sweep(spec), *_of_sleep(runtime, spec)]
    found += missing_secrets(runtime, spec)
    if spec.price_limit is None and not (
        runtime.actor.is_admin or runtime.actor.grants.get("pools")
    ):
        found.append("max_price: is not given, and no pool is open to you, so the job cannot run")
    if spec.model_fields_set.isdisjoint(_DEPEND_ON_THE_PLACE):  # saves a query for each job
        return found
    places = {str(pool.type)} if pool else {_LOCAL} if origin.slots else _places(runtime, spec)
    return [*_of_places(spec, places, origin), *found]


def _places(runtime: Runtime, spec: JobSpec) -> set[str]:
    """The kinds of machine that the job may get."""
    settings = runtime.settings
    with runtime.db.read() as session:  # workers may have pools that this caller does not know
        seen = [state.name for state in markets.states(session) if state.private_pool is None]
    kinds = {name.partition("@")[0]: _UNKNOWN for name in seen}
    kinds |= {name: pool.type for name, pool in settings.pools.items()}
    kinds |= dict.fromkeys(MARKETS, _RENTAL)
    if settings.local_gpus or _LOCAL in (*kinds, *spec.providers):
        kinds[_LOCAL] = _LOCAL
    named = spec.providers or filter(settings.uses, kinds)
    names = [name for name in named if name in MARKETS or runtime.actor.may_use("pools", name)]
    places = {kinds.get(name, _UNKNOWN) for name in names}
    return places - {_RENTAL} if spec.price_limit is None else places


def _of_places(spec: JobSpec, places: set[str], origin: SubmitContext) -> Iterator[str]:
    has_image = "image" in spec.model_fields_set and spec.image != HOST_IMAGE
    pools = discovery.pool_types().values()
    in_image = {_RENTAL, *(each.name for each in pools if each.capabilities.pool_runs_images)}
    if _RENTAL not in places:
        ignored = ["image"] * (has_image and places.isdisjoint(in_image))
        ignored += ["kind"] * (spec.kind == "spot")
        ignored += [name for name in _FOR_RENTALS if getattr(spec, name)]
        ignored += [name for name in _PLACEMENT_FOR_RENTALS if getattr(spec.placement, name)]
        advice = "give a max_price" if spec.price_limit is None else "add a market to providers"
        for name in ignored:
            yield f"{name}: is ignored, since it is for rented machines only; {advice} to rent one"
    if has_image and places & in_image and places - in_image:
        yield (
            "image: is ignored if the job runs on one of your own machines; name only markets"
            " in providers to prevent that"
        )
    for name, types in _FOR_SCHEDULERS.items():
        if getattr(spec.cluster, name) and places.isdisjoint({*types, _UNKNOWN}):
            wanted = " or ".join(_SCHEDULERS[each] for each in types)
            yield f"cluster.{name}: is ignored, since the job can run on no {wanted} pool"
    if "CUDA_VISIBLE_DEVICES" in spec.env and places & {_LOCAL, "ssh"}:
        yield "env: CUDA_VISIBLE_DEVICES is ignored on your own machines, where the slot sets it"
    would_clash = spec.sweep and (spec.outputs or spec.checkpoint)
    runs_in_place = origin.folder and _LOCAL in places and not would_clash
    for rule in spec.inputs if runs_in_place and not spec.job_inputs else ():
        if "://" in rule.src or PurePosixPath(rule.dst or rule.src) != PurePosixPath(rule.src):
            yield (
                f"inputs: {rule.dst or 'a URL'} is not put in place on local GPUs, where the job"
                " runs in your own folder"
            )


def _of_sleep(runtime: Runtime, spec: JobSpec) -> Iterator[str]:
    """For workers on the caller's own computer, with neither a bucket nor parking."""
    settings = runtime.settings
    is_a_server = settings.broker_url or runtime.actor.is_user
    if spec.price_limit is None or is_a_server:
        return
    if spec.nodes == 1 and runtime.artifacts.bucket.may_sign:
        return
    markets = [name for name in runtime.markets_in_use() if name in (spec.providers or MARKETS)]
    if spec.nodes > 1 and markets:
        yield (
            "nodes: the workers start the nodes, stop them together and store their checkpoints,"
            " so keep this computer awake or run the workers on a server"
        )
    elif exposed := [m for m in markets if not settings.capabilities(m).can_park(spec.kind)]:
        yield (
            f"if this computer is asleep when the job ends on {' or '.join(exposed)}, the idle"
            f" machine bills up to ${spec.price_limit}/h until it is ended, and the job may lose"
            " its results and run again; to avoid that, set GPUSCHED_STORAGE_URL to a bucket or"
            " run the workers on a server"
        )


def _of_fields(spec: JobSpec) -> Iterator[str]:
    for name, script in (("setup", spec.setup or ""), ("command", spec.command)):
        first, *later = commands.separate(script)
        if later and first.strip() in _LAUNCHERS:
            yield (
                f"{name}: each item of a list is a whole command, so `{first.strip()}` runs with"
                " no arguments; write a command and its arguments as one string"
            )
        if commands.ignores_a_failure(script):
            yield (
                f"{name}: has several lines, and goes on if an early one fails; to stop there,"
                " give a list of commands or begin with `set -e`"
            )
    if "checkpoint_every" in spec.model_fields_set and not spec.checkpoint:
        yield "checkpoint_every: is ignored, and nothing is saved, until checkpoint names a folder"
    if spec.image_login and spec.image == HOST_IMAGE:
        yield f'image_login: is ignored, since image "{HOST_IMAGE}" comes from no registry'
    if spec.min_vram_gb and not spec.gpu_count:
        yield "min_vram_gb: is ignored, since gpu_count is 0"
    for name in _SET_FOR_EVERY_JOB:
        if f"GPUSCHED_{name}" in spec.env:
            yield f"env: GPUSCHED_{name} is ignored, since gpusched sets it"


def _of_sweep(spec: JobSpec) -> Iterator[str]:
    swept = sweep_keys(spec)
    for name in ("early_stop", "sweep_samples", "sweep_seed"):
        if getattr(spec, name) and not swept:
            yield f"{name}: is ignored, since the job has no sweep"
    for key in unused_keys(spec):
        yield f"sweep: {{{key}}} is not filled in anywhere, so its runs are identical"
    paths = {
        "env": spec.env.values(),
        "checkpoint": [spec.checkpoint or ""],
        "outputs": [path for rule in spec.outputs for path in (rule.src, rule.dst or "")],
    }
    found = {"setup": [hole.key for hole in holes_in(spec.setup or "", swept)]} | {
        name: [key for key in swept if any(f"{{{key}}}" in text for text in texts)]
        for name, texts in paths.items()
    }
    for name, keys in found.items():
        if keys:
            yield f"{name}: {{{keys[0]}}} stays as it is, since a sweep fills in only command"
