"""What the runner on a machine is told to do for a job."""

from dataclasses import replace
from pathlib import Path, PurePosixPath
from shlex import quote

from gpusched.lifecycle import limits
from gpusched.lifecycle.turn import Turn
from gpusched.remote.host import Run
from gpusched.settings import job_secrets


def _is_at_home(turn: Turn) -> bool:
    return turn.order.provider == "local" and turn.origin.host == turn.runtime.host


def workdir(turn: Turn) -> str | None:
    """The caller's own folder, where the job runs in place."""
    spec, origin = turn.spec, turn.origin
    # Runs of one sweep would overwrite each other's results there.
    would_clash = origin.subfolder and (spec.outputs or spec.checkpoint)
    return origin.folder if _is_at_home(turn) and not would_clash else None


def describe(turn: Turn) -> Run:
    """Enough to find the run's files. `prepare` adds what starting it needs."""
    spec, settings = turn.spec, turn.settings
    return Run(
        command=spec.command,
        setup=spec.setup,
        env={},
        limit_s=limits.runner_limit_s(turn),
        stop_grace_s=settings.stop_grace,
        workdir=workdir(turn),
        outputs=spec.outputs,
        checkpoint=spec.checkpoint,
        checkpoint_marker=spec.checkpoint_marker,
        checkpoint_quiet_s=settings.checkpoint_quiet,
        log_file=turn.origin.log_file if _is_at_home(turn) else None,
        self_destruct="",
        self_destruct_after_s=settings.dead_man_grace + spec.keep_on_failure,
    )


def prepare(turn: Turn) -> Run:
    """Raises KeyError for a secret that this worker lacks, OSError for a lost environment."""
    spec, order, run = turn.spec, turn.order, describe(turn)
    env: dict[str, str] = {}
    setup = spec.setup
    if _is_at_home(turn):
        slot_variables = turn.access.env
        env = {k: v for k, v in turn.origin.environment().items() if k not in slot_variables}
        if run.workdir is None and turn.job.inputs is None:
            setup = _links_to_origin(turn) + (setup or "")
    secrets = job_secrets() if spec.secrets else {}
    env |= spec.env | {name: secrets[name] for name in spec.secrets}
    env |= {"GPUSCHED_JOB_ID": order.job_id, "GPUSCHED_ATTEMPT": str(order.attempt)}
    self_destruct = turn.runtime.provider(order.provider).self_destruct
    return replace(run, env=env, setup=setup, self_destruct=self_destruct)


def _links_to_origin(turn: Turn) -> str:
    """A sweep's run sees the caller's files as if in place, but keeps its results to itself."""
    spec = turn.spec
    results = [rule.src for rule in spec.outputs] + ([spec.checkpoint] if spec.checkpoint else [])
    own = {PurePosixPath(path).parts[:1] for path in results}
    entries = sorted(Path(turn.origin.folder or "").iterdir())
    return "".join(f"ln -s {quote(str(e))} .\n" for e in entries if (e.name,) not in own)
