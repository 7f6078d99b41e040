"""The commands that reach a job's machine: a shell, one command, or a tunnel to a port."""

from collections.abc import Sequence

from gpusched.errors import InputError
from gpusched.lifecycle.context import open_host
from gpusched.remote.host import Run
from gpusched.runtime import Runtime
from gpusched.services.ids import find_job
from gpusched.spec import JobSpec
from gpusched.store import jobs, orders
from gpusched.store.models import Job
from gpusched.store.orders import Order


def _on_its_machine(runtime: Runtime, id: str) -> tuple[Order, Job]:
    """A machine that is kept warm for the job counts, although the job's folder is gone."""
    job_id = find_job(runtime, id)
    with runtime.db.read() as session:
        job = jobs.get(session, job_id)
        found = [
            o for o in orders.unclosed(session, [job_id]) if o.attempt.live or o.instance.idle_since
        ]
    order = max(found, key=lambda each: each.attempt.created_at, default=None)
    if (
        not order
        or not order.instance.access
        or (order.instance.rental and not order.instance.host_key)
    ):
        raise InputError(f"{job_id} has no machine that is up; see `gpusched show {job_id}`")
    return order, job


def ssh_command(runtime: Runtime, id: str, command: Sequence[str], *, terminal: bool) -> list[str]:
    order, job = _on_its_machine(runtime, id)
    env = JobSpec.model_validate(job.spec).env | {"GPUSCHED_JOB_ID": job.id}
    in_place = Run(command="", env=env, workdir=job.origin.get("folder"))
    return open_host(runtime, order).interactive_argv(command, in_place, terminal=terminal)


def forward_command(runtime: Runtime, id: str, port: int, local_port: int | None) -> list[str]:
    if not all(0 < each < 65536 for each in (port, local_port or port)):
        raise InputError("port: expected a number from 1 to 65535")
    host = open_host(runtime, _on_its_machine(runtime, id)[0])
    if host.access.scheduled:
        raise InputError(
            "gpusched cannot reach a cluster's compute node, so it cannot forward a port"
        )
    if host.access.is_local:
        raise InputError(
            f"the job runs on a worker's own computer, where it is at localhost:{port}"
        )
    if (argv := host.shell.transport.forward_argv(local_port or port, port)) is None:
        raise InputError("this machine's provider cannot forward ports")
    return argv
